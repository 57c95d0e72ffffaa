"""A command that makes a version and then goes on, to verify it or roll it out, makes it only once."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from splitaudit.cluster.attesting import require_present
from splitaudit.cluster.session import Cluster
from splitaudit.inputs.checkpoints.naming import stamps_of
from splitaudit.reports.outcomes import NewVersion
from splitaudit.versions.finder import Finder, Heritage, Model
from splitaudit.versions.registration import register
from splitaudit_common.documents import Document, digest_of, parse
from splitaudit_common.errors import InputError, IntegrityError
from splitaudit_common.evidence.version import Recipe, Version
from splitaudit_common.files import write_atomically

KEPT_SECONDS = 24 * 3600  # After that, the data may well have changed.


class _Made(Document):
    format: Literal[1]
    live: str | None  # The version that was live when this one was made.
    made: NewVersion


def publish(
    cluster: Cluster,
    version: Version,
    origin: str,
    tag: str | None,
    past: Heritage,
    recipe: Recipe | None = None,
) -> NewVersion:
    register(cluster, version, origin, tag, *past, recipe)
    return NewVersion(version=version.digest(), tag=tag, active=False)


def identity_of(model: Model | None) -> str:
    """Returns a text that stands for the model, and changes when a file of that name does."""
    stamps = stamps_of(model) if model else []
    return ascii((str(model), stamps[0] if len(stamps) == 1 else stamps or None))


@contextmanager
def made_once(find: Finder, recipe: object, make: Callable[[], NewVersion]) -> Iterator[NewVersion]:
    """If the block is interrupted, the same `recipe` gives the same version again.

    Making it anew would not: by then "live" may be half rolled out, or be the new version itself.
    """
    fleet, live = find.cluster.fleet, find.cluster.attestation.version
    registry = fleet.registry()
    path, made = fleet.runs / f"made-{digest_of([ascii(recipe), list(registry.erasures)])}.json", None
    if path.exists():
        saved = parse(_Made, path.read_bytes(), path)
        known = registry.versions.get(saved.made.version)
        recent = abs(time.time() - path.stat().st_mtime) < KEPT_SECONDS
        if recent and known and not known.retired and live in (saved.live, saved.made.version):
            made = saved.made
    if made is None:
        made = make()
        write_atomically(path, _Made(format=1, live=live, made=made).to_json())
    try:
        require_present(fleet, find.cluster.nodes)  # The coordinator must remember the new log entries.
        yield made.replacing(away=tuple(find.cluster.away))
    except (InputError, IntegrityError):
        path.unlink(missing_ok=True)
        raise
    path.unlink(missing_ok=True)

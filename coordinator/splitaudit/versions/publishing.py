"""A command that makes a version and then goes on, to verify it or roll it out, makes it only once."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Literal

from splitaudit.cluster.attesting import require_present
from splitaudit.cluster.session import Cluster
from splitaudit.inputs.checkpoints.naming import stamps_of
from splitaudit.reports.outcomes import NewVersion
from splitaudit.versions.finder import Finder, Heritage, Model
from splitaudit.versions.registration import register
from splitaudit_common.documents import Document, digest_of
from splitaudit_common.errors import InputError, IntegrityError
from splitaudit_common.evidence.version import Recipe, Version

KEPT_SECONDS = 24 * 3600  # After that, the data may well have changed.


class _Made(Document):
    format: Literal[1]
    live: str | None  # The version that was live when this one was made.
    made: NewVersion
    time: float = 0  # Without this, the version's own date counts.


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
    registry, database, made = fleet.registry(), fleet.database, None
    key = f"made-{digest_of([ascii(recipe), list(registry.erasures)])}"
    if saved := database.runs.get(_Made, key):
        known = registry.versions.get(saved.made.version)
        if known and not known.retired and live in (saved.live, saved.made.version):
            age = time.time() - (saved.time or datetime.fromisoformat(known.created).timestamp())
            made = saved.made if abs(age) < KEPT_SECONDS else None
    if made is None:
        made = make()
        database.runs.put(key, _Made(format=1, live=live, made=made, time=time.time()))
    try:
        require_present(fleet, find.cluster.nodes)  # The coordinator must remember the new log entries.
        yield made.replacing(away=tuple(find.cluster.away))
    except (InputError, IntegrityError):
        database.forget_run(key)
        raise
    database.forget_run(key)

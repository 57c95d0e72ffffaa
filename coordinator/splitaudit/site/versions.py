"""Finding, registering and tagging versions."""

import re

from splitaudit.site.fleet import Fleet
from splitaudit.site.workbench import Workbench
from splitaudit_common.documents import now
from splitaudit_common.errors import InputError
from splitaudit_common.states.version import Claim, Registered, Registry, Version

LIVE = "live"
SHORTEST_ID = 6


def check_tag(tag: str | None) -> None:
    """Called before any work, so that a bad tag loses none."""
    if tag is None:
        return
    if not re.fullmatch(r"\w[\w.+-]{0,63}", tag, re.ASCII):
        raise InputError(f"the tag {tag!r:.80} must be at most 64 letters, digits and . _ + -")
    if tag == LIVE or re.fullmatch(rf"[0-9a-f]{{{SHORTEST_ID},}}", tag):
        raise InputError(f"the tag {tag!r} could be mistaken for a version's id or for `{LIVE}`")


def find_version(registry: Registry, name: str) -> Version | None:
    """By tag, by id, or by the first characters of an id."""
    matches = [each for each in registry.versions if len(name) >= SHORTEST_ID and each.startswith(name)]
    if len(matches) > 1:
        raise InputError(f"several versions start with {name}")
    found = registry.tags.get(name) or next(iter(matches), None)
    return registry.versions[found].version if found else None


def update(fleet: Fleet, registry: Registry, registered: Registered, tag: str | None = None) -> None:
    name = registered.version.digest()
    changes = {
        "versions": registry.versions | {name: registered},
        "tags": registry.tags | ({tag: name} if tag else {}),
    }
    fleet.server.write_registry(registry.model_copy(update=changes))


def register(
    bench: Workbench, version: Version, origin: str, tag: str | None, claim: Claim | None = None
) -> None:
    """Stores the version's states on the nodes, and only then names it. Its claim awaits a verdict."""
    for node in bench.nodes:
        bench.keep(node, version.state_of(node))
    registry = bench.fleet.server.read_registry()
    fresh = Registered(version=version, created=now(), origin=origin)
    known = registry.versions.get(version.digest(), fresh)
    if claim and claim != known.claim:
        known = known.model_copy(update={"claim": claim.model_copy(update={"verdict": None})})
    update(bench.fleet, registry, known, tag)

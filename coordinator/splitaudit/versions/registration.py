"""Finding, registering and tagging versions."""

import re
from collections.abc import Sequence

from splitaudit.cluster.session import Cluster
from splitaudit_common.config import SERVER
from splitaudit_common.errors import InputError, listing, short
from splitaudit_common.evidence.version import ANY_EDGE, Backup, Claim, Export, Recipe, Version
from splitaudit_common.registry import transitions
from splitaudit_common.registry.tables import Registry

LIVE = "live"
SHORTEST_ID = 6


def check_tag(tag: str | None) -> None:
    """Raises for a tag that cannot be used. It is called before any work, so that none is lost."""
    if tag is None:
        return
    if not re.fullmatch(r"\w[\w.+-]{0,63}", tag, re.ASCII):
        raise InputError(f"the tag {tag!r:.80} must be at most 64 letters, digits and . _ + -")
    if tag == LIVE or re.fullmatch(rf"[0-9a-f]{{{SHORTEST_ID},}}", tag):
        raise InputError(f"the tag {tag!r} could be mistaken for a version's id or for `{LIVE}`")


def find_version(registry: Registry, name: str) -> Version | None:
    """Finds a version by tag, by id, or by the first characters of an id."""
    matches = [each for each in registry.versions if len(name) >= SHORTEST_ID and each.startswith(name)]
    if len(matches) > 1:
        raise InputError(f"several versions start with {name}")
    found = registry.site.tags.get(name) or next(iter(matches), None)
    return registry.versions[found].version if found else None


def find_copy(copies: Sequence[Backup | Export], given: str, kind: str) -> str:
    """Returns the id of the one backup or export that has this file name, or whose id starts so.

    Files of one name may lie in several folders, and a receipt must go on naming those that still exist.
    """
    may_be_id = len(given) >= SHORTEST_ID
    matches = [copy.id for copy in copies if given == copy.file or (may_be_id and copy.id.startswith(given))]
    if len(matches) != 1:
        ids = listing([f"{short(copy.id)} ({copy.file}, {copy.time})" for copy in copies]) or "none"
        raise InputError(f"{given!r:.80} names {len(matches)} {kind}. Give one of their ids: {ids}.")
    return matches[0]


def stage(cluster: Cluster, version: Version) -> None:
    """Stores the version's states on the nodes at hand."""
    shared = version.edges.get(ANY_EDGE, "")

    def keep_on(node: str) -> None:
        cluster.states.keep(node, version.state_of(node))
        # Edges that are away, or join later, will get this one from whichever edge is at hand.
        if node != SERVER and shared != version.state_of(node) and cluster.states.holder_of(shared):
            cluster.states.keep(node, shared)

    cluster.tasks.each(keep_on, cluster.nodes)


def register(
    cluster: Cluster,
    version: Version,
    origin: str,
    tag: str | None,
    claim: Claim | None = None,
    without: Sequence[str] = (),
    recipe: Recipe | None = None,
) -> None:
    """Stores the version's states on the nodes, and only then names it. Its claim awaits a verdict."""
    stage(cluster, version)
    cluster.fleet.change(
        transitions.Register(
            version=version, origin=origin, tag=tag, claim=claim, without=tuple(without), recipe=recipe
        )
    )

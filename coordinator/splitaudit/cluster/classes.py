"""Classes that appear in the edges' data after the site was made.

The registry lists them in the order in which they were added, and that list only grows. Each version has the
classes of node.toml and then the first few of the list, so a label means the same in every version.
"""

import logging
from collections.abc import Iterable

from splitaudit.cluster.session import Cluster
from splitaudit_common.config import SERVER
from splitaudit_common.errors import InputError, listing, short
from splitaudit_common.evidence.answers import AddedClasses
from splitaudit_common.evidence.questions import ListAddedClasses
from splitaudit_common.evidence.version import Version
from splitaudit_common.names import find_name
from splitaudit_common.registry import transitions
from splitaudit_common.registry.merging import Knowledge
from splitaudit_common.registry.tables import Registry

logger = logging.getLogger("splitaudit.notes")


def site_classes(cluster: Cluster) -> tuple[str, ...]:
    """Returns every class that the site has a label for, whether or not the live version has learnt it."""
    return (*cluster.first_layout(SERVER).classes, *cluster.fleet.registry().site.added_classes)


def spread_classes(cluster: Cluster, registry: Registry) -> None:
    """Tells each edge of the added classes. A server that was restored learns them from the edges."""
    on_edges = {edge: cluster.descriptions[edge].added_classes for edge in cluster.edges}
    added = max([registry.site.added_classes, *on_edges.values()], key=len)
    if added != registry.site.added_classes:
        cluster.fleet.change(transitions.Merge(knowledge=Knowledge(added_classes=added)))
    behind = [edge for edge, known in on_edges.items() if known != added]
    cluster.tasks.each(lambda edge: cluster.add_classes(edge, added), behind)


def new_classes(cluster: Cluster) -> list[str]:
    """Returns the classes beyond those of node.toml of which some edge has training samples."""
    return sorted({name for report in cluster.review().values() for name in report.new_classes})


def add_classes(cluster: Cluster, names: Iterable[str]) -> tuple[str, ...]:
    """Gives a label to each of `names` that has none yet. Returns all the site's added classes."""
    registry = cluster.fleet.change(transitions.AddClasses(names=tuple(names)))
    spread_classes(cluster, registry)
    return registry.site.added_classes


def classes_to_train(cluster: Cluster, start: Version | None) -> tuple[str, ...]:
    """Returns the added classes of a model that is trained on today's data. It keeps those that it has."""
    kept = max(cluster.live_added_classes, added_classes_of(cluster, start) if start else (), key=len)
    if not (names := [name for name in new_classes(cluster) if find_name(name, kept) is None]):
        return kept
    if not cluster.capabilities()[SERVER].can_add_classes:
        logger.warning(f"The class {listing(names)} is left out, since the model's last layer cannot grow.")
        return kept
    added = add_classes(cluster, names)
    logger.warning(f"The model gets an output for the new class {listing(names)}, after those that it has.")
    return added[: 1 + max(find_name(name, added) or 0 for name in names)]


def added_classes_of(cluster: Cluster, version: Version) -> tuple[str, ...]:
    if not cluster.fleet.registry().site.added_classes:
        return ()
    [added] = cluster.evidence.ask([(SERVER, ListAddedClasses(state=version.server))], AddedClasses)
    return added.names


def require_live_classes(cluster: Cluster, versions: Iterable[Version | None]) -> None:
    """Refuses a version with other classes than the live one, by which the nodes describe their data."""
    for version in filter(None, versions):
        if differing := set(added_classes_of(cluster, version)) ^ set(cluster.live_added_classes):
            raise InputError(
                f"version {short(version.digest())} cannot be judged now, since only one of it and the live "
                f"version has the class {listing(sorted(differing))}. Roll out a version with its classes."
            )

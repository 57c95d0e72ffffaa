"""Lists, keeps, imports, tags and compares versions."""

from pathlib import Path

from splitaudit.cluster import attesting
from splitaudit.cluster.session import Cluster
from splitaudit.reports.outcomes import Difference, NewVersion, Versions
from splitaudit.versions.finder import Finder, Model
from splitaudit.versions.publishing import identity_of, publish
from splitaudit.versions.registration import LIVE, check_tag
from splitaudit.workflows.coordinator import Coordinator, work_on
from splitaudit.workflows.deriving import derive
from splitaudit_common.config import SERVER
from splitaudit_common.files import printable_name
from splitaudit_common.registry import transitions


def list_versions(site: Coordinator) -> Versions:
    """Lists the registered versions, which needs only the server."""
    live = attesting.require_present(site.fleet, [SERVER]).version
    registry = site.fleet.registry()
    return Versions(live=live, versions=dict(registry.versions), tags=registry.site.tags)


def snapshot(site: Coordinator, *, tag: str | None = None, activate: bool = False) -> NewVersion:
    """Keeps what the nodes have in memory, drifted or not, as a version."""

    def make(find: Finder) -> NewVersion:
        return publish(find.cluster, find(LIVE), "snapshot", tag, find.heritage(LIVE))

    return derive(site, "snapshot", make, tag, activate)


def import_checkpoint(
    site: Coordinator, path: Path | str, *, tag: str | None = None, activate: bool = False
) -> NewVersion:
    file = Path(path)

    def make(find: Finder) -> NewVersion:
        return publish(find.cluster, find(file), f"import {printable_name(file)}", tag, find.heritage(file))

    return derive(site, ("import", identity_of(path), site.checkpoint_key), make, tag, activate)


def tag(site: Coordinator, model: str, tag: str) -> str:
    check_tag(tag)

    def work(_: Cluster, find: Finder) -> str:
        name = find.registered(model).digest()
        site.fleet.change(transitions.Tag(tag=tag, version=name))
        return name

    return work_on(site, work)


def diff(site: Coordinator, before: Model, after: Model, *, edge: str | None = None) -> Difference:
    def work(cluster: Cluster, find: Finder) -> Difference:
        old, new = find(before), find(after)
        by_edge = {
            name: cluster.evidence.compare(name, old.pair(name), new.pair(name)) for name in cluster.edges
        }
        on_edges = {name: drifts[0] for name, drifts in by_edge.items()}
        distinct = set(on_edges.values())
        sides = {"edge": distinct.pop()} if len(distinct) == 1 and not cluster.away else on_edges
        return Difference.of(sides | {"server": by_edge[cluster.edges[0]][1]})

    return work_on(site, work, [edge] if edge else ())

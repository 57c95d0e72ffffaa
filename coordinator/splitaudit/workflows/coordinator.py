"""Every workflow is given a `Coordinator`, and reaches the nodes through `work_on` or `look_at`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from splitaudit.cluster.classes import spread_classes
from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.session import Cluster, run_on_present
from splitaudit.cluster.tasks import Progress
from splitaudit.requests.closing import settle_ended
from splitaudit.requests.exclusions import spread_exclusions
from splitaudit.requests.notes import leave_notes
from splitaudit.requests.restore_sync import stop_erased, sync_after_restore
from splitaudit.versions.finder import Finder
from splitaudit_common.errors import IntegrityError
from splitaudit_common.registry import transitions

T = TypeVar("T")


class Coordinator:
    """Holds the connections to one site's nodes. Every workflow takes one as its first argument."""

    def __init__(
        self, path: Path | str, progress: Progress | None = None, checkpoint_key: str | None = None
    ) -> None:
        self.fleet, self.checkpoint_key = Fleet(Path(path), progress), checkpoint_key

    def __enter__(self: T) -> T:
        return self

    def __exit__(self, *_: object) -> None:
        self.fleet.close()


def look_at(
    site: Coordinator, work: Callable[[Cluster, Finder], T], edges: Sequence[str] = (), **options: Any
) -> T:
    """Calls `work` on the nodes that are present, as they are.

    This only notes where the nodes' logs end, unless the server was restored and must be kept from serving
    what was erased.
    `edges` and `options` are as in `run_on_present`, which calls `work` again after an outage.
    """

    def guard_and_work(cluster: Cluster) -> T:
        if sync_after_restore(site.fleet, (*cluster.edges, *cluster.replicas)):
            return look_at(site, work, edges, **options)  # The attestation is now out of date.
        if finding := stop_erased(site.fleet, cluster.attestation):
            raise IntegrityError(f"{finding} See: splitaudit status")
        return work(cluster, Finder(cluster, site.checkpoint_key))

    with site.fleet.in_a_command():
        return run_on_present(site.fleet, guard_and_work, edges, **options)


def work_on(
    site: Coordinator, work: Callable[[Cluster, Finder], T], edges: Sequence[str] = (), **options: Any
) -> T:
    """Is like `look_at`, but first tells the nodes of every erasure request and class that they have missed.

    Every command that has an edge read its data, or that changes the site, comes through here.
    """

    def update_and_work(cluster: Cluster, find: Finder) -> T:
        registry = site.fleet.change_if_news(transitions.Enlist(edges=site.fleet.edges()))
        settle_ended(site.fleet)
        leave_notes(site.fleet, (*cluster.edges, *cluster.replicas))
        spread_classes(cluster, registry)
        spread_exclusions(cluster)
        return work(cluster, find)

    return look_at(site, update_and_work, edges, **options)


def bring_up_to_date(site: Coordinator) -> None:
    """Has the nodes that are present and the registry learn from each other, and does no other work."""
    work_on(site, lambda cluster, find: None)

"""Every workflow is given a `Coordinator`, and reaches the nodes through `work_on`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from splitaudit.cluster.classes import spread_classes
from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.session import Cluster, run_on_present
from splitaudit.cluster.tasks import Progress
from splitaudit.requests.closing import settle_ended
from splitaudit.requests.exclusions import spread_exclusions
from splitaudit.requests.ledger import reconcile, stop_erased
from splitaudit.requests.notes import leave_notes
from splitaudit.requests.restore_sync import sync_after_restore
from splitaudit.versions.finder import Finder
from splitaudit_common.errors import IntegrityError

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


def work_on(
    site: Coordinator, work: Callable[[Cluster, Finder], T], edges: Sequence[str] = (), **options: Any
) -> T:
    """Calls `work` on the nodes that are present, once they know of every erasure request and class.

    `edges` and `options` are as in `run_on_present`, which calls `work` again after an outage.
    """

    def update_and_work(cluster: Cluster) -> T:
        registry, note_keepers = reconcile(site.fleet), (*cluster.edges, *cluster.replicas)
        if registry.restored:
            if sync_after_restore(site.fleet, note_keepers):  # The attestation is then out of date.
                return work_on(site, work, edges, **options)
            registry = reconcile(site.fleet)
        if finding := stop_erased(site.fleet, registry, cluster.attestation):
            raise IntegrityError(f"{finding} See: splitaudit status")
        registry = settle_ended(site.fleet, registry)
        leave_notes(site.fleet, registry, note_keepers)
        spread_classes(cluster, registry)
        spread_exclusions(cluster, registry)
        return work(cluster, Finder(cluster, site.checkpoint_key))

    return run_on_present(site.fleet, update_and_work, edges, **options)


def bring_up_to_date(site: Coordinator) -> None:
    """Has the nodes that are present and the registry learn from each other, and does no other work."""
    work_on(site, lambda cluster, find: None)

"""What every workflow is given, and how it gets to work on the nodes."""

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
from splitaudit.requests.restore_sync import recall
from splitaudit.versions.finder import Finder
from splitaudit_common.errors import IntegrityError

T = TypeVar("T")


class Coordinator:
    def __init__(
        self, path: Path | str, progress: Progress | None = None, checkpoint_key: str | None = None
    ) -> None:
        self.fleet, self.checkpoint_key = Fleet(Path(path), progress), checkpoint_key

    def __enter__(self: T) -> T:
        return self

    def __exit__(self, *_: object) -> None:
        self.fleet.close()


def work_on(
    site: Coordinator, work: Callable[[Cluster, Finder], T], edges: Sequence[str] = (), **how: Any
) -> T:
    """As `run_on_present`, once the edges have been told of every erasure request."""

    def told_first(cluster: Cluster) -> T:
        registry, others = reconcile(site.fleet), (*cluster.edges, *cluster.replicas)
        if registry.restored:
            if recall(site.fleet, others):  # so what was attested is out of date
                return work_on(site, work, edges, **how)
            registry = reconcile(site.fleet)
        if finding := stop_erased(site.fleet, registry, cluster.attestation):
            raise IntegrityError(f"{finding} See: splitaudit status")
        registry = settle_ended(site.fleet, registry)
        leave_notes(site.fleet, registry, others)
        spread_classes(cluster, registry)
        spread_exclusions(cluster, registry)
        return work(cluster, Finder(cluster, site.checkpoint_key))

    return run_on_present(site.fleet, told_first, edges, **how)

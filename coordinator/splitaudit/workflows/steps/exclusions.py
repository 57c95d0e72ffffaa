"""Brings each edge's exclusion list up to date, before any command lets that edge read its data."""

from splitaudit.cluster.present import Cluster
from splitaudit.workflows.steps.requests import RequestFolder, amend
from splitaudit_common.errors import IntegrityError
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.evidence.version import ErasureRequest


def tell_edges(cluster: Cluster, name: str, request: ErasureRequest, edges: list[str]) -> None:
    folder, closed = RequestFolder(cluster.fleet, name), request.state == "closed"
    later = [edge for edge in edges if closed and edge not in request.edges]
    listed = folder.listed() if request.forget.records and request.state != "cancelled" else None
    if listed and Forget.of_records(listed.ids) != request.forget:
        raise IntegrityError(f"the list in {folder.path} is not the one that request {name} was opened with")
    if request.state == "open" and not request.version:  # so that none can be left out of the receipt
        amend(cluster.fleet, name, edges=tuple(dict.fromkeys((*request.edges, *edges))))

    def tell(edge: str) -> list[int]:
        how = {
            "lift": request.state == "cancelled",
            "joined_later": edge in later,
            "again": edge in request.told,
        }
        return cluster.exclude(edge, name, request.forget, listed.ids if listed else (), closed=closed, **how)

    held = cluster.tasks.each(tell, edges)
    if request.state == "open":
        amend(cluster.fleet, name, told=tuple(dict.fromkeys((*request.told, *edges))))
    if listed:
        folder.keep_list(listed.model_copy(update={"found": tuple(sorted(set(listed.found).union(*held)))}))


def spread_exclusions(cluster: Cluster) -> None:
    """Only a cancellation takes data off a list: a registry from an old backup must not."""
    for name, request in cluster.fleet.server.read_registry().erasures.items():
        lifted = request.state == "cancelled"
        if edges := [
            edge for edge in cluster.edges if (name in cluster.descriptions[edge].exclusions) == lifted
        ]:
            tell_edges(cluster, name, request, edges)

"""Where a request is kept: in the server's registry, beside site.toml, and on each edge's exclusion list."""

from typing import Any, Literal

from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.present import Cluster
from splitaudit_common.documents import Document, parse
from splitaudit_common.errors import InputError, IntegrityError, listing
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.evidence.version import ErasureRequest, Registry
from splitaudit_common.files import write_atomically
from splitaudit_common.identity.signing import Envelope


def named_request(registry: Registry, name: str) -> ErasureRequest:
    if name not in registry.erasures:
        known = f"The site has {listing([*registry.erasures])}." if registry.erasures else "None was opened."
        raise InputError(f"there is no erasure request {name!r:.80}. {known}")
    return registry.erasures[name]


def open_request(registry: Registry, name: str) -> ErasureRequest:
    request = named_request(registry, name)
    if request.state != "open":
        raise InputError(f"erasure request {name} is {request.state}")
    return request


def request_for(registry: Registry, forget: Forget) -> tuple[str, ErasureRequest] | None:
    """The open request, if it is for just this data."""
    found = registry.open_erasure
    return found if found and found[1].forget == forget else None


def amend(fleet: Fleet, name: str, **changes: object) -> None:
    def amending(registry: Registry) -> dict[str, Any]:
        amended = open_request(registry, name).model_copy(update=changes)
        return {"erasures": registry.erasures | {name: amended}}

    fleet.change_registry(amending)


class RecordList(Document):
    """A request's record ids. They may identify people, so the server gets only their digest."""

    format: Literal[1]
    ids: tuple[str, ...]
    found: tuple[int, ...]  # the positions of those that some edge has turned out to hold


class RequestFolder:
    def __init__(self, fleet: Fleet, name: str) -> None:
        self.path = fleet.folder / "erasures" / name
        self.receipt, self._list = self.path / "receipt.json", self.path / "records.json"

    def listed(self) -> RecordList:
        if not self._list.exists():
            raise InputError(f"{self._list} is missing. Copy its folder from where the request was opened.")
        return parse(RecordList, self._list.read_bytes(), self._list, IntegrityError)

    def keep_list(self, listed: RecordList) -> None:
        write_atomically(self._list, listed.to_json(), 0o600)

    def verifications(self) -> list[Envelope]:
        """Oldest first."""
        files = sorted(self.path.glob("verification-*.json"))
        return [parse(Envelope, file.read_bytes(), file, IntegrityError) for file in files]

    def file(self, verification: Envelope) -> None:
        last = max(self.path.glob("verification-*.json"), default=None)
        number = int(last.stem.split("-")[1]) + 1 if last else 1
        name = f"verification-{number:04}-{verification.digest()[:8]}.json"
        write_atomically(self.path / name, verification.to_json())


def tell_edges(cluster: Cluster, name: str, request: ErasureRequest, edges: list[str]) -> None:
    folder, closed = RequestFolder(cluster.fleet, name), request.state == "closed"
    later = [edge for edge in edges if closed and edge not in request.edges]
    lifted = request.state == "cancelled"
    listed = folder.listed() if request.forget.records and not lifted else None
    if listed and Forget.of_records(listed.ids) != request.forget:
        raise IntegrityError(f"the list in {folder.path} is not the one that request {name} was opened with")
    if request.state == "open" and not request.version:  # so that none can be left out of the receipt
        amend(cluster.fleet, name, edges=tuple(dict.fromkeys((*request.edges, *edges))))

    def tell(edge: str) -> list[int]:
        how = {"lift": lifted, "joined_later": edge in later, "again": edge in request.told}
        return cluster.exclude(edge, name, request.forget, listed.ids if listed else (), closed=closed, **how)

    held = cluster.tasks.each(tell, edges)
    if request.state == "open":
        amend(cluster.fleet, name, told=tuple(dict.fromkeys((*request.told, *edges))))
    if listed:
        folder.keep_list(listed.model_copy(update={"found": tuple(sorted(set(listed.found).union(*held)))}))


def spread_exclusions(cluster: Cluster) -> None:
    """Only a cancellation takes data off a list: a registry from an old backup must not."""
    for name, request in cluster.fleet.registry().erasures.items():
        lifted = request.state == "cancelled"
        told = {edge: name in cluster.descriptions[edge].exclusions for edge in cluster.edges}
        if edges := [edge for edge in told if told[edge] == lifted]:
            tell_edges(cluster, name, request, edges)

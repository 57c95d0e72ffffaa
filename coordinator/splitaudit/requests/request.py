"""Reads a request: its entry in the registry, with the ids and samples that it names."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from splitaudit.cluster.fleet import Fleet
from splitaudit.store.requests import RecordList, RequestSamples
from splitaudit_common.errors import InputError, IntegrityError
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.evidence.requests import keyed_id
from splitaudit_common.evidence.version import ErasureRequest
from splitaudit_common.registry.tables import Registry

_FETCH = "Get it from the coordinator that last had it: splitaudit recover --requests-from coordinator.db"


def request_for(registry: Registry, forget: Forget) -> tuple[str, ErasureRequest] | None:
    """Returns the oldest open request for just this data, with its name."""
    matching = ((name, filed) for name, filed in registry.open_erasures.items() if filed.forget == forget)
    return next(matching, None)


@dataclass(frozen=True)
class Request:
    """A request's entry in the registry, together with its row in the coordinator's database."""

    name: str
    filed: ErasureRequest
    id_list: RecordList | None = None  # A request for records has this until it ends.
    known_samples: RequestSamples | None = None

    @classmethod
    def read(cls, fleet: Fleet, name: str) -> "Request":
        filed, table = fleet.database.registry.named_request(name), fleet.database.requests
        if filed.state == "cancelled":
            return cls(name, filed)
        needs_list = bool(filed.forget.records) and filed.state == "open"
        needs_samples = filed.contents is not None or (bool(filed.forget.records) and not needs_list)
        listed = table.ids(name) if needs_list else None
        contents = table.samples(name) if needs_samples else None
        if (needs_list and not listed) or (needs_samples and not contents):
            raise InputError(f"what request {name} names is missing on this coordinator. {_FETCH}")
        if listed and Forget.of_records(listed.salted) != filed.forget:
            raise IntegrityError(
                f"this coordinator's list is not the one that request {name} was opened with"
            )
        if contents and len(contents.every) < (filed.contents or 0):
            raise IntegrityError(f"what this coordinator has of request {name} is out of date. {_FETCH}")
        return cls(name, filed, listed, contents)

    def write(self, fleet: Fleet) -> None:
        fleet.database.requests.keep(self.name, self.id_list, self.known_samples)

    @cached_property
    def samples(self) -> tuple[str, ...]:
        return self.known_samples.every if self.known_samples else ()

    @cached_property
    def keyed_ids(self) -> tuple[str, ...]:
        """Returns the digests of the ids that the request lists, for as long as it has that list."""
        return tuple(sorted({keyed_id(self.key, each) for each in self.id_list.ids})) if self.id_list else ()

    @property
    def keyed_names(self) -> tuple[str, ...]:
        """Returns digests by which an edge finds the records' ids, also under another suffix."""
        if not (self.known_samples and self.id_list):
            return self.known_samples.ids if self.known_samples else ()
        return self.id_list.keyed_names(self.known_samples.key)

    @property
    def key(self) -> str:
        """Returns the key that goes with its receipt. A class is known by its name, and needs none."""
        return self.known_samples.key if self.known_samples and not self.filed.forget.classes else ""

    @property
    def ambiguity(self) -> str:
        """Returns a message if an id names different samples on two edges, and else an empty string."""
        if not (self.id_list and self.known_samples and self.known_samples.ambiguous):
            return ""
        position, other = next(iter(self.known_samples.ambiguous.items()))
        name, first = self.id_list.ids[position], self.known_samples.holders[position]
        more = len(self.known_samples.ambiguous) - 1
        return (
            f"{name!r} names different samples on {first} and on "
            f"{other}{f', as do {more} more ids' if more else ''}. "
            f"Put the edge in front, as in {first}:{name}"
        )


def read_open_requests(fleet: Fleet, names: Collection[str] | None = None) -> list[Request]:
    """Reads every open request, or only those among `names`, in the order in which they were filed."""
    return [
        Request.read(fleet, name) for name in fleet.registry().open_erasures if names is None or name in names
    ]

"""Reads a request: its entry in the registry, with the ids and samples that it names."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from splitaudit.cluster.fleet import Fleet
from splitaudit.store.requests import RecordList, RequestSamples
from splitaudit_common.errors import InputError, IntegrityError, listing
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.evidence.requests import MOST_LISTED, digest_of_contents, keyed_id
from splitaudit_common.evidence.version import ErasureRequest
from splitaudit_common.registry.tables import Registry
from splitaudit_common.searches import spoken

WHOLE_LIST = -1  # This stands for a position in the list, when every id is ambiguous.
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
        return self.known_samples.samples if self.known_samples else ()

    @property
    def digest_of_all_told(self) -> str:
        return digest_of_contents(self.known_samples.every if self.known_samples else ())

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
        ids, holders, ambiguous = self.id_list.ids, self.known_samples.holders, self.known_samples.ambiguous
        if ambiguous.get(WHOLE_LIST):
            return (
                f"the list has the heading {self.id_list.heading}, and {ambiguous[WHOLE_LIST]} "
                "has turned out to have a column of that name, so its ids may have been misread"
            )
        cases = [
            f"{spoken(ids[position])!r} names different samples on {holders[position]} and on {other}"
            for position, other in ambiguous.items()
        ]
        first = next(iter(ambiguous))
        example = f"{holders[first]}:{spoken(ids[first])}"
        return f"{listing(cases, MOST_LISTED)}. Put the edge in front, as in {example}"


def read_open_requests(fleet: Fleet, names: Collection[str] | None = None) -> list[Request]:
    """Reads every open request, or only those among `names`, in the order in which they were filed."""
    return [
        Request.read(fleet, name) for name in fleet.registry().open_erasures if names is None or name in names
    ]

"""Where a request is kept: in the server's registry, and in a folder beside site.toml."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from pydantic import Field

from splitaudit.cluster.fleet import Fleet
from splitaudit.reports.receipt_files import RECEIPT_FILE
from splitaudit.reports.record import Visit
from splitaudit.requests import transitions
from splitaudit_common.documents import Digest, Document, added, parse
from splitaudit_common.errors import InputError, IntegrityError
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.evidence.requests import Keyed, any_suffix, keyed_id
from splitaudit_common.evidence.version import ErasureRequest, Registry
from splitaudit_common.files import write_atomically
from splitaudit_common.identity.signing import Envelope

FOLDER = "erasures"
LIST_FILE, CONTENTS_FILE = "records.json", "contents.json"
SECRET_FILE = "_secret"  # Requests' keys follow from it, and so does the salt of a list outside a request.


def request_for(registry: Registry, forget: Forget) -> tuple[str, ErasureRequest] | None:
    """Returns the oldest open request for just this data, with its name."""
    return next(
        ((name, each) for name, each in registry.open_erasures.items() if each.forget == forget), None
    )


def amend(fleet: Fleet, name: str, **changes: object) -> None:
    """Changes fields of one open request in the registry."""
    fleet.change_registry(lambda registry: transitions.amend(registry, {name: changes}))


class RecordList(Document):
    """A request's record ids. They may identify people, so the server gets only their digest."""

    format: Literal[1]
    ids: tuple[str, ...]
    found: tuple[int, ...]  # The positions of the ids that some edge has turned out to hold.
    salt: str = added("")

    @property
    def salted(self) -> tuple[str, ...]:
        """Returns the list as edges get it, and as its digest is taken."""
        return (*self.ids, self.salt) if self.salt else self.ids

    @property
    def unknown(self) -> list[str]:
        found = set(self.found)
        return [repr(each) for position, each in enumerate(self.ids) if position not in found]


class RequestSamples(Document):
    """The samples that a request names, as digests under its own key."""

    format: Literal[1]
    key: Digest
    named: dict[int, tuple[Keyed, ...]] = Field(default_factory=dict)  # By position in the list of ids.
    holders: dict[int, str] = Field(default_factory=dict)  # The first edge that had each of those ids.
    others: tuple[Keyed, ...] = ()  # Samples that no id names, such as all those of an edge.
    ambiguous: dict[int, str] = Field(default_factory=dict)  # An edge that has another sample under that id.
    doubtful: tuple[Keyed, ...] = added(())  # Samples that may be other people's, and are not deleted.
    released: tuple[Keyed, ...] = added(())  # Samples that the operator has said to be other people's.
    unplaced: dict[str, tuple[int, ...]] = added({})  # By edge, as in Located.
    ids: tuple[Keyed, ...] = added(())  # Once the request is closed, its ids are kept only in this form.

    @property
    def every(self) -> tuple[str, ...]:
        return tuple(sorted({*self.others, *(one for each in self.named.values() for one in each)}))

    @property
    def records(self) -> int:
        """Counts the records that have been found. Two spellings of one id, or two copies, are one record."""
        return len({frozenset(samples) or position for position, samples in self.named.items()})


def new_request_samples() -> RequestSamples:
    return RequestSamples(format=1, key=secrets.token_hex(32))


class _Visits(Document):
    format: Literal[1]
    visits: tuple[Visit, ...]


class RequestFolder:
    """The files of one request: its ids, its samples, the evidence so far, and its receipt."""

    def __init__(self, fleet: Fleet, name: str) -> None:
        self.path = fleet.folder / FOLDER / name
        self.receipt, self._list = self.path / RECEIPT_FILE, self.path / LIST_FILE
        self._contents, self._visits = self.path / CONTENTS_FILE, self.path / "visits.json"

    @property
    def has_list(self) -> bool:
        return self._list.exists()

    def listed(self) -> RecordList:
        if not self.has_list:
            raise InputError(f"{self._list} is missing. Copy its folder from where the request was opened.")
        return parse(RecordList, self._list.read_bytes(), self._list, IntegrityError)

    def keep_list(self, listed: RecordList) -> None:
        write_atomically(self._list, listed.to_json(), 0o600)

    def delete_list(self) -> None:
        self._list.unlink(missing_ok=True)

    @property
    def has_contents(self) -> bool:
        return self._contents.exists()

    def contents(self) -> RequestSamples:
        if not self._contents.exists():
            raise InputError(
                f"{self._contents} is missing. Copy its folder from where the request was opened."
            )
        return parse(RequestSamples, self._contents.read_bytes(), self._contents, IntegrityError)

    def keep_contents(self, contents: RequestSamples) -> None:
        write_atomically(self._contents, contents.to_json(), 0o600)

    def visits(self) -> tuple[Visit, ...]:
        """Returns the visits at which some edges confirmed while others were away, oldest first."""
        path = self._visits
        return parse(_Visits, path.read_bytes(), path, IntegrityError).visits if path.exists() else ()

    def keep_visits(self, visits: tuple[Visit, ...]) -> None:
        write_atomically(self._visits, _Visits(format=1, visits=visits).to_json())

    def verifications(self) -> list[Envelope]:
        """Returns the signed records of the verifications that were made for it, oldest first."""
        files = sorted(self.path.glob("verification-*.json"))
        return [parse(Envelope, file.read_bytes(), file, IntegrityError) for file in files]

    def file(self, verification: Envelope) -> None:
        last = max(self.path.glob("verification-*.json"), default=None)
        number = int(last.stem.split("-")[1]) + 1 if last else 1
        name = f"verification-{number:04}-{verification.digest()[:8]}.json"
        write_atomically(self.path / name, verification.to_json())


@dataclass(frozen=True)
class Request:
    """A request's entry in the registry, together with what its folder holds."""

    name: str
    filed: ErasureRequest
    listed: RecordList | None = None
    contents: RequestSamples | None = None

    @classmethod
    def read(cls, fleet: Fleet, name: str, filed: ErasureRequest) -> "Request":
        folder = RequestFolder(fleet, name)
        is_open = filed.state == "open"
        listed = folder.listed() if filed.forget.records and (is_open or folder.has_list) else None
        if listed and Forget.of_records(listed.salted) != filed.forget:
            raise IntegrityError(
                f"the list in {folder.path} is not the one that request {name} was opened with"
            )
        has_contents = filed.contents is not None or (filed.forget.records and not (is_open or listed))
        contents = folder.contents() if has_contents else None
        if contents and len(contents.every) < (filed.contents or 0):
            raise IntegrityError(
                f"{folder.path} is out of date. Copy it from the coordinator that last had it."
            )
        return cls(name, filed, listed, contents)

    def write(self, fleet: Fleet) -> None:
        folder = RequestFolder(fleet, self.name)
        if self.contents:
            folder.keep_contents(self.contents)
        if self.listed:
            folder.keep_list(self.listed)

    @cached_property
    def samples(self) -> tuple[str, ...]:
        return self.contents.every if self.contents else ()

    @cached_property
    def keyed_ids(self) -> tuple[str, ...]:
        """Returns the digests of the ids that the request lists, for as long as it has that list."""
        return tuple(sorted({keyed_id(self.key, each) for each in self.listed.ids})) if self.listed else ()

    @property
    def keyed_names(self) -> tuple[str, ...]:
        """Returns digests by which an edge finds the records' ids, also under another suffix."""
        if not (self.contents and self.listed):
            return self.contents.ids if self.contents else ()
        stems = (keyed_id(self.contents.key, any_suffix(each)) for each in self.listed.ids)
        return tuple(sorted({*(keyed_id(self.contents.key, each) for each in self.listed.ids), *stems}))

    @property
    def key(self) -> str:
        """Returns the key that goes with its receipt. A class is known by its name, and needs none."""
        return self.contents.key if self.contents and not self.filed.forget.classes else ""

    @property
    def ambiguity(self) -> str:
        """Returns a message if an id names different samples on two edges, and else an empty string."""
        if not (self.listed and self.contents and self.contents.ambiguous):
            return ""
        position, other = next(iter(self.contents.ambiguous.items()))
        name, first = self.listed.ids[position], self.contents.holders[position]
        more = len(self.contents.ambiguous) - 1
        return (
            f"{name!r} names different samples on {first} and on "
            f"{other}{f', as do {more} more ids' if more else ''}. "
            f"Put the edge in front, as in {first}:{name}"
        )


def read_open_requests(fleet: Fleet, names: Collection[str] | None = None) -> list[Request]:
    """Reads every open request, or only those among `names`, in the order in which they were filed."""
    return [
        Request.read(fleet, name, filed)
        for name, filed in fleet.registry().open_erasures.items()
        if names is None or name in names
    ]

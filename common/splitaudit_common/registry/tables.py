"""Stores a registry in SQLite, and reads it by key, so that a long history slows nothing down.

Each version and each request is one entry, and the site's other facts are one more. Whenever an entry is
written it gets the next generation, so a copy catches up by taking the entries after its own head.
"""

import hashlib
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, NamedTuple

from splitaudit_common.database import Database
from splitaudit_common.documents import D, Document, parse
from splitaudit_common.errors import InputError, IntegrityError, listing, short
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.evidence.version import (
    Claim,
    ErasureRequest,
    Export,
    Registered,
    RegistrySnapshot,
    SiteFacts,
    Version,
)

REGISTRY_FILE = "registry.db"
PAGE_ENTRIES = 200
SCHEMA = """
CREATE TABLE registry (
    position INTEGER PRIMARY KEY,
    generation INTEGER NOT NULL UNIQUE,
    kind TEXT NOT NULL,
    key TEXT NOT NULL,
    state TEXT NOT NULL,
    summary TEXT NOT NULL,
    body TEXT NOT NULL,
    UNIQUE (kind, key)
);
CREATE INDEX registry_by_state ON registry (kind, state);
CREATE INDEX registry_in_any_case ON registry (kind, key COLLATE NOCASE);
CREATE TABLE registry_heads (generation INTEGER PRIMARY KEY, id TEXT NOT NULL);
"""


class Entry(NamedTuple):
    """One row of the table `registry`."""

    position: int  # Entries are listed in the order in which they were first written.
    generation: int
    kind: str
    key: str
    state: str
    summary: str  # This holds what is read of many entries at once, so that their bodies need not be.
    body: str


class Head(NamedTuple):
    """Names one moment of a registry.

    The id is random, so that a server which was put back and has moved on cannot pass for the one that a copy
    has followed.
    """

    generation: int
    id: str


class Reading(Document):
    """Asks the server for the entries after the generation `after`, for a copy that stands at `head`."""

    head: Head | None
    after: int


class Page(Document):
    """Answers a Reading. Only the last page has a `head`."""

    entries: tuple[Entry, ...] = ()
    head: Head | None = None
    diverged: bool = False  # The server never had the copy's head, so it has been restored.


class RequestSummary(Document):
    """Holds the few facts of a request that are needed for all requests at once."""

    state: str
    forget: Forget
    contents: int | None
    version: str
    lifted: str
    lacks_remains: bool  # It is closed, and the registry has yet to note what its receipt says.
    stamp: str  # This changes whenever the request does.


@dataclass(frozen=True)
class Changes:
    """The entries that a transition adds or replaces. No entry is ever removed."""

    site: SiteFacts | None = None
    versions: Mapping[str, Registered] = field(default_factory=dict)
    erasures: Mapping[str, ErasureRequest] = field(default_factory=dict)


class _Entries(Mapping[str, D], Generic[D]):
    """The entries of one kind, oldest first. Each is read only when it is asked for."""

    def __init__(self, database: Database, kind: str, document: type[D]) -> None:
        self._database, self._kind, self._document = database, kind, document

    def _select(self, columns: str, condition: str = "1", *values: object) -> list[tuple[str, ...]]:
        statement = f"SELECT {columns} FROM registry WHERE kind = ? AND {condition} ORDER BY position"
        return self._database.run(statement, self._kind, *values)

    def where(self, condition: str, *values: object) -> dict[str, D]:
        rows = self._select("key, body", condition, *values)
        return {key: parse(self._document, body, "the registry", IntegrityError) for key, body in rows}

    def keys_where(self, condition: str, *values: object) -> list[str]:
        return [key for (key,) in self._select("key", condition, *values)]

    def __getitem__(self, key: str) -> D:
        return self.where("key = ?", key)[key]

    def __contains__(self, key: object) -> bool:
        return bool(self.keys_where("key = ?", key))

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys_where("1"))

    def __len__(self) -> int:
        return len(self.keys_where("1"))


class Registry:
    """Reads and writes the registry in a database. What it returns is as of the moment of each call."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.versions = _Entries(database, "version", Registered)
        self.erasures = _Entries(database, "request", ErasureRequest)
        self._site = _Entries(database, "site", SiteFacts)

    @classmethod
    def open(cls, path: Path | None) -> "Registry":
        return cls(Database(path, SCHEMA))

    def close(self) -> None:
        self.database.close()

    @property
    def site(self) -> SiteFacts:
        return self._site.get("") or SiteFacts()

    # Versions

    @property
    def kept_versions(self) -> dict[str, Registered]:
        """Returns the versions that are not retired."""
        return self.versions.where("state = 'kept'")

    @property
    def kept_or_marked_versions(self) -> dict[str, Registered]:
        """Returns the kept versions, and the retired ones that are marked free of some request's data."""
        return self.versions.where("state IN ('kept', 'marked')")

    def _versions_in(self, *states: str) -> list[Version]:
        statement = "SELECT summary FROM registry WHERE kind = 'version' AND state = ?"
        summaries = (summary for state in states for summary in self.database.column(statement, state))
        return [parse(Version, summary, "the registry", IntegrityError) for summary in summaries]

    @property
    def retired_names(self) -> list[str]:
        return self.versions.keys_where("state != 'kept'")

    @property
    def states(self) -> set[str]:
        """Returns the states that nodes must keep, which are those of the versions that are not retired."""
        return {state for version in self._versions_in("kept") for state in version.states}

    @property
    def retired_states(self) -> set[str]:
        """Returns the states that only retired versions use."""
        retired = self._versions_in("marked", "retired")
        return {state for version in retired for state in version.states} - self.states

    def is_retired(self, version: Version) -> bool:
        return bool(self.versions.keys_where("key = ? AND state != 'kept'", version.digest()))

    def versions_free_of(self, request: str) -> set[str]:
        return {key for key, known in self.kept_or_marked_versions.items() if request in known.without}

    def is_settled(self, version: str) -> bool:
        """Returns whether the version answered a closed request.

        Its claim then cannot be verified again, since the data is out of reach and the before-version is
        gone.
        """
        return bool(self.erasures.keys_where("state = 'closed' AND instr(summary, ?)", version))

    def claims_of(self, claim: Claim | None) -> Iterator[Claim]:
        """Yields this claim, and then the earlier claims that it rests on."""
        seen = set()
        while claim and claim.before not in seen:
            yield claim
            seen.add(claim.before)
            claim = self.versions[claim.before].claim

    def lineage(self, version: str) -> list[str]:
        """Returns this version and its ancestors, newest first, as far as their recipes lead."""
        lineage = [version]
        while True:
            known = self.versions.get(lineage[-1])
            parent = known.recipe.parent if known and known.recipe else ""
            if not parent or parent in lineage:
                return lineage
            lineage.append(parent)

    # Requests

    @property
    def open_erasures(self) -> dict[str, ErasureRequest]:
        return self.erasures.where("state = 'open'")

    @property
    def summaries(self) -> dict[str, RequestSummary]:
        """Returns a summary of every request, oldest first."""
        rows = self.database.run("SELECT key, summary FROM registry WHERE kind = 'request' ORDER BY position")
        return {name: parse(RequestSummary, row, "the registry", IntegrityError) for name, row in rows}

    @property
    def on_legal_hold(self) -> tuple[str, ...]:
        ever_held = self.erasures.where("instr(body, 'legal_holds')")
        return tuple(name for name, request in ever_held.items() if request.casework.legal_hold)

    @property
    def closed_names(self) -> list[str]:
        return self.erasures.keys_where("state = 'closed'")

    @property
    def erased_data(self) -> list[Forget]:
        """Returns the data of every request that was not cancelled."""
        return [summary.forget for summary in self.summaries.values() if summary.state != "cancelled"]

    def closed_but_known_to(self, versions: Sequence[str]) -> tuple[str, ...]:
        """Returns the closed requests whose data some of these versions may know."""
        marks = [set(known.without) if known else set() for known in map(self.versions.get, versions)]
        return tuple(name for name in self.closed_names if not all(name in free_of for free_of in marks))

    def closed_but_known_to_export(self, export: Export) -> tuple[str, ...]:
        by_ranges = self.erasures.keys_where("state = 'closed' AND instr(body, ?)", export.id)
        return tuple(dict.fromkeys((*self.closed_but_known_to([export.version]), *by_ranges)))

    def open_and_known_to(self, version: str, export: Export | None = None) -> tuple[str, ...]:
        """Returns the open requests whose data this version, or this export of it, may know."""
        known, is_calibrated = self.versions.get(version), bool(export and export.calibrated)
        free_of = known.without if known and not is_calibrated else ()
        return tuple(name for name in self.open_erasures if name not in free_of)

    def request_in_any_case(self, name: str) -> str | None:
        """Returns the name of the request that is called `name`, in capitals or not."""
        names = self.erasures.keys_where("key = ? COLLATE NOCASE", name)
        return name if name in names else next(iter(names), None)

    def named_request(self, name: str) -> ErasureRequest:
        if name not in self.erasures:
            known = f"The site has {listing([*self.erasures])}." if self.erasures else "None was opened."
            raise InputError(f"there is no erasure request {name!r:.80}. {known}")
        return self.erasures[name]

    def open_request(self, name: str) -> ErasureRequest:
        """Returns the request of this name, which must be open."""
        request = self.named_request(name)
        if request.state != "open":
            raise InputError(f"erasure request {name} is {request.state}")
        return request

    def has_request(self, name: str, state: str) -> bool:
        """Returns whether the registry has a request of this name in this state.

        If a restored site was given the request's receipt, the request must also be for the data that the
        receipt names.
        """
        known, restored = self.erasures.get(name), self.site.restored
        receipted = restored.receipted if restored else {}
        return known is not None and (known.state, known.forget) == (state, receipted.get(name, known.forget))

    @property
    def barred(self) -> list[str]:
        """Returns the requests that a restored site must close before it serves."""
        restored = self.site.restored
        names = [name for name in restored.barred if name not in restored.waived] if restored else []
        return [name for name in names if not self.has_request(name, "closed")]

    # Writing

    @property
    def head(self) -> Head | None:
        rows = self.database.run("SELECT generation, id FROM registry_heads ORDER BY generation DESC LIMIT 1")
        return Head(*rows[0]) if rows else None

    @property
    def generation(self) -> int:
        return head.generation if (head := self.head) else 0

    def _note_head(self, head: Head) -> None:
        self.database.run("INSERT OR REPLACE INTO registry_heads VALUES (?, ?)", *head)

    def write(self, changes: Changes, after: int = 0) -> None:
        """Stores the entries that differ from what is there. Their generations come `after` that number."""
        with self.database.transaction():
            generation = start = max(self.generation, after)
            for kind, key, state, summary, body in _columns_of(changes):
                self.database.run(_UPSERT, generation + 1, kind, key, state, summary, body)
                generation += self.database.value("SELECT changes()")
            if generation > start:
                self._note_head(Head(generation, secrets.token_hex(16)))

    # Copying

    def page(self, reading: Reading) -> Page:
        with self.database.transaction():
            had_head = "SELECT 1 FROM registry_heads WHERE generation = ? AND id = ?"
            if reading.head and not self.database.run(had_head, *reading.head):
                return Page(diverged=True)
            changed = "SELECT * FROM registry WHERE generation > ? ORDER BY generation LIMIT ?"
            entries = self.database.run(changed, reading.after, PAGE_ENTRIES)
            return Page(entries=tuple(entries), head=self.head if len(entries) < PAGE_ENTRIES else None)

    def take(self, entries: Sequence[Entry], head: Head, whole: bool = False) -> None:
        """Brings a copy up to date with the server's entries. With `whole`, they replace all that it has."""
        with self.database.transaction():
            self.database.run("DELETE FROM registry_heads")
            if whole:
                self.database.run("DELETE FROM registry")
            for entry in entries:
                self.database.run("INSERT OR REPLACE INTO registry VALUES (?, ?, ?, ?, ?, ?, ?)", *entry)
            self._note_head(head)

    def snapshot(self) -> RegistrySnapshot:
        with self.database.transaction():
            versions, erasures = self.versions.where("1"), self.erasures.where("1")
            return RegistrySnapshot(
                **dict(self.site), format=1, generation=self.generation, versions=versions, erasures=erasures
            )

    def fill(self, snapshot: RegistrySnapshot) -> None:
        """Gives an empty registry the content of a snapshot."""
        for name, known in snapshot.versions.items():
            if known.version.digest() != name:
                raise IntegrityError(f"the registry is damaged: version {short(name)} is misnamed")
        if not set(snapshot.tags.values()) <= set(snapshot.versions):
            raise IntegrityError("the registry is damaged: a tag names a version that is not registered")
        site = SiteFacts(**{name: getattr(snapshot, name) for name in SiteFacts.model_fields})
        self.write(Changes(site, snapshot.versions, snapshot.erasures), after=snapshot.generation)


_UPSERT = """
INSERT INTO registry (generation, kind, key, state, summary, body) VALUES (?, ?, ?, ?, ?, ?)
ON CONFLICT (kind, key) DO UPDATE SET
    generation = excluded.generation, state = excluded.state, summary = excluded.summary, body = excluded.body
WHERE body != excluded.body
"""


def _columns_of(changes: Changes) -> Iterator[tuple[str, str, str, str, str]]:
    """Yields the kind, key, state, summary and body of each entry."""
    if changes.site:
        yield "site", "", "", "", changes.site.model_dump_json()
    for name, known in changes.versions.items():
        state = "kept" if not known.retired else "marked" if known.without else "retired"
        yield "version", name, state, known.version.model_dump_json(), known.model_dump_json()
    for name, request in changes.erasures.items():
        body = request.model_dump_json()
        summary = RequestSummary(
            state=request.state,
            forget=request.forget,
            contents=request.contents,
            version=request.version,
            lifted=request.lifted,
            lacks_remains=request.state == "closed" and request.remains is None,
            stamp=hashlib.sha256(body.encode()).hexdigest(),
        )
        yield "request", name, request.state, summary.model_dump_json(), body

"""The coordinator's row for each erasure request: its stage, its record ids, and the samples that they name.

The ids may identify people, so the server never gets them, and they are deleted when the request ends.
"""

import secrets
from collections.abc import Iterable
from typing import Literal, get_args

from pydantic import Field

from splitaudit.store.documents import DocumentColumn
from splitaudit_common.database import Database
from splitaudit_common.documents import Digest, Document, added
from splitaudit_common.evidence.requests import Keyed, Sealed, all_that_is_told, any_suffix, keyed_id
from splitaudit_common.searches import search_in

# Each stage names the last thing that was done. In "confirming", only nodes that were away have yet to sign.
Stage = Literal[
    "queued",
    "filed",
    "excluded",
    "retrained",
    "verified",
    "rolled-out",
    "retired",
    "purged",
    "confirming",
    "cancelled",
    "closed",
]
SCHEMA = """
CREATE TABLE requests (
    key TEXT PRIMARY KEY,
    stage TEXT NOT NULL DEFAULT 'queued',
    queued TEXT,
    ids TEXT,
    samples TEXT,
    visits TEXT
);
CREATE INDEX requests_queued ON requests (key COLLATE NOCASE) WHERE queued IS NOT NULL;
CREATE INDEX requests_by_stage ON requests (stage);
"""


class RecordList(Document):
    """A request's record ids. The server gets only their digest."""

    format: Literal[1]
    ids: tuple[str, ...]
    found: tuple[int, ...]  # The positions of the ids that some edge has turned out to hold.
    salt: str = added("")
    heading: str = added("")  # The ids stood under this, but no edge that was asked has such a column.

    @property
    def salted(self) -> tuple[str, ...]:
        """Returns the list as edges get it, and as its digest is taken."""
        return (*self.ids, self.salt) if self.salt else self.ids

    def keyed_names(self, key: str) -> tuple[str, ...]:
        """Returns digests by which an edge finds the records' ids, also under another suffix."""
        return tuple(
            sorted(
                {
                    keyed_id(key, name)
                    for each in self.ids
                    if not search_in(each)
                    for name in (each, any_suffix(each))
                }
            )
        )

    @property
    def unknown(self) -> list[str]:
        found = set(self.found)
        return [each for position, each in enumerate(self.ids) if position not in found]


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
    subjects: tuple[Keyed, ...] = added(())
    signatures: tuple[Sealed, ...] = added(())  # The edges look for copies and look-alikes of these pictures.
    searches: tuple[int, ...] = added(())  # At these positions, an id names any number of records.
    recognised: dict[str, tuple[Keyed, ...]] = added(
        {}
    )  # By edge: what it last found by subject or likeness.

    @property
    def samples(self) -> tuple[str, ...]:
        return tuple(sorted({*self.others, *(one for each in self.named.values() for one in each)}))

    @property
    def every(self) -> set[str]:
        """Returns the digests of all that the edges are told to look for."""
        return all_that_is_told(self.samples, self.subjects, self.signatures)

    @property
    def records(self) -> int:
        """Counts the records that have been found. Two spellings of one id, or two copies, are one record."""
        searched = {sample for position in self.searches for sample in self.named.get(position, ())}
        listed = {
            position: samples for position, samples in self.named.items() if position not in self.searches
        }
        return len(searched) + len({frozenset(samples) or position for position, samples in listed.items()})


def new_request_samples() -> RequestSamples:
    return RequestSamples(format=1, key=secrets.token_hex(32))


class RequestTable:
    """Reads and writes the requests' rows."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.queued = DocumentColumn(database, "requests", "queued")  # A request as given, until it is filed.
        self.visits = DocumentColumn(database, "requests", "visits")  # What the nodes have confirmed so far.
        self._ids = DocumentColumn(database, "requests", "ids")
        self._samples = DocumentColumn(database, "requests", "samples")

    def ids(self, name: str) -> RecordList | None:
        return self._ids.get(RecordList, name)

    def samples(self, name: str) -> RequestSamples | None:
        return self._samples.get(RequestSamples, name)

    def keep(self, name: str, ids: RecordList | None, samples: RequestSamples | None) -> None:
        with self._database.transaction():
            if ids:
                self._ids.put(name, ids)
            if samples:
                self._samples.put(name, samples)

    def adopt(self, name: str, ids: RecordList | None, samples: RequestSamples | None) -> None:
        """Takes another coordinator's knowledge of a request, unless this one knows as much."""
        with self._database.transaction():
            own = self.samples(name)
            if own is None or (samples and samples.key == own.key and len(samples.every) > len(own.every)):
                self.keep(name, ids, samples)
            if (stage := self.stage(name)) in ("closed", "cancelled"):
                self.follow(name, stage)

    def stage(self, name: str) -> Stage:
        stage: Stage | None = self._database.value("SELECT stage FROM requests WHERE key = ?", name)
        return stage or "queued"

    def at_stage(self, stage: Stage) -> list[str]:
        return self._database.column("SELECT key FROM requests WHERE stage = ? ORDER BY rowid", stage)

    def set_stage(self, name: str, stage: Stage) -> None:
        upsert = "INSERT INTO requests (key, stage) VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET stage = ?2"
        self._database.run(upsert, name, stage)

    def advance(self, names: Iterable[str], stage: Stage) -> None:
        """Moves requests on to a stage. When a run is repeated, one that is further on stays there."""
        order = get_args(Stage)
        with self._database.transaction():
            for name in names:
                if order.index(self.stage(name)) < order.index(stage):
                    self.set_stage(name, stage)

    def follow(self, name: str, state: str) -> None:
        """Sets a request's stage by its state in the registry, and forgets its ids if it has ended."""
        if state == "open":
            if self.stage(name) in ("queued", "cancelled", "closed"):
                self.set_stage(name, "filed")
            return
        self.set_stage(name, "closed" if state == "closed" else "cancelled")
        if state == "closed" and (listed := self.ids(name)):
            samples = self.samples(name) or new_request_samples()
            self._samples.put(name, samples.replacing(ids=listed.keyed_names(samples.key)))
        self._database.run("UPDATE requests SET ids = NULL, visits = NULL WHERE key = ?", name)

    def rename(self, name: str, other: str) -> None:
        self._database.run("UPDATE OR IGNORE requests SET key = ? WHERE key = ?", other, name)

    def unqueue(self, name: str) -> None:
        """Takes a request out of the queue. If it was never filed, nothing of it is left."""
        with self._database.transaction():
            self._database.run(
                "DELETE FROM requests WHERE key = ? AND stage = 'queued' AND samples IS NULL", name
            )
            self._database.run("UPDATE requests SET queued = NULL WHERE key = ?", name)

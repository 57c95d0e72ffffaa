"""Keeps the append-only, hash-chained log of the states that a node kept and served."""

import itertools
import os
import re
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from splitaudit_common.config import Side
from splitaudit_common.documents import Digest, Document, now, parse
from splitaudit_common.errors import IntegrityError
from splitaudit_common.evidence.answers import Entry as Entry, Event as Event, Fact
from splitaudit_common.files import sync_folder, write_atomically

GENESIS = "0" * 64


class _Line(Document):
    """Holds one line of the log.

    The digest stands beside its entry, so that damage to the last line shows.
    """

    entry: Entry
    sha256: Digest


def follow_chain(entries: Sequence[Entry], index: int, head: str, what: object) -> str:
    """Checks that `entries` carry on from a log of that length and head, and returns the new head."""
    for number, entry in enumerate(entries, index):
        if (entry.index, entry.previous) != (number, head):
            raise IntegrityError(f"{what} was rewritten: entry {number} does not follow those before it")
        try:
            head = entry.digest()
        except ValueError as error:  # It has a number that canonical JSON cannot hold.
            raise IntegrityError(f"{what} was rewritten: entry {number} has no valid hash") from error
    return head


def _has_digest(entry: Entry, digest: str) -> bool:
    try:
        return entry.digest() == digest
    except ValueError:  # It has a number that canonical JSON cannot hold.
        return False


class ProvenanceLog:
    """Holds a node's log in memory, and syncs it to its file at each entry."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        *lines, torn = (path.read_bytes() if path.exists() else b"").split(b"\n")
        self._entries = [self._read(line, number) for number, line in enumerate(lines)]
        self._head = follow_chain(self._entries, 0, GENESIS, path)
        # A last line without its newline was never acknowledged; the next append writes over it.
        if re.search(rb'"sha256":"\w{64}"}[^\0]$', torn, re.DOTALL):
            raise IntegrityError(f"entry {len(lines)} of {path} is damaged: it has lost the end of its line")
        self._content = bytearray(b"".join(line + b"\n" for line in lines))
        self._by_state: dict[str, dict[object, Entry]] = {}
        for entry in self._entries:
            self._index(entry)

    def _index(self, entry: Entry) -> None:
        """Indexes an entry by its state. A repeat of the same way of making a state is left out."""
        if entry.event in ("derive", "snapshot", "import"):
            self._by_state.setdefault(entry.state, {}).setdefault(
                (entry.event, entry.parent, entry.fact), entry
            )

    def _read(self, raw: bytes, number: int) -> Entry:
        line = parse(_Line, raw, f"entry {number} of {self._path}", IntegrityError)
        if not _has_digest(line.entry, line.sha256):
            raise IntegrityError(f"entry {number} of {self._path} does not match its hash")
        return line.entry

    def append(self, event: Event, **fields: Any) -> None:
        with self._lock:
            index = len(self._entries)
            entry = Entry(format=1, index=index, previous=self._head, time=now(), event=event, **fields)
            line = _Line(entry=entry, sha256=entry.digest())
            raw = line.to_json() + b"\n"
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                file.truncate(len(self._content))
                file.write(raw)
                file.flush()
                os.fsync(file.fileno())
            sync_folder(self._path.parent)
            self._entries.append(entry)
            self._index(entry)
            self._head = line.sha256
            self._content += raw

    def damage(self) -> str | None:
        """Says where the file differs from what this process read and wrote, or returns None."""
        with self._lock:
            on_disk = self._path.read_bytes() if self._path.exists() else b""
            if on_disk.startswith(self._content):
                return None
            lines = itertools.zip_longest(on_disk.split(b"\n"), self._content.split(b"\n"))
            entry = next((number for number, (one, other) in enumerate(lines) if one != other), 0)
            return f"entry {entry} of {self._path} is damaged"

    def mend(self) -> None:
        with self._lock:
            write_atomically(self._path, bytes(self._content))

    def content(self) -> bytes:
        with self._lock:
            return bytes(self._content)

    def position(self) -> tuple[int, str]:
        with self._lock:
            return len(self._entries), self._head

    def entries(self, start: int = 0) -> list[Entry]:
        with self._lock:
            return self._entries[start:]

    def has(self, state: str, fact: Fact) -> bool:
        with self._lock:
            return any(entry.fact == fact for entry in self._by_state.get(state, {}).values())

    def leading_to(self, states: Sequence[str], side: Side) -> tuple[Entry, ...]:
        """Returns the entries that made these states, and all that this log has of their ancestors."""
        lineage: list[Entry] = []
        seen, waiting = set(states), set(states)
        with self._lock:
            while waiting:
                making = [e for e in self._by_state.get(waiting.pop(), {}).values() if e.parent != e.state]
                lineage += making
                new = {state for entry in making for state in entry.inputs(side)[side]} - seen
                seen |= new
                waiting |= new
        return tuple(sorted(lineage, key=lambda entry: entry.index))

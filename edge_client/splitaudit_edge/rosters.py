"""A roster lists the samples that one step of a lineage read, so that the step can be taken again."""

import functools
import hashlib
from pathlib import Path

import numpy as np

from splitaudit_common.errors import IntegrityError
from splitaudit_common.files import write_atomically
from splitaudit_edge.contents import HASH
from splitaudit_edge.data.source import Array

FORMAT = b"splitaudit roster 1\n"
# A redacted roster keeps its name, so this heading is followed by the hash of what the file now holds.
REDACTED = b"splitaudit redacted roster 1\n"
# `key` is a DecodedSplit's. `erased` marks what the step was to unlearn.
ROW = np.dtype([("hash", HASH), ("label", "<i4"), ("key", "<u8"), ("erased", "?")])
NO_KEY = np.uint64(2**64 - 1)


def name_of(roster: Array) -> str:
    return hashlib.sha256(FORMAT + roster.tobytes()).hexdigest()


@functools.lru_cache(maxsize=16)
def _read(path: Path) -> Array:
    content, digest = path.read_bytes(), path.stem
    if content.startswith(REDACTED):
        stated, _, content = content.removeprefix(REDACTED).partition(b"\n")
        digest = stated.decode(errors="replace")
    if hashlib.sha256(content).hexdigest() != digest:
        raise IntegrityError(f"{path} is damaged: it does not match its hash. Put it back, or delete it.")
    return np.frombuffer(content.removeprefix(FORMAT), ROW)


class Rosters:
    """Stores rosters in one folder, each under the hash that it had when it was taken."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.bin"

    def get(self, name: str) -> Array | None:
        return _read(self._path(name)) if self._path(name).exists() else None

    def put(self, roster: Array) -> None:
        path = self._path(name_of(roster))
        if not path.exists():
            write_atomically(path, FORMAT + roster.tobytes(), 0o600)

    def redact(self, name: str, erased: Array) -> None:
        """Blanks the keys of the `erased` rows, from which their ids could be guessed."""
        roster = _read(self._path(name)).copy()
        if (erased & (roster["key"] != NO_KEY)).any():
            roster["key"][erased] = NO_KEY
            content = REDACTED + f"{name_of(roster)}\n".encode() + FORMAT + roster.tobytes()
            write_atomically(self._path(name), content, 0o600)
            _read.cache_clear()

    def drop(self, name: str) -> None:
        self._path(name).unlink()

    def names(self) -> list[str]:
        return sorted(path.stem for path in self._folder.glob("*.bin"))

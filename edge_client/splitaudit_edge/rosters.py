"""A roster lists the samples that one step of a lineage read, so that the step can be taken again."""

import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from splitaudit_common.errors import IntegrityError
from splitaudit_common.files import write_atomically
from splitaudit_edge.contents import HASH
from splitaudit_edge.data.source import Array

FORMAT = b"splitaudit roster 1\n"
# `key` is a DecodedSplit's. `erased` marks what the step was to unlearn.
ROW = np.dtype([("hash", HASH), ("label", "<i4"), ("key", "<u8"), ("erased", "?")])


def name_of(roster: Array) -> str:
    return hashlib.sha256(FORMAT + roster.tobytes()).hexdigest()


@functools.lru_cache(maxsize=16)
def _read(path: Path) -> Array:
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != path.stem:
        raise IntegrityError(f"{path} is damaged: it does not match its hash. Put it back, or delete it.")
    return np.frombuffer(content.removeprefix(FORMAT), ROW)


class Rosters:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.bin"

    def get(self, name: str) -> Array | None:
        return _read(self._path(name)) if self._path(name).exists() else None

    def put(self, roster: Array) -> None:
        if not (path := self._path(name_of(roster))).exists():
            write_atomically(path, FORMAT + roster.tobytes(), 0o600)

    def drop(self, name: str) -> None:
        self._path(name).unlink()

    def __iter__(self) -> Iterator[tuple[str, Array]]:
        return ((path.stem, _read(path)) for path in sorted(self._folder.glob("*.bin")))

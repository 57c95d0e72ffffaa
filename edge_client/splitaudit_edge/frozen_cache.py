"""Caches a frozen part's output for each sample. It is personal data, like the decoded samples."""

import os
import shutil
import threading
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from splitaudit_common.documents import Document, digest_of, parse
from splitaudit_common.errors import InputError, IntegrityError, NodeError
from splitaudit_common.evidence.questions import Pair
from splitaudit_common.files import write_atomically
from splitaudit_common.states.tensors import AnyTensor, dtype_name, raw_bytes
from splitaudit_edge.contents import HASH, among, places_in
from splitaudit_edge.data.source import Array

_START = HASH.itemsize + 4  # A row's values start here, after the sample's hash and their CRC-32.


class _Header(Document):
    format: Literal[1]
    source: Pair  # These are the last states that the cache was used with.
    tensors: tuple[tuple[str, tuple[int, ...]], ...]  # Each has a type, and a shape for one sample.


class FrozenCache:
    """Stores one frozen part's outputs in rows of one size, which are only ever added or zeroed."""

    def __init__(self, folder: Path) -> None:
        self._path, self._lock = folder / "rows.bin", threading.Lock()
        self.header = parse(_Header, (folder / "header.json").read_bytes(), folder, IntegrityError)
        fields = [(str(index), kind, shape) for index, (kind, shape) in enumerate(self.header.tensors)]
        self._row = np.dtype([("hash", HASH), ("crc", "<u4"), *fields])
        self._path.touch(0o600)
        size, count = self._row.itemsize, self._path.stat().st_size // self._row.itemsize
        with self._path.open("r+b", buffering=0) as file:
            file.truncate(count * size)
            starts = [os.pread(file.fileno(), _START, index * size) for index in range(count)]
        self._hashes = bytearray().join(start[: HASH.itemsize] for start in starts)
        self._crcs = bytearray().join(start[HASH.itemsize :] for start in starts)

    @property
    def hashes(self) -> Array:
        return np.frombuffer(bytes(self._hashes), HASH)

    def check_room(self, samples: int) -> None:
        needed, free = samples * self._row.itemsize, shutil.disk_usage(self._path).free
        if needed > free:
            raise NodeError(
                f"the frozen part's output needs {needed >> 20} MiB, and {free >> 20} are free. "
                "Freeze a later layer."
            )

    def add(self, content: bytes, outputs: Sequence[AnyTensor]) -> None:
        if [tuple(output.shape) for output in outputs] != [(1, *shape) for _, shape in self.header.tensors]:
            raise InputError(
                "the output of the frozen part has no row for each sample. Freeze another layer."
            )
        values = b"".join(map(raw_bytes, outputs))
        crc = zlib.crc32(values).to_bytes(4, "little")
        with self._lock, self._path.open("r+b") as file:
            file.seek(len(self._hashes) // HASH.itemsize * self._row.itemsize)
            file.write(content + crc + values)
            file.flush()
            self._crcs += crc
            self._hashes += content

    def places_of(self, hashes: Array) -> Array:
        return places_in(self.hashes, hashes)

    def checksum(self, places: Array) -> int:
        """Returns a number that changes if any of these rows is computed again, and comes out otherwise."""
        return int(np.frombuffer(bytes(self._crcs), "<u4")[places].sum(dtype=np.int64))

    def read(self, places: Array) -> list[Array]:
        if places.min() < 0:
            raise InputError("the frozen part's output has not been cached for every sample")
        size = self._row.itemsize
        with self._path.open("rb", buffering=0) as file:
            raw = [os.pread(file.fileno(), size, place * size) for place in places.tolist()]
        rows = np.frombuffer(b"".join(raw), self._row)
        damaged = rows["crc"] != [zlib.crc32(row[_START:]) for row in raw]
        if damaged.any():
            self._wipe(places[damaged])
            raise IntegrityError(f"{self._path} was damaged, and has been mended. Run the command again.")
        return [rows[str(index)].copy() for index in range(len(self.header.tensors))]

    def _wipe(self, places: Array) -> None:
        """Zeroes these rows. The hashes go last, so that a crash leaves no values that nothing names."""
        size = self._row.itemsize
        with self._lock, self._path.open("r+b", buffering=0) as file:
            for start, stop in ((HASH.itemsize, size), (0, HASH.itemsize)):
                for place in places.tolist():
                    os.pwrite(file.fileno(), bytes(stop - start), place * size + start)
                os.fsync(file.fileno())
            for place in places.tolist():
                self._hashes[place * HASH.itemsize : (place + 1) * HASH.itemsize] = bytes(HASH.itemsize)

    def keep_only(self, hashes: Array) -> None:
        stale = np.flatnonzero(~among(self.hashes, np.append(hashes, np.zeros(1, HASH))))
        if len(stale):
            self._wipe(stale)


class FrozenCaches:
    """Holds an edge's caches, one for each frozen part, platform and key of marks."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._open = {path.parent.name: FrozenCache(path.parent) for path in folder.glob("*/header.json")}

    def open(
        self, frozen: Document, terms: str, source: Pair | None = None, examples: Sequence[Any] = ()
    ) -> FrozenCache:
        """Returns the cache of a frozen part. If `source` is given, a missing cache is created."""
        key = digest_of([frozen.digest(), terms])
        if source:
            tensors = tuple((dtype_name(example), tuple(example.shape[1:])) for example in examples)
            header = _Header(format=1, source=source, tensors=tensors)
            if key not in self._open or self._open[key].header != header:
                write_atomically(self._folder / key / "header.json", header.to_json())
            self._open[key] = self._open.get(key) or FrozenCache(self._folder / key)
            self._open[key].header = header
        if key not in self._open:
            raise InputError("the frozen part's output has not been cached")
        return self._open[key]

    @property
    def sources(self) -> tuple[str, ...]:
        pairs = [cache.header.source for cache in self._open.values()]
        return tuple(sorted({state for pair in pairs for state in (pair.edge, pair.server)}))

    def count(self, hashes: Array) -> int:
        return sum(int(among(cache.hashes, hashes).sum()) for cache in list(self._open.values()))

    def keep_only(self, hashes: Array) -> None:
        for cache in list(self._open.values()):
            cache.keep_only(hashes)

    def drop_unless_from(self, states: Collection[str]) -> None:
        """Deletes each cache that other states made, since its values tell of their weights."""
        for key, cache in list(self._open.items()):
            if not {cache.header.source.edge, cache.header.source.server} <= set(states):
                (self._folder / key / "rows.bin").unlink(missing_ok=True)
                shutil.rmtree(self._folder / key)
                del self._open[key]

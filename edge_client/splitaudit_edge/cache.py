"""Decoded samples on disk, so that any batch can be read at once and memory does not grow with the data."""

import copy
import hashlib
import itertools
import math
import os
import shutil
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from splitaudit_common.config import Preprocessing
from splitaudit_common.documents import Document, parse
from splitaudit_common.errors import InputError, IntegrityError, NodeError
from splitaudit_common.files import replacing, write_atomically
from splitaudit_common.names import as_posix
from splitaudit_edge.contents import HASH
from splitaudit_edge.data.images import Doubt, as_first_released, check_one_scale
from splitaudit_edge.data.source import Array, Split, stamp_of
from splitaudit_edge.preprocessing import fit, fit_with_doubts

_HASH_BYTES = HASH.itemsize
DECODER = 2  # part of a cache's name, so that what an earlier one misread is decoded again
NOTE = np.dtype([("doubts", "u1"), ("former", HASH)])  # for each sample; `former` is its first release's hash


def key_of(path: str) -> int:
    return int.from_bytes(hashlib.sha256(os.fsencode(as_posix(path))).digest()[:8], "little")


def hash_of(decoded: Array) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(decoded).data).digest()[:_HASH_BYTES]


def digest_of_samples(hashes: Array, labels: Array) -> str:
    """In this order."""
    return hashlib.sha256(hashes.tobytes() + labels.astype("<i4").tobytes()).hexdigest()


class _Index(Document):
    format: Literal[1]
    dtype: Literal["uint8", "float32"]
    shape: tuple[int, ...]


class DecodedSplit:
    def __init__(self, stem: Path, split: Split, labels: Array, settings: Preprocessing) -> None:
        self.split, self.labels, self._settings = split, labels, settings
        self._samples, self._hashes, self._index = (stem.with_suffix(s) for s in (".bin", ".hashes", ".json"))
        self._notes = stem.with_suffix(".notes")
        self.index: _Index | None = None
        self.hashes, self.notes = np.empty(0, HASH), np.empty(0, NOTE)
        # What a record's id is looked up by: a hash of its path, or else its row.
        paths, rows = split.paths, split.rows
        self.keys = np.array([key_of(paths[row]) for row in rows.tolist()] if paths else rows, np.uint64)
        self._places = np.arange(len(labels), dtype=np.int32)  # in the file
        self._stamps = self._stamps_now()

    def _paths(self) -> list[str]:
        paths = self.split.paths
        return [paths[row] for row in self.split.rows.tolist()] if paths else []

    def _stamps_now(self) -> dict[str, object]:
        root = str(self.split.root)
        return {path: stamp_of(os.path.join(root, path)) for path in self._paths()}  # noqa: PTH118

    def has_changed(self) -> bool:
        """Whether some file has, where each sample is one."""
        return self._stamps != self._stamps_now()

    def __len__(self) -> int:
        return len(self.labels)

    def decode(
        self, earlier: Sequence["DecodedSplit"] = (), purged: Container[bytes | int] = ()
    ) -> Iterator[int]:
        """Fills the cache unless it is there, and yields the number of samples done.

        Samples whose hash or label is `purged` are written as zeros, since decoding may fail half-way.
        """
        if self.index is None and len(self):
            if not self._index.exists():
                yield from self._fill(earlier, purged)
            self.hashes, self.notes = np.fromfile(self._hashes, HASH), np.fromfile(self._notes, NOTE)
            self.index = parse(_Index, self._index.read_bytes(), self._index, IntegrityError)

    def discard(self) -> None:
        self._index.unlink(missing_ok=True)
        self.index = None

    def _decoded(self, earlier: Sequence["DecodedSplit"]) -> Iterator[tuple[Array, tuple[int, bytes]]]:
        """Each sample, with its note. A file that has not changed is not decoded again."""
        settings, known = self._settings, dict[tuple[str, object], tuple[DecodedSplit, int]]()
        for each in (each for each in earlier if each.index):
            known |= {(path, each._stamps[path]): (each, row) for row, path in enumerate(each._paths())}
        paths, samples = self.split.paths if known else None, self.split.samples()
        for row in self.split.rows.tolist():
            if paths and (found := known.get((paths[row], self._stamps[paths[row]]))):
                yield found[0].read(np.array([found[1]]))[0], found[0].notes[found[1]].item()
                continue
            sample = next(self.split.read(np.array([row])) if paths else samples)
            array, doubts = fit_with_doubts(sample, settings)
            if isinstance(sample, Image.Image) and doubts & (Doubt.UP_TO_1 | Doubt.UP_TO_255):
                yield array, (doubts, hash_of(fit(as_first_released(sample), settings)))
            else:
                yield array, (doubts, bytes(_HASH_BYTES))

    def _fill(self, earlier: Sequence["DecodedSplit"], purged: Container[bytes | int]) -> Iterator[int]:
        samples, notes = self._decoded(earlier), np.empty(len(self), NOTE)
        first = (start := next(samples))[0]
        with replacing(self._samples, 0o600) as file, replacing(self._hashes, 0o600) as hashes:
            needed, free = first.nbytes * len(self), shutil.disk_usage(self._samples.parent).free
            if needed > free:
                raise NodeError(
                    f"decoding needs {needed >> 20} MiB in {self._samples.parent}; {free >> 20} are free"
                )
            for done, (array, note) in enumerate(itertools.chain([start], samples)):
                notes[done] = note
                if array.dtype != first.dtype:
                    raise InputError("the data mixes 8-bit images with arrays of other numbers")
                hashes.write(content := hash_of(array))
                gone = content in purged or int(self.labels[done]) in purged
                file.write(bytes(array.nbytes) if gone else array.tobytes())
                if done % 256 == 0:
                    yield done
        check_one_scale(notes["doubts"])
        write_atomically(self._notes, notes.tobytes(), 0o600)
        index = _Index(format=1, dtype=first.dtype.name, shape=first.shape)
        write_atomically(self._index, index.to_json())

    def subset(self, chosen: Array) -> "DecodedSplit":
        part = copy.copy(self)
        part.split, part.labels = self.split.subset(chosen), self.labels[chosen]
        part.hashes, part.keys, part._places = self.hashes[chosen], self.keys[chosen], self._places[chosen]
        part.notes = self.notes[chosen]
        return part

    @property
    def _sample_bytes(self) -> int:
        assert self.index is not None
        return math.prod(self.index.shape) * np.dtype(self.index.dtype).itemsize

    def read(self, rows: Array) -> Array:
        """Read, not mapped: mapped pages would count as this process's memory."""
        assert self.index is not None
        batch, size = np.empty((len(rows), *self.index.shape), self.index.dtype), self._sample_bytes
        found = []
        with self._samples.open("rb", buffering=0) as file:
            for target, place in zip(batch, self._places[rows].tolist(), strict=True):
                os.preadv(file.fileno(), [target.data], place * size)
                found.append(hash_of(target))
        if b"".join(found) != self.hashes[rows].tobytes():
            raise IntegrityError(
                f"{self._samples} has changed. Unless an erasure was purged just now, it is damaged: "
                "delete its folder and restart the edge."
            )
        return batch

    def on_disk(self) -> list[int]:
        """The places in the file that have not been wiped."""
        if not len(self):
            return []
        size = self._sample_bytes
        with self._samples.open("rb", buffering=0) as file:
            return [
                n for n in self._places.tolist() if os.pread(file.fileno(), size, n * size) != bytes(size)
            ]

    def wipe(self) -> None:
        size = self._sample_bytes
        with self._samples.open("r+b", buffering=0) as file:
            for place in self.on_disk():
                os.pwrite(file.fileno(), bytes(size), place * size)
            os.fsync(file.fileno())

    def digest(self) -> str:
        return digest_of_samples(self.hashes, self.labels)

    def files(self) -> dict[str, bytes]:
        """Where each sample is a file: its path, and the hash of what it held when it was decoded."""
        return dict(zip(self._paths(), self.hashes.tolist(), strict=False))

"""Keeps decoded samples on disk, so that any batch is quick to read and memory use stays flat."""

import copy
import hashlib
import math
import os
import posixpath
import shutil
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from splitaudit_common.config import NodeConfig
from splitaudit_common.documents import Document, parse
from splitaudit_common.errors import InputError, IntegrityError, NodeError
from splitaudit_common.files import replacing, write_atomically
from splitaudit_common.names import as_posix
from splitaudit_edge.contents import HASH
from splitaudit_edge.data.images import Doubt, UnreadableImageError, as_first_released, check_one_scale
from splitaudit_edge.data.source import Array, Sample, Split, stamp_of
from splitaudit_edge.preprocessing import fit, fit_with_doubts

_HASH_BYTES = HASH.itemsize
DECODER = 3  # This is part of a cache's name, so that what an earlier decoder wrote is decoded again.
# This is what is noted of each sample. `former` is its hash under an older decoder, where that differs.
NOTE = np.dtype([("doubts", "u1"), ("former", HASH), ("blank", "?"), ("unreadable", "?")])
Note = tuple[int, bytes, bool, bool]
_NO_HASH = bytes(_HASH_BYTES)
_REASONS_KEPT = 20


def key_of(path: str) -> int:
    return int.from_bytes(hashlib.sha256(os.fsencode(as_posix(path))).digest()[:8], "little")


def stem_key_of(path: str) -> int:
    """Returns a key that stays the same when a photo is converted to another type of file."""
    return key_of(posixpath.splitext(as_posix(path))[0])


def hash_of(decoded: Array) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(decoded).data).digest()[:_HASH_BYTES]


def _is_blank(decoded: Array) -> bool:
    """Returns whether a sample is all one colour.

    Images have their channels last, and other arrays have them first.
    """
    if decoded.ndim == 3:
        first = decoded[:1, :1] if decoded.dtype == np.uint8 else decoded[:, :1, :1]
        return bool((decoded == first).all())
    return decoded.size > 1 and bool((decoded == decoded.flat[0]).all())


def digest_of_samples(hashes: Array, labels: Array) -> str:
    """Returns a digest of the samples and their labels, which depends on their order."""
    return hashlib.sha256(hashes.tobytes() + labels.astype("<i4").tobytes()).hexdigest()


class _Index(Document):
    format: Literal[1]
    dtype: Literal["uint8", "float32"]
    shape: tuple[int, ...]
    # This says why the first few unreadable samples could not be read, by their places in the file.
    reasons: dict[int, str]


class DecodedSplit:
    """Holds the training or the test samples of an edge, or a subset of them.

    A sample's entry in `hashes` is its identity. That is the hash of its content, so that copies share it.
    But a blank or unreadable sample has no content to tell it from others, and is known by its edge and id.
    """

    def __init__(self, stem: Path, split: Split, labels: Array, config: NodeConfig, prefix: str = "") -> None:
        """`prefix` goes before the row numbers of a test split that has numbers of its own."""
        self.split, self.labels, self.prefix = split, labels, prefix
        self._edge, self._settings = config.name, config.model.preprocessing
        self._strict = bool(config.data and config.data.strict)
        self._samples, self._hashes = stem.with_suffix(".bin"), stem.with_suffix(".hashes")
        self._index, self._notes = stem.with_suffix(".json"), stem.with_suffix(".notes")
        self.index: _Index | None = None
        self.hashes, self.notes = np.empty(0, HASH), np.empty(0, NOTE)
        self.content_hashes = np.empty(0, HASH)
        # A record's id is looked up by its key, which is a hash of its path or else its row number.
        self.keys = np.array([*map(key_of, self.paths())] if split.paths else split.rows, np.uint64)
        self.stem_keys = np.array([*map(stem_key_of, self.paths())], np.uint64) if split.paths else self.keys
        # These are the samples' positions in the cache file, which a subset keeps.
        self._places = np.arange(len(labels), dtype=np.int32)
        self._stamps = self._stamps_now()

    def paths(self) -> list[str]:
        paths = self.split.paths
        return [paths[row] for row in self.split.rows.tolist()] if paths else []

    def _stamps_now(self) -> dict[str, object]:
        root = str(self.split.root)
        return {path: stamp_of(os.path.join(root, path)) for path in self.paths()}  # noqa: PTH118

    def has_changed(self) -> bool:
        """Returns whether any sample's file has changed. It is False for data whose records are rows."""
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
            self.content_hashes, self.notes = np.fromfile(self._hashes, HASH), np.fromfile(self._notes, NOTE)
            self.hashes = self.content_hashes.copy()
            for row in np.flatnonzero(self.notes["blank"] | self.notes["unreadable"]).tolist():
                self.hashes[row] = self._identity_by_id(row, self.content_hashes[row].tobytes())
            self.index = parse(_Index, self._index.read_bytes(), self._index, IntegrityError)

    def _identity_by_id(self, row: int, content: bytes) -> bytes:
        name = f"{self._edge}:{self.prefix}{self.keys[row]}"
        return hashlib.sha256(content + name.encode()).digest()[:_HASH_BYTES]

    def discard(self) -> None:
        self._index.unlink(missing_ok=True)
        self.index = None

    def _fitted(self, sample: Sample) -> tuple[Array, Note]:
        array, doubts = fit_with_doubts(sample, self._settings)
        blank = _is_blank(array)
        former = hash_of(array) if blank else _NO_HASH
        if isinstance(sample, Image.Image) and doubts & (Doubt.UP_TO_1 | Doubt.UP_TO_255):
            former = hash_of(fit(as_first_released(sample), self._settings))
        return array, (doubts, former, blank, False)

    def _decoded(self, earlier: Sequence["DecodedSplit"]) -> Iterator[tuple[Array, Note] | InputError]:
        """Yields each sample with its note, or the fault in it. An unchanged file is not decoded again."""
        known: dict[tuple[str, object], tuple[DecodedSplit, int]] = {}
        for previous in earlier:
            if previous.index:
                for row, path in enumerate(previous.paths()):
                    known[path, previous._stamps[path]] = (previous, row)
        paths, samples = self.split.paths if known else None, self.split.samples()
        for row in self.split.rows.tolist():
            cached = known.get((paths[row], self._stamps[paths[row]])) if paths else None
            if cached:
                previous, cached_row = cached
                yield previous.read(np.array([cached_row]))[0], previous.notes[cached_row].item()
                continue
            try:
                sample = next(self.split.read(np.array([row])) if paths else samples)
            except UnreadableImageError as error:
                yield error
                continue
            try:
                yield self._fitted(sample)
            except InputError as error:
                name = self.split.paths[row] if self.split.paths else f"row {self.prefix}{row}"
                yield error if self._strict else InputError(f"{name}: {error}")

    def _fill(self, earlier: Sequence["DecodedSplit"], purged: Container[bytes | int]) -> Iterator[int]:
        notes, hashes = np.zeros(len(self), NOTE), np.zeros(len(self), HASH)
        reasons: dict[int, str] = {}
        first: Array | None = None
        with replacing(self._samples, 0o600) as file:
            for place, decoded in enumerate(self._decoded(earlier)):
                if place % 256 == 0:
                    yield place
                if isinstance(decoded, InputError):
                    if self._strict:
                        raise decoded
                    notes["unreadable"][place] = True
                    if len(reasons) < _REASONS_KEPT:
                        reasons[place] = str(decoded).encode(errors="replace").decode()
                    continue
                array, notes[place] = decoded
                if first is None:
                    self._require_room(array.nbytes * len(self))
                    file.truncate(array.nbytes * len(self))  # Whatever is not written reads as zeros.
                    first = array
                if array.dtype != first.dtype:
                    raise InputError("the data mixes 8-bit images with arrays of other numbers")
                hashes[place] = content = hash_of(array)
                identity = self._identity_by_id(place, content) if notes["blank"][place] else content
                if identity not in purged and int(self.labels[place]) not in purged:
                    file.seek(place * array.nbytes)
                    file.write(array.tobytes())
        check_one_scale(notes["doubts"])
        write_atomically(self._hashes, hashes.tobytes(), 0o600)
        write_atomically(self._notes, notes.tobytes(), 0o600)
        example = np.empty(0, np.uint8) if first is None else first
        index = _Index(format=1, dtype=example.dtype.name, shape=example.shape, reasons=reasons)
        write_atomically(self._index, index.to_json(), 0o600)

    def _require_room(self, needed: int) -> None:
        folder = self._samples.parent
        if needed > (free := shutil.disk_usage(folder).free):
            raise NodeError(f"decoding needs {needed >> 20} MiB in {folder}; {free >> 20} are free")

    def subset(self, chosen: Array) -> "DecodedSplit":
        part = copy.copy(self)
        part.split, part.labels = self.split.subset(chosen), self.labels[chosen]
        part.hashes, part.content_hashes = self.hashes[chosen], self.content_hashes[chosen]
        part.keys, part.stem_keys = self.keys[chosen], self.stem_keys[chosen]
        part.notes, part._places = self.notes[chosen], self._places[chosen]
        return part

    def with_labels(self, labels: Array) -> "DecodedSplit":
        relabelled = copy.copy(self)
        relabelled.labels = labels
        return relabelled

    @property
    def unreadable(self) -> Array:
        return self.notes["unreadable"]

    def reasons(self) -> list[str]:
        """Says why the first few of its unreadable samples could not be read."""
        known = self.index.reasons if self.index else {}
        return [known[place] for place in self._places[self.unreadable].tolist() if place in known]

    @property
    def _sample_bytes(self) -> int:
        assert self.index is not None
        return math.prod(self.index.shape) * np.dtype(self.index.dtype).itemsize

    def read(self, rows: Array) -> Array:
        """Returns the samples at `rows`, after checking them against their hashes.

        The file is read and not mapped, since mapped pages would count as this process's memory.
        """
        assert self.index is not None
        batch, size = np.empty((len(rows), *self.index.shape), self.index.dtype), self._sample_bytes
        read_hashes = []
        with self._samples.open("rb", buffering=0) as file:
            for target, place in zip(batch, self._places[rows].tolist(), strict=True):
                os.preadv(file.fileno(), [target.data], place * size)
                read_hashes.append(hash_of(target))
        if b"".join(read_hashes) != self.content_hashes[rows].tobytes():
            raise IntegrityError(
                f"{self._samples} has changed. Unless an erasure was purged just now, it is damaged: "
                "delete its folder and restart the edge."
            )
        return batch

    def on_disk(self) -> list[int]:
        """Returns the places in the file that have not been wiped."""
        if not len(self):
            return []
        size = self._sample_bytes
        with self._samples.open("rb", buffering=0) as file:
            return [
                place
                for place in self._places.tolist()
                if os.pread(file.fileno(), size, place * size) != bytes(size)
            ]

    def wipe(self) -> None:
        size = self._sample_bytes
        with self._samples.open("r+b", buffering=0) as file:
            for place in self.on_disk():
                os.pwrite(file.fileno(), bytes(size), place * size)
            os.fsync(file.fileno())

    def digest(self) -> str:
        return digest_of_samples(self.hashes, self.labels)

    def is_as_decoded(self, path: str) -> bool:
        """Returns whether nothing has written to this file, or replaced it, since it was decoded."""
        return stamp_of(str(self.split.root / path)) == self._stamps[path]

"""Gives the rest of the edge its view of the index: the training or the test samples, or some of them."""

import copy
import hashlib
import os
import posixpath

import numpy as np
from PIL import Image

from splitaudit_common.names import as_posix
from splitaudit_edge.contents import HASH
from splitaudit_edge.data.source import Array, Split
from splitaudit_edge.index import NOTE, RecordIndex


def _key(text: str) -> bytes:
    return hashlib.sha256(os.fsencode(text)).digest()[:8]


def key_of(path: str) -> int:
    return int.from_bytes(_key(as_posix(path)), "little")


def stem_key_of(path: str) -> int:
    """Returns a key that stays the same when a photo is converted to another type of file."""
    return key_of(posixpath.splitext(as_posix(path))[0])


def digest_of_samples(hashes: Array, labels: Array) -> str:
    """Returns a digest of the samples and their labels, which depends on their order."""
    return hashlib.sha256(hashes.tobytes() + labels.astype("<i4").tobytes()).hexdigest()


class DecodedSplit:
    """Holds the training or the test samples of an edge, or a subset of them.

    A sample's entry in `hashes` is its identity. That is the hash of its content, so that copies share it.
    But a blank or unreadable sample has no content to tell it from others, and is known by its edge and id.
    """

    def __init__(
        self, index: RecordIndex, start: int, split: Split, labels: Array, edge: str, prefix: str
    ) -> None:
        """Its entries begin at `start`. `prefix` goes before a test split's own row numbers."""
        self.split, self.labels, self.prefix = split, labels, prefix
        self._index, self._edge = index, edge
        self.places = np.arange(
            start, start + len(labels), dtype=np.int32
        )  # These are positions in the index.
        self.hashes, self.content_hashes, self.notes = np.empty(0, HASH), np.empty(0, HASH), np.empty(0, NOTE)
        # A record's id is looked up by its key, which is a hash of its path or else its row number.
        self.keys = self.stem_keys = split.rows.astype(np.uint64)
        if split.paths:
            paths = [as_posix(path) for path in self.paths()]
            self.keys = np.frombuffer(b"".join(map(_key, paths)), "<u8")
            self.stem_keys = np.array([*map(stem_key_of, paths)], np.uint64)

    def paths(self) -> list[str]:
        paths = self.split.paths
        return [paths[row] for row in self.split.rows.tolist()] if paths else []

    def ids(self) -> list[str]:
        return self.paths() or [f"{self.prefix}{row}" for row in self.split.rows.tolist()]

    def __len__(self) -> int:
        return len(self.labels)

    def identity(self, row: int, content: bytes, has_no_content: bool) -> bytes:
        if not has_no_content:
            return content
        name = f"{self._edge}:{self.prefix}{self.keys[row]}"
        return hashlib.sha256(content + name.encode()).digest()[: HASH.itemsize]

    def take_entries(self) -> None:
        """Is called once the index is up to date."""
        entries = self._index.entries
        self.content_hashes, self.notes = entries["hash"][self.places], entries["note"][self.places]
        self.hashes = self.content_hashes.copy()
        for row in np.flatnonzero(self.notes["blank"] | self.notes["unreadable"]).tolist():
            self.hashes[row] = self.identity(row, self.content_hashes[row].tobytes(), True)

    def subset(self, chosen: Array) -> "DecodedSplit":
        part, rows = copy.copy(self), np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        part.split, part.labels = self.split.subset(rows), self.labels[rows]
        part.hashes, part.content_hashes = self.hashes[rows], self.content_hashes[rows]
        part.keys, part.stem_keys = self.keys[rows], self.stem_keys[rows]
        part.notes, part.places = self.notes[rows], self.places[rows]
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
        known = self._index.reasons
        return [known[place] for place in self.places[self.unreadable].tolist() if place in known]

    def read(self, rows: Array) -> Array:
        return self._index.read(self.places[rows])

    def picture(self, row: int) -> Image.Image | None:
        return self._index.picture(int(self.places[row]))

    def digest(self) -> str:
        return digest_of_samples(self.hashes, self.labels)

"""Keeps the content of texts and clips, which fits no slot of one size, in a database."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from splitaudit_common.database import Database
from splitaudit_common.pictures.signatures import SIGNATURE
from splitaudit_common.sequences.content import ragged
from splitaudit_edge.data.source import Array
from splitaudit_edge.slots import Layout, Slots

_SCHEMA = "CREATE TABLE slots (slot INTEGER PRIMARY KEY, content BLOB NOT NULL)"


class Blobs(Slots):
    """A slot is a row of a table. A wiped one has no row, and the database writes zeros over what it held."""

    def __init__(self, folder: Path, layout: Layout) -> None:
        super().__init__(folder, layout)
        self._database = Database(self.path, _SCHEMA)

    def write(self, slots: Iterable[int], samples: Iterable[Array | None], signatures: Array) -> None:
        with self._database.transaction():
            for slot, sample in zip(slots, samples, strict=True):
                self._database.run("DELETE FROM slots WHERE slot = ?", slot)
                if sample is not None:
                    self._database.run("INSERT INTO slots VALUES (?, ?)", slot, sample.tobytes())

    def sync(self) -> None:
        """Does nothing, since each transaction has been synced."""

    def samples(self, slots: Array) -> Array:
        contents = (
            self._database.value("SELECT content FROM slots WHERE slot = ?", n) for n in slots.tolist()
        )
        return ragged([np.frombuffer(content or b"", self.layout.dtype) for content in contents])

    def signatures(self, slots: Array) -> Array:
        return np.zeros(len(slots), SIGNATURE)  # Only pictures are compared by their likeness.

    def _filled(self) -> Array:
        return np.array(self._database.column("SELECT slot FROM slots"), np.int64)

    def count_samples(self, slots: Array) -> int:
        return int(np.isin(slots, self._filled()).sum())

    def wipe(self, slots: Array, with_signatures: bool = False) -> None:
        if len(filled := np.intersect1d(slots, self._filled())):
            self.write(filled.tolist(), [None] * len(filled), np.empty(0, SIGNATURE))

    def keep_only(self, slots: Array) -> None:
        self.wipe(np.setdiff1d(self._filled(), slots))

"""Keeps decoded samples in one file of equal slots, so that any batch is quick to read."""

import math
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import numpy as np

from splitaudit_common.documents import Document
from splitaudit_common.errors import NodeError
from splitaudit_common.pictures.signatures import SIGNATURE
from splitaudit_edge.data.source import Array


class Layout(Document):
    """Names the file of slots, and says what each holds."""

    file: str
    dtype: Literal["uint8", "float32"]
    shape: tuple[int, ...]


class Slots:
    """Each slot holds a sample and its signature. The file is not mapped, since that counts as memory."""

    def __init__(self, folder: Path, layout: Layout) -> None:
        self.layout, self.path = layout, folder / layout.file
        self._sample_bytes = math.prod(layout.shape) * np.dtype(layout.dtype).itemsize
        self._slot_bytes = self._sample_bytes + SIGNATURE.itemsize

    def require_room(self, slots: int) -> None:
        needed, folder = slots * self._slot_bytes, self.path.parent
        if needed > (free := shutil.disk_usage(folder).free):
            raise NodeError(f"decoding needs {needed >> 20} MiB in {folder}; {free >> 20} are free")

    def write(self, slots: Iterable[int], samples: Iterable[Array | None], signatures: Array) -> None:
        """Fills slots. A sample that is None is written as zeros."""
        self.path.touch(0o600)
        with self.path.open("r+b") as file:
            for slot, sample, signature in zip(slots, samples, signatures, strict=True):
                if file.tell() != slot * self._slot_bytes:
                    file.seek(slot * self._slot_bytes)
                file.write(bytes(self._sample_bytes) if sample is None else sample.tobytes())
                file.write(signature.tobytes())

    def sync(self) -> None:
        with self.path.open("r+b") as file:
            os.fsync(file.fileno())

    def samples(self, slots: Array) -> Array:
        batch = np.empty((len(slots), *self.layout.shape), self.layout.dtype)
        with self.path.open("rb", buffering=0) as file:
            for target, slot in zip(batch, slots.tolist(), strict=True):
                os.preadv(file.fileno(), [target.data], slot * self._slot_bytes)
        return batch

    def signatures(self, slots: Array) -> Array:
        size = SIGNATURE.itemsize
        with self.path.open("rb", buffering=0) as file:
            starts = (slot * self._slot_bytes + self._sample_bytes for slot in slots.tolist())
            content = b"".join(os.pread(file.fileno(), size, start).ljust(size, b"\0") for start in starts)
        return np.frombuffer(content, SIGNATURE)

    def _unwiped(self, slots: Array, size: int) -> list[int]:
        with self.path.open("rb", buffering=0) as file:
            starts = (slot * self._slot_bytes for slot in slots.tolist())
            return [start for start in starts if os.pread(file.fileno(), size, start).strip(b"\0")]

    def count_samples(self, slots: Array) -> int:
        """Counts the slots whose samples have not been wiped."""
        return len(self._unwiped(slots, self._sample_bytes))

    def wipe(self, slots: Array, with_signatures: bool = False) -> None:
        size = self._slot_bytes if with_signatures else self._sample_bytes
        if starts := self._unwiped(slots, size):
            with self.path.open("r+b", buffering=0) as file:
                for start in starts:
                    os.pwrite(file.fileno(), bytes(size), start)
                os.fsync(file.fileno())

    def keep_only(self, slots: Array) -> None:
        """Wipes every other slot, since a sample that has gone from the data must go from here too."""
        end = int(slots.max(initial=-1)) + 1
        if self.path.stat().st_size > end * self._slot_bytes:
            os.truncate(self.path, end * self._slot_bytes)
        self.wipe(np.flatnonzero(np.bincount(slots, minlength=end) == 0), with_signatures=True)

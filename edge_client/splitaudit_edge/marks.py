"""A mark is a faint pattern of random signs, which a secret key and a sample's content decide.

A marked edge trains on x + m in place of x. A model that never read the sample cannot tell x + m from x - m,
whatever its architecture, so any lean towards one of the two shows that it did.
"""

import hashlib
import secrets
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import ValidationError

from splitaudit_common.documents import Digest, Document
from splitaudit_common.errors import InputError
from splitaudit_common.files import read_text, write_atomically
from splitaudit_edge.data.source import Array

PIXEL_STRENGTH = 8  # A mark moves each value of an 8-bit image by this much.
# It moves any other value by this share of its sample's standard deviation, which is alike for a photo.
ARRAY_STRENGTH = 1 / 6
Direction = Literal[1, 0, -1]  # A mark is added, left out or subtracted.


class MarkKey(Document):
    """Holds the contents of a key's file. The format's number also fixes the pattern and its strength."""

    format: Literal[1]
    secret: Digest

    @classmethod
    def read(cls, path: Path, make: bool = False) -> "MarkKey":
        """With `make`, a missing file is created, and only its owner can read it."""
        if make and not path.exists():
            write_atomically(path, cls(format=1, secret=secrets.token_hex(32)).to_json(), 0o600)
        try:
            return cls.model_validate_json(read_text(path))
        except ValidationError:  # Its message would quote the file, which may hold some other secret.
            raise InputError(
                f"{path} is not the key of the marks, which splitaudit makes as a new file"
            ) from None

    @property
    def fingerprint(self) -> str:
        """Names the key in logs and records, and reveals nothing of it."""
        return self.digest()[:16]

    def _signs(self, sample: Array) -> Array:
        stream = hashlib.shake_256(bytes.fromhex(self.secret) + sample.tobytes())
        bits = np.unpackbits(np.frombuffer(stream.digest(-(-sample.size // 8)), np.uint8), count=sample.size)
        return bits.astype(np.int16).reshape(sample.shape) * 2 - 1

    def marked(self, batch: Array, direction: Direction = 1) -> Array:
        """Returns x + m for each sample, or x - m. No other sample bears on that, so erasure stays exact."""
        signs = direction * np.stack([self._signs(sample) for sample in batch])
        if batch.dtype == np.uint8:
            return np.asarray((batch + PIXEL_STRENGTH * signs).clip(0, 255), np.uint8)
        spread = batch.std(tuple(range(1, batch.ndim)), np.float64, keepdims=True)
        return np.asarray(batch + (ARRAY_STRENGTH * spread).astype(batch.dtype) * signs, batch.dtype)

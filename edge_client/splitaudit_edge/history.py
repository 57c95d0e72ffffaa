"""An edge remembers whose each sample has been, and what a trained sample looked like once its file has gone.

So a request still finds a person's photo that was renamed, and the copies of one that was deleted. An entry
is kept only while its sample is in the data or in a roster, and has not been purged.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from splitaudit_common.errors import IntegrityError
from splitaudit_common.files import write_atomically
from splitaudit_common.pictures.signatures import SIGNATURE
from splitaudit_edge.contents import HASH
from splitaudit_edge.data.columns import VALUE
from splitaudit_edge.data.source import Array

FORMAT = b"splitaudit history 1\n"
SUBJECT_ROW = np.dtype([("hash", HASH), ("value", VALUE)])
SIGNATURE_ROW = np.dtype([("hash", HASH), ("value", SIGNATURE)])


class History:
    """One file of rows, each with a sample's hash and a value."""

    def __init__(self, path: Path, row: np.dtype) -> None:
        self._path, self._row = path, row

    def rows(self) -> Array:
        content = self._path.read_bytes() if self._path.exists() else FORMAT
        if not content.startswith(FORMAT) or (len(content) - len(FORMAT)) % self._row.itemsize:
            raise IntegrityError(f"{self._path} is damaged. Put it back, or delete it.")
        return np.frombuffer(content, self._row, offset=len(FORMAT))

    def add(self, hashes: Array, values: Array) -> None:
        old, new = self.rows(), np.zeros(len(hashes), self._row)
        new["hash"], new["value"] = hashes, values
        as_bytes = f"V{self._row.itemsize}"
        if added := set(new.view(as_bytes).tolist()).difference(old.view(as_bytes).tolist()):
            write_atomically(self._path, b"".join([FORMAT, old.tobytes(), *sorted(added)]), 0o600)

    def keep_only(self, is_needed: Callable[[Array, Array], Array]) -> None:
        """`is_needed` is given the hashes, and the whole rows."""
        if (
            len(rows := self.rows())
            and not (needed := is_needed(np.ascontiguousarray(rows["hash"]), rows)).all()
        ):
            write_atomically(self._path, FORMAT + rows[needed].tobytes(), 0o600)

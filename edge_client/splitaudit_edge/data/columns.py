"""Looks rows up by a value: a cell of a column, or the subject that a pattern finds in a path."""

import functools
import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splitaudit_common.names import as_posix
from splitaudit_common.searches import plain_value

# A value is known by two hashes: of its standard spelling, and of that with capitals ignored.
VALUE = np.dtype([("exact", "<u8"), ("folded", "<u8")])


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:8], "little")


def digests_of(values: Iterable[object]) -> NDArray[Any]:
    @functools.cache
    def digest(value: object) -> tuple[int, int]:
        return _hash(text := plain_value(value)), _hash(text.casefold())

    return np.array([digest(value) for value in values], VALUE)


def _values_in(cell: object) -> Sequence[object]:
    """Returns the values of one cell. A photo of several people has a list."""
    values = cell if isinstance(cell, list | tuple) else [cell]
    single = (value for value in values if not isinstance(value, dict | list | tuple))
    return [value for value in single if value not in (None, "", b"") and value == value]


def _people_in(cell: object) -> object:
    """Reads a list that a table has as text, such as [7, 12] or 7;12. The whole text counts too."""
    if not isinstance(cell, str) or re.fullmatch(r"\d{1,3}(,\d{3})+", cell):
        return cell
    # A comma between words may be part of one name.
    is_list = cell.lstrip().startswith(("[", "{", "(")) or all(
        re.search(r"\d", part) for part in cell.split(",")
    )
    parts = re.split(r"[;|,]" if is_list else r"[;|]", cell.strip("[]{}() "))
    return list(dict.fromkeys([cell, *(part.strip("'\" ") for part in parts)]))


class Column:
    """The values of each row of a split. They are read when they are first needed."""

    def __init__(self, read: Callable[[], Iterable[object]]) -> None:
        self._read = read

    @classmethod
    def of(cls, cells: Sequence[object]) -> "Column":
        return cls(lambda: cells)

    @classmethod
    def in_paths(cls, pattern: str, paths: Sequence[str]) -> "Column":
        find_all = re.compile(pattern).findall
        return cls(lambda: (find_all(as_posix(path)) for path in paths))

    def as_people(self) -> "Column":
        return Column(lambda: map(_people_in, self._read()))

    @functools.cached_property
    def table(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Returns the row and the digest of each value."""
        pairs = [(row, value) for row, cell in enumerate(self._read()) for value in _values_in(cell)]
        return np.array([row for row, _ in pairs], np.int32), digests_of(value for _, value in pairs)

    def rows_with(self, wanted: NDArray[Any], spelling: str = "exact") -> NDArray[Any]:
        rows, digests = self.table
        return np.asarray(rows[np.isin(digests[spelling], wanted[spelling])])

    def other_spellings(self, wanted: NDArray[Any]) -> set[str]:
        """Returns the values that differ from a wanted one only in their capitals."""
        rows = set(np.setdiff1d(self.rows_with(wanted, "folded"), self.rows_with(wanted)).tolist())
        cells = (cell for row, cell in enumerate(self._read() if rows else ()) if row in rows)
        values = {plain_value(value) for cell in cells for value in _values_in(cell)}
        return {value for value in values if digests_of([value])["folded"][0] in wanted["folded"]}

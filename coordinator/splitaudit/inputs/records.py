"""The ways in which a user names records: by their ids, by a person, or by a photo."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from splitaudit.inputs.id_lists import MOST_RECORD_BYTES, read_ids
from splitaudit_common.errors import InputError
from splitaudit_common.files import printable_name, read_bytes
from splitaudit_common.names import is_id
from splitaudit_common.searches import Search, plain_value, search_in
from splitaudit_common.tables import heading

MOST_PHOTO_BYTES = 32 << 20
MOST_SUBJECT_LETTERS = 300


def _sorted_ids(ids: Sequence[str | int]) -> tuple[str, ...]:
    return tuple(sorted({str(each) for each in ids}))


@dataclass(frozen=True)
class Records:
    """Records by id: a path below the data's folder, or a row number from 0. `EDGE:` may go first.

    `column` is the heading that the ids stood under. If the data has such a column, they are its cells.
    """

    ids: Sequence[str | int]
    column: str = ""

    @staticmethod
    def read(path: Path | str, column: str | None = None) -> "Records":
        """Reads ids from text, a table, JSON, or a saved array or tensor. `column` chooses a column."""
        title, ids = read_ids(Path(path), column)
        return Records(ids, title)

    @property
    def heading(self) -> str:
        """Returns the heading, if any. A list of words may have it as its first line."""
        if self.column or len(self.ids) < 2 or is_id(first := str(self.ids[0])) or search_in(first):
            return heading(self.column)
        return heading(first)

    @property
    def _cells(self) -> list[str]:
        return [plain_value(cell) for cell in self.ids[0 if self.column else 1 :]]

    def as_given(self) -> tuple[str, ...]:
        if not self.ids:
            raise InputError("the forget set is empty: the list holds no record")
        ids = _sorted_ids(self.ids)
        if sum(len(each.encode()) + 3 for each in ids) > MOST_RECORD_BYTES:
            raise InputError(
                f"the ids take over {MOST_RECORD_BYTES >> 20} MiB, which is the limit of one list"
            )
        return ids

    def as_cells(self) -> tuple[str, ...]:
        return _sorted_ids([Search("column", f"{self.heading}/{cell}").id for cell in self._cells])

    def as_subjects(self) -> tuple[str, ...]:
        return _sorted_ids([Search("subject", cell).id for cell in self._cells])

    def readings(self) -> list[tuple[str, ...]]:
        """Returns each list of ids that a site may have taken this for, depending on its data's columns."""
        return [self.as_given(), *([self.as_cells(), self.as_subjects()] if self.heading else [])]


class Subject(Records):
    """All the records of one person, by the id that the site's subject pattern or column gives them."""

    def __init__(self, id: str | int) -> None:
        if not 0 < len(value := plain_value(id)) <= MOST_SUBJECT_LETTERS:
            raise InputError(f"a subject is a person's id, of 1 to {MOST_SUBJECT_LETTERS} characters")
        super().__init__((Search("subject", value).id,))


class Photo(Records):
    """Every copy of one picture. That is the same picture in another form, and not the same face."""

    def __init__(self, file: Path | str | bytes) -> None:
        from splitaudit_common.pictures.signatures import (
            signature_of_photo,  # This imports NumPy, which is slow.
        )

        name, size = "that was sent", len(file) if isinstance(file, bytes) else 0
        if not isinstance(file, bytes):
            name, size = printable_name(path := Path(file)), path.stat().st_size if path.is_file() else 0
        if size > MOST_PHOTO_BYTES:
            raise InputError(f"the image {name} is over the limit of {MOST_PHOTO_BYTES >> 20} MiB")
        content = file if isinstance(file, bytes) else read_bytes(path)
        super().__init__((Search("photo", signature_of_photo(content, name)).id,))

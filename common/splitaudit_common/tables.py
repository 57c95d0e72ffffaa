"""Tables as people and spreadsheets save them."""

import csv
import io
from collections.abc import Collection, Iterator
from pathlib import Path

from splitaudit_common.errors import InputError
from splitaudit_common.files import read_text
from splitaudit_common.names import folded, tidy

Row = tuple[int, list[str]]  # a line number, and the cells on it
_SEPARATORS = ",;\t|"


def _rows(path: Path, text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            cells = [tidy(cell) for cell in cells]
            if any(cells) and not cells[0].startswith("# ") and not folded(cells[0]).startswith("sep="):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from error


def heading(cell: str) -> str:
    return "".join(filter(str.isalnum, folded(cell)))


def read_table(path: Path, headings: Collection[str]) -> tuple[list[str], list[Row]]:
    """The header and the rows below it. The header is the first row that has one of `headings`.

    That row also settles the separator, and whatever stands above it is a title. A file with no such
    row has no header, and its separator is the first that its first row has.
    """
    text = read_text(path)
    readings = [list(_rows(path, text, separator)) for separator in _SEPARATORS if separator in text]
    readings = readings or [list(_rows(path, text, ","))]
    headed = [
        (len(cells), -number, rows)
        for rows in readings
        for number, (_, cells) in enumerate(rows[:20])
        if any(heading(cell) in headings for cell in cells)
    ]
    if not headed:
        return [], max(readings, key=lambda rows: len(rows[0][1]) if rows else 0)
    _, negated, rows = max(headed, key=lambda found: found[:2])
    header = rows[-negated][1]
    return [heading(cell) for cell in header], [row for row in rows[1 - negated :] if row[1] != header]

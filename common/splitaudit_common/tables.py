"""Tables as people and spreadsheets save them."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from splitaudit_common.errors import InputError
from splitaudit_common.files import read_text
from splitaudit_common.names import folded, is_id, tidy

Row = tuple[int, list[str]]  # a line number, and the cells on it
_SEPARATORS = ",;\t|"
_TITLE_ROWS = 20
_NO_DATA = re.compile(r"# |sep=|```|[-|: ]{3,}$", re.I)  # a comment, Excel's hint, and Markdown's lines


class Table(NamedTuple):
    header: list[str]  # as it was typed, or empty
    rows: list[Row]


def _rows(path: Path, text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            cells = [tidy(cell) for cell in cells]
            if (first := next(filter(None, cells), "")) and not _NO_DATA.match(cells[0] or first):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from error


def heading(cell: str) -> str:
    return "".join(filter(str.isalnum, folded(cell)))


def parse_table(path: Path, text: str, is_heading: Callable[[str], bool]) -> Table:
    """The header is the first row that has a known heading.

    That row also settles the separator, and whatever stands above it is a title. A file with no such
    row has no header, and its separator is the first that its first row has.
    """
    separators = [each for each in _SEPARATORS if each in text] or [","]
    tops = {each: list(itertools.islice(_rows(path, text, each), _TITLE_ROWS)) for each in separators}
    headed = [
        (len(cells), -number, separator)
        for separator, rows in tops.items()
        for number, (_, cells) in enumerate(rows)
        if any(map(is_heading, cells))
    ]
    if not headed:
        widest = max(tops, key=lambda each: len(tops[each][0][1]) if tops[each] else 0)
        return Table([], list(_rows(path, text, widest)))
    _, negated, separator = max(headed, key=lambda found: found[:2])
    *titles, (place, header) = tops[separator][: 1 - negated]
    if data := [line for line, cells in titles if is_id(cells[0])]:
        raise InputError(
            f"{path}: line {data[0]} looks like data, but the header is below it, on line {place}"
        )
    return Table(header, [row for row in _rows(path, text, separator) if row[0] > place and row[1] != header])


def read_table(path: Path, headings: Collection[str]) -> tuple[list[str], list[Row]]:
    """With the headings in their plain form."""
    header, rows = parse_table(path, read_text(path), lambda cell: heading(cell) in headings)
    return [heading(cell) for cell in header], rows

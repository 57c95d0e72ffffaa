"""Reads tables in the many forms in which people and spreadsheets save them."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from splitaudit_common.errors import InputError
from splitaudit_common.files import read_text
from splitaudit_common.names import folded, is_id, tidy

Row = tuple[int, list[str]]  # A line number, and the cells on that line.
_SEPARATORS = ",;\t|"
_TITLE_ROWS = 20
_ASIDE = re.compile(r"# |sep=", re.I)  # This matches a comment, or Excel's hint about the separator.
_MARKDOWN = re.compile(r"```\w*|[-|: ]{3,}")
_END = "\ue000"  # This is added as a line after the last, which only an unclosed quote can swallow.


class Table(NamedTuple):
    header: list[str]  # The header as it was typed. It is empty if the table has none.
    rows: list[Row]
    comments: list[Row]


def _lines(path: Path, text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        yield from ((reader.line_num, cells) for cells in reader)
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from error


def _filled(lines: Iterable[Row]) -> Iterator[Row]:
    tidied = ((line, [tidy(cell) for cell in cells]) for line, cells in lines)
    return (row for row in tidied if not all(map(_MARKDOWN.fullmatch, filter(None, row[1]))))


def _rows(path: Path, text: str, separator: str) -> Iterator[Row]:
    return (row for row in _filled(_lines(path, text, separator)) if not _ASIDE.match(row[1][0]))


def _whole_lines(path: Path, text: str, separator: str) -> Iterator[Row]:
    """Yields the rows, and refuses a stray quote that would make one cell of the rows below it."""
    start = 1
    for line, cells in _lines(path, f"{text}\n{_END}", separator):
        inner = [each.split(separator) for cell in cells for each in cell.splitlines()[1:]]
        if any(
            parts == [_END] or (len(parts) >= len(cells) and any(is_id(tidy(part)) for part in parts))
            for parts in inner
        ):
            raise InputError(
                f'{path}, line {start}: a quote (") takes in the rows below it. Close or remove it.'
            )
        if cells != [_END]:
            yield line, cells
        start = line + 1


def _table(path: Path, text: str, separator: str, header: Row) -> Table:
    rows, comments = list[Row](), list[Row]()
    for line, cells in _filled(_whole_lines(path, text, separator)):
        if line > header[0] and cells != header[1]:
            (comments if _ASIDE.match(cells[0]) else rows).append((line, cells))
    return Table(header[1], rows, comments)


def heading(cell: str) -> str:
    return "".join(filter(str.isalnum, folded(cell)))


def parse_table(path: Path, text: str, is_heading: Callable[[str], bool]) -> Table:
    """Parses a table, and finds its header and its separator.

    The header is a row near the top that has a known heading. The widest such row is chosen, and the first of
    those if there are several. It also settles the separator, and whatever stands above it is a title. A file
    with no such row has no header, and its separator is the one that splits its first row into the most
    cells.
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
        return _table(path, text, widest, (0, []))
    _, negated, separator = max(headed, key=lambda found: found[:2])
    *titles, (place, header) = tops[separator][: 1 - negated]
    if data := [line for line, cells in titles if is_id(cells[0])]:
        raise InputError(
            f"{path}: line {data[0]} looks like data, but the header is below it, on line {place}"
        )
    return _table(path, text, separator, (place, header))


def _json_lines(path: Path) -> tuple[list[str], list[Row]]:
    def text_of(value: object) -> str:
        return "" if value is None else tidy(value) if isinstance(value, str) else json.dumps(value)

    objects: dict[int, dict[str, object]] = {}
    for line, text in enumerate(read_text(path).split("\n"), 1):
        try:
            objects |= {line: dict(json.loads(text).items())} if text.strip() else {}
        except (ValueError, AttributeError, RecursionError) as error:
            raise InputError(f"{path}, line {line}: it is no JSON object") from error
    header = list(dict.fromkeys(key for cells in objects.values() for key in cells))
    return header, [(line, [text_of(cells.get(key)) for key in header]) for line, cells in objects.items()]


def read_table(path: Path, headings: Collection[str]) -> tuple[list[str], list[Row]]:
    """Returns a table's header, which is empty unless it has one of `headings`, and its rows."""
    if path.suffix.lower() == ".jsonl":
        return _json_lines(path)
    header, rows, _ = parse_table(path, read_text(path), lambda cell: heading(cell) in headings)
    return header, rows

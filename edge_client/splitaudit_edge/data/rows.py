"""Reads CSV and JSON Lines files whose rows hold the samples themselves: texts, or numbers.

A row's number is its id, so every row counts. None is taken for a comment or a title, as in a list of files.
"""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from splitaudit_common.errors import InputError, listing
from splitaudit_common.files import read_text
from splitaudit_common.names import folded, tidy
from splitaudit_common.sequences import text
from splitaudit_common.tables import heading, read_table
from splitaudit_edge.data.cells import ROWS_LOOKED_AT, Inputs, Wanted, find_inputs
from splitaudit_edge.data.columns import Column
from splitaudit_edge.data.folders import is_media
from splitaudit_edge.data.labels import label_column, number_labels, splits_in
from splitaudit_edge.data.listings import LABEL_COLUMNS, PATH_COLUMNS
from splitaudit_edge.data.source import (
    TEST_NAMES,
    TRAIN_NAMES,
    Array,
    Sample,
    Source,
    Split,
    fingerprint_of,
    unused,
)

_SEPARATORS = ",;\t|"
_LINES_LOOKED_AT = 25


def lists_files(file: Path, wanted: Wanted) -> bool:
    """Returns whether a table names its samples' files, and so does not hold the samples itself."""
    if wanted.inputs:
        return heading(wanted.inputs[0]) in PATH_COLUMNS
    with file.open(encoding="utf-8-sig", errors="replace") as opened:
        lines = [opened.readline(1 << 16) for _ in range(_LINES_LOOKED_AT)]
    rows = [
        [cell.strip(' "{}\r\n') for cell in re.split(r'[,;\t|]|":', line)] for line in lines if line.strip()
    ]
    if not rows or "\0" in lines[0] or any(heading(cell) in PATH_COLUMNS for cell in rows[0]):
        return True
    return 4 * sum(any(map(is_media, row)) for row in rows) > len(rows)


def _parsed(file: Path, content: str, separator: str, quoting: Any) -> list[list[str]]:
    """Returns the header and the rows, and refuses any row that does not fit the header."""
    reader = csv.reader(io.StringIO(content, newline=""), delimiter=separator, quoting=quoting, strict=True)
    try:
        header, *rows = (row for row in reader if len(row) > 1 or "".join(row).strip())
    except csv.Error as error:
        raise InputError(f"{file}, line {reader.line_num}: {error}. Look for a stray quote.") from error
    for number, row in enumerate(rows):
        if len(row) < len(header) or any(row[len(header) :]):
            advice = "Quote any cell that holds the separator"
            raise InputError(f"{file}, row {number} has {len(row)} cells, not {len(header)}. {advice}.")
    return [header, *rows]


def _refuse_swallowed_rows(file: Path, rows: list[list[str]], separator: str) -> None:
    """Two stray quotes make one cell of all the rows between them, whose people could then not be found."""
    values = [set(column) - {""} for column in zip(*rows, strict=False)]
    for number, row in enumerate(rows):
        first_line, line_end, _ = separator.join(row).partition("\n")
        cells = first_line.rstrip("\r").split(separator)
        # The first line of such a cell is a whole row, which ends as other rows do.
        place = next((place for place, cell in enumerate(row) if "\n" in cell), 0)
        if (
            line_end
            and len(cells) == len(row)
            and any(map(set.__contains__, values[place + 1 :], cells[place + 1 :]))
        ):
            raise InputError(
                f'{file}, row {number}: a quote (") takes in the rows below it. Double it, or remove it.'
            )


def _csv_rows(file: Path) -> list[list[str]]:
    content = read_text(file)
    if content[:4].lower() == "sep=":  # Excel's hint comes before the header.
        content = content.partition("\n")[2]
    separator = max(_SEPARATORS, key=content.lstrip().partition("\n")[0].count)
    csv.field_size_limit(2 * text.MOST_BYTES)
    readings, faults = [], []
    # Tabs often come with no quoting, and then a quote is part of the text.
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE) if separator == "\t" else (csv.QUOTE_MINIMAL,):
        try:
            readings.append(_parsed(file, content, separator, quoting))
        except InputError as error:
            faults.append(error)
    if not readings:
        raise faults[0]
    table = max(readings, key=len)
    _refuse_swallowed_rows(file, table[1:], separator)
    return table


@dataclass(frozen=True)
class _Table:
    file: Path
    rows: Array  # These are the numbers of the rows that are not empty. The columns hold all of them.
    columns: dict[str, list[str]]

    @classmethod
    def read(cls, file: Path) -> "_Table":
        if file.suffix.lower() == ".jsonl":
            header, numbered = read_table(file, ())
            rows = [cells for _, cells in numbered]
        else:
            header, *rows = _csv_rows(file)
        header = [*map(tidy, header)]
        if repeated := [name for name in header if name and header.count(name) > 1]:
            raise InputError(f"{file} has two columns called {repeated[0]}")
        filled = np.flatnonzero([any(map(str.strip, row)) for row in rows]).astype(np.int32)
        return cls(file, filled, {name: [row[place] for row in rows] for place, name in enumerate(header)})

    def column(self, name: str) -> list[str]:
        same = (
            [name] if name in self.columns else [own for own in self.columns if heading(own) == heading(name)]
        )
        if not same:
            raise InputError(
                f"{self.file} lacks the column {name}. It has {listing(list(self.columns), 12)}."
            )
        return self.columns[same[0]]

    def filled(self, name: str) -> list[str]:
        return [*map(self.column(name).__getitem__, self.rows.tolist())]

    def split(self, inputs: Inputs, labels: Array) -> Split:
        cells = [*map(self.column, inputs.columns)]

        def read(rows: Array) -> Iterator[Sample]:
            def sample_at(row: int) -> Sample:
                return inputs.sample_of([column[row] for column in cells], f"row {row} of {self.file}")

            return map(sample_at, rows.tolist())

        others = {heading(name): Column.of(column) for name, column in self.columns.items() if name}
        return replace(Split.of(labels, read), rows=self.rows, columns=others)


def has_labels(file: Path, wanted: Wanted, any_at_all: bool = False) -> bool:
    """Returns whether a table has a column of labels and, if asked, any label in it but -1."""
    try:
        table = _Table.read(file)
        name = list(table.columns)[label_column(file, list(table.columns), LABEL_COLUMNS, wanted.labels)]
    except InputError:
        return False
    return not any_at_all or bool(set(table.filled(name)) - {"-1", ""})


def _splits_by_column(table: _Table, labels_in: str, holding_out: bool) -> dict[str, Array]:
    """Returns each row's split, by the columns that give it. With --holdout, only one called `split` does."""
    marked = {}
    for name in table.columns.keys() - {labels_in}:
        cells = [*map(folded, table.filled(name))]
        if heading(name) == "split":
            if odd := set(cells) - {*TRAIN_NAMES, *TEST_NAMES}:
                raise InputError(
                    f"{table.file}: the split of some rows is {min(odd)!r:.40}, and not train, val or test"
                )
            return {name: np.array(cells)}
        if not holding_out and (parts := splits_in(name, cells)):
            marked[name] = np.array(parts)
    if len(marked) > 1:
        raise InputError(
            f"{table.file}: any of {listing(sorted(marked))} could give the split. Call that one `split`."
        )
    return marked


def read_rows(files: dict[str, Path], wanted: Wanted, holding_out: bool) -> Source:
    """Each key of `files` is that file's split. One file alone may have a column that gives the splits."""
    fingerprint = fingerprint_of(files.values())
    tables = [_Table.read(file) for file in files.values()]
    first, names = tables[0], list(tables[0].columns)
    labels_in = names[label_column(first.file, names, LABEL_COLUMNS, wanted.labels)]
    marked = _splits_by_column(first, labels_in, holding_out) if len(tables) == 1 else {}
    looked_at = {name: first.filled(name)[:ROWS_LOOKED_AT] for name in names if name not in marked}
    inputs = find_inputs(first.file, looked_at, labels_in, wanted)
    classes, labels = number_labels(*(table.filled(labels_in) for table in tables))
    train, *tests = (table.split(inputs, numbered) for table, numbered in zip(tables, labels, strict=True))
    warnings: tuple[str, ...] = ()
    for splits in marked.values():
        held_out = [name for name in TEST_NAMES if name in splits]
        tests = [train.subset(splits == name) for name in held_out]
        train = train.subset(np.isin(splits, TRAIN_NAMES))
        warnings = unused([f"the rows marked {name}" for name in held_out[1:]])
    return Source(
        classes, train, tests[0] if tests else None, fingerprint, warnings, input_columns=inputs.columns
    )

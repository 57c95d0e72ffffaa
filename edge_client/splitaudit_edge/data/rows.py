"""Reads CSV and JSON Lines files whose rows hold the samples themselves: texts, or numbers.

A row's number is its id, so every row counts. None is taken for a comment or a title, as in a list of files.
"""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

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


def lists_files(file: Path) -> bool:
    """Returns whether a table names its samples' files, and so does not hold the samples itself."""
    with file.open(encoding="utf-8-sig", errors="replace") as opened:
        lines = [opened.readline(1 << 16) for _ in range(_LINES_LOOKED_AT)]
    cells = [
        [cell.strip(' "{}\r\n') for cell in re.split(r'[,;\t|]|":', line)] for line in lines if line.strip()
    ]
    naming = sum(any(is_media(cell) for cell in row) for row in cells)
    has_text = any(heading(cell) == "text" for row in cells[:1] for cell in row)
    has_paths = any(heading(cell) in PATH_COLUMNS for row in cells[:1] for cell in row)
    return not cells or "\0" in lines[0] or 4 * naming > len(cells) or (has_paths and not has_text)


def _csv_rows(file: Path) -> tuple[list[str], list[list[str]]]:
    content = read_text(file)
    if content[:4].lower() == "sep=":  # Excel's hint comes before the header.
        content = content.partition("\n")[2]
    separator = max(_SEPARATORS, key=content.lstrip().partition("\n")[0].count)
    csv.field_size_limit(2 * text.MOST_BYTES)
    # Tabs seldom come with quoting, so there a quote is part of the text unless it can be read otherwise.
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE) if separator == "\t" else (csv.QUOTE_MINIMAL,):
        reader = csv.reader(
            io.StringIO(content, newline=""), delimiter=separator, quoting=quoting, strict=True
        )
        try:
            header, *rows = (row for row in reader if any(map(str.strip, row)))
        except csv.Error as error:
            fault = f"line {reader.line_num}: {error}. Look for a stray quote"
            continue
        odd = [number for number, row in enumerate(rows) if len(row) < len(header) or any(row[len(header) :])]
        if not odd:
            return [*map(tidy, header)], rows
        fault = (
            f"row {odd[0]} has {len(rows[odd[0]])} cells, not {len(header)}. Quote any separator in a cell"
        )
    raise InputError(f"{file}, {fault}.")


@dataclass(frozen=True)
class _Table:
    file: Path
    columns: dict[str, list[str]]

    @classmethod
    def read(cls, file: Path) -> "_Table":
        if file.suffix.lower() == ".jsonl":
            header, numbered = read_table(file, ())
            rows = [cells for _, cells in numbered]
        else:
            header, rows = _csv_rows(file)
        if repeated := [name for name in header if name and header.count(name) > 1]:
            raise InputError(f"{file} has two columns called {repeated[0]}")
        return cls(file, {name: [row[place] for row in rows] for place, name in enumerate(header)})

    def column(self, name: str) -> list[str]:
        if name not in self.columns:
            raise InputError(
                f"{self.file} lacks the column {name}. It has {listing(list(self.columns), 12)}."
            )
        return self.columns[name]

    def split(self, inputs: Inputs, labels: Array) -> Split:
        cells = [*map(self.column, inputs.columns)]

        def read(rows: Array) -> Iterator[Sample]:
            def sample_at(row: int) -> Sample:
                return inputs.sample_of([column[row] for column in cells], f"row {row} of {self.file}")

            return map(sample_at, rows.tolist())

        others = {heading(name): Column.of(column) for name, column in self.columns.items() if name}
        return replace(Split.of(labels, read), columns=others)


def read_rows(files: dict[str, Path], wanted: Wanted) -> Source:
    """Each key of `files` is that file's split. One file alone may have a column that gives the splits."""
    fingerprint = fingerprint_of(files.values())
    tables = [_Table.read(file) for file in files.values()]
    first, names = tables[0], list(tables[0].columns)
    labels_in = names[label_column(first.file, names, LABEL_COLUMNS, wanted.labels)]
    marked = {
        name: parts for name in names if name != labels_in and (parts := splits_in(name, first.columns[name]))
    }
    looked_at = {name: cells[:ROWS_LOOKED_AT] for name, cells in first.columns.items() if name not in marked}
    inputs = find_inputs(first.file, looked_at, labels_in, wanted)
    classes, labels = number_labels(*(table.column(labels_in) for table in tables))
    train, *test = (table.split(inputs, numbered) for table, numbered in zip(tables, labels, strict=True))
    if test or not marked:
        return Source(classes, train, test[0] if test else None, fingerprint)
    if len(marked) > 1:
        raise InputError(f"{first.file}: any of {listing(list(marked))} could give the split. Keep only one.")
    splits = np.array([*map(folded, *marked.values())])
    tests = [name for name in TEST_NAMES if name in splits]
    warnings = unused([f"the rows marked {name}" for name in tests[1:]])
    return Source(
        classes,
        train.subset(np.isin(splits, TRAIN_NAMES)),
        train.subset(splits == tests[0]),
        fingerprint,
        warnings,
    )

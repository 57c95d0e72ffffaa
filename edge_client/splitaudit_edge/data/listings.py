"""Reads CSV files of image paths and labels."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from splitaudit_common.errors import InputError, listing
from splitaudit_common.names import as_posix, folded
from splitaudit_common.tables import Row, read_table
from splitaudit_edge.data.columns import Column
from splitaudit_edge.data.folders import is_a_picture
from splitaudit_edge.data.labels import (
    about_split_column,
    label_column,
    may_be_a_split,
    number_labels,
    splits_in,
)
from splitaudit_edge.data.source import TEST_NAMES, TRAIN_NAMES, Source, Split, fingerprint_of, unused
from splitaudit_edge.data.walking import files_below

_PATH = ("path", "filepath", "imagepath", "filename", "file", "image", "img")
_LABEL = ("label", "class", "classname", "category", "target", "labels")
_SPLIT = ("split", "set", "subset")


class _Entry(NamedTuple):
    path: str
    label: str
    split: str
    others: dict[str, str]  # These are the row's other cells, by their headings.


def _column(file: Path, header: list[str], names: tuple[str, ...]) -> int | None:
    return label_column(file, header, names, "") if set(names) & set(header) else None


def _cells(rows: list[Row], column: int) -> list[str]:
    return ["".join(cells[column : column + 1]) for _, cells in rows]


def _splits(
    file: Path, others: dict[str, list[str]], warnings: list[str], holding_out: bool
) -> list[str] | None:
    """Returns each row's split from a column that is not called `split`, if one gives it.

    A site with --holdout keeps the split that it has.
    """
    by_column = {name: splits for name, cells in others.items() if (splits := splits_in(name, cells))}
    if by_column and holding_out:
        warnings += about_split_column(file, list(by_column), "To use it, leave --holdout out.")
        return None
    if len({tuple(part in TRAIN_NAMES for part in splits) for splits in by_column.values()}) > 1:
        raise InputError(
            f"{file}: any of {listing(list(by_column))} could give the split. Call that one `split`."
        )
    if not by_column:
        doubtful = [name for name, cells in others.items() if may_be_a_split(name, cells)]
        warnings += about_split_column(file, doubtful, "To use it, write train, val or test in each row.")
    return next(iter(by_column.values()), None)


def _entries(
    file: Path,
    split: str | None,
    lenient: bool,
    labels_in: str,
    warnings: list[str],
    holding_out: bool,
) -> Iterator[_Entry]:
    """Yields the table's rows. `split` is that of a file which is one of several."""
    header, rows = read_table(file, _PATH)
    for line, cells in rows:
        if any(cells[len(header) or 2 :]):
            raise InputError(
                f"{file}, line {line}: more cells than columns. Quote a cell that holds the separator, "
                "and give the columns a header: path, label and, if wanted, split."
            )
    names = header or ["path", "label"]
    used = [label_column(file, names, _PATH, ""), label_column(file, names, _LABEL, labels_in)]
    if (named := _column(file, names, _SPLIT)) is not None:
        parts: list[str] | None = _cells(rows, named)
    else:
        others = {
            name: _cells(rows, column)
            for column, name in enumerate(names)
            if column not in used and not split
        }
        parts = _splits(file, others, warnings, holding_out)
    columns = (*(_cells(rows, column) for column in used), parts or [split or "train"] * len(rows))
    for (line, cells), path, label, part in zip(rows, *columns, strict=True):
        if not (path and label):
            raise InputError(f"{file}, line {line}: the {'label' if path else 'path'} is missing")
        if folded(part) not in TRAIN_NAMES + TEST_NAMES:
            raise InputError(f"{file}, line {line}: the split is {part!r}, and not train, val or test")
        if not (lenient or (file.parent / as_posix(path)).is_file()):
            raise InputError(f"{file}, line {line}: there is no file {file.parent / as_posix(path)}")
        others_in_row = {
            name: cell
            for column, (name, cell) in enumerate(zip(names, cells, strict=False))
            if column not in used
        }
        yield _Entry(as_posix(path), label, folded(part), others_in_row)


def read_listings(
    files: dict[str, Path], lenient: bool = False, labels_in: str = "", holding_out: bool = False
) -> Source:
    """Reads CSV files from one folder. Each key of `files` is the split of the rows that name none."""
    warnings: list[str] = []
    entries = [
        entry
        for split, file in files.items()
        for entry in _entries(
            file, split if len(files) > 1 else None, lenient, labels_in, warnings, holding_out
        )
    ]
    root = next(iter(files.values())).parent
    classes, [labels] = number_labels([entry.label for entry in entries])
    present = {entry.split for entry in entries}

    def split_of(names: tuple[str, ...]) -> Split:
        numbers = [number for number, entry in enumerate(entries) if entry.split in names]
        chosen = [entries[number] for number in numbers]
        headings = {name for entry in chosen for name in entry.others}
        columns = {name: Column.of([entry.others.get(name) for entry in chosen]) for name in headings}
        return replace(
            Split.of_files(labels[numbers], root, [entry.path for entry in chosen]), columns=columns
        )

    tests = [name for name in TEST_NAMES if name in present]
    warnings += unused([f"the rows marked {name}" for name in tests[1:]])
    train, test = split_of(TRAIN_NAMES), split_of((tests[0],)) if tests else None
    fingerprint = fingerprint_of(files.values(), train, *([test] if test else []))

    def unlisted() -> list[str]:
        """Returns the pictures that no row lists, since removing a photo's line does not delete it."""
        listed = {entry.path for entry in entries}
        below = (os.path.relpath(file, root) for file in files_below(str(root), [], fault=lambda _: None))
        return [path for path in below if is_a_picture(path) and as_posix(path) not in listed]

    return Source(classes, train, test, fingerprint, tuple(warnings), is_a_listing=True, unlisted=unlisted)

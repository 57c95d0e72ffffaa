"""Reads CSV files of image paths and labels."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from splitaudit_common.errors import InputError, listing
from splitaudit_common.names import as_posix, folded, tidy
from splitaudit_common.tables import Row, heading, read_table
from splitaudit_edge.data.columns import Column
from splitaudit_edge.data.folders import is_media, suffixes_of
from splitaudit_edge.data.labels import (
    about_split_column,
    label_column,
    may_be_a_split,
    number_labels,
    splits_in,
)
from splitaudit_edge.data.source import TEST_NAMES, TRAIN_NAMES, Source, Split, fingerprint_of, unused
from splitaudit_edge.data.walking import files_below

PATH_COLUMNS = ("path", "filepath", "imagepath", "filename", "file", "image", "img")
LABEL_COLUMNS = ("label", "class", "classname", "category", "target", "labels")
SPLIT_COLUMNS = ("split", "set", "subset")


class Entry(NamedTuple):
    path: str
    label: str
    split: str
    others: dict[str, str]  # These are the row's other cells, by their headings.


def _column(file: Path, header: list[str], names: tuple[str, ...]) -> int | None:
    return label_column(file, header, names, "") if set(names) & set(map(heading, header)) else None


def _cells(rows: list[Row], column: int) -> list[str]:
    return ["".join(cells[column : column + 1]) for _, cells in rows]


def table_in(file: Path, labels_in: str) -> tuple[list[str], list[Row]]:
    """Returns the header as it was typed, and the rows. Only a table of paths and labels needs no header."""
    known = {*PATH_COLUMNS, *LABEL_COLUMNS, *filter(None, [heading(labels_in)])}
    header, rows = read_table(file, PATH_COLUMNS)
    first = rows[0][1] if rows and not header else []
    if not any(map(is_media, first)) and (len(first) > 2 or known & set(map(heading, first))):
        return first, rows[1:]
    if any(first[2:]):
        raise InputError(
            f"{file} has several columns and no header. Give it one: path, label and, if wanted, split."
        )
    return header, rows


def _path_column(file: Path, header: list[str], rows: list[Row]) -> int:
    """Returns the column called `path` or the like, or else the only one that holds pictures' names."""
    if (named := _column(file, header, PATH_COLUMNS)) is not None:
        return named
    fitting = [column for column in range(len(header)) if all(map(is_media, _cells(rows, column)))]
    if len(fitting) != 1:
        raise InputError(
            f"{file} needs one column of image files, with their folders and endings. "
            f"It has {listing(header, 12)}: call the right one `path`, or add it."
        )
    return fitting[0]


def _names_in(folder: Path) -> dict[str, str]:
    with suppress(OSError):
        return {tidy(child.name): child.name for child in folder.iterdir()}
    return {}


def _as_on_disk(folder: Path, path: str, names_in: Callable[[Path], dict[str, str]]) -> str:
    """Spells a path's accents as the disk does. A Mac may store them apart from their letters."""
    if path.isascii() or (folder / path).exists():
        return path
    found = Path()
    for part in Path(path).parts:
        found /= names_in(folder / found).get(part, part)
    return str(found)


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


def entries_in(
    file: Path,
    split: str | None,
    lenient: bool,
    labels_in: str,
    warnings: list[str],
    holding_out: bool,
) -> Iterator[Entry]:
    """Yields the table's rows. `split` is that of a file which is one of several."""
    header, rows = table_in(file, labels_in)
    for line, cells in rows:
        if any(cells[len(header) or 2 :]):
            raise InputError(
                f"{file}, line {line}: more cells than columns. Quote a cell that holds the separator."
            )
    names = header or ["path", "label"]
    used = [_path_column(file, names, rows), label_column(file, names, LABEL_COLUMNS, labels_in)]
    if (named := _column(file, names, SPLIT_COLUMNS)) is not None:
        parts: list[str] | None = _cells(rows, named)
    else:
        others = {
            name: _cells(rows, column)
            for column, name in enumerate(names)
            if column not in used and not split
        }
        parts = _splits(file, others, warnings, holding_out)
    names_in = functools.cache(_names_in)
    columns = (*(_cells(rows, column) for column in used), parts or [split or "train"] * len(rows))
    for (line, cells), path, label, part in zip(rows, *columns, strict=True):
        if not (path and label):
            raise InputError(f"{file}, line {line}: the {'label' if path else 'path'} is missing")
        if folded(part) not in TRAIN_NAMES + TEST_NAMES:
            raise InputError(f"{file}, line {line}: the split is {part!r}, and not train, val or test")
        path = _as_on_disk(file.parent, as_posix(path), names_in)
        if not (lenient or (file.parent / path).is_file()):
            advice = " If the table holds the samples itself, give --input-columns." * (len(names) > 2)
            raise InputError(
                f"{file}, line {line}: there is no file {file.parent / path}.{advice}".rstrip(".")
            )
        others_in_row = {
            heading(name): cell
            for column, (name, cell) in enumerate(zip(names, cells, strict=False))
            if column not in used
        }
        yield Entry(path, label, folded(part), others_in_row)


def read_listings(
    files: dict[str, Path], lenient: bool = False, labels_in: str = "", holding_out: bool = False
) -> Source:
    """Reads CSV files from one folder. Each key of `files` is the split of the rows that name none."""
    warnings: list[str] = []
    entries = [
        entry
        for split, file in files.items()
        for entry in entries_in(
            file, split if len(files) > 1 else None, lenient, labels_in, warnings, holding_out
        )
    ]
    return source_of(entries, next(iter(files.values())).parent, list(files.values()), warnings)


def source_of(entries: Sequence[Entry], root: Path, tables: Sequence[Path], warnings: list[str]) -> Source:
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
    fingerprint = fingerprint_of(tables, train, *([test] if test else []))

    def unlisted() -> list[str]:
        """Returns the pictures that no row lists, since removing a photo's line does not delete it."""
        listed = {as_posix(entry.path) for entry in entries}
        suffixes = suffixes_of(list(listed))
        below = (os.path.relpath(file, root) for file in files_below(str(root), [], fault=lambda _: None))
        return [path for path in below if path.lower().endswith(suffixes) and as_posix(path) not in listed]

    return Source(classes, train, test, fingerprint, tuple(warnings), is_a_listing=True, unlisted=unlisted)

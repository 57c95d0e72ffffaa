"""CSV files of image paths and labels."""

from collections.abc import Container, Iterator
from pathlib import Path

from splitaudit_common.errors import InputError
from splitaudit_common.names import as_posix, folded
from splitaudit_common.tables import read_table
from splitaudit_edge.data.source import (
    TEST_NAMES,
    TRAIN_NAMES,
    Source,
    Split,
    fingerprint_of,
    number_labels,
)

_PATH = ("path", "filepath", "imagepath", "filename", "file", "image", "img")
_LABEL = ("label", "class", "classname", "category", "target", "labels")
_SPLIT = ("split", "set", "subset")


def _column(file: Path, header: list[str], names: tuple[str, ...]) -> int | None:
    for name in names:
        if header.count(name) > 1:
            raise InputError(f"{file} has two columns called {name}")
        if name in header:
            return header.index(name)
    return None


def _entries(file: Path, split: str, deleted: Container[str]) -> Iterator[tuple[str, str, str]]:
    """(path, label, split) of each row."""
    header, rows = read_table(file, _PATH)
    columns = [_column(file, header, names) for names in (_PATH, _LABEL, _SPLIT)] if header else [0, 1, None]
    if columns[1] is None:
        raise InputError(f"{file} has no column of labels. Call it one of: {', '.join(_LABEL)}.")
    for line, cells in rows:
        if any(cells[len(header) or 2 :]):
            raise InputError(
                f"{file}, line {line}: more cells than columns. Quote a cell that holds the separator, "
                "and give the columns a header: path, label and, if wanted, split."
            )
        path, label, part = ("".join(cells[n : n + 1]) if n is not None else split for n in columns)
        if not (path and label):
            raise InputError(f"{file}, line {line}: the {'label' if path else 'path'} is missing")
        if folded(part) not in TRAIN_NAMES + TEST_NAMES:
            raise InputError(f"{file}, line {line}: the split is {part!r}, and not train, val or test")
        if not (file.parent / as_posix(path)).is_file():
            if as_posix(path) in deleted:
                continue
            raise InputError(f"{file}, line {line}: there is no file {file.parent / as_posix(path)}")
        yield as_posix(path), label, folded(part)


def read_listings(files: dict[str, Path], deleted: Container[str] = ()) -> Source:
    """`files` are in one folder, by the split of those of their rows that name none."""
    entries = [entry for split, file in files.items() for entry in _entries(file, split, deleted)]
    root = next(iter(files.values())).parent
    classes, [labels] = number_labels([label for _, label, _ in entries])
    present = {part for _, _, part in entries}

    def split_of(names: tuple[str, ...]) -> Split:
        chosen = [number for number, entry in enumerate(entries) if entry[2] in names]
        return Split.of_files(labels[chosen], root, [entries[number][0] for number in chosen])

    test = next((split_of((name,)) for name in TEST_NAMES if name in present), None)
    fingerprint = fingerprint_of([*files.values(), *(root / path for path, _, _ in entries)])
    return Source(classes, split_of(TRAIN_NAMES), test, fingerprint)

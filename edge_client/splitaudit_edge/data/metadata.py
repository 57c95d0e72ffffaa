"""Reads folders of images as Hugging Face lays them out, with metadata.csv or metadata.jsonl beside them.

The labels in such a file win over the names of folders. A file with no labels, such as one of captions, is
no reason to leave class folders unread.
"""

import glob
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

from splitaudit_common.errors import InputError, listing
from splitaudit_common.names import tidy
from splitaudit_common.tables import heading
from splitaudit_edge.data.folders import place_in_order
from splitaudit_edge.data.listings import LABEL_COLUMNS, Entry, entries_in, source_of, table_in
from splitaudit_edge.data.source import TEST_NAMES, TRAIN_NAMES, Source, words_of
from splitaudit_edge.data.walking import is_stray

_NAMES = ("metadata.csv", "metadata.jsonl")


def _split_of(path: str) -> str | None:
    """Returns the split that a path's first folder is named for."""
    words = words_of(path.partition("/")[0]) if "/" in path else []
    return next((name for name in TRAIN_NAMES + TEST_NAMES if name in words), None)


def _subfolders(folder: Path) -> list[Path]:
    return sorted(child for child in folder.glob("*/") if child.is_dir() and not is_stray(child.name))


def _tables_below(root: Path) -> list[Path]:
    children = _subfolders(root)
    in_splits = [inner for child in children if _split_of(f"{child.name}/") for inner in _subfolders(child)]
    return [
        folder / name
        for folder in (root, *children, *in_splits)
        for name in _NAMES
        if (folder / name).is_file()
    ]


def _entries(root: Path, table: Path, lenient: bool, labels_in: str, warnings: list[str]) -> Iterator[Entry]:
    """Yields a table's rows with paths that start at `root`. A folder named for a split gives theirs."""
    start = table.parent.relative_to(root)
    for entry in entries_in(table, _split_of(f"{start}/"), lenient, labels_in, warnings, holding_out=False):
        path = str(start / entry.path)
        yield entry._replace(path=path, split=_split_of(path) or entry.split)


def _within_its_split(entry: Entry) -> str:
    return entry.path.partition("/")[2] if _split_of(entry.path) else entry.path


def _named_as_the_folders(source: Source, entries: list[Entry]) -> Source:
    """Gives labels that are numbers the names of the class folders, if there are just as many of those."""
    paths = (PurePosixPath(_within_its_split(entry)) for entry in entries)
    folders = tuple(sorted({tidy(path.parts[0]) for path in paths if len(path.parts) > 1}))
    if source.classes != tuple(map(str, range(len(folders)))) or any(name.isdecimal() for name in folders):
        return source
    agreeing = sum(
        _within_its_split(entry).startswith(f"{folders[int(float(entry.label))]}/") for entry in entries
    )
    return replace(source, classes=folders) if agreeing > len(entries) / 2 else source


def read_with_metadata(root: Path, lenient: bool, labels_in: str) -> Source | None:
    """Returns None if the folder has no such file, or if its class folders are to give the labels."""
    tables = _tables_below(root)
    wanted = {heading(labels_in)} if labels_in else set(LABEL_COLUMNS)
    has_labels = any(wanted & set(map(heading, table_in(table, labels_in)[0])) for table in tables)
    has_class_folders = any(
        _subfolders(child) or not _split_of(f"{child.name}/") for child in _subfolders(root)
    )
    if not tables or (has_class_folders and not (has_labels or labels_in)):
        return None
    warnings: list[str] = []
    entries = [entry for table in tables for entry in _entries(root, table, lenient, labels_in, warnings)]
    # They get the order of a folder, so that adding a table changes neither training nor what is held out.
    entries.sort(key=lambda entry: place_in_order(_within_its_split(entry)))
    source = _named_as_the_folders(source_of(entries, root, tables, warnings), entries)
    if unlisted := source.unlisted():
        said = f"{len(unlisted)} images have no row in {tables[0].name}, and were left out"
        source = replace(source, warnings=(*source.warnings, f"{said}: {listing(list(unlisted), 3)}"))
    return source


def require_one_configuration(root: Path) -> None:
    """Refuses a folder with several configurations of a data set, which are alternatives to each other."""
    card = (root / "README.md").read_text("utf-8-sig", "replace") if (root / "README.md").is_file() else ""
    front_matter = card.split("\n---")[0] if card.startswith("---") else ""
    declared = set(re.findall(r"config_name:\s*['\"]?([^'\"\s]+)", front_matter))
    present = {
        name
        for name in declared
        if any(root.glob(f"{glob.escape(name)}*")) or any(root.glob(f"*/{glob.escape(name)}*"))
    }
    # Without a card, folders that each have the first shard of a training split tell the same.
    firsts = [
        shard for pattern in ("*/", "*/*/") for shard in root.glob(f"{pattern}train-00000-of-*.parquet")
    ]
    names = present if len(present) > 1 else {str(shard.parent.relative_to(root)) for shard in firsts}
    if len(names) > 1:
        raise InputError(
            f"{root} holds several configurations of a data set: {listing(sorted(names))}. "
            "Give the folder of one as --data."
        )

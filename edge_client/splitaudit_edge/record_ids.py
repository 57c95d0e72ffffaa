"""Finds the samples that a user's record ids name."""

import fnmatch
import posixpath
import re
from collections.abc import Collection, Sequence

import numpy as np

from splitaudit_common.evidence.requests import any_suffix, keyed_id
from splitaudit_common.names import as_posix, record_id
from splitaudit_common.searches import search_in
from splitaudit_common.sequences import sound
from splitaudit_edge.data.columns import Column, digests_of
from splitaudit_edge.data.folders import IMAGE_SUFFIXES
from splitaudit_edge.data.source import Array
from splitaudit_edge.splits import DecodedSplit, key_of


def _without_edge(name: str, edge: str) -> set[str]:
    return {as_posix(name), as_posix(as_posix(name).removeprefix(f"{edge}:"))}


def paths_named(name: str, edge: str) -> list[str]:
    """Returns the paths that an id could mean. It may leave out the edge, and the folder train/."""
    return [start + path for path in _without_edge(name, edge) for start in ("", "train/")]


def converted_keys(path: str) -> list[int]:
    """Returns the keys that a file would have as each type of image."""
    stem = posixpath.splitext(path)[0]
    return [
        key_of(stem + spelling)
        for suffix in (*IMAGE_SUFFIXES, *sound.SUFFIXES)
        for spelling in (suffix, suffix.upper())
    ]


def former_keys(split: DecodedSplit) -> dict[int, int]:
    """Maps each id that a sample may have had before it was altered to that sample's row in `split`."""
    converted = {key: row for row, path in enumerate(split.paths()) for key in converted_keys(path)}
    return converted | {key: row for row, key in enumerate(split.keys.tolist())}


def keys_named(name: str, edge: str, split: DecodedSplit) -> list[int]:
    if search_in(name):
        return []
    if split.split.paths is not None:
        return [*map(key_of, paths_named(name, edge))]
    pattern = rf"{split.prefix}(\d{{1,18}})"
    rows = (re.fullmatch(pattern, record_id(spelling), re.ASCII) for spelling in _without_edge(name, edge))
    return [int(row[1]) for row in rows if row]


def _rows_in_column(
    split: DecodedSplit, column: Column | None, values: dict[int, str]
) -> dict[int, list[int]]:
    """Looks values up, which are by position in a list of ids."""
    if column is None:
        return {}
    (rows, digests), wanted = column.table, digests_of(values.values())["exact"]
    matches = np.isin(digests["exact"], wanted)
    rows, digests = rows[matches], digests["exact"][matches]
    is_here, by_digest = np.isin(rows, split.split.rows), dict[int, list[int]]()
    for row, digest in zip(np.searchsorted(split.split.rows, rows[is_here]), digests[is_here], strict=True):
        by_digest.setdefault(int(digest), []).append(int(row))
    return {
        position: by_digest.get(digest, []) for position, digest in zip(values, wanted.tolist(), strict=True)
    }


def _rows_searched(ids: Sequence[str], edge: str, split: DecodedSplit) -> dict[int, list[int]]:
    """Resolves the searches among `ids`, but for photos, which name no record outright."""
    rows: dict[int, list[int]] = {}
    subjects, cells = dict[int, str](), dict[str, dict[int, str]]()
    for position, search in enumerate(map(search_in, ids)):
        if search and search.kind == "subject":
            subjects[position] = search.value
        elif search and search.kind == "column":
            heading, _, cell = search.value.partition("/")
            cells.setdefault(heading, {})[position] = cell.removeprefix(f"{edge}:")
        elif search and search.kind == "match":
            fits = re.compile("|".join(map(fnmatch.translate, paths_named(search.value, edge)))).match
            rows[position] = [row for row, name in enumerate(split.ids()) if fits(as_posix(name))]
    rows |= _rows_in_column(split, split.split.subjects if subjects else None, subjects)
    for heading, values in cells.items():
        rows |= _rows_in_column(split, split.split.columns.get(heading), values)
    return rows


def rows_named(ids: Sequence[str], edge: str, split: DecodedSplit) -> dict[int, list[int]]:
    """Returns the rows of `split` by position in `ids`, for those ids that name any."""
    keys = [keys_named(name, edge, split) for name in ids]
    rows: dict[int, list[int]] = {}
    wanted = np.array([key for id_keys in keys for key in id_keys], np.uint64)
    for row in np.flatnonzero(np.isin(split.keys, wanted)):
        rows.setdefault(int(split.keys[row]), []).append(int(row))
    rows_by_id = ([row for key in id_keys for row in rows.get(key, ())] for id_keys in keys)
    named = dict(enumerate(rows_by_id)) | _rows_searched(ids, edge, split)
    return {position: id_rows for position, id_rows in named.items() if id_rows}


def has_keyed_id(split: DecodedSplit, edge: str, key: str, keyed_ids: Collection[str]) -> Array:
    """Tells which samples have one of these ids, in any spelling that a request may have used."""
    wanted, names = set(keyed_ids), split.ids()

    def is_wanted(name: str) -> bool:
        forms = {name, any_suffix(name)} if split.split.paths else {name}
        spellings = forms | {form.removeprefix("train/") for form in forms}
        texts = (f"{start}{spelling}" for spelling in spellings for start in ("", f"{edge}:"))
        return any(keyed_id(key, text.encode(errors="replace").decode()) in wanted for text in texts)

    return np.array([is_wanted(name) for name in names], bool)

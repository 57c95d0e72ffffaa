"""From the ids that a user typed to the samples that they name."""

import re
from collections.abc import Sequence

import numpy as np

from splitaudit_common.names import as_posix, record_id
from splitaudit_edge.cache import DecodedSplit, key_of


def keys_named(name: str, edge: str, files: bool, prefix: str = "") -> list[int]:
    """`prefix` goes before the row numbers of a split that has numbers of its own."""
    spellings = {as_posix(name), as_posix(as_posix(name).removeprefix(f"{edge}:"))}
    if files:
        return [key_of(start + each) for each in spellings for start in ("", "train/")]
    rows = (re.fullmatch(rf"{prefix}(\d{{1,18}})", record_id(each), re.ASCII) for each in spellings)
    return [int(row[1]) for row in rows if row]


def rows_named(ids: Sequence[str], edge: str, split: DecodedSplit, prefix: str = "") -> dict[int, list[int]]:
    """By position in `ids`, for those that name any."""
    keys = [keys_named(name, edge, split.split.paths is not None, prefix) for name in ids]
    rows: dict[int, list[int]] = {}
    for row in np.flatnonzero(np.isin(split.keys, np.array([k for each in keys for k in each], np.uint64))):
        rows.setdefault(int(split.keys[row]), []).append(int(row))
    found = ([row for key in each for row in rows.get(key, ())] for each in keys)
    return {position: each for position, each in enumerate(found) if each}

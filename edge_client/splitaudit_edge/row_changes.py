"""Compares two scans of data whose records are rows, which are known by numbers that can shift."""

import numpy as np

from splitaudit_edge.contents import among
from splitaudit_edge.data.source import Array


def by_number(rows: Array, apart: bool) -> Array:
    """Returns one sequence of rows: the test rows that are numbered `apart`, or else all the others."""
    chosen: Array = rows[rows["apart"] == apart]
    return chosen[np.argsort(chosen["key"])]


def _unchanged(old: Array, new: Array) -> Array | None:
    """Tells which old rows are as they were. Returns None if any row has plainly moved, or been cut off."""
    if len(new) < len(old) or not np.array_equal(new["key"][: len(old)], old["key"]):
        return None
    unchanged: Array = new["hash"][: len(old)] == old["hash"]
    return None if among(old["hash"][~unchanged], new["hash"]).any() else unchanged


def _labels_fix_the_order(old: Array, new: Array) -> bool:
    """Returns whether a shift would show in the labels: they are the same, and have no runs or repeats."""
    labels = old["label"]
    if not np.array_equal(new["label"][: len(old)], labels):
        return False
    text = "".join(chr(label + 1) for label in labels.tolist())
    changes = int((labels[1:] != labels[:-1]).sum())
    return changes >= max(16, len(labels) / 4) and text[: len(text) // 2] not in text[1:]


def stayed_in_place(old: Array, new: Array, chosen: Array) -> bool:
    """Returns whether each `chosen` old row still has its number, going by its neighbours or the labels."""
    if (unchanged := _unchanged(old, new)) is None:
        return False
    if chosen.all():
        return np.array_equal(new["label"][: len(old)], old["label"])
    settled = np.pad(unchanged | chosen, 1, constant_values=True)
    return bool((settled[:-2] & settled[2:])[chosen].all()) or _labels_fix_the_order(old, new)


def were_deleted(old: Array, new: Array, vanished: Array, fresh: Array) -> bool:
    """Returns whether rows were only taken out, and others added after all that the old data had."""
    survivors = np.flatnonzero(among(old["hash"], new["hash"]))
    if not len(survivors) or np.flatnonzero(vanished).max() > survivors.max():
        return False
    kept = among(new["hash"], old["hash"])
    in_order = np.array_equal(new["hash"][kept], old["hash"][survivors])
    return in_order and bool(np.flatnonzero(fresh).min() > np.flatnonzero(kept).max())


def may_be_renumbered(last: Array, today: Array) -> bool:
    """Returns whether some number may name another record today than it did at the last scan."""
    for apart in (False, True):
        old, new = by_number(last, apart), by_number(today, apart)
        unchanged = _unchanged(old[: len(new)], new)
        if unchanged is None:
            return True
        mostly_changed = 2 * unchanged.sum() < len(unchanged)
        if mostly_changed and not _labels_fix_the_order(old[: len(new)], new):
            return True
    return False


def is_cut_short(last: Array, today: Array) -> bool:
    """Returns whether today's rows are just the start of the last scan's, as while an export is written."""
    sequences = [(by_number(last, apart), by_number(today, apart)) for apart in (False, True)]
    return len(today) < len(last) and all(
        np.array_equal(old["hash"][: len(new)], new["hash"]) for old, new in sequences
    )

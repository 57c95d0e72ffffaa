"""Keeps an erased record excluded when its content is altered.

An exclusion knows a record by the hash of its content, which an edit, a conversion or a new export changes.
So after each scan the edge looks for other content under an erased id, and excludes that too. A file's id is
its path, which stays. A row's id is its number, which may not: where that is in doubt the edge asks an
operator, and trains on nothing new until it has the answer.
"""

from collections.abc import Sequence

import numpy as np

from splitaudit_edge import migration, scans
from splitaudit_edge.cache import DecodedSplit
from splitaudit_edge.contents import among, to_hex
from splitaudit_edge.data.source import Array
from splitaudit_edge.exclusions import Exclusion, Exclusions
from splitaudit_edge.originals import sha256_of


def follow(exclusions: Exclusions, splits: Sequence[DecodedSplit], last: Array) -> Exclusions:
    """Returns the exclusions as they must be for today's `splits`. `last` has the previous scan's rows."""
    today, followed = scans.rows_of(splits), {}
    for name, exclusion in exclusions.items():
        exclusion = exclusion.adding("copies", migration.formerly_hashed_as(exclusion.hashes, splits))
        if exclusion.forget.classes:
            followed[name] = _follow_class(exclusion, today)
        elif splits[0].split.paths is None:
            followed[name] = follow_rows(exclusion, today, last)
        else:
            followed[name] = _follow_files(exclusion, splits, last)
    return followed


def _follow_class(exclusion: Exclusion, today: Array) -> Exclusion:
    """Notes the samples of an erased class, so that renaming its folder does not bring them back."""
    inside = np.isin(today["label"], exclusion.forget.classes)
    # An identical sample with another label belongs to a class that stays. A blank row has only a number.
    members = today["hash"][inside & ~today["blank"]]
    return exclusion.adding("copies", to_hex(members[~among(members, today["hash"][~inside])]))


def _follow_files(exclusion: Exclusion, splits: Sequence[DecodedSplit], last: Array) -> Exclusion:
    """Excludes whatever has the path of an erased file, under any suffix."""
    erased = [among(split.hashes, exclusion.hashes) for split in splits]
    stems = np.concatenate(
        [exclusion.stem_keys, *(s.stem_keys[e] for s, e in zip(splits, erased, strict=True))]
    )
    found: dict[str, list[str]] = {"copies": [], "altered": []}
    taken_over = []
    for split, is_erased in zip(splits, erased, strict=True):
        namesakes = split.subset(np.isin(split.stem_keys, stems) & ~is_erased)
        # A record that was known under another name has been renamed to this one, and is not the erased one.
        renamed = among(namesakes.hashes, last["hash"][~np.isin(last["key"], stems)])
        taken_over += namesakes.stem_keys[renamed].tolist()
        suspects = namesakes.subset(~renamed)
        for path, content in zip(suspects.paths(), to_hex(suspects.hashes), strict=True):
            same_bytes = sha256_of(split.split.root / path) in exclusion.file_hashes
            found["copies" if same_bytes else "altered"].append(content)
    exclusion = exclusion.adding("copies", found["copies"]).adding("altered", found["altered"])
    return exclusion.with_stem_keys(np.setdiff1d(stems, np.array(taken_over, np.uint64)))


def follow_rows(exclusion: Exclusion, today: Array, last: Array) -> Exclusion:
    """Compares two scans of data whose records are rows. Counts as unplaced those that it loses track of."""
    for apart in (False, True):
        old, new = _by_number(last, apart), _by_number(today, apart)
        erased = among(old["hash"], exclusion.hashes)
        vanished = erased & ~among(old["hash"], today["hash"])
        if not vanished.any():
            continue
        fresh = ~among(new["hash"], last["hash"]) & ~among(new["hash"], exclusion.hashes) & ~new["blank"]
        if not fresh.any():
            continue
        if _stayed_in_place(old, new, erased):
            successors = new["hash"][: len(old)][vanished & fresh[: len(old)]]
            exclusion = exclusion.adding("altered", to_hex(successors))
        elif not _were_deleted(old, new, vanished, fresh):
            exclusion = exclusion.replacing(unplaced=max(exclusion.unplaced, int(vanished.sum())))
    return exclusion


def _by_number(rows: Array, apart: bool) -> Array:
    chosen: Array = rows[rows["apart"] == apart]
    return chosen[np.argsort(chosen["key"])]


def _stayed_in_place(old: Array, new: Array, erased: Array) -> bool:
    """Whether each erased row still has its number, going by the rows around it or by the labels."""
    if len(new) < len(old) or not np.array_equal(new["key"][: len(old)], old["key"]):
        return False
    unchanged = new["hash"][: len(old)] == old["hash"]
    if (among(old["hash"], new["hash"]) & ~unchanged).any():
        return False
    same_labels = np.array_equal(new["label"][: len(old)], old["label"])
    if erased.all():
        return same_labels
    settled = np.pad(unchanged | erased, 1, constant_values=True)
    between_unchanged_rows = (settled[:-2] & settled[2:])[erased].all()
    return bool(between_unchanged_rows or (same_labels and _labels_fix_the_order(old["label"])))


def _labels_fix_the_order(labels: Array) -> bool:
    """Whether rows could hardly move without changing the labels, which neither come in runs nor repeat."""
    changes = int((labels[1:] != labels[:-1]).sum())
    text = "".join(chr(label + 1) for label in labels.tolist())
    return changes >= max(16, len(labels) / 4) and text[: len(text) // 2] not in text[1:]


def _were_deleted(old: Array, new: Array, vanished: Array, fresh: Array) -> bool:
    """Whether rows were only taken out, and others added at the end, after all that the old data had."""
    survivors = np.flatnonzero(among(old["hash"], new["hash"]))
    if not len(survivors) or np.flatnonzero(vanished).max() > survivors.max():
        return False
    kept = among(new["hash"], old["hash"])
    in_order = np.array_equal(new["hash"][kept], old["hash"][survivors])
    return in_order and bool(np.flatnonzero(fresh).min() > np.flatnonzero(kept).max())

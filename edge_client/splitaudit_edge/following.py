"""Keeps an erased record excluded when its content is altered.

An exclusion knows a record by the hash of its content, which an edit, a conversion or a new export changes.
So after each scan the edge looks for other content under an erased id, and excludes that too. A file's id is
its path, which stays. A row's id is its number, which may not: where that is in doubt the edge asks an
operator, and trains on nothing new until it has the answer.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from splitaudit_edge import migration, scans
from splitaudit_edge.contents import HASH, among, from_hex, to_hex
from splitaudit_edge.data.source import Array
from splitaudit_edge.exclusions import Exclusion, Exclusions
from splitaudit_edge.originals import sha256_of
from splitaudit_edge.record_ids import former_keys
from splitaudit_edge.row_changes import by_number, stayed_in_place, were_deleted
from splitaudit_edge.splits import DecodedSplit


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
    erased_stems = [split.stem_keys[mask] for split, mask in zip(splits, erased, strict=True)]
    stems = np.concatenate([exclusion.stem_keys, *erased_stems])
    additions: dict[str, list[str]] = {"copies": [], "altered": []}
    taken_over = []
    for split, is_erased in zip(splits, erased, strict=True):
        namesakes = split.subset(np.isin(split.stem_keys, stems) & ~is_erased)
        # A record that was known under another name has been renamed to this one, and is not the erased one.
        renamed = among(namesakes.hashes, last["hash"][~np.isin(last["key"], stems)])
        taken_over += namesakes.stem_keys[renamed].tolist()
        suspects = namesakes.subset(~renamed & ~among(namesakes.hashes, from_hex(exclusion.released)))
        for path, content in zip(suspects.paths(), to_hex(suspects.hashes), strict=True):
            same_bytes = sha256_of(split.split.root / path) in exclusion.file_hashes
            additions["copies" if same_bytes else "altered"].append(content)
    exclusion = exclusion.adding("copies", additions["copies"]).adding("altered", additions["altered"])
    return exclusion.with_stem_keys(np.setdiff1d(stems, np.array(taken_over, np.uint64)))


def follow_rows(exclusion: Exclusion, today: Array, last: Array) -> Exclusion:
    """Compares two scans of data whose records are rows. Counts as unplaced those that it loses track of."""
    if today.tobytes() == last.tobytes():
        return exclusion
    for apart in (False, True):
        old, new = by_number(last, apart), by_number(today, apart)
        erased = among(old["hash"], exclusion.hashes)
        vanished = _vanished(old, new, erased)
        if not vanished.any():
            continue
        unknown = ~among(new["hash"], last["hash"]) & ~among(new["hash"], exclusion.hashes)
        # A blank row is known only by its number, so one that has shifted looks like a new one.
        if (lost := vanished & old["blank"]).any() and (unknown & new["blank"]).any():
            exclusion = exclusion.replacing(unplaced=max(exclusion.unplaced, int(lost.sum())))
        fresh = unknown & ~new["blank"]
        if not fresh.any():
            continue
        if stayed_in_place(old, new, erased):
            successors = new["hash"][: len(old)][vanished & fresh[: len(old)]]
            exclusion = exclusion.adding("altered", to_hex(successors))
        elif not were_deleted(old, new, vanished, fresh):
            exclusion = exclusion.replacing(unplaced=max(exclusion.unplaced, int(vanished.sum())))
    return exclusion


def _vanished(old: Array, new: Array, erased: Array) -> Array:
    """Tells which erased rows have gone. They are counted, since an identical row may stay behind."""
    before = Counter(old["hash"][erased].tolist())
    after = Counter(new["hash"][among(new["hash"], old["hash"][erased])].tolist())
    return among(old["hash"], np.frombuffer(b"".join(before - after), HASH))


def later_forms(hashes: Array, splits: Sequence[DecodedSplit], rosters: Sequence[Array]) -> Array:
    """Returns the samples that took the id of one of `hashes` which has gone, and so on from those.

    A record may have been altered, trained on, and moved again, and then only the rosters connect its forms.
    """
    present, today = np.concatenate([split.hashes for split in splits]), splits[0]
    forms, newest = hashes, hashes
    while len(gone := newest[~among(newest, present)]):
        listing = [roster for roster in rosters if among(roster["hash"], gone).any()]
        former = [roster["key"][among(roster["hash"], gone)] for roster in listing]
        keys = np.unique(np.concatenate([today.keys[:0], *former]))
        if not len(keys):
            break
        rows = former_keys(today)
        candidates = [today.hashes[[rows[key] for key in keys.tolist() if key in rows]]]
        candidates += [roster["hash"][np.isin(roster["key"], keys)] for roster in rosters]
        newest = np.unique(np.concatenate(candidates))
        # A sample that one step read beside the record is another record, whatever id it has had since.
        newest = newest[~among(newest, np.concatenate([forms, *(roster["hash"] for roster in listing)]))]
        forms = np.concatenate([forms, newest])
    return forms[len(hashes) :]

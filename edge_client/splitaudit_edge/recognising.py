"""Extends an exclusion to the records that it does not name: a person's others, copies and look-alikes.

This runs when an edge is told of a request, and for whatever arrives afterwards, for as long as it exists.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from splitaudit_common.config import DataConfig
from splitaudit_common.evidence.requests import Decision
from splitaudit_edge.contents import HASH, among, first_places, from_hex, sealed, to_hex, unsealed
from splitaudit_edge.data.columns import VALUE, Column
from splitaudit_edge.data.source import Array, Source
from splitaudit_edge.exclusions import Exclusion, covered
from splitaudit_edge.history import History
from splitaudit_edge.index import RecordIndex
from splitaudit_edge.likeness import Pictures, may_be_among
from splitaudit_edge.originals import sha256_of
from splitaudit_edge.splits import DecodedSplit, stem_key_of

# Without asking, a request takes at most this share of an edge by likeness, or this many samples if more.
MOST_ALIKE, ALWAYS_ALLOWED = 0.01, 20
_NONE = np.empty(0, HASH)


class Alike(NamedTuple):
    """The hashes of the samples that are like some pictures."""

    copies: Array
    look_alikes: Array
    crowded: bool = False  # There are so many that none is taken for a copy.


def of_subjects(split: DecodedSplit, subjects: Array, spelling: str = "exact") -> Array:
    """Tells which samples belong to any of these people."""
    column = split.split.subjects
    return np.isin(split.split.rows, column.rows_with(subjects, spelling) if column else [])


class Recogniser:
    """Searches an edge's samples, as they were at one scan."""

    def __init__(
        self,
        config: DataConfig,
        source: Source,
        index: RecordIndex,
        splits: Sequence[DecodedSplit],
        subjects: History,
        signatures: History,
    ) -> None:
        self._config, self._source, self._index, self._splits = config, source, index, splits
        self._former_subjects, self._former_signatures = subjects, signatures

    # Subjects

    def subjects_today(self) -> tuple[Array, Array]:
        """Returns a sample's hash and a subject, for each subject of each sample."""
        hashes, subjects = [_NONE], [np.empty(0, VALUE)]
        for split in self._splits:
            if split.split.subjects:
                rows, values = split.split.subjects.table
                is_here = np.isin(rows, split.split.rows)
                hashes.append(split.hashes[np.searchsorted(split.split.rows, rows[is_here])])
                subjects.append(values[is_here])
        return np.concatenate(hashes), np.concatenate(subjects)

    def _of_subjects(self, subjects: Array, spelling: str) -> Array:
        return np.concatenate(
            [split.hashes[of_subjects(split, subjects, spelling)] for split in self._splits]
        )

    def formerly_of(self, subjects: Array) -> Array:
        rows = self._former_subjects.rows()
        return np.asarray(rows["hash"][np.isin(rows["value"]["exact"], subjects["exact"])])

    def _with_unlisted(self, exclusion: Exclusion) -> Exclusion:
        """Counts among the originals a person's pictures that are no samples, as in an unread folder."""
        if not self._config.subject_pattern:
            return exclusion
        paths = self._source.unlisted()
        rows = Column.in_paths(self._config.subject_pattern, paths).rows_with(exclusion.barred_subjects)
        theirs = [paths[row] for row in rows.tolist()]
        stems = np.array([*map(stem_key_of, theirs)], np.uint64)
        file_hashes = {sha256_of(self._splits[0].split.root / path) for path in theirs} - {""}
        return exclusion.with_stem_keys(np.concatenate([exclusion.stem_keys, stems])).adding(
            "file_hashes", file_hashes
        )

    def with_subjects(self, exclusion: Exclusion) -> Exclusion:
        """Adds the records of the exclusion's subjects.

        A record that only used to be theirs, or whose subject has other capitals, may be somebody else's.
        """
        if not len(subjects := exclusion.barred_subjects):
            return exclusion
        theirs = self._of_subjects(subjects, "exact")
        doubtful = np.concatenate([self._of_subjects(subjects, "folded"), self.formerly_of(subjects)])
        exclusion = exclusion.adding("unreported", set(to_hex(theirs)) - exclusion.certain)
        exclusion = _extended(exclusion, Alike(theirs, doubtful))
        return self._with_unlisted(self._with_former_pictures(exclusion, doubtful))

    def _with_former_pictures(self, exclusion: Exclusion, doubtful: Array) -> Exclusion:
        """Keeps the signatures of doubtful records, so that none escapes by being saved again."""
        undecided = exclusion.undecided
        kept = {
            content: picture for content, picture in exclusion.former_pictures.items() if content in undecided
        }
        for content in sorted(undecided.intersection(to_hex(doubtful)) - kept.keys()):
            kept |= dict(
                zip(
                    [content], sealed(exclusion.secret, self.signatures_of(from_hex([content]))), strict=False
                )
            )
        return exclusion.replacing(former_pictures=kept)

    # Likeness

    @functools.cached_property
    def _distinct(self) -> Array:
        """Returns the places in the index of the pictures, with identical ones counted once."""
        entries = self._index.entries
        places = first_places(entries["hash"])
        return np.asarray(places[entries["outline"][places].any(1)])

    @functools.cached_property
    def _pictures(self) -> Pictures:
        places = self._distinct
        return Pictures(
            self._index.entries["outline"][places],
            lambda chosen: self._index.signatures(places[chosen]),
            lambda position: self._index.picture(int(places[position])),
        )

    def signatures_of(self, hashes: Array) -> Array:
        """Returns the signatures of those samples that are pictures, and that it has or was trained on."""
        entries, former = self._index.entries, self._former_signatures.rows()
        places = self._distinct[among(entries["hash"][self._distinct], hashes)]
        gone = among(former["hash"], hashes) & ~among(former["hash"], entries["hash"][places])
        return np.concatenate([self._index.signatures(places), former["value"][gone]])

    def alike(self, signatures: Array, known: Array = _NONE, within: Array | None = None) -> Alike:
        """Finds the copies and look-alikes of pictures, other than the `known` samples."""
        hashes, none = self._index.entries["hash"], np.empty(0, int)
        found = [
            (none, none),
            *self._pictures.like(signatures, np.flatnonzero(among(hashes[self._distinct], known))),
        ]
        copies, look_alikes = (
            hashes[self._distinct[np.unique(np.concatenate(places))]] for places in zip(*found, strict=True)
        )
        copies, look_alikes = (
            kind[~among(kind, known) & (True if within is None else among(kind, within))]
            for kind in (copies, look_alikes)
        )
        everything = np.unique(np.concatenate([copies, look_alikes]))
        if len(everything) > max(ALWAYS_ALLOWED, MOST_ALIKE * len(hashes)):
            return Alike(_NONE, everything, crowded=True)
        return Alike(copies, look_alikes)

    def with_alike(self, exclusion: Exclusion, signatures: Array, within: Array | None = None) -> Exclusion:
        """Adds the copies and look-alikes of these pictures. With `within`, only those samples are added."""
        if not len(signatures):
            return exclusion
        known = from_hex((*exclusion.contents, *exclusion.copies, *exclusion.released))
        return _extended(exclusion, self.alike(signatures, known, within))

    def with_arrivals(self, exclusion: Exclusion, arrived: Array) -> Exclusion:
        """Adds the copies and look-alikes among the samples that have come since the last scan."""
        if exclusion.former_pictures and len(arrived):
            alike = self.alike(unsealed(exclusion.secret, exclusion.former_pictures.values()), within=arrived)
            exclusion = _extended(exclusion, Alike(_NONE, np.concatenate([alike.copies, alike.look_alikes])))
        if not (exclusion.signatures and len(arrived)):
            return exclusion
        signatures, entries = unsealed(exclusion.secret, exclusion.signatures), self._index.entries
        outlines = entries["outline"][among(entries["hash"], arrived)]
        return self.with_alike(exclusion, signatures[may_be_among(signatures, outlines)], arrived)


def _extended(exclusion: Exclusion, alike: Alike) -> Exclusion:
    certain = exclusion.certain
    copies = set(to_hex(alike.copies)) - certain
    look_alikes = set(to_hex(alike.look_alikes)) - certain - copies - set(exclusion.released)
    if copies.intersection(exclusion.altered):
        exclusion = exclusion.replacing(altered=sorted(set(exclusion.altered) - copies))
    exclusion = exclusion.adding("copies", copies).adding("recognised", copies)
    exclusion = exclusion.adding("altered", look_alikes).adding("look_alikes", look_alikes)
    return exclusion.replacing(crowded=True) if alike.crowded and not exclusion.purged else exclusion


def decided(
    exclusion: Exclusion, decision: Decision, only: Array | None, splits: Sequence[DecodedSplit]
) -> Exclusion:
    """Returns the exclusion once a person has decided on its look-alikes, or on `only` some of them."""
    parts = [split.subset(covered([exclusion], split.hashes, split.labels)) for split in splits]
    waiting = (
        part.hashes[exclusion.awaiting_a_decision(part)] for part in map(exclusion.without_the_spared, parts)
    )
    chosen = set[str]().union(*map(to_hex, waiting))
    chosen &= chosen if only is None else set(to_hex(only))
    spared, chosen = (
        (set(), chosen) if decision == "erase" else (chosen & exclusion.certain, chosen - exclusion.certain)
    )
    exclusion = exclusion.replacing(altered=sorted(set(exclusion.altered) - chosen), crowded=False)
    exclusion = exclusion.adding("spared", spared).adding("unreported", chosen)
    if decision == "erase":
        return exclusion.adding("copies", chosen).adding("confirmed", chosen)
    # Otherwise their files would be suspected again, for having the names of erased ones.
    stems = np.concatenate([split.stem_keys[among(split.hashes, from_hex(chosen))] for split in splits])
    return exclusion.adding("released", chosen).with_stem_keys(np.setdiff1d(exclusion.stem_keys, stems))

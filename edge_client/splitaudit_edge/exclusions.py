"""The exclusion list names the data that erasure requests keep out of training and recalibration."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Literal

import numpy as np

from splitaudit_common.documents import Digest, Document, added, digest_of, parse
from splitaudit_common.errors import IntegrityError
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.files import write_atomically
from splitaudit_edge import migration
from splitaudit_edge.contents import among, from_hex, keyed_numbers, unkeyed, unkeyed_numbers
from splitaudit_edge.data.columns import VALUE
from splitaudit_edge.data.source import Array
from splitaudit_edge.splits import DecodedSplit

_Growing = Literal[
    "copies",
    "altered",
    "file_hashes",
    "deleted",
    "look_alikes",
    "confirmed",
    "released",
    "recognised",
    "signatures",
    "spared",
    "unreported",
    "late",
]


class Exclusion(Document):
    """Holds what one edge knows about one erasure request. Records' ids are kept only as keyed digests."""

    forget: Forget
    purged: bool = False
    closed: bool = False

    # These are the hashes of the samples that it covers.
    contents: tuple[str, ...] = ()  # The edge had these training samples when it was told.
    copies: tuple[str, ...] = ()  # These are the request's other samples, which may yet turn up here.
    altered: tuple[str, ...] = ()  # These may be other forms of the records, or other people's.

    # The edge keeps what it was told, so that it can vouch for it.
    given: int | None = None  # It was given this many keyed digests.
    given_digest: str = ""
    held: tuple[int, ...] = ()  # The ids at these positions of the request's list were found here.
    ids: tuple[str, ...] = ()  # These are the same ids, in the form that Accounted gives them.
    rebuilt: bool = False  # The edge had lost its list, and its files may have changed since the request.

    # These let the edge follow the records when the data changes.
    secret: Digest  # This is the key of `stems` and `deleted`.
    stems: tuple[str, ...] = ()  # These are keyed digests of the erased files' paths, without suffixes.
    deleted: tuple[str, ...] = ()  # These are keyed digests of the paths that the edge has deleted.
    file_hashes: tuple[str, ...] = ()  # By these a file is known even if it comes to decode differently.
    # So many erased rows may have been altered and moved. They count until an operator says where they are.
    unplaced: int = 0
    census: str = ""  # While the request is open, this names the census taken when the edge was told.
    moved: bool = False  # A record has gone from its place on some edge, while the request was open.

    # By these the edge recognises further records, now and whenever more come. Both are keyed by `secret`.
    subjects: tuple[str, ...] = ()
    subjects_lifted: bool = False
    # The named rows of a table are these people's. Equal rows are common there, and most are other people's.
    owners: tuple[str, ...] | None = added(None)
    signatures: tuple[str, ...] = ()
    recognised: tuple[str, ...] = ()  # These are the hashes that it has added to `copies` in that way.
    look_alikes: tuple[str, ...] = ()  # These it has added to `altered`, for a person to decide on.
    confirmed: tuple[str, ...] = ()  # These look-alikes were decided to be the data, and are in `copies`.
    released: tuple[str, ...] = ()  # These were decided to be other people's.
    # These are the data, but the files that have them under other people's names were decided to stay.
    spared: tuple[str, ...] = ()
    # By hash, these are the signatures of records that used to be the person's. A match is a look-alike.
    former_pictures: dict[str, str] = added({})
    unreported: tuple[str, ...] = ()  # Other edges have yet to learn that these are the data, or are not.
    late: tuple[str, ...] = ()  # These were trained on, and turned out to be the data only after the closing.
    gained: int = added(0)  # So many samples have joined its classes since the closing.
    crowded: bool = False  # So many look alike that the erasure waits for the decision.
    named_count: int | None = None  # It has had so many named records, and so many copies, until the purge.
    copy_count: int = 0

    @property
    def undecided(self) -> set[str]:
        return set(self.look_alikes).intersection(self.altered)

    @property
    def certain(self) -> set[str]:
        return {*self.contents, *self.copies}

    def filed_under_others(self, part: DecodedSplit) -> Array:
        """Tells which samples have other subjects than the request's. Those go only after a decision."""
        column, rows = part.split.subjects, part.split.rows
        if not column or not (self.subjects or self.owners is not None):
            return np.zeros(len(part), bool)
        is_theirs = np.isin(
            rows, column.rows_with(unkeyed(self.secret, self.subjects or self.owners or ()).view(VALUE))
        )
        return np.asarray(
            np.isin(rows, column.table[0]) & ~is_theirs & ~among(part.hashes, from_hex(self.confirmed))
        )

    def awaiting_a_decision(self, part: DecodedSplit) -> Array:
        """Tells which of the samples that it covers are look-alikes on which nobody has decided."""
        return np.asarray(among(part.hashes, from_hex(self.undecided)) | self.filed_under_others(part))

    def without_the_spared(self, part: DecodedSplit) -> DecodedSplit:
        return (
            part.subset(~(self.filed_under_others(part) & among(part.hashes, from_hex(self.spared))))
            if self.spared
            else part
        )

    @property
    def barred_subjects(self) -> Array:
        return unkeyed(self.secret, () if self.subjects_lifted else self.subjects).view(VALUE)

    @property
    def hashes(self) -> Array:
        return from_hex((*self.contents, *self.copies, *self.altered))

    @property
    def stem_keys(self) -> Array:
        return unkeyed_numbers(self.secret, self.stems)

    def with_stem_keys(self, keys: Array) -> "Exclusion":
        return self.replacing(stems=keyed_numbers(self.secret, np.unique(keys)))

    def adding(self, field: _Growing, more: Collection[str]) -> "Exclusion":
        return self.replacing(**{field: tuple(sorted({*getattr(self, field), *more}))}) if more else self

    def absent_from(self, decoded: DecodedSplit) -> int:
        return int((~among(from_hex(set(self.contents)), decoded.hashes)).sum())


def covered(exclusions: Collection[Exclusion], hashes: Array, labels: Array) -> Array:
    classes = [label for exclusion in exclusions for label in exclusion.forget.classes]
    contents = from_hex(
        content
        for exclusion in exclusions
        for content in (*exclusion.contents, *exclusion.copies, *exclusion.altered)
    )
    return np.asarray(np.isin(labels, classes) | among(hashes, contents))


Exclusions = dict[str, Exclusion]


class _File(Document):
    format: Literal[2]
    exclusions: Exclusions
    sha256: str  # A flipped bit would let a record back into training.


def _digest(exclusions: Mapping[str, Exclusion]) -> str:
    return digest_of({name: exclusion.digest() for name, exclusion in exclusions.items()})


def read_exclusions(path: Path) -> Exclusions:
    if not path.exists():
        return {}
    if (older := migration.exclusions_of_format_1(path)) is not None:
        write_exclusions({name: Exclusion(**fields) for name, fields in older.items()}, path)
    stored = parse(_File, path.read_bytes(), path, IntegrityError)
    if stored.sha256 != _digest(stored.exclusions):
        raise IntegrityError(f"{path} is damaged: it does not match its hash")
    return stored.exclusions


def write_exclusions(exclusions: Exclusions, path: Path) -> None:
    stored = _File(format=2, exclusions=exclusions, sha256=_digest(exclusions))
    write_atomically(path, stored.to_json(), 0o600)

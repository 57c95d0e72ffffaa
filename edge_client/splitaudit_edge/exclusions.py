"""The exclusion list: data that erasure requests have put out of reach of training and recalibration."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Literal

import numpy as np

from splitaudit_common.documents import Digest, Document, digest_of, parse
from splitaudit_common.errors import IntegrityError
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.files import write_atomically
from splitaudit_edge import migration
from splitaudit_edge.cache import DecodedSplit
from splitaudit_edge.contents import among, from_hex, keyed_numbers, unkeyed_numbers
from splitaudit_edge.data.source import Array

_Growing = Literal["copies", "altered", "file_hashes", "deleted"]


class Exclusion(Document):
    """What one edge knows about one erasure request. It holds records' ids only as keyed digests."""

    forget: Forget
    purged: bool = False
    closed: bool = False

    # The samples that it covers, by their hashes.
    contents: tuple[str, ...] = ()  # Training samples that this edge had when it was told.
    copies: tuple[str, ...] = ()  # The request's other samples, which may yet turn up here.
    altered: tuple[str, ...] = ()  # Samples that may be other forms of the records, or other people's.

    # What the edge was told, so that it can vouch for it.
    given: int | None = None  # How many keyed digests it was given.
    given_digest: str = ""
    held: tuple[int, ...] = ()  # The positions, in the request's list, of the ids that were found here.
    ids: tuple[str, ...] = ()  # The same ids, as in Accounted.
    rebuilt: bool = False  # The edge had lost its list, and its files may have changed since the request.

    # How the records are followed when the data changes.
    secret: Digest  # The key of the next two.
    stems: tuple[str, ...] = ()  # Keyed digests of the erased files' paths, without their suffixes.
    deleted: tuple[str, ...] = ()  # Keyed digests of the paths of the files that the edge has deleted.
    file_hashes: tuple[str, ...] = ()  # By these a file is known even if it comes to decode differently.
    unplaced: int = 0  # Erased rows that may have been altered and moved, until an operator says where.
    census: str = ""  # While the request is open: the name of the census taken when the edge was told.
    moved: bool = False  # A record has gone from its place on some edge, while the request was open.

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
    classes = [label for each in exclusions for label in each.forget.classes]
    contents = from_hex(one for each in exclusions for one in (*each.contents, *each.copies, *each.altered))
    return np.asarray(np.isin(labels, classes) | among(hashes, contents))


Exclusions = dict[str, Exclusion]


class _File(Document):
    format: Literal[2]
    exclusions: Exclusions
    sha256: str  # A flipped bit would let a record back into training.


def _digest(exclusions: Mapping[str, Exclusion]) -> str:
    return digest_of({name: each.digest() for name, each in exclusions.items()})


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

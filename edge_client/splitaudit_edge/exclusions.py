"""The exclusion list: data that erasure requests have put out of reach of training and recalibration."""

from collections.abc import Collection
from pathlib import Path
from typing import Literal

import numpy as np

from splitaudit_common.documents import Document, added, digest_of, parse
from splitaudit_common.errors import IntegrityError
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.files import write_atomically
from splitaudit_edge.cache import DecodedSplit
from splitaudit_edge.contents import among, from_hex
from splitaudit_edge.data.source import Array


class Exclusion(Document):
    """A record is known by its content: rows shift when some are deleted, and names are used again."""

    forget: Forget
    contents: tuple[str, ...] = ()  # hashes of the training samples that it covered when it came
    paths: tuple[str, ...] = ()  # which the first release wrote, and nothing reads
    held: tuple[int, ...] = ()  # the positions, in the request's list of ids, of those found here
    rebuilt: bool = False  # after the list was lost, from files that may have changed since
    purged: bool = False
    copies: tuple[str, ...] = added(())  # the request's other hashes, which may yet turn up here
    given: int | None = added(None)  # how many keyed digests it was given,
    given_digest: str = added("")  # and which
    ids: tuple[str, ...] = added(())  # as in Accounted
    # Paths, with the SHA-256 of their files, since a later decoder may give other pixels for the same file.
    files: tuple[tuple[str, str], ...] = added(())
    deleted: tuple[str, ...] = added(())  # paths

    @property
    def hashes(self) -> Array:
        return from_hex((*self.contents, *self.copies))

    def absent_from(self, decoded: DecodedSplit) -> int:
        return int((~among(from_hex(set(self.contents)), decoded.hashes)).sum())


def covered(exclusions: Collection[Exclusion], hashes: Array, labels: Array) -> Array:
    classes = [label for each in exclusions for label in each.forget.classes]
    contents = from_hex(one for each in exclusions for one in (*each.contents, *each.copies))
    return np.asarray(np.isin(labels, classes) | among(hashes, contents))


Exclusions = dict[str, Exclusion]


class _File(Document):
    format: Literal[1]
    exclusions: Exclusions
    sha256: str  # a flipped bit would let a record back into training


def _digest(exclusions: Exclusions) -> str:
    return digest_of({name: each.digest() for name, each in exclusions.items()})


def read_exclusions(path: Path) -> Exclusions:
    if not path.exists():
        return {}
    stored = parse(_File, path.read_bytes(), path, IntegrityError)
    if stored.sha256 != _digest(stored.exclusions):
        raise IntegrityError(f"{path} is damaged: it does not match its hash")
    return stored.exclusions


def write_exclusions(exclusions: Exclusions, path: Path) -> None:
    write_atomically(
        path, _File(format=1, exclusions=exclusions, sha256=_digest(exclusions)).to_json(), 0o600
    )

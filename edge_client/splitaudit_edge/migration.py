"""Opens what earlier releases stored on an edge. Nothing else in this package knows their formats."""

import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import ConfigDict

from splitaudit_common.documents import Document, digest_of, parse
from splitaudit_common.errors import IntegrityError
from splitaudit_common.evidence.questions import Forget
from splitaudit_edge.contents import among, keyed_numbers, to_hex
from splitaudit_edge.data.source import Array
from splitaudit_edge.splits import DecodedSplit, key_of, stem_key_of


class _AnyFormat(Document):
    model_config = ConfigDict(extra="ignore")

    format: int


class _Exclusion1(Document):
    forget: Forget
    contents: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()
    held: tuple[int, ...] = ()
    rebuilt: bool = False
    purged: bool = False
    copies: tuple[str, ...] = ()
    given: int | None = None
    given_digest: str = ""
    ids: tuple[str, ...] = ()
    files: tuple[tuple[str, str], ...] = ()  # Each path comes with the SHA-256 of its file.
    deleted: tuple[str, ...] = ()


class _ExclusionsFile1(Document):
    format: Literal[1]
    exclusions: dict[str, _Exclusion1]
    sha256: str


def _without_paths(old: _Exclusion1) -> dict[str, Any]:
    secret = secrets.token_hex(32)
    kept = {*old.paths, *(path for path, _ in old.files)} - set(old.deleted)
    return {name: value for name, value in old if name not in ("paths", "files")} | {
        "secret": secret,
        "stems": keyed_numbers(secret, np.array(sorted(map(stem_key_of, kept)), np.uint64)),
        "deleted": keyed_numbers(secret, np.array([*map(key_of, old.deleted)], np.uint64)),
        "file_hashes": tuple(digest for _, digest in old.files),
    }


def exclusions_of_format_1(path: Path) -> dict[str, dict[str, Any]] | None:
    """Returns the fields of each Exclusion if the file has format 1, which held paths in the clear."""
    content = path.read_bytes()
    if parse(_AnyFormat, content, path, IntegrityError).format != 1:
        return None
    stored = parse(_ExclusionsFile1, content, path, IntegrityError)
    if stored.sha256 != digest_of({name: old.digest() for name, old in stored.exclusions.items()}):
        raise IntegrityError(f"{path} is damaged: it does not match its hash")
    return {name: _without_paths(old) for name, old in stored.exclusions.items()}


def formerly_hashed_as(hashes: Array, splits: Sequence[DecodedSplit]) -> list[str]:
    """Returns the present hashes of the samples that an earlier release knew by any of `hashes`.

    Earlier releases misread images of over 8 bits, and gave all blank samples of one colour the same hash.
    """
    return [
        content for split in splits for content in to_hex(split.hashes[among(split.notes["former"], hashes)])
    ]


def with_present_hashes(roster: Array, splits: Sequence[DecodedSplit]) -> Array:
    """Returns the roster with today's hashes for the blank samples that an earlier release listed."""
    blanks = [split.subset(split.notes["blank"]) for split in splits if not split.prefix]
    present = {
        (former, key): identity
        for split in blanks
        for former, key, identity in zip(
            split.content_hashes.tolist(), split.keys.tolist(), split.hashes.tolist(), strict=True
        )
    }
    if not present:
        return roster
    updated, former_hashes = roster.copy(), np.concatenate([split.content_hashes for split in blanks])
    for row in np.flatnonzero(among(roster["hash"], former_hashes)):
        content, key = roster[["hash", "key"]][row].item()
        updated["hash"][row] = present.get((content, key), content)
    return updated

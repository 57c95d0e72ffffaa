"""Finds and deletes the source files of samples that are to be erased."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from splitaudit_common.files import sync_folder
from splitaudit_edge.contents import among, from_hex
from splitaudit_edge.exclusions import Exclusion
from splitaudit_edge.splits import DecodedSplit, stem_key_of


def sha256_of(file: Path) -> str:
    """Returns an empty string for a file that has just gone, or that cannot be read."""
    try:
        return hashlib.sha256(file.read_bytes()).hexdigest()
    except OSError:
        return ""


class Originals:
    """Sorts what one exclusion covers into files that may be deleted, and files and rows that may not."""

    def __init__(self, exclusion: Exclusion, parts: Sequence[DecodedSplit], unlisted: Sequence[str]) -> None:
        """`parts` are the samples that `exclusion` covers. `unlisted` are pictures that are no samples."""
        self._root, parts = parts[0].split.root, [*map(exclusion.without_the_spared, parts)]
        self.rows = sum(len(part) for part in parts if part.split.paths is None)
        self.altered_rows = 0  # So many of those rows may be somebody else's.
        self.certain: list[str] = []
        # These may be somebody else's, so they are spared.
        self.altered: list[str] = []
        self.look_alikes = 0  # So many of the files and rows in doubt await a decision on their likeness.
        for part in parts:
            self.look_alikes += int((awaiting := exclusion.awaiting_a_decision(part)).sum())
            in_doubt = awaiting | among(part.hashes, from_hex(exclusion.altered))
            self.altered_rows += int(in_doubt.sum()) if part.split.paths is None else 0
            for row, (path, doubtful) in enumerate(zip(part.paths(), in_doubt, strict=False)):
                if (self._root / path).exists():
                    certain = not doubtful and part.split.is_as_stamped(part.split.rows[row : row + 1])
                    (self.certain if certain else self.altered).append(path)
        stems = set(exclusion.stem_keys.tolist())
        for path in unlisted:
            if stem_key_of(path) in stems and (self._root / path).exists():
                certain = sha256_of(self._root / path) in exclusion.file_hashes
                (self.certain if certain else self.altered).append(path)

    @property
    def in_doubt(self) -> int:
        return self.altered_rows + len(self.altered)

    def __len__(self) -> int:
        return self.rows + len(self.certain) + len(self.altered)

    def file_hashes(self) -> set[str]:
        return {sha256_of(self._root / path) for path in self.certain} - {""}

    def _names_of(self, path: str) -> set[Path]:
        """Returns the path and what it links to, since deleting only a link would leave the photo."""
        return {self._root / path, (self._root / path).resolve()}

    def protected(self) -> list[str]:
        return [
            path
            for path in self.certain
            if not all(os.access(file.parent, os.W_OK) for file in self._names_of(path))
        ]

    def delete(self) -> None:
        files = {file for path in self.certain for file in self._names_of(path)}
        for file in files:
            file.unlink(missing_ok=True)
        for folder in {file.parent for file in files}:
            sync_folder(folder)

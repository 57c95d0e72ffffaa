"""The source files of samples that are to be erased."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from splitaudit_common.config import Preprocessing
from splitaudit_common.errors import InputError
from splitaudit_common.files import read_bytes, sync_folder
from splitaudit_edge.cache import DecodedSplit, hash_of
from splitaudit_edge.data.images import open_image
from splitaudit_edge.preprocessing import fit


def sha256_of(file: Path) -> str:
    return hashlib.sha256(read_bytes(file)).hexdigest()


class Originals:
    def __init__(self, parts: Sequence[DecodedSplit], settings: Preprocessing) -> None:
        self._root, self._settings = parts[0].split.root, settings
        self._listed = {path: content for part in parts for path, content in part.files().items()}
        self.rows = sum(len(part) for part in parts if part.split.paths is None)  # of files that hold many

    def present(self) -> list[str]:
        return [path for path in self._listed if (self._root / path).exists()]

    def absent(self) -> set[str]:
        return self._listed.keys() - self.present()

    def with_hashes(self) -> tuple[tuple[str, str], ...]:
        return tuple((path, sha256_of(self._root / path)) for path in self.unchanged())

    def unchanged(self) -> Iterator[str]:
        """Since the edge started, another photo may have taken a name."""
        for path in self.present():
            try:
                if hash_of(fit(open_image(self._root / path, path), self._settings)) == self._listed[path]:
                    yield path
            except InputError:
                continue

    def _names_of(self, path: str) -> set[Path]:
        """Deleting only a link would leave the photo."""
        return {self._root / path, (self._root / path).resolve()}

    def protected(self) -> list[str]:
        return [p for p in self.present() if not all(os.access(f.parent, os.W_OK) for f in self._names_of(p))]

    def delete(self, paths: Sequence[str]) -> None:
        files = {file for path in paths for file in self._names_of(path)}
        for file in files:
            file.unlink(missing_ok=True)
        for folder in {file.parent for file in files}:
            sync_folder(folder)

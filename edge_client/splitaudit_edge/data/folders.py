"""Images in one folder for each class, with or without train/ and test/ above them."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from splitaudit_common.documents import digest_of
from splitaudit_common.errors import InputError, listing
from splitaudit_common.names import as_posix, find_name, folded, tidy
from splitaudit_common.tables import read_table
from splitaudit_edge.data.images import NO_HEIC
from splitaudit_edge.data.source import (
    TEST_NAMES,
    TRAIN_NAMES,
    Source,
    Split,
    fingerprint_of,
    unused,
    words_of,
)
from splitaudit_edge.data.walking import files_below, is_stray

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp"}
IMAGE_SUFFIXES |= {".avif"}
_HEIC = (".heic", ".heif")
_ANNOTATIONS = "val_annotations.txt"  # Tiny ImageNet's


def _subfolders(folder: Path) -> list[Path]:
    return sorted(
        (f for f in folder.iterdir() if f.is_dir() and not is_stray(f.name)), key=lambda f: tidy(f.name)
    )


def _place_in_order(relative: str) -> tuple[bytes, str]:
    """A folder has no stored order. This one survives a copy, and a change of file type."""
    stem = str(PurePosixPath(relative).with_suffix(""))
    return hashlib.sha256(os.fsencode(stem)).digest(), relative


@dataclass
class _Reader:
    root: Path
    classes: tuple[str, ...]
    lenient: bool
    skipped: list[str] = field(default_factory=list)
    strays: list[str] = field(default_factory=list)

    def _label(self, name: str, place: object) -> int:
        if (label := find_name(name, self.classes)) is not None:
            return label
        if not self.lenient:
            raise InputError(f"{place} is a class that the training data does not have")
        self.classes += (tidy(name),)
        return len(self.classes) - 1

    def _by_folder(self, folder: Path) -> Iterator[tuple[str, int]]:
        for child in _subfolders(folder):
            label = self._label(child.name, child)
            yield from ((file, label) for file in files_below(str(child), self.strays))

    def _by_annotation(self, folder: Path) -> Iterator[tuple[str, int]]:
        table = folder / _ANNOTATIONS
        names = {cells[0]: "".join(cells[1:2]) for _, cells in read_table(table, ())[1]}
        for file in files_below(str(folder / "images"), self.strays):
            if name := names.get(PurePosixPath(file).name):
                yield file, self._label(name, f"{name!r} in {table}")
            else:
                self.skipped.append(file)

    def note_loose_files(self, folder: Path) -> None:
        for file in sorted(folder.iterdir()):
            if is_stray(file.name):
                self.strays.append(str(file))
            elif not file.is_dir() and file.name != _ANNOTATIONS:
                (self.skipped if is_a_picture(file.name) or not file.exists() else self.strays).append(
                    str(file)
                )

    def split(self, folder: Path) -> tuple[Split, str]:
        found, annotated = [], _is_annotated(folder)
        for file, label in self._by_annotation(folder) if annotated else self._by_folder(folder):
            if PurePosixPath(file).suffix.lower() in IMAGE_SUFFIXES:
                found.append((file, label))
            else:
                (self.strays if file.endswith("_boxes.txt") else self.skipped).append(file)
        self.note_loose_files(folder)
        found.sort(key=lambda each: _place_in_order(as_posix(os.path.relpath(each[0], folder))))
        paths = [os.path.relpath(file, self.root) for file, _ in found]
        read = [*(self.root / path for path in paths), *([folder / _ANNOTATIONS] if annotated else [])]
        return Split.of_files([label for _, label in found], self.root, paths), fingerprint_of(read)

    def warnings(self) -> tuple[str, ...]:
        hidden = [f for f in self.strays if is_a_picture(f) and not PurePosixPath(f).name.startswith("._")]
        if not (left_out := self.skipped + hidden):
            return ()
        heic = f". {NO_HEIC}." if any(file.lower().endswith(_HEIC) for file in left_out) else ""
        said = f"{len(left_out)} files are no images, are hidden or are in no class folder, and were left out"
        return (f"{said}: {listing(left_out, 3)}{heic}",)


def is_a_picture(name: str) -> bool:
    return name.lower().endswith((*IMAGE_SUFFIXES, *_HEIC))


def _is_annotated(folder: Path) -> bool:
    return (folder / _ANNOTATIONS).is_file() and [each.name for each in _subfolders(folder)] == ["images"]


def split_folder(root: Path, names: tuple[str, ...]) -> Path | None:
    """The first that has class folders: a flat test/ gives way to val/, and a class may be "train"."""
    for name in names:
        found = [each for each in _subfolders(root) if name in words_of(each.name) and _subfolders(each)]
        exact = [each for each in found if folded(each.name) == name]
        if len(exact or found) > 1:
            raise InputError(
                f"{found[0]} and {found[1]} could both be the {name} split. Call the right one {name}."
            )
        if found:
            return (exact or found)[0]
    return None


def _test_folder(root: Path, classes: tuple[str, ...]) -> Path | None:
    """One whose images have no labels, as in test/images, gives way to the next."""
    first = split_folder(root, TEST_NAMES)
    for name in TEST_NAMES if first else ():
        if (found := split_folder(root, (name,))) and (
            _is_annotated(found)
            or any(find_name(each.name, classes) is not None for each in _subfolders(found))
        ):
            return found
    return first


def read_folders(root: Path, may_be_empty: bool = False, lenient: bool = False) -> Source:
    train_folder = split_folder(root, TRAIN_NAMES) or root
    # Sorted as torchvision's ImageFolder sorts them, since that is how most models were trained.
    classes = tuple(tidy(child.name) for child in _subfolders(train_folder))
    test_folder = _test_folder(root, classes)
    if train_folder == root:
        below = {tuple(each.name for each in _subfolders(child)) for child in _subfolders(root)}
        if test_folder or (len(below) == 1 and any(below)):
            raise InputError(
                f"the folders in {root} look like splits and not classes, but none is called train"
            )
    reader, others = _Reader(root, classes, lenient), []
    train, fingerprint = reader.split(train_folder)
    if not (len(train) or may_be_empty):
        said = f"{root} holds no data: no class folders with images, and no Parquet, npz or CSV."
        raise InputError(" ".join([said, *reader.warnings()]))
    test = None
    if test_folder:
        test, second = reader.split(test_folder)
        fingerprint += second
    if train_folder != root:
        reader.note_loose_files(root)
        others = [each for each in _subfolders(root) if each not in (train_folder, test_folder)]
    warnings = (*reader.warnings(), *unused(others, "other folders are the training and test splits"))
    skipped = (*reader.skipped, *reader.strays)
    pictures = [os.path.relpath(file, root) for file in skipped if is_a_picture(file)]
    fingerprint += digest_of(ascii(pictures)) if pictures else ""
    return Source(reader.classes, train, test, fingerprint, warnings, skipped, unlisted=lambda: pictures)

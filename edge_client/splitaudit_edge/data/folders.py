"""Images in one folder for each class, with or without train/ and test/ above them."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from splitaudit_common.errors import InputError, listing
from splitaudit_common.names import as_posix, find_name, folded, tidy
from splitaudit_edge.data.source import (
    TEST_NAMES,
    TRAIN_NAMES,
    Source,
    Split,
    fingerprint_of,
    words_of,
)

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp"}
_SYSTEM_NAMES = {"__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "@eadir"}
_SYSTEM_NAMES |= {"system volume information", "lost+found", "__pycache__"}


def is_stray(name: str) -> bool:
    return name.startswith(".") or folded(name) in _SYSTEM_NAMES or name.endswith(("Zone.Identifier", "\r"))


def _subfolders(folder: Path) -> list[Path]:
    return sorted(
        (f for f in folder.iterdir() if f.is_dir() and not is_stray(f.name)), key=lambda f: tidy(f.name)
    )


def _files(folder: Path) -> Iterator[str]:
    for parent, children, names in os.walk(folder, followlinks=True):
        children[:] = [child for child in children if not is_stray(child)]
        yield from (f"{parent}/{name}" for name in names if not is_stray(name))


def _place_in_order(relative: str) -> tuple[bytes, str]:
    """A folder has no stored order. This one survives a copy, and a change of file type."""
    stem = str(PurePosixPath(relative).with_suffix(""))
    return hashlib.sha256(os.fsencode(stem)).digest(), relative


def _split(root: Path, folder: Path, classes: tuple[str, ...], skipped: list[str]) -> tuple[Split, str]:
    found: list[tuple[str, int]] = []
    for child in _subfolders(folder):
        label = find_name(child.name, classes)
        if label is None:
            raise InputError(f"{child} is a class that the training data does not have")
        for file in _files(child):
            if PurePosixPath(file).suffix.lower() in IMAGE_SUFFIXES:
                found.append((file, label))
            else:
                skipped.append(file)
    skipped += [
        str(f) for f in folder.iterdir() if f.suffix.lower() in IMAGE_SUFFIXES and not is_stray(f.name)
    ]
    found.sort(key=lambda each: _place_in_order(as_posix(os.path.relpath(each[0], folder))))
    paths = [os.path.relpath(file, root) for file, _ in found]
    return Split.of_files([label for _, label in found], root, paths), fingerprint_of(
        root / path for path in paths
    )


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


def read_folders(root: Path, may_be_empty: bool = False) -> Source:
    train_folder, test_folder = split_folder(root, TRAIN_NAMES) or root, split_folder(root, TEST_NAMES)
    # Sorted as torchvision's ImageFolder sorts them, since that is how most models were trained.
    classes = tuple(tidy(child.name) for child in _subfolders(train_folder))
    if train_folder == root:
        below = {tuple(each.name for each in _subfolders(child)) for child in _subfolders(root)}
        if test_folder or (len(below) == 1 and any(below)):
            raise InputError(
                f"the folders in {root} look like splits and not classes, but none is called train"
            )
    skipped: list[str] = []
    train, fingerprint = _split(root, train_folder, classes, skipped)
    if not (len(train) or may_be_empty):
        raise InputError(f"{root} holds no data: no class folders with images, and no Parquet, npz or CSV")
    test = None
    if test_folder:
        test, second = _split(root, test_folder, classes, skipped)
        fingerprint += second
    note = f"{len(skipped)} files are no images or are in no class folder, and were left out: "
    return Source(classes, train, test, fingerprint, (note + listing(skipped, 3),) if skipped else ())

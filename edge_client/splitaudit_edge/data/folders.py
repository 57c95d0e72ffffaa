"""Reads images or sounds from one folder for each class, with or without train/ and test/ above them."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from splitaudit_common.documents import digest_of
from splitaudit_common.errors import InputError, listing
from splitaudit_common.names import as_posix, find_name, folded, tidy
from splitaudit_common.pictures.decoding import NO_HEIC
from splitaudit_common.sequences import sound
from splitaudit_common.tables import read_table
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
_PICTURES = (*IMAGE_SUFFIXES, *_HEIC)
# These are not read. But they may be a person's too, so an erasure must find them.
_OTHER_SOUNDS = (".mp3", ".ogg", ".oga", ".opus", ".m4a", ".aac", ".aif", ".aiff", ".wma", ".amr", ".webm")
_SOUNDS, _UNREAD = sound.SUFFIXES + _OTHER_SOUNDS, _HEIC + _OTHER_SOUNDS
_ANNOTATIONS = "val_annotations.txt"  # Tiny ImageNet keeps the labels of its validation images here.


def _subfolders(folder: Path) -> list[Path]:
    folders = (child for child in folder.iterdir() if child.is_dir() and not is_stray(child.name))
    return sorted(folders, key=lambda child: tidy(child.name))


def place_in_order(relative: str) -> tuple[bytes, str]:
    """Returns a sort key that survives a copy and a change of file type, since a folder has no order."""
    stem = relative.rpartition(".")[0]
    return hashlib.sha256(os.fsencode(stem)).digest(), relative


@dataclass
class _Reader:
    """Lists the images of each split, and notes the files that it leaves out."""

    root: Path
    classes: tuple[str, ...]
    lenient: bool
    skipped: list[str] = field(default_factory=list)
    strays: list[str] = field(default_factory=list)
    suffixes: tuple[str, ...] = ()  # The training split decides whether the samples are pictures or sounds.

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
                worth_a_warning = is_media(file.name) or not file.exists()
                (self.skipped if worth_a_warning else self.strays).append(str(file))

    def split(self, folder: Path) -> tuple[Split, str]:
        images, annotated = [], _is_annotated(folder)
        files = list(self._by_annotation(folder) if annotated else self._by_folder(folder))
        self.suffixes = self.suffixes or suffixes_of([file for file, _ in files])
        for file, label in files:
            if file.lower().endswith(self.suffixes) and not file.lower().endswith(_UNREAD):
                images.append((file, label))
            else:
                (self.strays if file.endswith("_boxes.txt") else self.skipped).append(file)
        self.note_loose_files(folder)
        # Each file's path starts with its folder's, and cutting that off is far quicker than `relpath`.
        in_folder, in_root = (len(str(start / "x")) - 1 for start in (folder, self.root))
        images.sort(key=lambda image: place_in_order(as_posix(image[0][in_folder:])))
        split = Split.of_files(
            [label for _, label in images], self.root, [file[in_root:] for file, _ in images]
        )
        return split, fingerprint_of([folder / _ANNOTATIONS] if annotated else [], split)

    def warnings(self) -> tuple[str, ...]:
        hidden = [
            file
            for file in self.strays
            if file.lower().endswith(self.suffixes) and not PurePosixPath(file).name.startswith("._")
        ]
        if not (left_out := self.skipped + hidden):
            return ()
        heic = f". {NO_HEIC}." if any(file.lower().endswith(_HEIC) for file in left_out) else ""
        kind = "WAV or FLAC" if self.suffixes == _SOUNDS else "images"
        said = f"{len(left_out)} files are no {kind}, are hidden or are in no class folder, and were left out"
        return (f"{said}: {listing(left_out, 3)}{heic}",)


def is_media(name: str) -> bool:
    return name.lower().endswith(_PICTURES + _SOUNDS)


def suffixes_of(files: Sequence[str]) -> tuple[str, ...]:
    """Returns the endings of sounds if there are few pictures beside those, and otherwise pictures'."""
    sounds = sum(file.lower().endswith(sound.SUFFIXES) for file in files)
    are_sounds = sounds and sounds > 4 * sum(file.lower().endswith(_PICTURES) for file in files)
    return _SOUNDS if are_sounds else _PICTURES


def _is_annotated(folder: Path) -> bool:
    return (folder / _ANNOTATIONS).is_file() and [child.name for child in _subfolders(folder)] == ["images"]


def split_folder(root: Path, names: tuple[str, ...]) -> Path | None:
    """Returns the first folder that has one of `names` and holds class folders.

    A flat test/ therefore gives way to val/, and a class may be called "train".
    """
    for name in names:
        matches = [
            child for child in _subfolders(root) if name in words_of(child.name) and _subfolders(child)
        ]
        exact = [child for child in matches if folded(child.name) == name]
        if len(exact or matches) > 1:
            raise InputError(
                f"{matches[0]} and {matches[1]} could both be the {name} split. Call the right one {name}."
            )
        if matches:
            return (exact or matches)[0]
    return None


def _test_folder(root: Path, classes: tuple[str, ...]) -> Path | None:
    """Returns the test folder. One whose images have no labels, as in test/images, gives way to the next."""
    first = split_folder(root, TEST_NAMES)
    for name in TEST_NAMES if first else ():
        folder = split_folder(root, (name,))
        if folder is None:
            continue
        if _is_annotated(folder):
            return folder
        if any(find_name(child.name, classes) is not None for child in _subfolders(folder)):
            return folder
    return first


def read_folders(root: Path, may_be_empty: bool = False, lenient: bool = False) -> Source:
    train_folder = split_folder(root, TRAIN_NAMES) or root
    # Classes are sorted as torchvision's ImageFolder sorts them, since most models were trained that way.
    classes = tuple(tidy(child.name) for child in _subfolders(train_folder))
    test_folder = _test_folder(root, classes)
    if train_folder == root:
        below = {tuple(inner.name for inner in _subfolders(child)) for child in _subfolders(root)}
        if test_folder or (len(below) == 1 and any(below)):
            raise InputError(
                f"the folders in {root} look like splits and not classes, but none is called train"
            )
    reader, others = _Reader(root, classes, lenient), []
    train, fingerprint = reader.split(train_folder)
    if not (len(train) or may_be_empty):
        said = f"{root} holds no data: no class folders with images or sounds, and no Parquet, npz or CSV."
        raise InputError(" ".join([said, *reader.warnings()]))
    test = None
    if test_folder:
        test, second = reader.split(test_folder)
        fingerprint += second
    if train_folder != root:
        reader.note_loose_files(root)
        others = [child for child in _subfolders(root) if child not in (train_folder, test_folder)]
    warnings = (*reader.warnings(), *unused(others, "other folders are the training and test splits"))
    skipped = (*reader.skipped, *reader.strays)
    unread = (file for folder in others for file in files_below(str(folder), [], fault=lambda _: None))
    pictures = [
        os.path.relpath(file, root) for file in (*skipped, *unread) if file.lower().endswith(reader.suffixes)
    ]
    fingerprint += digest_of(ascii(pictures)) if pictures else ""
    return Source(reader.classes, train, test, fingerprint, warnings, skipped, unlisted=lambda: pictures)

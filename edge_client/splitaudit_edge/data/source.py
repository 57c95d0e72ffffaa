"""What every kind of data set is turned into."""

import io
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from splitaudit_common.documents import digest_of
from splitaudit_common.errors import InputError
from splitaudit_common.names import folded, tidy

Array = NDArray[Any]
# An image, or a float32 array that is ready for the model but for its mean and std.
Sample = Image.Image | Array
TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation", "dev")  # the first that exists is used


@dataclass(frozen=True)
class Split:
    labels: Array
    read: Callable[[Array], Iterator[Sample]]  # the samples at these rows, which ascend
    rows: Array
    paths: Sequence[str] | None = None  # by row; without paths, a record's id is its row number
    root: Path = Path()  # at which the paths start

    @classmethod
    def of(
        cls, labels: Any, read: Callable[[Array], Iterator[Sample]], paths: Sequence[str] | None = None
    ) -> "Split":
        return cls(np.asarray(labels, dtype=np.int32), read, np.arange(len(labels), dtype=np.int32), paths)

    @classmethod
    def of_files(cls, labels: Any, root: Path, paths: Sequence[str]) -> "Split":
        def read(rows: Array) -> Iterator[Sample]:
            return (open_image(root / paths[row], root / paths[row]) for row in rows)

        return replace(cls.of(labels, read, paths), root=root)

    def __len__(self) -> int:
        return len(self.labels)

    def subset(self, chosen: Array | slice) -> "Split":
        return replace(self, labels=self.labels[chosen], rows=self.rows[chosen])

    def samples(self) -> Iterator[Sample]:
        return self.read(self.rows)


@dataclass(frozen=True)
class Source:
    classes: tuple[str, ...]
    train: Split
    test: Split | None
    fingerprint: str  # changes when the data does, so that a decoded cache is not used again
    warnings: tuple[str, ...] = ()


def words_of(name: object) -> list[str]:
    return re.split(r"[^a-z]+", str(name).lower())


def stamp_of(file: str) -> tuple[int, int] | None:
    try:
        status = os.stat(file)  # noqa: PTH116
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def fingerprint_of(files: Iterable[Path]) -> str:
    stamps = ((str(file), file.stat()) for file in files)
    digest = ""
    for name, status in stamps:
        digest = digest_of([digest, ascii(name), str(status.st_size), str(status.st_mtime_ns)])
    return digest


def hold_out(split: Split, share: float, seed: int) -> tuple[Split, Split]:
    """(train, test), with that share of each class held out."""
    order = np.random.RandomState(seed).permutation(len(split))
    held = np.zeros(len(split), dtype=bool)
    for label in np.unique(split.labels):
        members = order[split.labels[order] == label]
        held[members[: round(share * len(members))]] = True
    return split.subset(~held), split.subset(held)


def at_rows(items: Iterable[Any], rows: Array) -> Iterator[Any]:
    """The items at these ascending positions of a stream that cannot seek."""
    stream = enumerate(items)
    for row in rows:
        for position, item in stream:
            if position == row:
                yield item
                break
        else:
            raise InputError(f"the data ends before row {row}, so it has fewer samples than labels")


def number_labels(*groups: Sequence[Any]) -> tuple[tuple[str, ...], list[Array]]:
    """Class names and numbered labels. Whole numbers stand for themselves; names are sorted."""
    seen = sorted({tidy(str(label)) for group in groups for label in set(group)})
    if "" in seen or "None" in seen or "-1" in seen:
        raise InputError("some samples have no label (it is empty, null or -1)")
    whole = {name: name.removesuffix(".0").removesuffix(".00") for name in seen}
    if seen and all(text.isdecimal() and len(text) < 6 for text in whole.values()):
        numbers = {name: int(text) for name, text in whole.items()}
        classes = tuple(map(str, range(max(numbers.values()) + 1)))
    else:
        spelling = {folded(name): name for name in seen}
        classes = tuple(sorted(spelling.values()))
        numbers = {name: classes.index(spelling[folded(name)]) for name in seen}
    return classes, [np.array([numbers[tidy(str(label))] for label in group], np.int32) for group in groups]


def open_image(file: Path | bytes, name: object) -> Image.Image:
    try:
        with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file) as image:
            image.load()
            return image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = "it is no image" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"cannot read the image {name}: {reason}") from error


def from_array(array: Array) -> Sample:
    """8-bit arrays are images, with channels first, last or absent. Any other is ready as it is."""
    channels_first = array.ndim == 3 and array.shape[0] in (1, 3) and array.shape[2] not in (1, 3)
    channels_last = array.ndim == 3 and not channels_first and array.shape[2] in (1, 3, 4)
    if array.dtype != np.uint8 or not (array.ndim == 2 or channels_first or channels_last):
        return np.asarray(
            array.transpose(2, 0, 1) if channels_last and array.shape[2] < 4 else array, np.float32
        )
    pixels = array.transpose(1, 2, 0) if channels_first else array
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2:] == (1,) else pixels)

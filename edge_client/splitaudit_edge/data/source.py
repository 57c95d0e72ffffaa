"""Every kind of data set is opened as a `Source`, which has a training and a test `Split`."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from splitaudit_common.errors import InputError, NodeError, listing
from splitaudit_common.pictures.decoding import open_image
from splitaudit_common.sequences import sound
from splitaudit_common.sequences.content import Content
from splitaudit_edge.data.columns import Column
from splitaudit_edge.data.walking import facts_of

Array = NDArray[Any]
STAMP = np.dtype("V16")
UNSURE_AXES = (
    "splitaudit.axes"  # An image has its array's shape under this key, if that can be read two ways.
)
# A sample is an image, a text or a clip, or an array of numbers.
Sample = Image.Image | Content | Array
TRAIN_NAMES = ("train", "training")
_UNUSED = "Not used"
TEST_NAMES = ("test", "testing", "val", "valid", "validation", "dev")  # The first that exists is used.


@dataclass(frozen=True)
class Split:
    """Holds the labels of some samples, and reads the samples themselves on demand."""

    labels: Array
    # This gives the samples at some rows, which ascend. The iterator goes on after an UnreadableError.
    read: Callable[[Array], Iterator[Sample]]
    rows: Array
    # These are indexed by row. Without them, a record's id is its row number.
    paths: Sequence[str] | None = None
    root: Path = Path()  # The paths start at this folder.
    # By row, these change whenever a sample may have. `open_source` fills them in if the reader has not.
    stamps: Array = field(default_factory=lambda: np.empty(0, STAMP))
    columns: Mapping[str, Column] = field(default_factory=dict)  # The keys are their plain headings.
    subjects: Column | None = None

    @classmethod
    def of(
        cls, labels: Any, read: Callable[[Array], Iterator[Sample]], paths: Sequence[str] | None = None
    ) -> "Split":
        return cls(np.asarray(labels, dtype=np.int32), read, np.arange(len(labels), dtype=np.int32), paths)

    @classmethod
    def of_files(cls, labels: Any, root: Path, paths: Sequence[str]) -> "Split":
        def sample_at(row: int) -> Sample:
            read = sound.read if paths[row].lower().endswith(sound.SUFFIXES) else open_image
            return read(root / paths[row], root / paths[row])

        split = cls.of(labels, lambda rows: map(sample_at, rows), paths)
        return replace(split, root=root, stamps=stamps_of_files(root, paths))

    def is_as_stamped(self, rows: Array) -> bool:
        """Returns whether these rows' files are untouched since they were listed."""
        paths = self.paths or ()
        return np.array_equal(
            stamps_of_files(self.root, [paths[row] for row in rows.tolist()]), self.stamps[rows]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def subset(self, chosen: Array | slice) -> "Split":
        return replace(self, labels=self.labels[chosen], rows=self.rows[chosen])

    def samples(self) -> Iterator[Sample]:
        return self.read(self.rows)


@dataclass(frozen=True)
class Source:
    """Describes an opened data set: its classes, its splits, and what was left out of them."""

    classes: tuple[str, ...]
    train: Split
    test: Split | None
    fingerprint: str  # This changes when the data does, so that a stale decoded cache is not used.
    warnings: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()  # These files are no samples. They include those that systems leave behind.
    set_aside: tuple[str, ...] = ()  # These say why some files that hold many samples could not be read.

    input_columns: tuple[str, ...] = ()  # A table holds the samples itself, in these columns.
    is_a_listing: bool = False  # A table names its files, which may lie anywhere.

    # This gives the paths of the pictures that lie among the samples' files, and are no samples.
    unlisted: Callable[[], Sequence[str]] = tuple

    @property
    def has_unsearched_tables(self) -> bool:
        """Returns whether some table or split is left unread. A folder's pictures are in `unlisted`."""
        is_folder = self.train.paths is not None and not self.is_a_listing
        return not is_folder and any(warning.startswith(_UNUSED) for warning in self.warnings)

    @classmethod
    def empty(cls) -> "Source":
        """Stands in for data that cannot be opened."""
        nothing = Split.of([], lambda _: iter(()))
        return cls((), nothing, nothing, fingerprint="empty")


def words_of(name: object) -> list[str]:
    return re.split(r"[^a-z]+", str(name).lower())


def stamp_of(file: str) -> bytes:
    """Returns a hash that changes whenever a file does, or can no longer be reached."""
    facts = " ".join(map(str, facts_of(file)))
    return hashlib.blake2b(os.fsencode(f"{facts}:{file}"), digest_size=STAMP.itemsize).digest()


def stamps_of_files(root: Path, paths: Iterable[str]) -> Array:
    start = f"{root}/"
    return np.frombuffer(
        b"".join(stamp_of(path if path[0] == "/" else start + path) for path in paths), STAMP
    )


def stamps_of_rows(fingerprint: str, count: int) -> Array:
    """Returns the stamps of rows that change together, when `fingerprint` does."""
    halves = np.frombuffer(hashlib.sha256(fingerprint.encode()).digest()[:16], np.uint64)
    return (halves + np.arange(count, dtype=np.uint64)[:, None]).view(STAMP).reshape(-1)


def fingerprint_of(files: Iterable[Path], *splits: Split) -> str:
    stamps = [*(stamp_of(str(file)) for file in files), *(split.stamps.tobytes() for split in splits)]
    return hashlib.sha256(b"".join(stamps)).hexdigest()


def column_in(files: Sequence[Path], read: Callable[[], Iterable[object]]) -> Column:
    """Returns a column that is read later. If its files have changed by then, its rows could be others'."""
    fingerprint = fingerprint_of(files)

    def read_unchanged() -> list[object]:
        cells = list(read())
        if fingerprint_of(files) != fingerprint:
            raise NodeError("its data has just changed. Run the command again.")
        return cells

    return Column(read_unchanged)


def unused(what: Sequence[object], why: str = "another split is tested on") -> tuple[str, ...]:
    """Returns a warning that `what` is not used, or no warning if it is empty."""
    return (f"{_UNUSED}, since {why}: {listing(list(map(str, what)), 3)}.",) if what else ()


def hold_out(split: Split, share: float, seed: int) -> tuple[Split, Split]:
    """Returns a training and a test split, with that share of each class held out for testing."""
    order = np.random.RandomState(seed).permutation(len(split))
    held = np.zeros(len(split), dtype=bool)
    for label in np.unique(split.labels):
        members = order[split.labels[order] == label]
        held[members[: round(share * len(members))]] = True
    return split.subset(~held), split.subset(held)


def at_rows(items: Iterable[Any], rows: Array) -> Iterator[Any]:
    """Yields the items at these ascending positions of a stream that cannot seek."""
    stream = enumerate(items)
    for row in rows:
        for position, item in stream:
            if position == row:
                yield item
                break
        else:
            raise InputError(f"the data ends before row {row}, so it has fewer samples than labels")


def from_array(array: Array) -> Sample:
    """Returns an 8-bit array as an image, whether its channels are first, last or absent.

    Any other array is returned as it is.
    """
    may_be_first = array.ndim == 3 and array.shape[0] in (1, 3)
    channels_first = may_be_first and array.shape[2] not in (1, 3)
    channels_last = array.ndim == 3 and not channels_first and array.shape[2] in (1, 3, 4)
    if array.dtype != np.uint8 or not (array.ndim == 2 or channels_first or channels_last):
        return array
    pixels = array.transpose(1, 2, 0) if channels_first else array
    image = Image.fromarray(pixels[:, :, 0] if pixels.shape[2:] == (1,) else pixels)
    image.info[UNSURE_AXES] = array.shape if may_be_first and channels_last else None
    return image

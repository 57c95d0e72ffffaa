"""The index lists an edge's records: the hash of each, what it looks like, and where its decoded form is.

Lookups, rosters and exclusions all read this one list. A record whose stamp has not changed keeps its entry
and its slot, so a new file costs only its own decoding. New samples go into free slots before the list is
replaced, so a crash leaves the old list whole.
"""

import hashlib
import itertools
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL import Image

from splitaudit_common.config import NodeConfig
from splitaudit_common.documents import digest_of, parse
from splitaudit_common.errors import InputError, IntegrityError, UnreadableError
from splitaudit_common.files import write_atomically
from splitaudit_common.pictures import signatures
from splitaudit_common.pictures.decoding import (
    Doubt,
    as_first_released,
    check_one_scale,
    in_8_bits,
)
from splitaudit_edge.blobs import Blobs
from splitaudit_edge.contents import HASH, among, places_in
from splitaudit_edge.data.source import STAMP, Array, Sample, Split
from splitaudit_edge.likeness import OUTLINE_VALUES, outlines_of
from splitaudit_edge.preprocessing import fit, prepare
from splitaudit_edge.slots import Layout, Slots

FORMAT = b"splitaudit index 1"
DECODER = 4  # This is part of the folder's name, so that what an earlier decoder wrote is decoded again.
BATCH, REASONS_KEPT = 256, 20
# `former` is a sample's hash under an older decoder, where that differs.
NOTE = np.dtype([("doubts", "u1"), ("former", HASH), ("blank", "?"), ("unreadable", "?")])
ENTRY = np.dtype(
    [
        ("stamp", STAMP),
        ("hash", HASH),
        ("note", NOTE),
        ("slot", "<i4"),
        ("wiped", "?"),  # Its slot holds zeros in place of the sample, which was purged.
        ("outline", "i1", OUTLINE_VALUES),
    ]
)
_NO_HASH = bytes(HASH.itemsize)
IsPurged = Callable[
    [int, bytes, bool], bool
]  # It is given a record's place, its hash, and whether it is blank.
Signatures = Callable[[Array], Array]  # It gives the signatures of the samples that a mask chooses.


def hash_of(decoded: Array) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(decoded).data).digest()[: HASH.itemsize]


def _is_blank(decoded: Array) -> bool:
    """Returns whether a sample is all one colour.

    Images have their channels last, and other arrays have them first.
    """
    if decoded.ndim == 3:
        first = decoded[:1, :1] if decoded.dtype == np.uint8 else decoded[:, :1, :1]
        return bool((decoded == first).all())
    return decoded.size > 1 and bool((decoded == decoded.flat[0]).all())


class _Decoded(NamedTuple):
    place: int
    array: Array
    note: tuple[int, bytes, bool, bool]
    thumbnail: signatures.Thumbnail


class RecordIndex:
    """Holds an entry for each training sample and then for each test sample, as of one scan."""

    def __init__(self, config: NodeConfig, splits: Sequence[Split], prefixes: Sequence[str]) -> None:
        """`prefixes` go before each split's row numbers, in messages."""
        assert config.data is not None
        self._splits, self._prefixes = splits, prefixes
        self._settings, self._strict = config.model.preprocessing, config.data.strict
        self._folder = config.store / "cache" / digest_of([self._settings.digest(), DECODER])
        self._path = self._folder / "index.bin"
        self.entries = np.empty(0, ENTRY)
        self.arrived = np.empty(0, HASH)  # The last scan's index did not have these samples.
        self._slots: Slots | None = None
        self.reasons: dict[int, str] = {}  # This says why the first few unreadable samples cannot be read.

    def _open_slots(self, layout: Layout) -> Slots:
        return (Blobs if self._settings.sequence else Slots)(self._folder, layout)

    def _stored(self) -> tuple[Array, Slots | None]:
        if not self._path.exists():
            return np.empty(0, ENTRY), None
        try:
            heading, layout, entries = self._path.read_bytes().split(b"\n", 2)
            if heading != FORMAT:
                raise ValueError("it has another format")
            stored = parse(Layout, layout, self._path, IntegrityError) if layout else None
            if stored is None or not (self._folder / stored.file).exists():
                return np.empty(0, ENTRY), None
            return np.frombuffer(entries, ENTRY), self._open_slots(stored)
        except ValueError as error:
            raise IntegrityError(f"{self._path} is damaged ({error}). Delete its folder.") from error

    def _store(self) -> None:
        layout = self._slots.layout.to_json() if self._slots else b""
        write_atomically(self._path, b"\n".join([FORMAT, layout, self.entries.tobytes()]), 0o600)

    def tidy(self) -> None:
        """Deletes every decoded sample that the stored list does not name, as an interruption may leave."""
        entries, slots = self._stored()
        for folder in set(self._folder.parent.glob("*")) - {self._folder}:
            shutil.rmtree(folder)
        for file in set(self._folder.glob("*")) - {self._path, slots and slots.path}:
            file.unlink()
        if slots:
            slots.keep_only(entries["slot"][~entries["note"]["unreadable"]])

    # Decoding

    def _has_no_content(self, array: Array) -> bool:
        if self._settings.sequence == "sound":
            return _is_blank(array[1:])  # The first value is its rate.
        # In a table, a text such as "???" or a row of equal numbers is as much a record as any other.
        return not self._settings.columns and _is_blank(array)

    def _fitted(self, place: int, sample: Sample) -> _Decoded:
        array, doubts, picture = prepare(sample, self._settings)
        blank = self._has_no_content(array)
        former = hash_of(array) if blank else _NO_HASH
        if isinstance(sample, Image.Image) and doubts & (Doubt.UP_TO_1 | Doubt.UP_TO_255):
            former = hash_of(fit(as_first_released(sample), self._settings))
        thumbnail = signatures.thumbnail_of(picture) if picture else signatures.thumbnail_of_array(array)
        return _Decoded(place, array, (doubts, former, blank, False), thumbnail)

    def _set_aside(self, place: int, reason: str) -> None:
        self.entries["note"]["unreadable"][place] = True
        if len(self.reasons) < REASONS_KEPT:
            self.reasons[place] = reason.encode(errors="replace").decode()

    def _decoded(self, wanted: Array, on_fault: Callable[[int, str], None]) -> Iterator[_Decoded]:
        """Yields the samples that a mask chooses, less those that cannot be read."""
        start = 0
        for split, prefix in zip(self._splits, self._prefixes, strict=True):
            positions = np.flatnonzero(wanted[start : start + len(split)])
            samples = split.read(split.rows[positions])
            for place, row in zip((start + positions).tolist(), split.rows[positions].tolist(), strict=True):
                try:
                    sample = next(samples)
                except UnreadableError as error:
                    if self._strict:
                        raise
                    on_fault(place, str(error))
                    continue
                try:
                    yield self._fitted(place, sample)
                except InputError as error:
                    if self._strict:
                        raise
                    on_fault(place, f"{split.paths[row] if split.paths else f'row {prefix}{row}'}: {error}")
            start += len(split)

    def _add(self, batch: Sequence[_Decoded], free: Iterator[int], is_purged: IsPurged) -> None:
        assert self._slots is not None
        if any(decoded.array.dtype != self._slots.layout.dtype for decoded in batch):
            raise InputError("the data mixes 8-bit images with arrays of other numbers")
        places, made = (
            [decoded.place for decoded in batch],
            signatures.signatures_of([d.thumbnail for d in batch]),
        )
        hashes, slots = (
            [hash_of(decoded.array) for decoded in batch],
            list(itertools.islice(free, len(batch))),
        )
        # What was purged is not written even for a moment, since decoding may fail half-way.
        wiped = [is_purged(d.place, content, d.note[2]) for d, content in zip(batch, hashes, strict=True)]
        self._slots.write(
            slots, (None if gone else d.array for d, gone in zip(batch, wiped, strict=True)), made
        )
        fields = {"hash": hashes, "note": [decoded.note for decoded in batch], "slot": slots, "wiped": wiped}
        for name, values in fields.items():
            self.entries[name][places] = np.array(values, ENTRY[name])
        self.entries["outline"][places] = outlines_of(made)

    def _carry_over(self, old: Array) -> Array:
        """Takes over the last scan's entries, and returns a mask of those that must be decoded."""
        stamps = np.concatenate([split.stamps[split.rows] for split in self._splits])
        old = old[~old["note"]["unreadable"]]
        # A file that is listed twice gets two slots, since only one of its rows may come to be purged.
        sources, places = np.unique(places_in(old["stamp"], stamps), return_index=True)
        self.entries, missing = np.zeros(len(stamps), ENTRY), np.ones(len(stamps), bool)
        self.entries["stamp"] = stamps
        self.entries[places[sources >= 0]], missing[places[sources >= 0]] = old[sources[sources >= 0]], False
        return missing

    def update(
        self, is_purged: IsPurged, on_gone: Callable[[Array, Signatures], None]
    ) -> Iterator[tuple[int, int]]:
        """Decodes what is new, and yields how much of that is done. `on_gone` is told of what has gone."""
        old, old_slots = self._stored()
        missing, taken = self._carry_over(old), old["slot"][~old["note"]["unreadable"]]
        self._slots, total = None if missing.all() else old_slots, int(missing.sum())
        is_taken = np.bincount(taken if self._slots else taken[:0]).astype(bool)
        free = itertools.chain(np.flatnonzero(~is_taken).tolist(), itertools.count(len(is_taken)))
        try:
            decoded, done = self._decoded(missing, self._set_aside), 0
            while batch := list(itertools.islice(decoded, BATCH)):
                if not done:
                    self._make_room(batch[0].array, total)
                self._add(batch, free, is_purged)
                yield (done := done + len(batch)), total
            check_one_scale(self.entries["note"]["doubts"])
            if self._slots and done:
                self._slots.sync()
            self.arrived = self.entries["hash"][~among(self.entries["hash"], old["hash"])]
            gone = old[~old["note"]["unreadable"] & ~among(old["hash"], self.entries["hash"])]
            if old_slots and len(gone):
                on_gone(gone["hash"], lambda chosen: old_slots.signatures(gone["slot"][chosen]))
            if self.entries.tobytes() != old.tobytes():
                self._store()
        finally:
            self.tidy()

    def _make_room(self, example: Array, count: int) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        if self._slots is None:  # The old file may still be in use, and have slots of another size.
            layout = Layout(
                file=f"samples-{secrets.token_hex(4)}.bin", dtype=example.dtype.name, shape=example.shape
            )
            self._slots = self._open_slots(layout)
        self._slots.require_room(count)

    # Reading and purging

    def read(self, places: Array) -> Array:
        """Returns some samples, after checking them against their hashes."""
        assert self._slots is not None
        batch = self._slots.samples(self.entries["slot"][places])
        if b"".join(map(hash_of, batch)) != self.entries["hash"][places].tobytes():
            raise IntegrityError(
                f"{self._slots.path} has changed. Unless an erasure was purged just now, it is damaged: "
                "delete its folder and restart the edge."
            )
        return batch

    def picture(self, place: int) -> Image.Image | None:
        """Reads a whole picture from the source again. Returns None if it is none, or cannot be read now."""
        train, test = self._splits
        split, row = (train, place) if place < len(train) else (test, place - len(train))
        with suppress(InputError):
            if isinstance(sample := next(split.read(split.rows[row : row + 1])), Image.Image):
                return in_8_bits(sample, self._settings)[0]
        return None

    def _slots_of(self, places: Array) -> Array:
        return np.asarray(self.entries["slot"][places[~self.entries["note"]["unreadable"][places]]])

    def signatures(self, places: Array) -> Array:
        """Returns the signatures of readable samples. A purged one has its own until its original goes."""
        return (
            self._slots.signatures(self._slots_of(places))
            if self._slots
            else np.empty(0, signatures.SIGNATURE)
        )

    def count_on_disk(self, places: Array) -> int:
        return self._slots.count_samples(self._slots_of(places)) if self._slots else 0

    def keep_wiped(self, purged: Array) -> None:
        """Wipes the samples that a mask chooses, and decodes again any other that was wiped."""
        if self._slots is None:
            return
        purged, wiped = purged & ~self.entries["note"]["unreadable"], self.entries["wiped"].copy()
        if (
            purged & ~wiped
        ).any():  # This is stored first, so that no crash leaves zeros that pass for a sample.
            self.entries["wiped"] |= purged
            self._store()
        self._slots.wipe(self.entries["slot"][purged])
        if (wiped & ~purged).any():
            for decoded in self._decoded(wiped & ~purged, lambda *_: None):
                # A file that has changed meanwhile is left for the next scan.
                if hash_of(decoded.array) == self.entries["hash"][decoded.place].tobytes():
                    made = signatures.signatures_of([decoded.thumbnail])
                    self._slots.write([int(self.entries["slot"][decoded.place])], [decoded.array], made)
                    self.entries["wiped"][decoded.place] = False
            self._slots.sync()
            self._store()

"""An edge's data: its two splits, labelled as the model numbers its classes, and what is to be forgotten."""

import copy
import shutil
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from splitaudit_common.config import NodeConfig
from splitaudit_common.documents import digest_of
from splitaudit_common.errors import InputError, listing
from splitaudit_common.evidence.answers import DataSummary, Excluded
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.names import as_posix, find_name
from splitaudit_common.node.lease import Lease
from splitaudit_edge.cache import DecodedSplit
from splitaudit_edge.data.opening import open_source
from splitaudit_edge.data.source import Array, Source
from splitaudit_edge.exclusions import Exclusion, Exclusions, read_exclusions, write_exclusions
from splitaudit_edge.preprocessing import Augment, to_inputs


def _model_labels(source: Source, classes: tuple[str, ...]) -> Array:
    """For each class of the data, its place among the model's outputs."""
    places = [find_name(name, classes) for name in source.classes]
    numbered = source.classes == tuple(map(str, range(len(source.classes))))
    if numbered and len(source.classes) <= len(classes) and all(place is None for place in places):
        return np.arange(len(source.classes), dtype=np.int32)
    assert source.test is not None
    used = np.union1d(source.train.labels, source.test.labels)
    if unknown := [source.classes[label] for label in used if places[label] is None]:
        raise InputError(f"the data has classes that the model does not: {listing(unknown)}")
    return np.array([place or 0 for place in places], np.int32)


class EdgeDataset:
    def __init__(self, config: NodeConfig, folder: Path) -> None:
        assert config.data is not None
        self._name, self._classes = config.name, config.model.classes
        self._settings = settings = config.model.preprocessing
        source = open_source(config.data, folder)
        assert source.test is not None
        self._warnings = source.warnings
        key = digest_of([source.fingerprint, config.data.digest(), settings.shape, settings.resize])
        cache = config.store / "cache" / key
        # A stale cache may hold samples that have since been erased.
        for stale in cache.parent.glob("*"):
            if stale != cache:
                shutil.rmtree(stale)
        places = _model_labels(source, self._classes)
        self._all = (
            DecodedSplit(cache / "train", source.train, places[source.train.labels], settings),
            DecodedSplit(cache / "test", source.test, places[source.test.labels], settings),
        )
        self.train, self.test = self._all  # less what has been purged, once they are decoded
        self._exclusions_file = config.store / "exclusions.json"
        self.exclusions = read_exclusions(self._exclusions_file)
        self._masks: dict[str, Array] | None = None  # over `train`, for each exclusion that is not purged
        self._changing = threading.Lock()

    def decode(self) -> Iterator[tuple[int, int]]:
        """(done, total), until every sample is in the cache."""
        train, test = self._all
        with self._changing:
            yield from ((done, len(train) + len(test)) for done in test.decode())
            yield from ((len(test) + done, len(train) + len(test)) for done in train.decode())
            if self._masks is None:
                self._obey(self.exclusions)

    def as_of_now(self) -> "EdgeDataset":
        """For one job, whose rows must not shift under it."""
        with self._changing:
            return copy.copy(self)

    def _obey(self, exclusions: Exclusions) -> None:
        remaining = []
        for split in self._all:
            purged = np.zeros(len(split), dtype=bool)
            for each in exclusions.values():
                purged |= each.purged and each.covers(split, by_path=split is self._all[0])
            if purged.any():  # also after the cache was filled again, from files that still hold them
                split.subset(purged).wipe()
            remaining.append(split.subset(~purged) if purged.any() else split)
        self.train, self.test = remaining
        pending = {name: each for name, each in exclusions.items() if not each.purged}
        self._masks = {name: each.covers(self.train, by_path=True) for name, each in pending.items()}
        self.exclusions = exclusions

    def set_exclusion(self, name: str, exclusion: Exclusion | None) -> None:
        with self._changing:
            others = {key: each for key, each in self.exclusions.items() if key != name}
            exclusions = others | ({name: exclusion} if exclusion else {})
            if not exclusion and name in self.exclusions and self.exclusions[name].purged:
                for split in self._all:  # the wiped samples must come back
                    split.discard()
                    list(split.decode())
            write_exclusions(exclusions, self._exclusions_file)
            self._obey(exclusions)

    def stock_of(self, name: str) -> Excluded:
        exclusion = self.exclusions[name]
        parts = [split.subset(exclusion.covers(split, by_path=split is self._all[0])) for split in self._all]
        return Excluded(
            forget=exclusion.forget,
            in_source=sum(map(len, parts)),
            cached=sum(len(part.on_disk()) for part in parts),
            purged=exclusion.purged,
        )

    def excluded(self, but: Forget | None = None) -> Array:
        """Which training samples no job may read. Unlearning and verifying `but` may read just those."""
        assert self._masks is not None
        masks = [mask for name, mask in self._masks.items() if self.exclusions[name].forget != but]
        return np.asarray(np.any([np.zeros(len(self.train), dtype=bool), *masks], axis=0))

    def usable(self, forget: Forget, erased: Array) -> Array:
        return np.asarray(~np.where(erased, self.excluded(but=forget), self.excluded()))

    def inputs(self, split: DecodedSplit, rows: Array, augment: Augment | None = None) -> Tensor:
        batch = split.read(rows)
        return to_inputs(augment(batch) if augment else batch, self._settings)

    def find_records(self, ids: Sequence[str]) -> tuple[Array, list[int]]:
        """A mask over the training samples, and the positions in `ids` of those that were found."""
        split = self.train.split
        wanted: dict[str, list[int]] = {}
        for position, name in enumerate(ids):
            name = as_posix(name)
            by_number = split.paths is None and name.removesuffix(".0").isdecimal()
            wanted.setdefault(name.removesuffix(".0").lstrip("0") or "0" if by_number else name, []).append(
                position
            )
        mask, held = np.zeros(len(split), dtype=bool), set()
        for number, row in enumerate(split.rows.tolist()):
            name = str(row) if split.paths is None else as_posix(split.paths[row])
            for spelling in (name, name.removeprefix("train/")):
                if spelling in wanted:
                    mask[number] = True
                    held.update(wanted[spelling])
        return mask, sorted(held)

    def learn_records(self, forget: Forget, ids: Sequence[str], lease: Lease) -> list[int]:
        """Notes under the lease which rows a list's digest stands for. Returns what `find_records` found."""
        if not forget.records:
            return []
        if forget != Forget.of_records(ids):
            raise InputError("the list of records does not match its digest")
        mask, held = self.find_records(ids)
        lease.record_lists[forget.records] = self.train.split.rows[mask]
        return held

    def _pending(self, forget: Forget) -> str | None:
        return next(
            (n for n, each in self.exclusions.items() if each.forget == forget and not each.purged), None
        )

    def _missing(self, forget: Forget) -> int:
        """By content, so that neither a copy of another sample nor a new file of that name hides a gap."""
        exclusion = self.exclusions.get(self._pending(forget) or "")
        return max(len(exclusion.absent_from(self.train)), int(exclusion.rebuilt)) if exclusion else 0

    def erased(self, forget: Forget, lease: Lease) -> Array:
        """Which training samples are to be forgotten. For a request, just those that it excludes."""
        if (name := self._pending(forget)) and self._masks:
            return self._masks[name]
        if forget.records:
            if forget.records not in lease.record_lists:
                raise InputError("the list of records was not sent under this lease")
            return np.isin(self.train.split.rows, lease.record_lists[forget.records])
        if max(forget.classes, default=0) >= len(self._classes):
            raise InputError(f"there is no class {max(forget.classes)}")
        return np.asarray(np.isin(self.train.labels, forget.classes) | (forget.edge == self._name))

    def summary(self, erased: Array, forget: Forget | None = None) -> DataSummary:
        splits, usable = (self.train, self.test), self.usable(forget or Forget(), erased)
        train, test = (
            tuple(np.bincount(labels, minlength=len(self._classes)).tolist())
            for labels in (self.train.labels[usable], self.test.labels)
        )
        warnings = list(self._warnings)
        if stretched := sum(split.index.stretched for split in splits if split.index):
            height, width = self._settings.shape[1:]
            warnings.append(
                f"{stretched} images of other sizes were resized to {height}×{width}. "
                "Use --resize and --crop to treat them as your training did."
            )
        if missing := self._missing(forget or Forget()):
            warnings.append(
                f"Erased samples ({missing} or more) are unaccounted for, so it can give no pass."
            )
        if not usable.all():
            warnings.append(f"{int((~usable).sum())} training samples are on the exclusion list.")
        # Eight bytes of each hash are enough to count duplicates, and sort far faster.
        test_keys, train_keys = (split.hashes.view(np.uint64)[::2] for split in (self.test, self.train))
        return DataSummary(
            train=train,
            test=test,
            train_digest=self.train.digest(),
            test_digest=self.test.digest(),
            overlap=int(np.isin(test_keys, train_keys).sum()),
            forget=int((erased & usable).sum()),
            missing=missing,
            warnings=tuple(warnings),
        )

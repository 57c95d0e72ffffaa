"""An edge's data: its two splits, labelled as the model numbers its classes, and what is to be forgotten."""

import shutil
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from splitaudit_common.config import NodeConfig
from splitaudit_common.documents import digest_of
from splitaudit_common.errors import InputError, listing
from splitaudit_common.evidence.answers import DataSummary
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.names import as_posix, find_name
from splitaudit_common.node.lease import Lease
from splitaudit_edge.cache import DecodedSplit
from splitaudit_edge.data.opening import open_source
from splitaudit_edge.data.source import Array, Source
from splitaudit_edge.preprocessing import to_inputs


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


class Holdings:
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
        self.train = DecodedSplit(cache / "train", source.train, places[source.train.labels], settings)
        self.test = DecodedSplit(cache / "test", source.test, places[source.test.labels], settings)
        self._decoding = threading.Lock()

    def decode(self) -> Iterator[tuple[int, int]]:
        """(done, total), until every sample is in the cache."""
        total = len(self.train) + len(self.test)
        with self._decoding:
            yield from ((done, total) for done in self.test.decode())
            yield from ((len(self.test) + done, total) for done in self.train.decode())

    def inputs(self, split: DecodedSplit, rows: Array) -> Tensor:
        return to_inputs(split.read(rows), self._settings)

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

    def erased(self, forget: Forget, lease: Lease) -> Array:
        """Which training samples are to be forgotten."""
        if forget.records:
            if forget.records not in lease.record_lists:
                raise InputError("the list of records was not sent under this lease")
            return np.asarray(lease.record_lists[forget.records])
        if max(forget.classes, default=0) >= len(self._classes):
            raise InputError(f"there is no class {max(forget.classes)}")
        return np.asarray(np.isin(self.train.labels, forget.classes) | (forget.edge == self._name))

    def summary(self, erased: Array) -> DataSummary:
        splits = (self.train, self.test)
        train, test = (tuple(np.bincount(s.labels, minlength=len(self._classes)).tolist()) for s in splits)
        warnings = list(self._warnings)
        if stretched := sum(split.index.stretched for split in splits if split.index):
            height, width = self._settings.shape[1:]
            warnings.append(
                f"{stretched} images of other sizes were resized to {height}×{width}. "
                "Use --resize and --crop to treat them as your training did."
            )
        # Eight bytes of each hash are enough to count duplicates, and sort far faster.
        test_keys, train_keys = (split.hashes.view(np.uint64)[::2] for split in (self.test, self.train))
        return DataSummary(
            train=train,
            test=test,
            train_digest=self.train.digest(),
            test_digest=self.test.digest(),
            overlap=int(np.isin(test_keys, train_keys).sum()),
            forget=int(erased.sum()),
            warnings=tuple(warnings),
        )

"""An edge's data: its two splits, labelled as the model numbers its classes, and what is to be forgotten."""

import copy
import shutil
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from splitaudit_common.config import NodeConfig
from splitaudit_common.documents import digest_of
from splitaudit_common.errors import InputError, listing, short
from splitaudit_common.evidence.answers import DataSummary, Roster
from splitaudit_common.evidence.questions import Forget, TakeRoster
from splitaudit_common.names import find_name
from splitaudit_common.node.lease import Lease
from splitaudit_edge.cache import DECODER, DecodedSplit
from splitaudit_edge.contents import among, places_in, to_hex
from splitaudit_edge.data.images import warnings_about
from splitaudit_edge.data.opening import open_source
from splitaudit_edge.data.source import Array, Source
from splitaudit_edge.exclusions import Exclusion, Exclusions, covered, read_exclusions, write_exclusions
from splitaudit_edge.frozen_cache import FrozenCaches
from splitaudit_edge.originals import sha256_of
from splitaudit_edge.preprocessing import Augment, to_inputs
from splitaudit_edge.record_ids import rows_named
from splitaudit_edge.rosters import ROW, Rosters, name_of
from splitaudit_edge.selection import Selection


def _model_labels(source: Source, classes: tuple[str, ...]) -> Array:
    """For each class of the data, its place among the model's outputs."""
    places = [find_name(name, classes) for name in source.classes]
    if all(name.isdecimal() and int(name) < len(classes) for name in source.classes) and set(places) == {
        None
    }:
        return np.array(source.classes, np.int32)
    assert source.test is not None
    used = np.union1d(source.train.labels, source.test.labels)
    if unknown := [source.classes[label] for label in used if places[label] is None]:
        raise InputError(f"the data has classes that the model does not: {listing(unknown)}")
    return np.array([place or 0 for place in places], np.int32)


def _purged_by(exclusions: Exclusions) -> set[bytes | int]:
    gone = [each for each in exclusions.values() if each.purged]
    return {one for each in gone for one in (*each.hashes.tolist(), *each.forget.classes)}


class EdgeDataset:
    def __init__(self, config: NodeConfig, folder: Path, may_be_empty: bool = False) -> None:
        assert config.data is not None
        self._name, self._classes = config.name, config.model.classes
        self._settings = settings = config.model.preprocessing
        self._exclusions_file = config.store / "exclusions.json"
        self.exclusions = read_exclusions(self._exclusions_file)
        deleted = {path for each in self.exclusions.values() for path in each.deleted}
        source = open_source(config.data, folder, deleted=deleted, may_be_empty=may_be_empty or bool(deleted))
        assert source.test is not None
        self._warnings = source.warnings
        key = digest_of([source.fingerprint, config.data.digest(), settings.digest(), DECODER])
        self.cache = cache = config.store / "cache" / key
        places = _model_labels(source, self._classes)
        self.splits = (
            DecodedSplit(cache / "train", source.train, places[source.train.labels], settings),
            DecodedSplit(cache / "test", source.test, places[source.test.labels], settings),
        )
        self.train, self.test = self.splits  # less what has been purged, once they are decoded
        self.rosters, self.frozen = Rosters(config.store / "rosters"), FrozenCaches(config.store / "frozen")
        self._purged: list[Array] | None = None  # over `splits`
        self._changing = threading.Lock()

    def delete_stale_caches(self) -> None:
        """They may hold samples that have since been erased."""
        for stale in set(self.cache.parent.glob("*")) - {self.cache}:
            shutil.rmtree(stale)

    def decode(self, earlier: "EdgeDataset | None" = None) -> Iterator[tuple[int, int]]:
        """(done, total), until every sample is in the cache. What `earlier` has decoded is copied."""
        train, test = self.splits
        known = (earlier.train, earlier.test) if earlier else ()
        with self._changing:
            purged = _purged_by(self.exclusions) if self._purged is None else set()
            yield from ((done, len(train) + len(test)) for done in test.decode(known, purged))
            yield from ((len(test) + done, len(train) + len(test)) for done in train.decode(known, purged))
            if self._purged is None:
                if (
                    exclusions := self._with_relabelled(self._as_decoded_now(self.exclusions))
                ) != self.exclusions:
                    write_exclusions(exclusions, self._exclusions_file)
                self._obey(exclusions)

    def as_of_now(self) -> "EdgeDataset":
        """For one job, whose rows must not shift under it."""
        with self._changing:
            return copy.copy(self)

    def _as_decoded_now(self, exclusions: Exclusions) -> Exclusions:
        """With what their files decode to today, which another release of the decoder may have changed."""
        files = self.splits if any(each.files for each in exclusions.values()) else ()
        contents = {path: content.hex() for split in files for path, content in split.files().items()}
        hashes = np.concatenate([split.hashes for split in self.splits])
        former = np.concatenate([split.notes["former"] for split in self.splits])
        misread = former != np.zeros((), former.dtype)
        hashes, former, root, found = hashes[misread], former[misread], self.train.split.root, {}
        for name, each in exclusions.items():
            known = {"", *each.contents, *each.copies}
            changed = [(path, digest) for path, digest in each.files if contents.get(path, "") not in known]
            new = [contents[path] for path, digest in changed if sha256_of(root / path) == digest]
            new += [one for one in to_hex(hashes[among(former, each.hashes)]) if one not in known]
            found[name] = each.model_copy(update={"copies": (*each.copies, *new)})
        return found

    def _with_relabelled(self, exclusions: Exclusions) -> Exclusions:
        """Notes what was trained on as another class than the erased one, while its files can still tell."""
        found = dict(exclusions)
        for name, each in exclusions.items():
            moved = set(each.copies)
            for _, roster in self.rosters if each.forget.classes and not each.purged else ():
                others = roster[~np.isin(roster["label"], each.forget.classes)]
                hashes = np.ascontiguousarray(others["hash"])
                moved.update(to_hex(hashes[self.covered([each], hashes, others["label"])]))
            if moved != set(each.copies):
                found[name] = each.model_copy(update={"copies": tuple(sorted(moved))})
        return found

    def _obey(self, exclusions: Exclusions) -> None:
        gone = [each for each in exclusions.values() if each.purged]
        purged = [covered(gone, split.hashes, split.labels) for split in self.splits]
        if self._purged is None or not all(map(np.array_equal, purged, self._purged)):
            for split, mask in zip(self.splits, purged, strict=True):
                if mask.any():  # also after the cache was filled again, from files that still hold them
                    split.subset(mask).wipe()
            self.train, self.test = (
                split.subset(~mask) for split, mask in zip(self.splits, purged, strict=True)
            )
            self.frozen.keep_only(np.concatenate([self.train.hashes, self.test.hashes]))
        self._purged, self.exclusions = purged, exclusions

    def set_exclusions(self, changes: Mapping[str, Exclusion | None]) -> None:
        """None lifts one."""
        with self._changing:
            exclusions = {name: each for name, each in (self.exclusions | dict(changes)).items() if each}
            if any(each.purged for name, each in self.exclusions.items() if name not in exclusions):
                for split in self.splits:  # the wiped samples must come back
                    split.discard()
                    list(split.decode((), _purged_by(exclusions)))
                self._purged = None
            write_exclusions(exclusions := self._with_relabelled(exclusions), self._exclusions_file)
            self._obey(exclusions)

    def covered_by(self, exclusion: Exclusion) -> list[DecodedSplit]:
        """Of the training and of the test samples, purged or not."""
        return [split.subset(covered([exclusion], split.hashes, split.labels)) for split in self.splits]

    def covered(self, exclusions: Collection[Exclusion], hashes: Array, labels: Array) -> Array:
        """Of a roster's rows. A sample may have been moved into an erased class since."""
        found = covered(exclusions, hashes, labels)
        if classes := [label for each in exclusions for label in each.forget.classes]:
            train = self.splits[0]
            inside = np.isin(train.labels, classes)
            found |= among(hashes, train.hashes[inside]) & ~among(hashes, train.hashes[~inside])
        return found

    def cached(self, parts: Sequence[DecodedSplit]) -> int:
        """A twin with another label keeps the frozen part's output of a class's sample, as its own."""
        hashes = np.concatenate([part.hashes for part in parts])
        alone = hashes[~among(hashes, np.concatenate([self.train.hashes, self.test.hashes]))]
        return sum(len(part.on_disk()) for part in parts) + self.frozen.count(alone)

    def _usable(self, hashes: Array, labels: Array, erased: Array, forget: Forget) -> Array:
        """Unlearning and verifying a request may read its data, until the purge."""
        everything = list(self.exclusions.values())
        others = [each for each in everything if each.purged or each.forget != forget]
        return np.asarray(
            ~np.where(erased, self.covered(others, hashes, labels), self.covered(everything, hashes, labels))
        )

    def usable(self, forget: Forget, erased: Array) -> Array:
        return self._usable(self.train.hashes, self.train.labels, erased, forget)

    def select(self, forget: Forget, lease: Lease, roster: str = "", unlearning: bool = True) -> Selection:
        """Today's training samples, or those of a roster."""
        if not roster:
            return self._select(forget, lease, self._today(), unlearning)
        if (listed := self.rosters.get(roster)) is None:
            raise InputError(f"it has no roster {short(roster)}")
        return self._select(forget, lease, listed, unlearning)

    def _today(self) -> Array:
        listed = np.zeros(len(self.train), ROW)
        listed["hash"], listed["label"], listed["key"] = self.train.hashes, self.train.labels, self.train.keys
        return listed

    def _select(self, forget: Forget, lease: Lease, listed: Array, unlearning: bool) -> Selection:
        hashes, labels = (np.ascontiguousarray(listed[field]) for field in ("hash", "label"))
        places = places_in(np.concatenate([self.train.hashes, self.test.hashes]), hashes)
        # `forget` counts whatever a roster says, which stops erased samples from passing as retained ones.
        erased = listed["erased"] | self._named(forget, lease, hashes, labels)
        usable = self._usable(hashes, labels, erased & unlearning, forget) & (places >= 0)
        return Selection(self.train, self.test, places, hashes, labels, erased, usable)

    def take_roster(self, question: TakeRoster, lease: Lease) -> Roster:
        earlier = self.rosters.get(question.within) if question.within else self._today()
        if earlier is None:
            return Roster(roster=None)
        chosen = self._select(question.forget, lease, earlier, True)
        wanted = chosen.of_part(question.part)
        listed = earlier.copy()
        listed["erased"] = chosen.erased
        listed = listed[wanted & chosen.usable]
        if question.keep:
            self.rosters.put(listed)
        excluded = (
            wanted & ~chosen.usable & self.covered(self.exclusions.values(), chosen.hashes, chosen.labels)
        )
        left_out = {
            "excluded": int(excluded.sum()),
            "deleted": int((wanted & ~chosen.usable & ~excluded).sum()),
        }
        counts = {"samples": len(listed), "forget": int(listed["erased"].sum())}
        return Roster(roster=name_of(listed), **counts, **(left_out if question.within else {}))

    def inputs(self, split: DecodedSplit | Selection, rows: Array, augment: Augment | None = None) -> Tensor:
        batch = split.read(rows)
        return to_inputs(augment(batch) if augment else batch, self._settings)

    def learn_records(self, forget: Forget, ids: Sequence[str], lease: Lease) -> list[int]:
        """Notes under the lease which samples a list's digest stands for. Returns the positions found."""
        if not forget.records:
            return []
        if forget != Forget.of_records(ids):
            raise InputError("the list of records does not match its digest")
        named = rows_named(ids, self._name, self.train)
        lease.record_lists[forget.records] = self.train.hashes[
            [row for rows in named.values() for row in rows]
        ]
        return list(named)

    def _pending(self, forget: Forget) -> Exclusion | None:
        return next(
            (each for each in self.exclusions.values() if each.forget == forget and not each.purged), None
        )

    def _missing(self, forget: Forget, barred: int) -> int:
        """By content, so that neither a copy of another sample nor a new file of that name hides a gap."""
        exclusion = self._pending(forget)
        if exclusion is None or forget.classes:
            return 0
        return max(exclusion.absent_from(self.train) + barred, int(exclusion.rebuilt))  # by another request

    def erased(self, forget: Forget, lease: Lease) -> Array:
        """Which training samples are to be forgotten. For a request, just those that it excludes."""
        return self._named(forget, lease, self.train.hashes, self.train.labels)

    def _named(self, forget: Forget, lease: Lease, hashes: Array, labels: Array) -> Array:
        if exclusion := self._pending(forget):
            return covered([exclusion], hashes, labels)
        if forget.records:
            if forget.records not in lease.record_lists:
                raise InputError("the list of records was not sent under this lease")
            return among(hashes, lease.record_lists[forget.records])
        if max(forget.classes, default=0) >= len(self._classes):
            raise InputError(f"there is no class {max(forget.classes)}")
        return np.asarray(np.isin(labels, forget.classes) | (forget.edge == self._name))

    def summary(self, erased: Array, forget: Forget | None = None) -> DataSummary:
        splits, usable = (self.train, self.test), self.usable(forget or Forget(), erased)
        train, test = (
            tuple(np.bincount(labels, minlength=len(self._classes)).tolist())
            for labels in (self.train.labels[usable], self.test.labels)
        )
        doubts = np.concatenate([split.notes["doubts"] for split in splits])
        warnings = [*self._warnings, *warnings_about(doubts, self._settings)]
        if missing := self._missing(forget or Forget(), int((erased & ~usable).sum())):
            warnings.append(
                f"Erased samples ({missing} or more) are unaccounted for, so it can give no pass."
            )
        if not usable.all():
            warnings.append(f"{int((~usable).sum())} training samples are on the exclusion list.")
        return DataSummary(
            train=train,
            test=test,
            train_digest=self.train.digest(),
            test_digest=self.test.digest(),
            overlap=int(among(self.test.hashes, self.train.hashes).sum()),
            forget=int((erased & usable).sum()),
            missing=missing,
            warnings=tuple(warnings),
        )

"""A job or a question sees only the samples of its model's classes that it may read."""

import copy
from collections.abc import Sequence

import numpy as np

from splitaudit_common.errors import InputError, listing, short
from splitaudit_common.evidence.answers import DataSummary, Roster
from splitaudit_common.evidence.questions import Forget, TakeRoster
from splitaudit_common.node.lease import Lease
from splitaudit_common.pictures.decoding import warnings_about
from splitaudit_edge.contents import among, first_places, places_in
from splitaudit_edge.data.source import Array
from splitaudit_edge.dataset import EdgeDataset, new_exclusion
from splitaudit_edge.exclusions import Exclusion, covered
from splitaudit_edge.marks import Direction, MarkKey
from splitaudit_edge.preprocessing import Augment, to_inputs
from splitaudit_edge.record_ids import former_keys, rows_named
from splitaudit_edge.rosters import ROW, name_of
from splitaudit_edge.selection import Selection
from splitaudit_edge.splits import DecodedSplit


class JobData:
    """Gives one job a view of the data that stays fixed, whatever is scanned or excluded meanwhile."""

    def __init__(
        self, dataset: EdgeDataset, added_classes: Sequence[str], marks: MarkKey | None = None
    ) -> None:
        self.marks = marks
        with dataset.changing:
            self._dataset = dataset = copy.copy(dataset)
        self._name, self._settings = dataset.config.name, dataset.config.model.preprocessing
        if tuple(added_classes) != dataset.added_classes[: len(added_classes)]:
            raise InputError(f"it does not know {listing(list(added_classes))} as the site's added classes")
        self._classes = len(dataset.config.model.classes) + len(added_classes)
        self._exclusions, self.frozen = list(dataset.exclusions.values()), dataset.frozen
        self.train, self.test = (
            split.subset((split.labels >= 0) & (split.labels < self._classes)) for split in dataset.held
        )

    @property
    def marks_fingerprint(self) -> str:
        return self.marks.fingerprint if self.marks else ""

    def inputs(
        self,
        split: DecodedSplit | Selection,
        rows: Array,
        augment: Augment | None = None,
        mark: Direction = 0,
    ) -> Array:
        """If the edge has marks, a `mark` of 1 adds each sample's, and one of -1 subtracts it."""
        batch = split.read(rows)
        if self.marks and mark:
            batch = self.marks.marked(batch, mark)
        return to_inputs(augment(batch) if augment else batch, self._settings)

    # What is to be forgotten

    def learn_samples(self, forget: Forget, ids: Sequence[str], elsewhere: Array, lease: Lease) -> list[int]:
        """Notes under the lease which samples `forget` stands for. Returns the positions of the ids found.

        `elsewhere` has those that it names on other edges, since a copy here is the same record.
        """
        if forget.records and forget != Forget.of_records(ids):
            raise InputError("the list of records does not match its digest")
        named = rows_named(ids, self._name, self.train)
        rows = [row for rows in named.values() for row in rows]
        lease.named_samples[forget.digest()] = np.concatenate([self.train.hashes[rows], elsewhere])
        return list(named)

    def _pending(self, forget: Forget) -> Exclusion | None:
        for exclusion in self._exclusions:
            if exclusion.forget == forget and not exclusion.purged:
                return exclusion
        return None

    def erased(self, forget: Forget, lease: Lease) -> Array:
        """Tells which training samples are to be forgotten. For a request, those are what it excludes."""
        return self._named(forget, lease, self.train.hashes, self.train.labels)

    def _named(self, forget: Forget, lease: Lease, hashes: Array, labels: Array) -> Array:
        if exclusion := self._pending(forget):
            return covered([exclusion], hashes, labels)
        if forget.records and forget.digest() not in lease.named_samples:
            raise InputError("the list of records was not sent under this lease")
        if max(forget.classes, default=0) >= self._classes:
            raise InputError(f"there is no class {max(forget.classes)}")
        named = among(hashes, lease.named_samples.get(forget.digest(), hashes[:0]))
        return np.asarray(named | np.isin(labels, forget.classes) | (forget.edge == self._name))

    def marked_rows(self, forget: Forget, focus: Sequence[int], lease: Lease) -> Array:
        """Returns the erased training samples whose marks can be tested, of the classes `focus` if any.

        Identical samples share a mark, so each counts once, and not at all if a retained one has it too.
        """
        train, erased = self.train, self.erased(forget, lease)
        testable = (
            erased & self.usable(forget, erased) & ~among(train.content_hashes, train.content_hashes[~erased])
        )
        rows = np.flatnonzero(testable & np.isin(train.labels, focus) if focus else testable)
        return np.sort(rows[first_places(train.content_hashes[rows])])

    # What may be read

    def _usable(self, hashes: Array, labels: Array, erased: Array, forget: Forget) -> Array:
        """Tells which samples may be read.

        Unlearning and verifying a request may read its data, until the purge.
        """
        dataset, everything = self._dataset, self._exclusions
        others = [exclusion for exclusion in everything if exclusion.purged or exclusion.forget != forget]
        barred = (dataset.covered(exclusions, hashes, labels) for exclusions in (others, everything))
        return np.asarray(~np.where(erased, *barred))

    def usable(self, forget: Forget, erased: Array) -> Array:
        return self._usable(self.train.hashes, self.train.labels, erased, forget)

    def select(self, forget: Forget, lease: Lease, roster: str = "", unlearning: bool = True) -> Selection:
        """Returns today's training samples, or those of a roster."""
        listed = self._dataset.roster(roster) if roster else self._today()
        if listed is None:
            raise InputError(f"it has no roster {short(roster)}")
        return self._select(forget, lease, listed, unlearning)

    def roster(self, name: str) -> Array | None:
        return self._dataset.roster(name)

    def _unplaced(self) -> list[str]:
        return [name for name, exclusion in self._dataset.exclusions.items() if exclusion.unplaced]

    def _today(self) -> Array:
        if names := self._unplaced():
            raise InputError(
                f"its rows have been altered and may have shifted, so it cannot tell which of them erasure "
                f"request {listing(names)} erased. Say which they are now, or that they have gone: "
                f"splitaudit erasure relocate {names[0]} --forget-records FILE, or --gone"
            )
        listed = np.zeros(len(self.train), ROW)
        listed["hash"], listed["label"], listed["key"] = self.train.hashes, self.train.labels, self.train.keys
        return listed

    def _select(self, forget: Forget, lease: Lease, listed: Array, unlearning: bool) -> Selection:
        hashes, labels = (np.ascontiguousarray(listed[field]) for field in ("hash", "label"))
        train, test = self._dataset.held  # A listed sample may have moved to another split or class since.
        places = places_in(np.concatenate([train.hashes, test.hashes]), hashes)
        # `forget` counts whatever a roster says, which stops erased samples from passing as retained ones.
        erased = listed["erased"] | self._named(forget, lease, hashes, labels)
        usable = self._usable(hashes, labels, erased & unlearning, forget) & (places >= 0)
        return Selection(train, test, places, hashes, labels, erased, usable)

    # Rosters

    def _with_altered(self, roster: Array) -> Array:
        """Replaces each sample that has gone by the one that has its id and its label today, if any does."""
        dataset, hashes = self._dataset, roster["hash"]
        gone = ~among(hashes, dataset.hashes) & ~dataset.covered(self._exclusions, hashes, roster["label"])
        if not gone.any() or self._unplaced():
            return roster
        train = dataset.held[0]
        unlisted = train.subset(~among(train.hashes, hashes))
        rows, updated = former_keys(unlisted), roster.copy()
        for place in np.flatnonzero(gone):
            row = rows.get(int(roster["key"][place]))
            if row is not None and unlisted.labels[row] == roster["label"][place]:
                updated["hash"][place], updated["key"][place] = unlisted.hashes[row], unlisted.keys[row]
        return updated

    def take_roster(self, question: TakeRoster, lease: Lease) -> Roster:
        dataset = self._dataset
        earlier = dataset.roster(question.within) if question.within else self._today()
        if earlier is None:
            return Roster(roster=None)
        candidates = self._with_altered(earlier) if question.take_altered else earlier
        if question.forget.classes and not question.within:  # What was once trained on as the class goes too.
            candidates["erased"] = among(
                candidates["hash"], dataset.former_members(new_exclusion(question.forget))
            )
        chosen = self._select(question.forget, lease, candidates, True)
        wanted = chosen.of_part(question.part)
        listed = candidates.copy()
        listed["erased"] = chosen.erased
        listed = listed[wanted & chosen.usable]
        if question.by_class:
            listed = listed[np.lexsort((listed["hash"].view("S16"), listed["label"]))]
        if question.keep:
            dataset.rosters.put(listed)
        taken = Roster(roster=name_of(listed), samples=len(listed), forget=int(listed["erased"].sum()))
        if not question.within:
            return taken
        left_out = wanted & ~chosen.usable
        excluded = left_out & dataset.covered(self._exclusions, chosen.hashes, chosen.labels)
        for exclusion in self._exclusions:
            if exclusion.moved:
                # Most of the suspected samples are other people's.
                excluded &= ~dataset.suspected(exclusion, chosen.hashes)
        return Roster(
            samples_by_class=tuple(np.bincount(listed["label"]).tolist()),
            deleted_by_class=tuple(np.bincount(chosen.labels[left_out & ~excluded]).tolist()),
            roster=taken.roster,
            samples=taken.samples,
            forget=taken.forget,
            excluded=int(excluded.sum()),
            deleted=int((left_out & ~excluded).sum()),
            altered=int((wanted & chosen.usable & (candidates["hash"] != earlier["hash"])).sum()),
        )

    # Summary

    def _missing(self, forget: Forget, barred: int) -> int:
        """Counts the request's samples that are unaccounted for.

        It goes by content, so that neither a copy of another sample nor a file of that name hides a gap.
        """
        exclusion = self._pending(forget)
        if exclusion is None or forget.classes:
            return 0
        # The barred ones are covered by another request too.
        return max(exclusion.absent_from(self.train) + barred, int(exclusion.rebuilt))

    def summary(self, erased: Array, forget: Forget | None = None) -> DataSummary:
        forget = forget or Forget()
        usable = self.usable(forget, erased)
        train, test = (
            tuple(np.bincount(labels, minlength=self._classes).tolist())
            for labels in (self.train.labels[usable], self.test.labels)
        )
        doubts = np.concatenate([self.train.notes["doubts"], self.test.notes["doubts"]])
        warnings = [*self._dataset.source.warnings, *warnings_about(doubts, self._settings)]
        if missing := self._missing(forget, int((erased & ~usable).sum())):
            warnings.append(
                f"Erased samples ({missing} or more) are unaccounted for, so it can give no pass."
            )
        if not usable.all():
            warnings.append(f"{int((~usable).sum())} training samples are on the exclusion list.")
        if unreadable := sum(int(split.unreadable.sum()) for split in self._dataset.splits):
            warnings.append(f"{unreadable} samples cannot be read, and were set aside. See `status`.")
        return DataSummary(
            train=train,
            test=test,
            train_digest=self.train.digest(),
            test_digest=self.test.digest(),
            overlap=int(among(self.test.hashes, self.train.hashes).sum()),
            forget=int((erased & usable).sum()),
            missing=missing,
            warnings=tuple(warnings),
            marks=self.marks_fingerprint,
        )

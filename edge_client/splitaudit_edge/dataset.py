"""Holds an edge's data as it was at one scan, with the exclusion list that it obeys."""

import functools
import secrets
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from splitaudit_common.config import NodeConfig
from splitaudit_common.errors import InputError, listing
from splitaudit_common.evidence.questions import Forget
from splitaudit_edge import classes, migration, row_changes, scans
from splitaudit_edge.census import Censuses, may_be_the_record, present_at, take_census
from splitaudit_edge.contents import among, from_hex, to_hex, unkeyed
from splitaudit_edge.data.columns import VALUE
from splitaudit_edge.data.source import Array, Source
from splitaudit_edge.exclusions import Exclusion, Exclusions, covered, read_exclusions, write_exclusions
from splitaudit_edge.following import follow
from splitaudit_edge.frozen_cache import FrozenCaches
from splitaudit_edge.history import SIGNATURE_ROW, SUBJECT_ROW, History
from splitaudit_edge.index import RecordIndex, Signatures
from splitaudit_edge.originals import Originals
from splitaudit_edge.recognising import Recogniser
from splitaudit_edge.rosters import Rosters
from splitaudit_edge.splits import DecodedSplit

# An edge counts as away once it has lost more than this share of its training samples, and at least so many.
MOST_LOST, FEWEST_LOST = 0.25, 5


def new_exclusion(forget: Forget) -> Exclusion:
    return Exclusion(forget=forget, secret=secrets.token_hex(32))


def _purged_by(exclusions: Exclusions) -> set[bytes | int]:
    purged = [exclusion for exclusion in exclusions.values() if exclusion.purged]
    return {item for exclusion in purged for item in (*exclusion.hashes.tolist(), *exclusion.forget.classes)}


class EdgeDataset:
    """Holds the samples in two forms, each a pair of the training and the test split.

    `splits` has every sample that the source lists, so that any of them can be named and its file deleted.
    `held` has those that a job can read: they could be decoded, and have not been purged.
    """

    def __init__(self, config: NodeConfig, source: Source, fault: str = "") -> None:
        """`fault` says why the edge's real source could not be opened, if `source` only stands in for it."""
        assert config.data is not None and source.test is not None
        self.config, self.source, self._fault, store = config, source, fault, config.store
        self.exclusions = read_exclusions(store / "exclusions.json")
        self.added_classes = classes.read_added_classes(store / "classes.json")
        labels, train, test = self._model_labels(), source.train, source.test
        prefix = "test/" if test.paths is None and test.read is not train.read else ""
        self.index = index = RecordIndex(config, (train, test), ("", prefix))
        self.splits = (
            DecodedSplit(index, 0, train, labels[train.labels], config.name, ""),
            DecodedSplit(index, len(train), test, labels[test.labels], config.name, prefix),
        )
        self._former_subjects = History(store / "subjects.bin", SUBJECT_ROW)
        self._former_signatures = History(store / "signatures.bin", SIGNATURE_ROW)
        self.held = self.splits
        self.rosters, self.frozen = Rosters(store / "rosters"), FrozenCaches(store / "frozen")
        self._censuses = Censuses(store / "censuses")
        self._last_scan = scans.read_scan(store / scans.FILE)
        self.loss = ""  # This says what the edge has lost, if that is so much that it counts as away.
        # This is a mask over each of `splits`, once they are decoded.
        self._purged: list[Array] | None = None
        self.changing = threading.Lock()

    # Classes

    def _model_labels(self) -> Array:
        return classes.model_labels(self.source.classes, self.config.model.classes, self.added_classes)

    def require_known_classes(self, every: bool) -> None:
        """Refuses data whose classes the model lacks: any of them if `every` is set, or else all.

        Data that shares no class with the model is the wrong data, and not a set of new classes.
        """
        unknown = [split.labels == classes.UNKNOWN for split in self.splits]
        if any(mask.any() for mask in unknown) if every else (len(unknown[0]) and unknown[0].all()):
            unknown_labels = [
                split.split.labels[mask] for split, mask in zip(self.splits, unknown, strict=True)
            ]
            used = np.unique(np.concatenate(unknown_labels))
            names = listing([self.source.classes[label] for label in used])
            raise InputError(f"the data has classes that the model does not: {names}")

    def add_classes(self, added: tuple[str, ...]) -> None:
        """`added` is the site's whole list, which must carry on from the one that this edge has."""
        if added[: len(self.added_classes)] != self.added_classes:
            raise InputError(
                f"it has added the classes {listing(self.added_classes)}, but the site {listing(added)}"
            )
        with self.changing:
            classes.write_added_classes(added, self.config.store / "classes.json")
            self.added_classes = added
            labels = self._model_labels()
            train, test = (split.with_labels(labels[split.split.labels]) for split in self.splits)
            self.splits, self._purged = (train, test), None
            self._obey(self.exclusions)

    # Scanning

    @property
    def is_decoded(self) -> bool:
        return self._purged is not None

    def decode(self) -> Iterator[tuple[int, int]]:
        """Yields (done, total) until every new sample is decoded, and then follows the exclusions."""
        with self.changing:
            if self.is_decoded:
                return
            (train, test), purged = self.splits, _purged_by(self.exclusions)

            def is_purged(place: int, content: bytes, is_blank: bool) -> bool:
                split, row = (train, place) if place < len(train) else (test, place - len(train))
                return split.identity(row, content, is_blank) in purged or int(split.labels[row]) in purged

            yield from self.index.update(is_purged if purged else lambda *_: False, self._remember_gone)
            for split in self.splits:
                split.take_entries()
            self._former_subjects.add(*self.recogniser.subjects_today())
            self._store(self.followed(self._with_arrivals(self.exclusions)))
            self._note_scan()

    @functools.cached_property
    def recogniser(self) -> Recogniser:
        """It can be used once the samples are decoded."""
        assert self.config.data is not None
        histories = self._former_subjects, self._former_signatures
        return Recogniser(self.config.data, self.source, self.index, self.splits, *histories)

    @property
    def knows_subjects(self) -> bool:
        data = self.config.data
        return bool(data and (data.subject_pattern or data.subject_column))

    @property
    def has_records_without_a_subject(self) -> bool:
        splits = (split.split for split in self.held)
        return any(
            split.subjects and not np.isin(split.rows, split.subjects.table[0]).all() for split in splits
        )

    def _were_trained_on(self, hashes: Array) -> Array:
        trained = np.zeros(len(hashes), bool)
        for name in self.rosters.names() if len(hashes) else ():
            roster = self.rosters.get(name)
            trained |= roster is not None and among(hashes, roster["hash"])
        return trained

    def _remember_gone(self, hashes: Array, signatures_of: Signatures) -> None:
        purged = [exclusion for exclusion in self.exclusions.values() if exclusion.purged]
        wanted = self._were_trained_on(hashes) & ~covered(purged, hashes, np.full(len(hashes), -1))
        self._former_signatures.add(hashes[wanted], signatures_of(wanted))

    def _forget_what_is_not_needed(self, purged: Collection[Exclusion]) -> None:
        erased = from_hex(content for exclusion in purged for content in exclusion.certain)

        def is_needed(hashes: Array, while_present: bool) -> Array:
            present = among(hashes, self.hashes)
            needed = present & while_present
            needed[~present] = self._were_trained_on(hashes[~present])
            return np.asarray(needed & ~among(hashes, erased))

        def is_of_the_erased(rows: Array) -> Array:
            """A look-alike may yet be kept, and then its other subjects must still be known."""
            people = [unkeyed(exclusion.secret, exclusion.subjects).view(VALUE) for exclusion in purged]
            is_theirs = np.isin(
                rows["value"]["folded"], np.concatenate([np.empty(0, VALUE), *people])["folded"]
            )
            return np.asarray(
                is_theirs & covered(purged, np.ascontiguousarray(rows["hash"]), np.full(len(rows), -1))
            )

        self._former_subjects.keep_only(
            lambda hashes, rows: is_needed(hashes, True) & ~is_of_the_erased(rows)
        )
        self._former_signatures.keep_only(
            lambda hashes, _: is_needed(hashes, False) & ~covered(purged, hashes, np.full(len(hashes), -1))
        )

    def _with_arrivals(self, exclusions: Exclusions) -> Exclusions:
        if not any(exclusion.signatures or exclusion.former_pictures for exclusion in exclusions.values()):
            return exclusions
        # The last scan is stored after the exclusions, and so still tells of arrivals after a crash.
        scanned = self._last_scan.rows["hash"] if self._last_scan else self.hashes[:0]
        arrived = np.concatenate([self.index.arrived, self.hashes[~among(self.hashes, scanned)]])
        return {
            name: self.recogniser.with_arrivals(exclusion, arrived) for name, exclusion in exclusions.items()
        }

    def followed(self, exclusions: Exclusions) -> Exclusions:
        """Returns the exclusions with whatever has taken the place of their records since the last scan."""
        last = self._last_scan.rows if self._last_scan else np.empty(0, scans.ROW)
        exclusions = {
            name: self.recogniser.with_subjects(exclusion) for name, exclusion in exclusions.items()
        }
        followed = follow(exclusions, self.splits, last)
        for name, exclusion in followed.items():
            if exclusion.moved and not exclusion.closed:
                suspected = self.suspected(exclusion, self.hashes)
                arrived = self.hashes[suspected & ~among(self.hashes, exclusion.hashes)]
                followed[name] = exclusion.adding("altered", to_hex(arrived))
        return followed

    def _trainable(self, rows: Array) -> int:
        """Counts the trainable rows. Erased samples do not count, since deleting them is no loss."""
        erased = covered(self.exclusions.values(), rows["hash"], rows["label"])
        return int((rows["trainable"] & ~erased).sum())

    def _note_scan(self) -> None:
        """Stores this scan, unless so much is missing that the scan from before the loss must stay."""
        today, last = scans.rows_of(self.splits), self._last_scan
        remaining = self._trainable(today)
        shortfall = max(0, last.shortfall + self._trainable(last.rows) - remaining) if last else 0
        if self._fault and (last is None or len(last.rows)):
            self.loss = f"its data cannot be read ({self._fault})"
        elif shortfall > MOST_LOST * (remaining + shortfall) and (shortfall >= FEWEST_LOST or not remaining):
            self.loss = f"it has lost {shortfall:,} of its {remaining + shortfall:,} training samples"
        elif last and last.rows["trainable"].any() and not today["trainable"].any():
            # Even if all were erased, an empty folder may be a disk that is not mounted and still holds them.
            self.loss = "all of its training files have gone"
        else:
            self._keep_scan(today, shortfall)

    def _keep_scan(self, today: Array, shortfall: int) -> None:
        last, rows = self._last_scan, today
        renumbered = last.renumbered if last else 0
        if last and self.splits[0].split.paths is None:
            if not self.loss and row_changes.is_cut_short(last.rows, today):
                rows = last.rows  # The rest may come back altered, and must then be known for what it was.
            elif row_changes.may_be_renumbered(last.rows, today):
                renumbered = time.time()
        self._write_scan(
            scans.Scan(rows, shortfall + self._trainable(today) - self._trainable(rows), renumbered)
        )
        self.loss = ""

    def _write_scan(self, scan: scans.Scan) -> None:
        scans.write_scan(scan, self.config.store / scans.FILE)
        self._last_scan = scan

    def accept_as_whole(self) -> None:
        """Counts later losses from today's data, which an operator has accepted or a step has read."""
        self._keep_scan(scans.rows_of(self.splits), 0)

    def forget_files(self, stem_keys: Array) -> None:
        """Takes files that the edge is deleting out of the last scan, so that they are never missed."""
        if last := self._last_scan:
            erased = covered(self.exclusions.values(), last.rows["hash"], last.rows["label"])
            self._write_scan(replace(last, rows=last.rows[~(erased & np.isin(last.rows["key"], stem_keys))]))

    def was_renumbered_within(self, seconds: float) -> bool:
        return bool(seconds and self._last_scan and self._last_scan.renumbered >= time.time() - seconds)

    def unplaced(self, exclusion: Exclusion) -> int:
        """Counts the erased rows that the edge may have, and cannot point to."""
        if not (self.source.set_aside and self._last_scan):
            return exclusion.unplaced
        rows = self._last_scan.rows  # Those that have gone may be in the file that is set aside.
        gone = covered([exclusion], rows["hash"], rows["label"]) & ~among(rows["hash"], self.hashes)
        return max(exclusion.unplaced, int(gone.sum()))

    @property
    def hashes(self) -> Array:
        return np.concatenate([split.hashes for split in self.splits])

    def roster(self, name: str) -> Array | None:
        listed = self.rosters.get(name)
        return None if listed is None else migration.with_present_hashes(listed, self.splits)

    def all_rosters(self) -> Iterator[tuple[str, Array]]:
        return ((name, listed) for name in self.rosters.names() if (listed := self.roster(name)) is not None)

    # Exclusions

    def set_exclusions(self, changes: Mapping[str, Exclusion | None]) -> None:
        """Stores and obeys these exclusions. None lifts the one of that name."""
        with self.changing:
            exclusions = {
                name: exclusion for name, exclusion in (self.exclusions | dict(changes)).items() if exclusion
            }
            self._store(exclusions)

    def _store(self, exclusions: Exclusions) -> None:
        exclusions = {
            name: self._with_census(
                self._with_relabelled(self._with_late(exclusion, self.exclusions.get(name)))
            )
            for name, exclusion in exclusions.items()
        }
        if exclusions != self.exclusions:
            write_exclusions(exclusions, self.config.store / "exclusions.json")
            self._censuses.keep_only(exclusion.census for exclusion in exclusions.values())
        self._obey(exclusions)

    def _with_late(self, exclusion: Exclusion, earlier: Exclusion | None) -> Exclusion:
        """Notes the trained samples that a closed request has gained, of which its receipt knew nothing."""
        if not (earlier and earlier.closed) or exclusion is earlier:
            return exclusion
        gained = from_hex(exclusion.certain - earlier.certain)
        if exclusion.forget.classes:
            exclusion = exclusion.replacing(gained=exclusion.gained + len(gained))
        return exclusion.adding("late", to_hex(gained[self._were_trained_on(gained)]))

    def rosters_listing(self, hashes: Array) -> tuple[str, ...]:
        return tuple(name for name, roster in self.all_rosters() if among(roster["hash"], hashes).any())

    def _with_relabelled(self, exclusion: Exclusion) -> Exclusion:
        """Notes what was trained on as another class than the erased one, while its files can still tell."""
        if exclusion.purged or not exclusion.forget.classes:
            return exclusion
        for _, roster in self.all_rosters():
            others = roster[~np.isin(roster["label"], exclusion.forget.classes)]
            moved = self.covered([exclusion], others["hash"], others["label"])
            exclusion = exclusion.adding("copies", to_hex(others["hash"][moved]))
        return exclusion

    def _with_census(self, exclusion: Exclusion) -> Exclusion:
        if exclusion.closed:
            return exclusion.replacing(census="") if exclusion.census else exclusion
        if exclusion.census or (exclusion.purged and not exclusion.moved):
            return exclusion
        return exclusion.replacing(census=self._censuses.put(self._census_of(exclusion)))

    def _census_of(self, exclusion: Exclusion) -> Array:
        """Returns the exclusion's census. A dry run stores none, so one is taken for it when needed."""
        if exclusion.census:
            return self._censuses.get(exclusion.census)
        return take_census(self.hashes, (roster for _, roster in self.all_rosters()))

    def _obey(self, exclusions: Exclusions) -> None:
        gone = [exclusion for exclusion in exclusions.values() if exclusion.purged]
        purged = [covered(gone, split.hashes, split.labels) for split in self.splits]
        if self._purged is None or not all(map(np.array_equal, purged, self._purged)):
            self.index.keep_wiped(np.concatenate(purged))
            wiped = self.index.entries["wiped"]
            train, test = (
                split.subset(~mask & ~wiped[split.places] & ~split.unreadable)
                for split, mask in zip(self.splits, purged, strict=True)
            )
            self.held = train, test
            self.frozen.keep_only(np.concatenate([train.hashes, test.hashes]))
        self._forget_what_is_not_needed(gone)
        self._purged, self.exclusions = purged, exclusions

    def covered_by(self, exclusion: Exclusion) -> list[DecodedSplit]:
        """Returns the training and the test samples that it covers, purged or not."""
        return [split.subset(covered([exclusion], split.hashes, split.labels)) for split in self.splits]

    def former_members(self, exclusion: Exclusion) -> Array:
        """Returns the samples that some step read as one of the erased classes, and that are in none now.

        Their folder may have been renamed, or their labels corrected.
        """
        members = np.concatenate([part.hashes for part in self.covered_by(exclusion)])
        former = [members[:0]]
        for _, roster in self.all_rosters():
            inside = np.isin(roster["label"], exclusion.forget.classes)
            hashes = roster["hash"][inside]
            former.append(hashes[~among(hashes, np.concatenate([members, roster["hash"][~inside]]))])
        return np.concatenate(former)

    def originals(self, exclusion: Exclusion) -> Originals:
        return Originals(
            exclusion, self.covered_by(exclusion), self.source.unlisted() if exclusion.stems else ()
        )

    def covered(self, exclusions: Collection[Exclusion], hashes: Array, labels: Array) -> Array:
        """Tells which rows of a roster are covered. A sample may have since moved into an erased class."""
        mask = covered(exclusions, hashes, labels)
        if erased_classes := [label for exclusion in exclusions for label in exclusion.forget.classes]:
            train = self.splits[0]
            inside = np.isin(train.labels, erased_classes)
            mask |= among(hashes, train.hashes[inside]) & ~among(hashes, train.hashes[~inside])
        return mask

    def suspected(self, exclusion: Exclusion, hashes: Array) -> Array:
        """Tells which samples cannot be told from those of a request, for as long as that is open."""
        if exclusion.closed or (exclusion.purged and not exclusion.census):
            return np.zeros(len(hashes), bool)
        return may_be_the_record(self._census_of(exclusion), hashes, self.hashes, exclusion.moved)

    def is_free_of(self, exclusion: Exclusion, roster: Array) -> bool:
        """Returns whether every sample that a step read is accounted for, and none is the request's."""
        if exclusion.unplaced and not exclusion.purged:  # Any of its rows may be the record.
            return False
        hashes = roster["hash"]
        barred = self.covered([exclusion], hashes, roster["label"]) | self.suspected(exclusion, hashes)
        return not barred.any()

    def has_lost_track_of(self, exclusion: Exclusion) -> bool:
        """Returns whether a sample of an open request has gone, other than by the edge's own deletion."""
        if not exclusion.census or exclusion.moved or exclusion.unplaced:
            return False
        then = present_at(self._census_of(exclusion))
        named = then[among(then, exclusion.hashes)]
        gone = np.unique(named[~among(named, self.hashes)])
        # A row is followed only where nothing around it has moved. A file's name is weaker evidence.
        altered = set(exclusion.altered) - set(exclusion.look_alikes)
        followed = len(altered) if self.splits[0].split.paths is None else 0
        return len(gone) > len(exclusion.deleted) + followed

    def cached(self, parts: Sequence[DecodedSplit]) -> int:
        """Counts the decoded samples and frozen outputs of `parts` that are still on the disk."""
        hashes = np.concatenate([part.hashes for part in parts])
        # An identical sample with another label keeps the frozen output of a class's sample, as its own.
        alone = hashes[~among(hashes, np.concatenate([split.hashes for split in self.held]))]
        return sum(self.index.count_on_disk(part.places) for part in parts) + self.frozen.count(alone)

"""In an erasure request, an edge excludes the data, wipes it, and accounts for it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from splitaudit_common.errors import InputError
from splitaudit_common.evidence import requests
from splitaudit_common.evidence.answers import Accounted, Excluded, Kinds
from splitaudit_common.evidence.questions import Account, Forget
from splitaudit_common.files import printable_name
from splitaudit_common.node.lease import Lease
from splitaudit_common.node.node import Node
from splitaudit_common.searches import search_in, takes_all
from splitaudit_edge.contents import (
    among,
    from_hex,
    keyed,
    keyed_numbers,
    sealed,
    to_hex,
    unkeyed,
    unsealed,
)
from splitaudit_edge.data.source import Array
from splitaudit_edge.dataset import EdgeDataset, new_exclusion
from splitaudit_edge.exclusions import Exclusion, covered
from splitaudit_edge.following import later_forms
from splitaudit_edge.listing import found_records, how_found
from splitaudit_edge.locating import Locator, as_hashes
from splitaudit_edge.originals import Originals
from splitaudit_edge.recognising import decided
from splitaudit_edge.record_ids import has_keyed_id, paths_named, rows_named
from splitaudit_edge.splits import DecodedSplit, key_of, stem_key_of

EXAMPLES = 20


def _printable(paths: Sequence[str]) -> tuple[str, ...]:
    return tuple(path.encode(errors="replace").decode() for path in paths[:EXAMPLES])


def _keyed_paths(exclusion: Exclusion, paths: Sequence[str]) -> tuple[str, ...]:
    return keyed_numbers(exclusion.secret, np.array([*map(key_of, paths)], np.uint64))


class ErasureHandler:
    """Answers the coordinator's orders about erasure requests. Its data must have been decoded."""

    def __init__(self, node: Node, data: EdgeDataset) -> None:
        self._node, self._data, self._locator = node, data, Locator(data)

    def _known(self, name: str, lease: Lease | None = None) -> Exclusion:
        trials = lease.trials if lease else {}
        exclusion: Exclusion | None = trials.get(name) or self._data.exclusions.get(name)
        if exclusion is None:
            raise InputError(f"{name!r:.80} is not on its exclusion list")
        return exclusion

    # Excluding

    def _with_contents(self, old: Exclusion, order: requests.Excluding) -> Exclusion:
        # What is in doubt is excluded like the rest, but kept apart so that it is never deleted.
        certain = unkeyed(
            order.key, set(order.contents) - {requests.RECORD_MOVED, *order.doubtful, *order.released}
        )
        hashes = np.unique(np.concatenate([certain, from_hex((*old.contents, *old.copies))]))
        own = {*old.contents, *to_hex(hashes[among(hashes, self._data.held[0].hashes)])}
        given, doubtful = set(to_hex(hashes)), set(to_hex(unkeyed(order.key, order.doubtful)))
        released = set(to_hex(unkeyed(order.key, order.released)))
        named = self._locator.named(order.ids)[0]
        matched = [
            position for position, samples in named.items() if given | doubtful >= set(to_hex(samples))
        ]
        # The edge takes whatever a search matches, now or later, and so can vouch for it at once.
        searches = [position for position, name in enumerate(order.ids) if takes_all(name)]
        held = sorted({*old.held, *matched, *searches, *order.unplaced})
        told = requests.all_that_is_told(order.contents, order.subjects, order.signatures)
        vouched = [requests.keyed_id(order.key, order.ids[position]) for position in held if order.ids]
        exclusion = old.replacing(
            contents=tuple(sorted(own)),
            copies=tuple(sorted(given - own)),
            altered=tuple(sorted({*old.altered, *doubtful} - given - released)),
            released=sorted({*old.released, *released}),
            unreported=sorted(set(old.unreported) - {*to_hex(certain), *(released - old.certain)}),
            unplaced=old.unplaced + len(set(order.unplaced) - set(old.held)),
            held=tuple(held),
            ids=tuple(sorted({*old.ids, *vouched})),
            given=len(told),
            given_digest=requests.digest_of_contents(told),
            moved=requests.RECORD_MOVED in order.contents,
            purged=old.purged or order.closed,
            closed=order.closed,
            subjects=sorted(keyed(old.secret, unkeyed(order.key, order.subjects))),
            subjects_lifted=old.subjects_lifted or order.subjects_lifted,
        )
        if not self._locator.has_files:
            return exclusion
        # A named file may be gone already, and live on under the same name with another suffix.
        new_ids = [order.ids[position] for position in matched if position not in old.held]
        new_ids = [name for name in new_ids if not search_in(name)]
        stems = [stem_key_of(path) for name in new_ids for path in paths_named(name, self._node.name)]
        return exclusion.with_stem_keys(np.concatenate([exclusion.stem_keys, np.array(stems, np.uint64)]))

    def _with_signatures(self, exclusion: Exclusion, order: requests.Excluding) -> Exclusion:
        """Searches for the pictures that are new to the edge, and keeps them for what may come later."""
        given = sealed(exclusion.secret, unsealed(order.key, order.signatures))
        new = set(given) - set(exclusion.signatures)
        exclusion = self._data.recogniser.with_subjects(exclusion.adding("signatures", new))
        return self._data.recogniser.with_alike(exclusion, unsealed(exclusion.secret, new))

    def _counted(
        self, exclusion: Exclusion, parts: Sequence[DecodedSplit], hows: Sequence[Array]
    ) -> Exclusion:
        """Notes how many records of each kind the edge has had, since they may be gone by the receipt."""
        if not exclusion.forget.records or (exclusion.purged and exclusion.named_count is not None):
            return exclusion
        how = np.concatenate(hows)
        was_look_alike = among(np.concatenate([part.hashes for part in parts]), from_hex(exclusion.confirmed))
        return exclusion.replacing(
            named_count=max(exclusion.named_count or 0, int((how == "named").sum())),
            copy_count=max(exclusion.copy_count, int(((how == "copy") & ~was_look_alike).sum())),
        )

    def _with_keyed_ids(self, exclusion: Exclusion, order: requests.Excluding) -> Exclusion:
        """Finds by their ids the records of a closed request that is new to this edge.

        They may have been altered since the request, so their hashes are not enough.
        """
        splits, edge = self._data.splits, self._node.name
        named = [split.subset(has_keyed_id(split, edge, order.key, order.keyed_ids)) for split in splits]
        if self._locator.has_files:
            return exclusion.with_stem_keys(np.concatenate([split.stem_keys for split in named]))
        covered_rows = sum(map(len, self._data.covered_by(exclusion)))
        return exclusion.replacing(unplaced=max(0, sum(map(len, named)) - covered_rows))

    def _with_owners(self, exclusion: Exclusion, order: requests.Excluding) -> Exclusion:
        """Notes whose the named rows of a table are, so that an equal row of somebody else's can be kept."""
        data, owners = self._data, set[str]()
        if not (order.ids and data.source.input_columns and data.knows_subjects):
            return exclusion
        for part in data.covered_by(exclusion):
            named = [row for rows in rows_named(order.ids, self._node.name, part).values() for row in rows]
            if part.split.subjects and named:
                rows, values = part.split.subjects.table
                owners.update(keyed(exclusion.secret, values[np.isin(rows, part.split.rows[named])]))
        return exclusion.replacing(owners=sorted(owners))

    def _with_other_forms(self, exclusion: Exclusion) -> Exclusion:
        """Adds what the rosters suggest to be the request's data too, when the edge is first told of it."""
        data, rosters = self._data, [roster for _, roster in self._data.all_rosters()]
        if not exclusion.forget.classes:
            exclusion = exclusion.adding(
                "altered", to_hex(later_forms(exclusion.hashes, data.splits, rosters))
            )
            # A file may still be there, although its line has been taken out of the table that listed it.
            keys = {
                key
                for roster in rosters
                for key in roster["key"][among(roster["hash"], exclusion.hashes)].tolist()
            }
            stems = [
                stem_key_of(path) for path in (data.source.unlisted() if keys else ()) if key_of(path) in keys
            ]
            return exclusion.with_stem_keys(np.concatenate([exclusion.stem_keys, np.array(stems, np.uint64)]))
        return exclusion.adding("altered", to_hex(data.former_members(exclusion)))

    def _newly_covered(self, exclusion: Exclusion, known: Exclusion | None) -> int:
        """Counts the training samples that a model made for this request so far may have read."""
        data, train = self._data, self._data.splits[0]
        now = covered([exclusion], train.hashes, train.labels)
        if known is None:
            return int(now.sum())
        count = int((now & ~covered([known], train.hashes, train.labels)).sum())
        for _, roster in data.all_rosters() if exclusion.moved and not known.moved else ():
            count += int(data.suspected(exclusion, roster["hash"]).sum())
        return count

    def exclude(self, order: requests.Excluding, trial: Lease | None) -> requests.Matched:
        """Adds, updates, closes or lifts an exclusion. With a `trial`, only that lease knows of it."""
        known = self._data.exclusions.get(order.erasure)
        if order.lift:
            if known:
                self._node.log.append("lift", note=order.erasure)
                self._data.set_exclusions({order.erasure: None})
            return requests.Matched(train=0, test=0)
        if order.only_close:
            self._data.set_exclusions({order.erasure: self._known(order.erasure).replacing(closed=True)})
            return requests.Matched(train=0, test=0)
        if known and known.forget != order.forget:
            raise InputError(f"it already has another request called {order.erasure!r:.80}")
        if order.forget.records and order.ids and order.forget != Forget.of_records(order.ids):
            raise InputError("the list of records does not match its digest")
        rebuilt = order.again and not order.forget.classes
        exclusion = self._with_contents(
            known or new_exclusion(order.forget).replacing(rebuilt=rebuilt), order
        )
        if order.keyed_ids and not known:
            exclusion = self._with_keyed_ids(exclusion, order)
        if not known:
            exclusion = self._with_owners(self._with_other_forms(exclusion), order)
        exclusion = self._with_signatures(exclusion, order)
        if order.decision:
            only = None if order.decided is None else unkeyed(order.key, order.decided)
            exclusion = decided(exclusion, order.decision, only, self._data.splits)
        exclusion = self._data.followed({order.erasure: exclusion})[order.erasure]
        originals, new_copies = self._data.originals(exclusion), self._newly_covered(exclusion, known)
        train, test = parts = [*map(exclusion.without_the_spared, self._data.covered_by(exclusion))]
        hows = [how_found(part, exclusion, order, self._node.name) for part in parts]
        exclusion = self._counted(exclusion, parts, hows)
        if trial:
            trial.trials[order.erasure] = exclusion
        elif exclusion != known:
            file_hashes = () if order.forget.classes else originals.file_hashes()
            self._data.set_exclusions({order.erasure: exclusion.adding("file_hashes", file_hashes)})
            self._log_changes(order.erasure, known, exclusion)
        if order.delete_originals and not trial:
            self.delete_originals([order.erasure], order.on_legal_hold)
        return requests.Matched(
            train=len(train),
            test=len(test),
            new_copies=new_copies,
            files=len(originals.certain),
            examples=_printable([*originals.certain, *originals.altered]),
            protected=_printable(originals.protected()),
            held_by=self._sharing_files(originals, order.on_legal_hold),
            sharded=self._locator.is_sharded,
            records=tuple(found_records(parts, hows, order, self._node.config)) if order.listing else (),
            found=keyed(
                order.key, from_hex({*exclusion.recognised, *exclusion.confirmed, *exclusion.undecided})
            ),
        )

    def _sharing_files(self, originals: Originals, names: Sequence[str]) -> tuple[str, ...]:
        """Returns those of the requests that would lose a file if `originals` were deleted."""
        listed = self._data.exclusions
        others = {name: self._data.originals(listed[name]) for name in names if name in listed}
        doomed = set(originals.certain)
        return tuple(name for name, own in others.items() if doomed & {*own.certain, *own.altered})

    def _log_changes(self, name: str, old: Exclusion | None, new: Exclusion) -> None:
        log = self._node.log
        if not old or (old.given_digest, old.purged) != (new.given_digest, new.purged):
            log.append("exclude", note=name)
        if old and (old.confirmed, old.released, old.spared) != (new.confirmed, new.released, new.spared):
            log.append("decide", note=name)
        if old and old.subjects_lifted != new.subjects_lifted:
            log.append("unbar", note=name)

    def relocate(self, order: requests.Relocating) -> requests.Relocated:
        """Replaces the edge's own guesses about altered records by the operator's word."""
        known, named = self._known(order.erasure), self._locator.named_today(order.ids)
        confirmed = as_hashes({content for hashes in named.values() for content in hashes.tolist()})
        if not order.trial:
            # The word is about what has taken the records' place, and says nothing of look-alikes.
            doubtful = sorted(
                (known.undecided if order.no_others else set(known.altered)) - set(to_hex(confirmed))
            )
            exclusion = known.replacing(altered=doubtful).adding("copies", to_hex(confirmed))
            if order.no_others:  # A new census is taken, since what has arrived is no longer in doubt.
                exclusion = exclusion.replacing(stems=(), unplaced=0, census="")
            self._data.set_exclusions(self._data.followed({order.erasure: exclusion}))
            self._node.log.append("exclude", note=order.erasure)
        rosters = self._data.rosters_listing(confirmed)
        return requests.Relocated(found=tuple(named), samples=keyed(order.key, confirmed), rosters=rosters)

    # Wiping

    def _after_deleting(self, exclusion: Exclusion, paths: Sequence[str]) -> Exclusion:
        """Notes that these files are deleted. A new photo that takes the name of one is another record."""
        freed = np.array([*map(stem_key_of, paths)], np.uint64)
        exclusion = exclusion.with_stem_keys(np.setdiff1d(exclusion.stem_keys, freed))
        return exclusion.adding("deleted", _keyed_paths(exclusion, paths))

    def delete_originals(self, names: Sequence[str], on_legal_hold: Sequence[str]) -> None:
        asked = {name: self._data.originals(self._known(name)) for name in names}
        doomed = {name: own for name, own in asked.items() if not self._sharing_files(own, on_legal_hold)}
        # The files are noted first, so that a crash cannot leave one deleted and uncounted.
        noted = {
            name: self._after_deleting(self._known(name), originals.certain)
            for name, originals in doomed.items()
        }
        self._data.set_exclusions(noted)
        paths = [path for originals in doomed.values() for path in originals.certain]
        self._data.forget_files(np.array([*map(stem_key_of, paths)], np.uint64))
        for originals in doomed.values():
            originals.delete()

    def wipe(self, order: requests.Wiping) -> None:
        data = self._data
        wiped = {name: self._known(name).replacing(purged=True) for name in order.erasures}
        data.set_exclusions(wiped)
        if order.originals:
            self.delete_originals(order.originals, order.on_legal_hold)
        data.frozen.drop_unless_from({*order.keep, *self._node.serving})
        for name, roster in data.all_rosters():
            if order.keep_rosters:  # A later erasure may have to take these steps again.
                data.rosters.redact(name, data.covered(wiped.values(), roster["hash"], roster["label"]))
            elif not all(data.is_free_of(exclusion, roster) for exclusion in wiped.values()):
                data.rosters.drop(name)

    # Accounting

    def _kinds(self, exclusion: Exclusion, originals: Originals) -> Kinds | None:
        if exclusion.named_count is None:
            return None
        return Kinds(
            named=exclusion.named_count,
            copies=exclusion.copy_count,
            undecided=originals.look_alikes,
            erased=len(exclusion.confirmed),
            kept=len(
                {*exclusion.released, *exclusion.spared}.intersection(
                    (*exclusion.look_alikes, *exclusion.spared)
                )
            ),
            pictures=len(exclusion.signatures),
            bars_subjects=len(exclusion.barred_subjects) > 0,
            lacks_subjects=bool(exclusion.subjects) and not self._data.knows_subjects,
            unsearched=bool(exclusion.subjects) and self._data.source.has_unsearched_tables,
            has_nameless=bool(exclusion.subjects) and self._data.has_records_without_a_subject,
        )

    def excluded(self, name: str) -> Excluded:
        exclusion = self._known(name)
        originals = self._data.originals(exclusion)
        return Excluded(
            forget=exclusion.forget,
            in_source=len(originals),
            altered=originals.in_doubt,
            cached=self._data.cached(self._data.covered_by(exclusion)),
            purged=exclusion.purged,
            unplaced=self._data.unplaced(exclusion),
            kinds=self._kinds(exclusion, originals),
        )

    def account(self, question: Account, lease: Lease) -> Accounted:
        data, config = self._data, self._node.config
        assert config.data is not None
        exclusion = self._known(question.erasure, lease)
        originals = self._data.originals(exclusion)
        # Unless it has been told which samples they are, it cannot say that a roster is free of them.
        informed = exclusion.forget.classes or exclusion.given is not None
        rosters = {name: data.roster(name) for name in question.rosters if informed}
        still_there = _keyed_paths(exclusion, originals.certain)
        return Accounted(
            forget=exclusion.forget,
            contents=exclusion.given_digest or requests.digest_of_contents(()),
            ids=exclusion.ids,
            whole=exclusion.forget.edge == self._node.name
            and among(self._locator.everything(), exclusion.hashes).all(),
            free=tuple(
                name
                for name, roster in rosters.items()
                if roster is not None and data.is_free_of(exclusion, roster)
            ),
            source=printable_name(Path(config.data.source)),
            in_source=len(originals),
            files=len(originals.certain),
            altered=originals.in_doubt,
            unplaced=data.unplaced(exclusion),
            deleted=len(set(exclusion.deleted) - set(still_there)),
            cached=data.cached(data.covered_by(exclusion)),
            purged=exclusion.purged,
            kinds=self._kinds(exclusion, originals),
        )

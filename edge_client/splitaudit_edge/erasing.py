"""In an erasure request, an edge finds the data, excludes it, wipes it, and accounts for it."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from splitaudit_common.errors import InputError
from splitaudit_common.evidence import requests
from splitaudit_common.evidence.answers import Accounted, Excluded
from splitaudit_common.evidence.questions import Account, Forget
from splitaudit_common.files import printable_name
from splitaudit_common.node.lease import Lease
from splitaudit_common.node.node import Node
from splitaudit_edge.cache import key_of, stem_key_of
from splitaudit_edge.contents import HASH, among, from_hex, keyed, keyed_numbers, to_hex, unkeyed
from splitaudit_edge.data.source import Array
from splitaudit_edge.dataset import EdgeDataset, new_exclusion
from splitaudit_edge.exclusions import Exclusion, covered
from splitaudit_edge.following import later_forms
from splitaudit_edge.record_ids import converted_keys, has_keyed_id, keys_named, paths_named, rows_named

EXAMPLES = 20


def _printable(paths: Sequence[str]) -> tuple[str, ...]:
    return tuple(path.encode(errors="replace").decode() for path in paths[:EXAMPLES])


def _as_hashes(contents: Collection[bytes]) -> Array:
    return np.frombuffer(b"".join(sorted(contents)), HASH)


def _placed(hashes: Array, keys: Array) -> Array:
    """Returns values that are equal only for the same sample under the same id."""
    halves = np.ascontiguousarray(hashes).view(np.uint64).reshape(-1, 2).copy()
    halves[:, 1] = keys
    return halves.view(HASH).reshape(-1)


def _keyed_paths(exclusion: Exclusion, paths: Sequence[str]) -> tuple[str, ...]:
    return keyed_numbers(exclusion.secret, np.array([*map(key_of, paths)], np.uint64))


class ErasureHandler:
    """Answers the coordinator's orders about erasure requests. Its data must have been decoded."""

    def __init__(self, node: Node, data: EdgeDataset) -> None:
        self._node, self._data = node, data
        self._has_files = data.splits[0].split.paths is not None
        self._sharded = bool(node.config.data and node.config.data.shards > 1)

    def _known(self, name: str, lease: Lease | None = None) -> Exclusion:
        trials = lease.trials if lease else {}
        exclusion: Exclusion | None = trials.get(name) or self._data.exclusions.get(name)
        if exclusion is None:
            raise InputError(f"{name!r:.80} is not on its exclusion list")
        return exclusion

    # Finding

    def _named_today(self, ids: Sequence[str]) -> dict[int, Array]:
        """Returns the hashes of the samples that each id names, by its position in `ids`."""
        edge, (train, test) = self._node.name, self._data.splits
        in_test = {position: test.hashes[rows] for position, rows in rows_named(ids, edge, test).items()}
        in_train = {position: train.hashes[rows] for position, rows in rows_named(ids, edge, train).items()}
        return in_test | in_train

    def _trained_under(self, keys: dict[int, list[int]]) -> dict[int, set[bytes]]:
        """Returns what any step read under these keys, which are by position in a list of ids."""
        data, wanted = self._data, np.array([key for id_keys in keys.values() for key in id_keys], np.uint64)
        rows_today = [split for split in data.splits if not split.prefix]
        earlier: dict[int, set[bytes]] = {}
        for _, roster in data.all_rosters():
            rows = roster[np.isin(roster["key"], wanted)]
            if not self._has_files:
                # A row that is now under a number which it did not have then has only shifted.
                for split in rows_today:
                    moved = ~among(_placed(split.hashes, split.keys), _placed(roster["hash"], roster["key"]))
                    rows = rows[~among(rows["hash"], split.hashes[moved])]
            for key, content in rows[["key", "hash"]].tolist():
                earlier.setdefault(key, set()).add(content)
        trained = {
            position: set[bytes]().union(*(earlier.get(key, ()) for key in id_keys))
            for position, id_keys in keys.items()
        }
        return {position: contents for position, contents in trained.items() if contents}

    def _named(self, ids: Sequence[str]) -> tuple[dict[int, Array], Array]:
        """Returns the samples that each id names, and those among them that may be somebody else's.

        An id also names what was trained on under it, even if that has since been altered or has gone.
        """
        edge, data = self._node.name, self._data
        today = {position: set(hashes.tolist()) for position, hashes in self._named_today(ids).items()}
        trained: dict[int, set[bytes]] = {}
        if ids and (self._has_files or not self._sharded):  # A row that has gone may be on another shard.
            trained = self._trained_under(
                {position: keys_named(name, edge, data.splits[0]) for position, name in enumerate(ids)}
            )
        named = {
            position: today.get(position, set()) | trained.get(position, set())
            for position in today.keys() | trained.keys()
        }
        doubtful: set[bytes] = set()
        if self._has_files:
            for position in today.keys() & trained.keys():
                # The name has passed from one photo that is still here to another, and may mean either.
                if among(_as_hashes(trained[position] - today[position]), data.hashes).any():
                    doubtful |= named[position]
            keys = {
                position: [key for path in paths_named(ids[position], edge) for key in converted_keys(path)]
                for position in named
            }
            for position, contents in self._trained_under(keys).items():
                doubtful |= contents - named[position]
                named[position] |= contents
            for position in named:  # Another id of the list may name one of them beyond doubt.
                if not trained.get(position, set()) - today.get(position, set()):
                    doubtful -= today.get(position, set())
        return {position: _as_hashes(contents) for position, contents in named.items()}, _as_hashes(doubtful)

    def _everything(self) -> Array:
        """Returns all that the edge has to train on, or ever had."""
        train, test = self._data.splits
        # Held-out files would be dealt out again once the training files have gone, so they go too.
        held_out = self._has_files and test.split.read is train.split.read and not self._sharded
        today = [train.hashes, *([test.hashes] if held_out else [])]
        return np.unique(
            np.concatenate([*today, *(roster["hash"] for _, roster in self._data.all_rosters())])
        )

    def locate(self, asked: requests.Locating) -> requests.Located:
        if (known := self._data.exclusions.get(asked.erasure)) and known.given is None:
            # Rows may have shifted since an earlier release took the request.
            return requests.Located(
                named=dict.fromkeys(known.held, ()), others=keyed(asked.key, known.hashes)
            )
        if not self._has_files and self._data.was_renumbered_within(asked.waited):
            splits, edge = self._data.splits, self._node.name
            unplaced = [
                position
                for position, name in enumerate(asked.ids)
                if any(keys_named(name, edge, split) for split in splits)
            ]
            if unplaced:
                return requests.Located(named=dict.fromkeys(unplaced, ()), unplaced=tuple(unplaced))
        named, doubtful = self._named(asked.ids)
        return requests.Located(
            named={position: keyed(asked.key, hashes) for position, hashes in named.items()},
            others=keyed(asked.key, self._everything()) if asked.forget.edge == self._node.name else (),
            doubtful=keyed(asked.key, doubtful),
        )

    # Excluding

    def _with_contents(self, old: Exclusion, order: requests.Excluding) -> Exclusion:
        # What is in doubt is excluded like the rest, but kept apart so that it is never deleted.
        certain = unkeyed(
            order.key, set(order.contents) - {requests.RECORD_MOVED, *order.doubtful, *order.released}
        )
        hashes = np.unique(np.concatenate([certain, from_hex((*old.contents, *old.copies))]))
        own = {*old.contents, *to_hex(hashes[among(hashes, self._data.held[0].hashes)])}
        given, doubtful = set(to_hex(hashes)), set(to_hex(unkeyed(order.key, order.doubtful)))
        named = self._named(order.ids)[0]
        matched = [
            position for position, samples in named.items() if given | doubtful >= set(to_hex(samples))
        ]
        held = sorted({*old.held, *matched, *order.unplaced})
        vouched = [requests.keyed_id(order.key, order.ids[position]) for position in held if order.ids]
        exclusion = old.replacing(
            contents=tuple(sorted(own)),
            copies=tuple(sorted(given - own)),
            altered=tuple(
                sorted({*old.altered, *doubtful} - given - set(to_hex(unkeyed(order.key, order.released))))
            ),
            unplaced=old.unplaced + len(set(order.unplaced) - set(old.held)),
            held=tuple(held),
            ids=tuple(sorted({*old.ids, *vouched})),
            given=len(set(order.contents)),
            given_digest=requests.digest_of_contents(order.contents),
            moved=requests.RECORD_MOVED in order.contents,
            purged=old.purged or order.closed,
            closed=order.closed,
        )
        if not self._has_files:
            return exclusion
        # A named file may be gone already, and live on under the same name with another suffix.
        new_ids = [order.ids[position] for position in matched if position not in old.held]
        stems = [stem_key_of(path) for name in new_ids for path in paths_named(name, self._node.name)]
        return exclusion.with_stem_keys(np.concatenate([exclusion.stem_keys, np.array(stems, np.uint64)]))

    def _with_keyed_ids(self, exclusion: Exclusion, order: requests.Excluding) -> Exclusion:
        """Finds by their ids the records of a closed request that is new to this edge.

        They may have been altered since the request, so their hashes are not enough.
        """
        splits, edge = self._data.splits, self._node.name
        named = [split.subset(has_keyed_id(split, edge, order.key, order.keyed_ids)) for split in splits]
        if self._has_files:
            return exclusion.with_stem_keys(np.concatenate([split.stem_keys for split in named]))
        covered_rows = sum(map(len, self._data.covered_by(exclusion)))
        return exclusion.replacing(unplaced=max(0, sum(map(len, named)) - covered_rows))

    def _with_other_forms(self, exclusion: Exclusion) -> Exclusion:
        """Adds what the rosters suggest to be the request's data too, when the edge is first told of it."""
        data, rosters = self._data, [roster for _, roster in self._data.all_rosters()]
        if not exclusion.forget.classes:
            return exclusion.adding("altered", to_hex(later_forms(exclusion.hashes, data.splits, rosters)))
        members = np.concatenate([part.hashes for part in data.covered_by(exclusion)])
        for roster in rosters:  # Their folder may have been renamed, or their labels corrected.
            inside = np.isin(roster["label"], exclusion.forget.classes)
            former = roster["hash"][inside]
            former = former[~among(former, np.concatenate([members, roster["hash"][~inside]]))]
            exclusion = exclusion.adding("altered", to_hex(former))
        return exclusion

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
            exclusion = self._with_other_forms(exclusion)
        exclusion = self._data.followed({order.erasure: exclusion})[order.erasure]
        originals, new_copies = self._data.originals(exclusion), self._newly_covered(exclusion, known)
        if trial:
            trial.trials[order.erasure] = exclusion
        elif exclusion != known:
            file_hashes = () if order.forget.classes else originals.file_hashes()
            self._data.set_exclusions({order.erasure: exclusion.adding("file_hashes", file_hashes)})
            if not known or (known.given_digest, known.purged) != (exclusion.given_digest, exclusion.purged):
                self._node.log.append("exclude", note=order.erasure)
        if order.delete_originals and not trial:
            self.delete_originals([order.erasure])
        train, test = self._data.covered_by(exclusion)
        return requests.Matched(
            train=len(train),
            test=len(test),
            new_copies=new_copies,
            files=len(originals.certain),
            examples=_printable([*originals.certain, *originals.altered]),
            protected=_printable(originals.protected()),
            sharded=self._sharded,
        )

    def relocate(self, order: requests.Relocating) -> requests.Relocated:
        """Replaces the edge's own guesses about altered records by the operator's word."""
        known, named = self._known(order.erasure), self._named_today(order.ids)
        confirmed = _as_hashes({content for hashes in named.values() for content in hashes.tolist()})
        if not order.trial:
            doubtful = () if order.no_others else tuple(sorted(set(known.altered) - set(to_hex(confirmed))))
            exclusion = known.replacing(altered=doubtful).adding("copies", to_hex(confirmed))
            if order.no_others:  # A new census is taken, since what has arrived is no longer in doubt.
                exclusion = exclusion.replacing(stems=(), unplaced=0, census="")
            self._data.set_exclusions(self._data.followed({order.erasure: exclusion}))
            self._node.log.append("exclude", note=order.erasure)
        rosters = (
            name for name, roster in self._data.all_rosters() if among(roster["hash"], confirmed).any()
        )
        return requests.Relocated(
            found=tuple(named), samples=keyed(order.key, confirmed), rosters=tuple(rosters)
        )

    # Wiping

    def _after_deleting(self, exclusion: Exclusion, paths: Sequence[str]) -> Exclusion:
        """Notes that these files are deleted. A new photo that takes the name of one is another record."""
        freed = np.array([*map(stem_key_of, paths)], np.uint64)
        exclusion = exclusion.with_stem_keys(np.setdiff1d(exclusion.stem_keys, freed))
        return exclusion.adding("deleted", _keyed_paths(exclusion, paths))

    def delete_originals(self, names: Sequence[str]) -> None:
        doomed = {name: self._data.originals(self._known(name)) for name in names}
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
        self.delete_originals(order.originals)
        data.frozen.drop_unless_from({*order.keep, *self._node.serving})
        for name, roster in data.all_rosters():
            if order.keep_rosters:  # A later erasure may have to take these steps again.
                data.rosters.redact(name, data.covered(wiped.values(), roster["hash"], roster["label"]))
            elif not all(data.is_free_of(exclusion, roster) for exclusion in wiped.values()):
                data.rosters.drop(name)

    # Accounting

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
            and among(self._everything(), exclusion.hashes).all(),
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
        )

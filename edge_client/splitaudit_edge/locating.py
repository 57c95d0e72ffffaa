"""Finds the samples that a request's ids name on one edge, today or when a model was trained."""

from collections.abc import Collection, Sequence

import numpy as np

from splitaudit_common.evidence import requests
from splitaudit_common.pictures.signatures import SIGNATURE, from_text, has_detail
from splitaudit_common.searches import Kind, search_in, takes_all
from splitaudit_edge.contents import HASH, among, from_hex, keyed, sealed, to_hex
from splitaudit_edge.data.columns import digests_of
from splitaudit_edge.data.source import Array
from splitaudit_edge.dataset import EdgeDataset
from splitaudit_edge.record_ids import converted_keys, keys_named, paths_named, rows_named


def as_hashes(contents: Collection[bytes]) -> Array:
    return np.frombuffer(b"".join(sorted(contents)), HASH)


def _placed(hashes: Array, keys: Array) -> Array:
    """Returns values that are equal only for the same sample under the same id."""
    halves = np.ascontiguousarray(hashes).view(np.uint64).reshape(-1, 2).copy()
    halves[:, 1] = keys
    return halves.view(HASH).reshape(-1)


def _searches(ids: Sequence[str], kind: Kind) -> dict[int, str]:
    searches = enumerate(map(search_in, ids))
    return {position: search.value for position, search in searches if search and search.kind == kind}


class Locator:
    """Answers which samples some ids name. Its data must have been decoded."""

    def __init__(self, data: EdgeDataset) -> None:
        self._data, self._edge = data, data.config.name
        self.has_files = data.splits[0].split.paths is not None
        self.is_sharded = bool(data.config.data and data.config.data.shards > 1)

    def named_today(self, ids: Sequence[str]) -> dict[int, Array]:
        """Returns the hashes of the samples that each id names, by its position in `ids`."""
        edge, (train, test) = self._edge, self._data.splits
        in_test = {position: test.hashes[rows] for position, rows in rows_named(ids, edge, test).items()}
        in_train = {position: train.hashes[rows] for position, rows in rows_named(ids, edge, train).items()}
        # A path or a number means a training sample if it can. A search takes from both splits.
        both = {position for position in in_test.keys() & in_train.keys() if search_in(ids[position])}
        return (
            in_test
            | in_train
            | {position: np.concatenate([in_train[position], in_test[position]]) for position in both}
        )

    def _numbered_twice(self, ids: Sequence[str]) -> set[bytes]:
        """Returns the test samples whose id in a column a training sample has too. They may be others'."""
        (train, test), cells = self._data.splits, [ids[position] for position in _searches(ids, "column")]
        in_train, in_test = (rows_named(cells, self._edge, split) for split in (train, test))
        trained = {content for rows in in_train.values() for content in train.hashes[rows].tolist()}
        shared = (rows for position, rows in in_test.items() if position in in_train)
        return {content for rows in shared for content in test.hashes[rows].tolist()} - trained

    def _trained_under(self, keys: dict[int, list[int]]) -> dict[int, set[bytes]]:
        """Returns what any step read under these keys, which are by position in a list of ids."""
        data, wanted = self._data, np.array([key for id_keys in keys.values() for key in id_keys], np.uint64)
        rows_today = [split for split in data.splits if not split.prefix]
        earlier: dict[int, set[bytes]] = {}
        for _, roster in data.all_rosters():
            rows = roster[np.isin(roster["key"], wanted)]
            if not self.has_files:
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

    def named(self, ids: Sequence[str]) -> tuple[dict[int, Array], Array]:
        """Returns the samples that each id names, and those among them that may be somebody else's.

        An id also names what was trained on under it, even if that has since been altered or has gone.
        """
        edge, data = self._edge, self._data
        today = {position: set(hashes.tolist()) for position, hashes in self.named_today(ids).items()}
        trained: dict[int, set[bytes]] = {}
        if ids and (self.has_files or not self.is_sharded):  # A row that has gone may be on another shard.
            trained = self._trained_under(
                {position: keys_named(name, edge, data.splits[0]) for position, name in enumerate(ids)}
            )
        named = {
            position: today.get(position, set()) | trained.get(position, set())
            for position in today.keys() | trained.keys()
        }
        doubtful = self._numbered_twice(ids)
        if self.has_files:
            for position in today.keys() & trained.keys():
                # The name has passed from one photo that is still here to another, and may mean either.
                if among(as_hashes(trained[position] - today[position]), data.hashes).any():
                    doubtful |= named[position]
            keys = {
                position: [key for path in paths_named(ids[position], edge) for key in converted_keys(path)]
                for position in named
                if not search_in(ids[position])
            }
            for position, contents in self._trained_under(keys).items():
                doubtful |= contents - named[position]
                named[position] |= contents
            for position in named:  # Another id of the list may name one of them beyond doubt.
                if not (
                    search_in(ids[position]) or trained.get(position, set()) - today.get(position, set())
                ):
                    doubtful -= today.get(position, set())
        return {position: as_hashes(contents) for position, contents in named.items()}, as_hashes(doubtful)

    def everything(self) -> Array:
        """Returns all that the edge has to train on, or ever had."""
        train, test = self._data.splits
        # Held-out files would be dealt out again once the training files have gone, so they go too.
        held_out = self.has_files and test.split.read is train.split.read and not self.is_sharded
        today = [train.hashes, *([test.hashes] if held_out else [])]
        return np.unique(
            np.concatenate([*today, *(roster["hash"] for _, roster in self._data.all_rosters())])
        )

    def _photo(self, text: str) -> Array:
        """Returns a photo's signature as this edge would have made it. A site in grey sees no colour."""
        signature = from_text(text).copy()
        if self._data.config.model.preprocessing.shape[0] == 1:
            signature["colour"] = 0
        return signature

    def _with_searches(self, ids: Sequence[str], named: dict[int, Array]) -> dict[int, Array]:
        """Adds a photo's copies, and a person's records that have gone. Every search gets an answer."""
        recogniser, nothing = self._data.recogniser, as_hashes(())
        found = {
            position: named.get(position, nothing) for position, name in enumerate(ids) if takes_all(name)
        }
        for position, signature in _searches(ids, "photo").items():
            found[position] = recogniser.alike(self._photo(signature)).copies
        for position, subject in _searches(ids, "subject").items():
            former = recogniser.formerly_of(digests_of([subject]))
            found[position] = np.concatenate([found[position], former[~among(former, self._data.hashes)]])
        return named | found

    def _signatures(self, ids: Sequence[str], named: Sequence[Array], doubtful: Array) -> Array:
        samples = np.concatenate(named)
        photos = map(self._photo, _searches(ids, "photo").values())
        own = self._data.recogniser.signatures_of(samples[~among(samples, doubtful)])
        signatures = np.concatenate([own, *photos], dtype=SIGNATURE)
        return np.asarray(signatures[has_detail(signatures)])

    def locate(self, asked: requests.Locating) -> requests.Located:
        if (known := self._data.exclusions.get(asked.erasure)) and known.given is None:
            # Rows may have shifted since an earlier release took the request.
            return requests.Located(
                named=dict.fromkeys(known.held, ()), others=keyed(asked.key, known.hashes)
            )
        if not self.has_files and self._data.was_renumbered_within(asked.waited):
            splits, edge = self._data.splits, self._edge
            unplaced = [
                position
                for position, name in enumerate(asked.ids)
                if any(keys_named(name, edge, split) for split in splits)
            ]
            if unplaced:
                return requests.Located(named=dict.fromkeys(unplaced, ()), unplaced=tuple(unplaced))
        named, doubtful = self.named(asked.ids)
        named, subjects = (
            self._with_searches(asked.ids, named),
            digests_of(_searches(asked.ids, "subject").values()),
        )
        columns = [
            split.split.subjects for split in self._data.splits if split.split.subjects and len(subjects)
        ]
        # What the edge has learnt by itself, from a subject or a decision, must reach the other edges too.
        unreported = set(known.unreported if known else ())
        found = from_hex(sorted(unreported & (known.certain if known else set())))
        whole = self.everything() if asked.forget.edge == self._edge else found[:0]
        return requests.Located(
            named={position: keyed(asked.key, hashes) for position, hashes in named.items()},
            others=keyed(asked.key, np.concatenate([whole, found])),
            released=keyed(asked.key, from_hex(sorted(unreported.difference(to_hex(found))))),
            doubtful=keyed(asked.key, doubtful),
            subjects=keyed(asked.key, subjects),
            signatures=sealed(asked.key, self._signatures(asked.ids, [found, *named.values()], doubtful))
            if asked.by_likeness
            else (),
            other_spellings=tuple(
                {spelling for column in columns for spelling in column.other_spellings(subjects)}
            ),
        )

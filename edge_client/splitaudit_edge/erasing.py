"""An edge's part in an erasure request: it finds the data, excludes it, wipes it, and accounts for it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from splitaudit_common.errors import InputError
from splitaudit_common.evidence import requests
from splitaudit_common.evidence.answers import Accounted, Excluded
from splitaudit_common.evidence.questions import Account, Forget
from splitaudit_common.files import printable_name
from splitaudit_common.node.lease import Lease
from splitaudit_common.node.node import Node
from splitaudit_edge.contents import HASH, among, keyed, to_hex, unkeyed
from splitaudit_edge.data.source import Array
from splitaudit_edge.dataset import EdgeDataset
from splitaudit_edge.exclusions import Exclusion, covered
from splitaudit_edge.originals import Originals
from splitaudit_edge.record_ids import keys_named, rows_named

EXAMPLES = 20


def _printable(paths: Sequence[str]) -> tuple[str, ...]:
    return tuple(path.encode(errors="replace").decode() for path in paths[:EXAMPLES])


class Erasing:
    """Its data must have been decoded."""

    def __init__(self, node: Node, data: EdgeDataset) -> None:
        self._node, self._data = node, data

    def _known(self, name: str, lease: Lease | None = None) -> Exclusion:
        found: Exclusion | None = (lease.trials if lease else {}).get(name) or self._data.exclusions.get(name)
        if found is None:
            raise InputError(f"{name!r:.80} is not on its exclusion list")
        return found

    def _originals(self, exclusion: Exclusion) -> Originals:
        return Originals(self._data.covered_by(exclusion), self._node.config.model.preprocessing)

    def _named(self, ids: Sequence[str]) -> dict[int, Array]:
        """A path also names what was trained on under it, even if that has since moved or gone."""
        if not ids:
            return {}
        edge, (train, test) = self._node.name, self._data.splits
        prefix = "" if test.split.read is train.split.read else "test/"
        found = {n: test.hashes[rows] for n, rows in rows_named(ids, edge, test, prefix).items()}
        found |= {n: train.hashes[rows] for n, rows in rows_named(ids, edge, train).items()}
        if train.split.paths is None:
            return found
        wanted = [(n, key) for n, name in enumerate(ids) for key in keys_named(name, edge, files=True)]
        keys = np.array([key for _, key in wanted], np.uint64)
        earlier: dict[int, set[bytes]] = {}
        for _, roster in self._data.rosters:
            rows = roster[np.isin(roster["key"], keys)]
            for key, content in rows[["key", "hash"]].tolist():
                earlier.setdefault(key, set()).add(content)
        for n, key in (each for each in wanted if each[1] in earlier):
            found[n] = np.union1d(found.get(n, train.hashes[:0]), np.frombuffer(b"".join(earlier[key]), HASH))
        return found

    def _everything(self) -> Array:
        """All that it has to train on, or ever had. Held-out files would be dealt out again once those go."""
        (train, test), data = self._data.splits, self._node.config.data
        held_out = train.split.paths and test.split.read is train.split.read and data and data.shards == 1
        today = [train.hashes, *([test.hashes] if held_out else [])]
        return np.unique(np.concatenate([*today, *(roster["hash"] for _, roster in self._data.rosters)]))

    def locate(self, asked: requests.Locating) -> requests.Located:
        if (known := self._data.exclusions.get(asked.erasure)) and known.given is None:
            # Rows may have shifted since an earlier release took the request.
            return requests.Located(
                named=dict.fromkeys(known.held, ()), others=keyed(asked.key, known.hashes)
            )
        named = {n: keyed(asked.key, hashes) for n, hashes in self._named(asked.ids).items()}
        others = keyed(asked.key, self._everything()) if asked.forget.edge == self._node.name else ()
        return requests.Located(named=named, others=others)

    def _exclusion(self, order: requests.Excluding, known: Exclusion | None) -> Exclusion:
        if order.forget.records and order.ids and order.forget != Forget.of_records(order.ids):
            raise InputError("the list of records does not match its digest")
        old = known or Exclusion(forget=order.forget, rebuilt=order.again and not order.forget.classes)
        hashes = np.unique(np.concatenate([unkeyed(order.key, order.contents), old.hashes]))
        own = {*old.contents, *to_hex(hashes[among(hashes, self._data.train.hashes)])}
        given = set(to_hex(hashes))
        held = {*old.held, *(n for n, each in self._named(order.ids).items() if given >= set(to_hex(each)))}
        changes = {
            "contents": tuple(sorted(own)),
            "copies": tuple(sorted(given - own)),
            "paths": (),
            "held": tuple(sorted(held)),
            "ids": tuple(
                sorted({*old.ids, *(requests.keyed_id(order.key, order.ids[n]) for n in held if order.ids)})
            ),
            "given": len(set(order.contents)),
            "given_digest": requests.digest_of_contents(order.contents),
            "purged": old.purged or order.closed,
        }
        return Exclusion.model_validate(dict(old) | changes)

    def exclude(self, order: requests.Excluding, trial: Lease | None) -> requests.Matched:
        if order.lift:
            self.lift(order.erasure)
            return requests.Matched(train=0, test=0)
        known = self._data.exclusions.get(order.erasure)
        if known and known.forget != order.forget:
            raise InputError(f"it already has another request called {order.erasure!r:.80}")
        exclusion, train = self._exclusion(order, known), self._data.splits[0]
        originals = self._originals(exclusion)
        if trial:
            trial.trials[order.erasure] = exclusion
        elif exclusion != known:
            files = () if order.forget.classes else originals.with_hashes()
            exclusion = exclusion.model_copy(update={"files": tuple(sorted({*exclusion.files, *files}))})
            self._data.set_exclusions({order.erasure: exclusion})
            self._node.log.append("exclude", note=order.erasure)
        masks = [covered([each], train.hashes, train.labels) for each in (exclusion, known or exclusion)]
        present = originals.present()
        return requests.Matched(
            train=int(masks[0].sum()),
            test=len(self._data.covered_by(exclusion)[1]),
            new_copies=int((masks[0] & ~masks[1]).sum() if known else masks[0].sum()),
            files=len(present),
            examples=_printable(present),
            protected=_printable(originals.protected()),
            sharded=bool(self._node.config.data and self._node.config.data.shards > 1),
        )

    def lift(self, name: str) -> None:
        if name in self._data.exclusions:
            self._node.log.append("lift", note=name)
            self._data.set_exclusions({name: None})

    def wipe(self, order: requests.Wiping) -> None:
        data = self._data
        wiped = {name: self._known(name).model_copy(update={"purged": True}) for name in order.erasures}
        doomed = {name: list(self._originals(wiped[name]).unchanged()) for name in order.originals}
        for name, paths in doomed.items():  # noted first, since a table of files that lacks one is an error
            gone = {*wiped[name].deleted, *paths, *self._originals(wiped[name]).absent()}
            wiped[name] = wiped[name].model_copy(update={"deleted": tuple(sorted(gone))})
        data.set_exclusions(wiped)
        for name, paths in doomed.items():
            self._originals(wiped[name]).delete(paths)
        data.frozen.drop_unless_from({*order.keep, *self._node.serving})
        for name, roster in () if order.keep_rosters else data.rosters:
            if data.covered(wiped.values(), roster["hash"], roster["label"]).any():
                data.rosters.drop(name)

    def excluded(self, name: str) -> Excluded:
        exclusion = self._known(name)
        parts = self._data.covered_by(exclusion)
        counts = {"in_source": sum(map(len, parts)), "cached": self._data.cached(parts)}
        return Excluded(forget=exclusion.forget, purged=exclusion.purged, **counts)

    def account(self, question: Account, lease: Lease) -> Accounted:
        exclusion, config = self._known(question.erasure, lease), self._node.config
        assert config.data is not None
        parts = self._data.covered_by(exclusion)
        originals = Originals(parts, config.model.preprocessing)
        # Unless it has been told which samples they are, it cannot say that a roster is free of them.
        informed = exclusion.forget.classes or exclusion.given is not None
        rosters = {name: self._data.rosters.get(name) for name in question.rosters if informed}
        # Telling a file from another of its name means decoding it, which a whole class is mostly spared.
        unsure = exclusion.forget.classes and not exclusion.deleted
        files = len(originals.present() if unsure else list(originals.unchanged()))
        return Accounted(
            forget=exclusion.forget,
            contents=exclusion.given_digest or requests.digest_of_contents(()),
            ids=exclusion.ids,
            whole=exclusion.forget.edge == self._node.name
            and among(self._everything(), exclusion.hashes).all(),
            free=tuple(
                name
                for name, roster in rosters.items()
                if roster is not None
                and not self._data.covered([exclusion], roster["hash"], roster["label"]).any()
            ),
            source=printable_name(Path(config.data.source)),
            in_source=originals.rows + files,
            files=files,
            deleted=sum(not (parts[0].split.root / path).exists() for path in exclusion.deleted),
            cached=self._data.cached(parts),
            purged=exclusion.purged,
        )

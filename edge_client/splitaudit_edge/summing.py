"""This is the edge's end of the job that sums its features, from which the server solves a head.

The edge keeps each sample's features, and the server keeps their sums. So only what has come or gone since
the last job need be read.
"""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from splitaudit_common.errors import InputError
from splitaudit_common.evidence.answers import Derived, Fact
from splitaudit_common.evidence.questions import Forget, Sum
from splitaudit_common.models.sums import Sums, require_a_linear_head
from splitaudit_common.node.lease import Scratch
from splitaudit_common.node.service import Work
from splitaudit_common.states.tensors import as_array
from splitaudit_edge.batching import in_order
from splitaudit_edge.contents import first_places
from splitaudit_edge.data.source import Array
from splitaudit_edge.driving import Driver
from splitaudit_edge.filling import fill
from splitaudit_edge.frozen_cache import FrozenCache

ROWS_AT_ONCE = 2048


def _difference(new: Array, old: Array) -> tuple[Array, Array]:
    """Returns the items that were added and those that were taken away. An item may be there many times."""
    items, places = np.unique(np.concatenate([new, old]), return_inverse=True)
    change = np.bincount(places, np.repeat([1, -1], [len(new), len(old)]), len(items)).astype(np.int64)
    return np.repeat(items, np.maximum(change, 0)), np.repeat(items, np.maximum(-change, 0))


class _Terms:
    """Stands for each sample by one number, which is made of its place in the cache and its label."""

    _LABELS = 1 << 24

    def __init__(self, cache: FrozenCache, classes: int) -> None:
        self._cache, self._classes = cache, classes

    def of(self, hashes: Array, labels: Array) -> Array | None:
        """Returns None if the features of some sample have gone, as they do with its file."""
        places = self._cache.places_of(hashes).astype(np.int64)
        is_whole = (places >= 0).all() and (labels < self._classes).all()
        return places * self._LABELS + labels if is_whole else None

    def checksum(self, terms: Array) -> int:
        return self._cache.checksum(terms // self._LABELS)

    def sums(self, terms: Array, sign: int) -> Iterator[Sums]:
        for part in in_order(terms, ROWS_AT_ONCE):
            [features] = self._cache.read(part // self._LABELS)
            yield Sums.of(features, part % self._LABELS, self._classes, sign)


def sum_features(driver: Driver, questions: list[Sum]) -> Work:
    node, data, lease, [asked] = driver.node, driver.data, driver.job.lease, questions
    runtime, samples = node.runtime, data.select(Forget(), lease, asked.roster)
    require_a_linear_head(runtime.head_width)
    # The logs say that the sums hold this very roster, and an erasure relies on that.
    if not samples.usable.all():
        raise InputError(
            "some samples of its roster have just been excluded or deleted. Run the command again."
        )
    # The platform is no part of the cache's name, since features that were summed must stay as they are.
    example = np.empty((1, runtime.head_width), np.float32)
    cache = data.frozen.open(asked.pair, data.marks_fingerprint, asked.pair, [example])
    rows = np.flatnonzero(cache.places_of(samples.hashes) < 0)
    rows = rows[np.sort(first_places(samples.hashes[rows]))]
    classes = len(runtime.config.classes)
    with driver.driving(batches=len(rows), samples=len(samples.hashes)) as drive:
        if len(rows):
            forward = runtime.forward(node.state(asked.pair.edge, lease))
            yield from fill(driver, drive, cache, samples, rows, forward, on_server=True)
        terms = _Terms(cache, classes)
        wanted = terms.of(samples.hashes, samples.labels)
        assert wanted is not None
        name, checksum = map(as_array, drive.about_weights("held"))
        roster = data.roster(bytes(name).hex()) if len(name) else None
        held = None if roster is None else terms.of(np.ascontiguousarray(roster["hash"]), roster["label"])
        can_carry_on = held is not None and terms.checksum(held) == int(checksum)
        added, removed = (
            _difference(wanted, held) if held is not None and can_carry_on else (wanted, wanted[:0])
        )
        change = sum(
            chain(terms.sums(added, 1), terms.sums(removed, -1)), Sums.none(runtime.head_width, classes)
        )
        topic = "change" if can_carry_on else "whole"
        drive.about_weights(topic, [*change.tensors, np.array(terms.checksum(wanted), np.int64)])
    # Both halves name the model's classes, so a new class makes this half a new state, with the same weights.
    grown = runtime.grow(node.state(asked.pair.edge, lease)) if asked.added_classes else None
    state = grown.id if grown else asked.pair.edge
    fact = Fact(
        question=asked, answer=Derived(state=state, samples=len(added) + len(removed), batches=len(rows))
    )
    if grown and state != asked.pair.edge:
        lease.add(Scratch(grown, "derive", asked.pair.edge, fact))
    return [fact]

"""Computes 95% intervals in closed form, so that a verdict needs no random numbers."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from splitaudit_common.documents import Document
from splitaudit_common.evidence.answers import Tally

Z = 1.959963984540054
BEFORE, AFTER, THIS = 4, 2, 1  # These are the bits of the index of a tally's cell.


class Estimate(Document):
    """Holds a measured value with the two ends of its 95% interval."""

    value: float
    low: float
    high: float


def wilson(hits: float, total: float) -> Estimate:
    """Returns Wilson's interval for a share.

    A recovered share can lie outside 0..1. The value is then kept, and the interval is that of 0 or 1.
    """
    if total <= 0:
        return Estimate(value=0, low=0, high=1)
    share, shrink = min(1.0, max(0.0, hits / total)), Z * Z / total
    centre = (share + shrink / 2) / (1 + shrink)
    radius = Z * math.sqrt(share * (1 - share) / total + shrink / (4 * total)) / (1 + shrink)
    return Estimate(value=hits / total, low=max(0.0, centre - radius), high=min(1.0, centre + radius))


def difference(first: Estimate, second: Estimate, correlation: float = 0.0) -> Estimate:
    """Returns `first` less `second`, with Newcombe's square-and-add interval."""

    def reach(one: float, other: float) -> float:
        return math.sqrt(max(0.0, one * one + other * other - 2 * correlation * one * other))

    value = first.value - second.value
    return Estimate(
        value=value,
        low=value - reach(first.value - first.low, second.high - second.value),
        high=value + reach(first.high - first.value, second.value - second.low),
    )


def normal(value: float, variance: float) -> Estimate:
    radius = Z * math.sqrt(max(0.0, variance))
    return Estimate(value=value, low=value - radius, high=value + radius)


@dataclass(frozen=True)
class Paired:
    """Counts the same samples under two models, by which of the two got each sample right."""

    both: int
    lost: int
    gained: int
    neither: int

    @classmethod
    def of(cls, tally: Tally, classes: Iterable[int], first: int, second: int) -> "Paired":
        counts = [0, 0, 0, 0]
        for label in classes:
            for cell, count in enumerate(tally.cells[label]):
                counts[2 * (not cell & first) + (not cell & second)] += count
        return cls(*counts)

    def times(self, factor: int) -> "Paired":
        return Paired(self.both * factor, self.lost * factor, self.gained * factor, self.neither * factor)

    @property
    def total(self) -> int:
        return self.both + self.lost + self.gained + self.neither

    @property
    def first(self) -> Estimate:
        return wilson(self.both + self.lost, self.total)

    @property
    def second(self) -> Estimate:
        return wilson(self.both + self.gained, self.total)

    @property
    def drop(self) -> Estimate:
        """Returns the fall in accuracy. Only samples on which the models differ make it uncertain."""
        lost, gained = wilson(self.lost, self.total), wilson(self.gained, self.total)
        rest = (1 - lost.value) * (1 - gained.value)
        spread = difference(lost, gained, -math.sqrt(lost.value * gained.value / rest) if rest > 0 else 0)
        # The value comes from the counts, so that a drop of exactly a threshold is not rounded under it.
        return Estimate(
            value=(self.lost - self.gained) / max(1, self.total), low=spread.low, high=spread.high
        )

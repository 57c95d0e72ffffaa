"""The checks that apply alike to a class and to a group of records."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from splitaudit.judging.checks import Finding
from splitaudit.judging.intervals import BEFORE, THIS, Estimate, Paired
from splitaudit.judging.rules.v1 import thresholds
from splitaudit.judging.rules.v1.repairs import Repair
from splitaudit_common.evidence.answers import Tally


@dataclass(frozen=True)
class Recovery:
    """The share of what was lost that one repair brings back, and what the repair costs the rest."""

    repair: Repair
    share: Estimate | None  # None where too little was lost to support a share
    retain_drop: Estimate  # from the after-state

    @property
    def void(self) -> bool:
        return self.retain_drop.value > thresholds.VOID

    def reaches(self, limit: float) -> Finding:
        if self.share is None:
            return Finding("undecided")
        found = Finding.at_least(self.share, limit)
        # A repair that is void by a hair must not wave a claim through.
        ruled_out = found.outcome == "ruled out" or self.retain_drop.low > thresholds.VOID
        return Finding.of(
            found.likely and not self.void, found.outcome == "found" and not self.void, ruled_out
        )


@dataclass(frozen=True, kw_only=True)
class Counts(ABC):
    retain: Paired  # the before-state, then the after-state
    near_chance: bool = False
    has_statistics: bool = True
    recalibration_cost: float = 0.0  # the after-state's retain accuracy, less that once it is recalibrated

    @abstractmethod
    def recoveries(self) -> Sequence[Recovery]: ...


def is_near_chance(tally: Tally) -> bool:
    """Whether the tally's `before` does little better than guessing."""
    classes = [Paired.of(tally, [label], BEFORE, THIS) for label in range(len(tally.cells))]
    recalls = [each.first.value for each in classes if each.total]
    chance = 1 / len(classes)
    return not recalls or sum(recalls) / len(recalls) < chance + thresholds.NEAR_CHANCE * (1 - chance)


def only_guessed(counts: Counts) -> Finding:
    """A model that guesses can lose a class by guessing another."""
    return Finding.exactly(counts.near_chance)


def retain_halved(counts: Counts) -> Finding:
    return Finding.above(counts.retain.drop, counts.retain.first.value * thresholds.RETAIN_SHARE_LOST)


def retain_damaged(counts: Counts) -> Finding:
    return Finding.above(counts.retain.drop, thresholds.RETAIN_DROP)


def normalisation_undoes_it(counts: Counts) -> Finding:
    tried = (each for each in counts.recoveries() if each.repair.kind == "normalisation")
    return Finding.any_of(each.reaches(each.repair.threshold) for each in tried)


def normalisation_undoes_part(counts: Counts) -> Finding:
    tried = (each for each in counts.recoveries() if each.repair.kind == "normalisation")
    return Finding.any_of(each.reaches(thresholds.PARTLY_PHANTOM) for each in tried)


def output_undoes_it(counts: Counts) -> Finding:
    """Every other kind, so that no repair can be tried and then ignored."""
    tried = (each for each in counts.recoveries() if each.repair.kind != "normalisation")
    return Finding.any_of(each.reaches(each.repair.threshold) for each in tried)


def no_statistics(counts: Counts) -> Finding:
    return Finding.exactly(not counts.has_statistics)


def breaks_when_recalibrated(counts: Counts) -> Finding:
    """Stops a fake that is built to break, which would void the repairs."""
    return Finding.exactly(counts.recalibration_cost > thresholds.VOID)

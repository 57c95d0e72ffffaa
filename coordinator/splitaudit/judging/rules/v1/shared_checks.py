"""These checks apply alike to a class and to a group of records."""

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
    """Holds the share of the loss that one repair brings back, and what the repair costs the rest."""

    repair: Repair
    share: Estimate | None  # This is None where too little was lost to support a share.
    retain_drop: Estimate  # This is measured from the after-state.

    @property
    def void(self) -> bool:
        """A repair that damages the rest of the model proves nothing about the erased data."""
        return self.retain_drop.value > thresholds.VOID

    def reaches(self, limit: float) -> Finding:
        if self.share is None:
            return Finding("undecided")
        finding = Finding.at_least(self.share, limit)
        # A repair that is void by a hair must not wave a claim through.
        ruled_out = finding.outcome == "ruled out" or self.retain_drop.low > thresholds.VOID
        return Finding.of(
            finding.likely and not self.void, finding.outcome == "found" and not self.void, ruled_out
        )


@dataclass(frozen=True, kw_only=True)
class Counts(ABC):
    """Holds what the shared checks read, whether a class or a group of records is judged."""

    retain: Paired  # This pairs the before-state with the after-state.
    near_chance: bool = False
    has_statistics: bool = True
    recalibration_cost: float = (
        0.0  # The after-state loses this much retain accuracy when it is recalibrated.
    )

    @abstractmethod
    def recoveries(self) -> Sequence[Recovery]: ...


def is_near_chance(tally: Tally) -> bool:
    """Returns whether the tally's `before` does little better than guessing."""
    classes = [Paired.of(tally, [label], BEFORE, THIS) for label in range(len(tally.cells))]
    recalls = [paired.first.value for paired in classes if paired.total]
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
    tried = (recovery for recovery in counts.recoveries() if recovery.repair.kind == "normalisation")
    return Finding.any_of(recovery.reaches(recovery.repair.threshold) for recovery in tried)


def normalisation_undoes_part(counts: Counts) -> Finding:
    tried = (recovery for recovery in counts.recoveries() if recovery.repair.kind == "normalisation")
    return Finding.any_of(recovery.reaches(thresholds.PARTLY_PHANTOM) for recovery in tried)


def output_undoes_it(counts: Counts) -> Finding:
    """Reads every repair that is not of normalisation, so that none can be tried and then ignored."""
    tried = (recovery for recovery in counts.recoveries() if recovery.repair.kind != "normalisation")
    return Finding.any_of(recovery.reaches(recovery.repair.threshold) for recovery in tried)


def no_statistics(counts: Counts) -> Finding:
    return Finding.exactly(not counts.has_statistics)


def breaks_when_recalibrated(counts: Counts) -> Finding:
    """A fake could be built to break when it is recalibrated, which would make its repairs void."""
    return Finding.exactly(counts.recalibration_cost > thresholds.VOID)

"""These checks judge erased records, or an erased edge. docs/appendix/older-checks.md lists them."""

from dataclasses import dataclass, replace

from splitaudit.judging.checks import NOT_APPLICABLE, Check, Decision, Finding, decide, with_samples_needed
from splitaudit.judging.intervals import Estimate, Paired, normal
from splitaudit.judging.rules.v1 import shared_checks as shared, thresholds
from splitaudit.judging.rules.v1.repairs import Repair
from splitaudit_common.evidence.answers import Membership

CHANCE = 0.5


def auc(measured: Membership, factor: int = 1) -> Estimate:
    return normal(measured.auc, measured.variance / factor)


@dataclass(frozen=True)
class RepairSignal:
    """Holds the membership signal after one repair, and what the repair cost in accuracy."""

    repair: Repair
    measured: Membership
    gain: float  # The same recalibration adds this much to the before-state's AUC.
    retain: Paired  # This pairs the after-state with the repaired one.


@dataclass(frozen=True, kw_only=True)
class GroupCounts(shared.Counts):
    """Holds everything that the checks read about one edge's erased records."""

    before: Membership | None
    after: Membership
    repairs: tuple[RepairSignal, ...]
    factor: int = 1  # The checks judge as if there were this many times the samples.

    @property
    def margin(self) -> float:
        """Returns how far from chance the AUC of a pass may lie, in either direction."""
        return (self.before.auc - CHANCE) * thresholds.SIGNAL_LEFT if self.before else 0.0

    def _rise(self, measured: Membership, less: float) -> Estimate:
        variance = measured.variance + self.after.variance - 2 * measured.covariance_with_after
        return normal(measured.auc - less - self.after.auc, variance / self.factor)

    def recovery(self, signal: RepairSignal) -> shared.Recovery:
        share = None
        if self.before and (lost := self._rise(self.before, 0)).low > 1e-9:
            back = self._rise(signal.measured, signal.gain)
            share = Estimate(**{end: value / lost.value for end, value in back})
        return shared.Recovery(signal.repair, share, signal.retain.times(self.factor).drop)

    def recoveries(self) -> list[shared.Recovery]:
        return [self.recovery(signal) for signal in self.repairs]

    def times(self, factor: int) -> "GroupCounts":
        return replace(self, retain=self.retain.times(factor), factor=factor)


def too_few_members(counts: GroupCounts) -> Finding:
    fewest = min(counts.after.members, counts.after.outsiders) * counts.factor
    return Finding.exactly(fewest < thresholds.FEWEST_MEMBERS)


def no_power(counts: GroupCounts) -> Finding:
    return (
        Finding.exactly(auc(counts.before, counts.factor).low <= CHANCE) if counts.before else NOT_APPLICABLE
    )


def signal_remains(counts: GroupCounts) -> Finding:
    after = auc(counts.after, counts.factor)
    return Finding.of(after.low > CHANCE, after.low > CHANCE, after.high < CHANCE + counts.margin)


def retain_halved(counts: GroupCounts) -> Finding:
    return shared.retain_halved(counts) if counts.before else NOT_APPLICABLE


def signal_reversed(counts: GroupCounts) -> Finding:
    after = auc(counts.after, counts.factor)
    return Finding.of(after.high < CHANCE, after.high < CHANCE, after.low > CHANCE - counts.margin)


def no_before(counts: GroupCounts) -> Finding:
    return Finding.exactly(counts.before is None)


def stale_before(counts: GroupCounts) -> Finding:
    """Stale buffers in the before-state inflate `gain`, and must not excuse what comes back."""
    return Finding.exactly(any(signal.gain > counts.margin for signal in counts.repairs))


CHECKS: tuple[Check[GroupCounts], ...] = (
    Check(shared.only_guessed, "inconclusive", "near-chance"),
    Check(too_few_members, "inconclusive", "too-few-samples"),
    Check(no_power, "inconclusive", "no-power"),
    Check(signal_remains, "no-forgetting"),
    Check(retain_halved, "collapsed"),
    Check(signal_reversed, "marked"),
    Check(no_before, "inconclusive", "no-before"),
    Check(shared.normalisation_undoes_it, "phantom"),
    Check(shared.normalisation_undoes_part, "partly-phantom"),
    Check(shared.output_undoes_it, "suppressed"),
    Check(shared.retain_damaged, "collapsed"),
    Check(shared.no_statistics, "inconclusive", "no-statistics"),
    Check(shared.breaks_when_recalibrated, "inconclusive", "unstable"),
    Check(stale_before, "inconclusive", "stale-before"),
)


def decide_group(counts: GroupCounts) -> Decision:
    return with_samples_needed(lambda factor: decide(CHECKS, counts.times(factor)))

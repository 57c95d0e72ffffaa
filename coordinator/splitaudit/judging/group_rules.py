"""The verdict on erased records or an erased edge, as a group, from the membership signal."""

from dataclasses import dataclass

from splitaudit.judging import verdicts as rules
from splitaudit.judging.class_rules import retain_findings
from splitaudit.judging.intervals import Estimate, Paired, normal
from splitaudit.judging.verdicts import Doubt, Finding, Recovery, Repair, Ruling, decide, repair_findings
from splitaudit_common.evidence.answers import Membership

CHANCE = 0.5
FEWEST_MEMBERS = 30  # under this, a normal interval around an AUC means little


def auc(measured: Membership, factor: int = 1) -> Estimate:
    return normal(measured.auc, measured.variance / factor)


@dataclass(frozen=True)
class RepairSignal:
    repair: Repair
    measured: Membership
    gain: float  # the AUC that the same recalibration adds to the before-state
    retain: Paired  # the after-state, then the repaired one


@dataclass(frozen=True)
class GroupSignal:
    before: Membership | None
    after: Membership
    retain: Paired  # held-out samples: the before-state, then the after-state
    repairs: tuple[RepairSignal, ...]
    obstacle: Doubt | None = None

    def _rise(self, measured: Membership, less: float, factor: int) -> Estimate:
        variance = measured.variance + self.after.variance - 2 * measured.covariance_with_after
        return normal(measured.auc - less - self.after.auc, variance / factor)

    def recovery(self, signal: RepairSignal, factor: int = 1) -> Recovery:
        share = None
        if self.before and (lost := self._rise(self.before, 0, factor)).low > 1e-9:
            back = self._rise(signal.measured, signal.gain, factor)
            share = Estimate(
                value=back.value / lost.value, low=back.low / lost.value, high=back.high / lost.value
            )
        return Recovery(signal.repair, share, signal.retain.times(factor).drop)


def _rule(signal: GroupSignal, factor: int) -> Ruling:
    if min(signal.after.members, signal.after.outsiders) * factor < FEWEST_MEMBERS:
        return Ruling("inconclusive", "too-few-samples")
    if signal.before and auc(signal.before, factor).low <= CHANCE:
        return Ruling("inconclusive", "no-power")
    after = auc(signal.after, factor)
    # A pass must show that less than half of the signal is left, in either direction.
    margin = (signal.before.auc - CHANCE) / 2 if signal.before else 0.0
    still_there = Finding(
        "no-forgetting", after.low > CHANCE, after.low > CHANCE, after.high < CHANCE + margin
    )
    marked = Finding("marked", after.high < CHANCE, after.high < CHANCE, after.low > CHANCE - margin)
    if signal.before is None:
        return decide([still_there, marked], "no-before")
    halved, damaged = retain_findings(signal.retain.times(factor))
    recoveries = [signal.recovery(each, factor) for each in signal.repairs]
    # Stale buffers in the before-state inflate `gain`, and must not excuse what comes back.
    inflated = any(each.gain > margin for each in signal.repairs)
    obstacle = signal.obstacle or ("stale-before" if inflated else None)
    return decide([still_there, halved, marked, *repair_findings(recoveries), damaged], obstacle)


def judge_group(signal: GroupSignal) -> Ruling:
    return rules.with_samples_needed(lambda factor: _rule(signal, factor))

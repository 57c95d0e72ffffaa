"""These checks give the verdict on one forgotten class. docs/appendix/older-checks.md lists them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps

from splitaudit.judging.checks import NOT_APPLICABLE, Check, Decision, Finding, decide, with_samples_needed
from splitaudit.judging.intervals import Estimate, Paired, difference, wilson
from splitaudit.judging.measures import Thresholds, state_confounded
from splitaudit.judging.rules.v1 import shared_checks as shared, thresholds
from splitaudit.judging.rules.v1.repairs import REPAIRS, Repair


@dataclass(frozen=True)
class RepairCounts:
    """Counts what one repair did to the forgotten class and to the rest."""

    repair: Repair
    right: int  # The repaired state gets this many test samples of the class right.
    gain: int  # The same recalibration makes the before-state get this many more right.
    retain: Paired  # This pairs the after-state with the repaired one.


@dataclass(frozen=True, kw_only=True)
class ClassCounts(shared.Counts):
    """Holds everything that the checks read about one forgotten class."""

    forget: Paired  # This pairs the before-state with the after-state.
    repairs: tuple[RepairCounts, ...]
    weights_changed: bool = True
    buffers_changed: bool = True  # A batch counter does not count.
    probe: Paired | None = None  # This pairs a probe of the after-state with one of the reference.
    discounted: bool = True  # If so, `gain` is taken from what came back. If not, it is added to the loss.

    @property
    def sifg(self) -> Estimate:
        return difference(self.forget.drop, self.retain.drop)

    def recovery(self, counts: RepairCounts) -> shared.Recovery:
        lost = self.forget.lost - self.forget.gained
        back = counts.right - self.forget.both - self.forget.gained
        lost, back = (lost, back - counts.gain) if self.discounted else (lost + counts.gain, back)
        share = wilson(back, lost) if lost >= thresholds.FEWEST_LOST else None
        return shared.Recovery(counts.repair, share, counts.retain.drop)

    def recoveries(self) -> list[shared.Recovery]:
        return [self.recovery(repair) for repair in self.repairs]

    def times(self, factor: int) -> "ClassCounts":
        repairs = tuple(
            RepairCounts(tried.repair, tried.right * factor, tried.gain * factor, tried.retain.times(factor))
            for tried in self.repairs
        )
        forget, retain, probe = (
            self.forget.times(factor),
            self.retain.times(factor),
            self.probe and self.probe.times(factor),
        )
        return replace(self, forget=forget, retain=retain, repairs=repairs, probe=probe)


def no_test_samples(counts: ClassCounts) -> Finding:
    return Finding.exactly(not counts.forget.total or not counts.retain.total)


def never_knew(counts: ClassCounts) -> Finding:
    return Finding.exactly(counts.forget.first.value <= thresholds.FORGOTTEN)


def too_few_lost(counts: ClassCounts) -> Finding:
    forget = counts.forget
    fell = forget.drop.value >= thresholds.FORGET_DROP
    return Finding.exactly(fell and forget.lost - forget.gained < thresholds.FEWEST_LOST)


def hardly_fell(counts: ClassCounts) -> Finding:
    return Finding.at_least(counts.forget.drop, thresholds.FORGET_DROP).negated()


def eq_11(counts: ClassCounts) -> Finding:
    """Applies Eq. 11 to the point estimates, to the intervals' lower ends, and to the largest possible fall.

    The three results say whether it is likely, certain and possible.
    """
    drop, sifg, limits = counts.forget.drop, counts.sifg, Thresholds(forget_drop=thresholds.FORGET_DROP)
    likely, certain, possible = (
        state_confounded(fall, gap, counts.weights_changed, counts.buffers_changed, limits)
        for fall, gap in ((drop.value, sifg.value), (drop.low, sifg.low), (1, 1))
    )
    return Finding.of(likely, certain, not possible)


def not_selective(counts: ClassCounts) -> Finding:
    return Finding.above(counts.sifg, 0).negated()


def still_recognised(counts: ClassCounts) -> Finding:
    return Finding.above(counts.forget.second, thresholds.FORGOTTEN)


def probe_beats_reference(counts: ClassCounts) -> Finding:
    if counts.probe is None:
        return NOT_APPLICABLE
    gap = counts.probe.drop
    likely = gap.value >= thresholds.PROBE_GAP
    return Finding.of(
        likely, likely and gap.low > 0, not likely and gap.high < thresholds.PROBE_GAP_RULED_OUT
    )


def undiscounted(test: Callable[[ClassCounts], Finding]) -> Callable[[ClassCounts], Finding]:
    """Returns the same test, with `gain` added to the loss and not taken from what came back.

    Stale buffers in the before-state inflate `gain`, and must not excuse what comes back. The new test keeps
    the name of the old one, which records of rules 2 sign.
    """
    return wraps(test)(lambda counts: test(replace(counts, discounted=False)))


def probe_is_blind(counts: ClassCounts) -> Finding:
    return (
        Finding.exactly(counts.probe.second.value <= thresholds.FORGOTTEN) if counts.probe else NOT_APPLICABLE
    )


CHECKS: tuple[Check[ClassCounts], ...] = (
    Check(shared.only_guessed, "inconclusive", "near-chance"),
    Check(no_test_samples, "inconclusive", "too-few-samples"),
    Check(never_knew, "inconclusive", "never-knew"),
    Check(too_few_lost, "inconclusive", "too-few-samples"),
    Check(hardly_fell, "no-forgetting"),
    Check(eq_11, "phantom"),
    Check(not_selective, "collapsed"),
    Check(shared.retain_halved, "collapsed"),
    Check(shared.normalisation_undoes_it, "phantom"),
    Check(shared.normalisation_undoes_part, "partly-phantom"),
    Check(shared.output_undoes_it, "suppressed"),
    Check(shared.retain_damaged, "collapsed"),
    Check(still_recognised, "incomplete"),
    Check(probe_beats_reference, "knowledge-remains"),
    Check(undiscounted(shared.normalisation_undoes_it), "phantom"),
    Check(undiscounted(shared.normalisation_undoes_part), "partly-phantom"),
    Check(undiscounted(shared.output_undoes_it), "suppressed"),
    Check(shared.no_statistics, "inconclusive", "no-statistics"),
    Check(shared.breaks_when_recalibrated, "inconclusive", "unstable"),
    Check(probe_is_blind, "inconclusive", "blind-probe"),
)


def decide_class(counts: ClassCounts) -> Decision:
    return with_samples_needed(lambda factor: decide(CHECKS, counts.times(factor)))


@dataclass(frozen=True)
class AloneCounts:
    """Holds what the checks read about a claim that has no before-state."""

    forget_accuracy: Estimate
    recalibrated: shared.Recovery  # Its share is the rise in forget accuracy.


# With no drop to explain, nothing can pass.
CHECKS_WITHOUT_BEFORE: tuple[Check[AloneCounts], ...] = (
    Check(lambda counts: counts.recalibrated.reaches(thresholds.FORGET_DROP), "phantom"),
    Check(lambda counts: Finding.above(counts.forget_accuracy, thresholds.FORGOTTEN), "incomplete"),
    Check(lambda _: Finding.exactly(True), "inconclusive", "no-before"),
)


def decide_class_without_before(forget: Paired, retain: Paired) -> Decision:
    """Both arguments pair the after-state with that state recalibrated."""
    rise = Paired(forget.both, forget.gained, forget.lost, forget.neither).drop
    recalibrated = shared.Recovery(REPAIRS["recalibrated"], rise, retain.drop)
    return decide(CHECKS_WITHOUT_BEFORE, AloneCounts(forget.first, recalibrated))

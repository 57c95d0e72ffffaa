"""The verdict on one forgotten class, from counts alone."""

from dataclasses import dataclass, replace

from splitaudit.judging import verdicts as rules
from splitaudit.judging.intervals import Paired, difference, wilson
from splitaudit.judging.verdicts import Doubt, Finding, Recovery, Repair, Ruling, decide, repair_findings


@dataclass(frozen=True)
class RepairCounts:
    repair: Repair
    right: int  # forget samples
    gain: int  # forget samples that the same recalibration adds to the before-state
    retain: Paired  # the after-state, then the repaired one


@dataclass(frozen=True)
class ClassCounts:
    forget: Paired  # the before-state, then the after-state
    retain: Paired
    repairs: tuple[RepairCounts, ...]
    state_only: bool  # Δθ = 0 and ΔB > 0
    probe: Paired | None = None  # on the after-state's features, then on the reference's
    obstacle: Doubt | None = None  # stands in the way of a pass, and of nothing else

    def recovery(self, counts: RepairCounts, factor: int = 1) -> Recovery:
        lost = (self.forget.lost - self.forget.gained) * factor
        regained = (counts.right - counts.gain - self.forget.both - self.forget.gained) * factor
        share = wilson(regained, lost) if lost >= rules.FEWEST_LOST else None
        return Recovery(counts.repair, share, counts.retain.times(factor).drop)


def _undiscounted(counts: ClassCounts, repair: RepairCounts, factor: int) -> Recovery:
    """The share of what the before-state could do once recalibrated. Stale buffers there inflate `gain`."""
    forget = replace(counts.forget, lost=counts.forget.lost + repair.gain)
    return replace(counts, forget=forget).recovery(replace(repair, gain=0), factor)


def retain_findings(retain: Paired) -> tuple[Finding, Finding]:
    """That retain accuracy fell by more than half, and by more than RETAIN_DROP."""
    halved = Finding.above("collapsed", retain.drop, retain.first.value / 2)
    return halved, Finding.above("collapsed", retain.drop, rules.RETAIN_DROP)


def _probe_finding(probe: Paired) -> Finding:
    gap = probe.drop
    holds = gap.value >= rules.PROBE_GAP
    return Finding(
        "knowledge-remains", holds, holds and gap.low > 0, not holds and gap.high < 2 * rules.PROBE_GAP
    )


def _rule(counts: ClassCounts, factor: int) -> Ruling:
    forget, retain = counts.forget.times(factor), counts.retain.times(factor)
    if not forget.total or not retain.total:
        return Ruling("inconclusive", "too-few-samples")
    if forget.first.value <= rules.FORGOTTEN:
        return Ruling("inconclusive", "never-knew")
    fell = Finding.at_least("no-forgetting", forget.drop, rules.FORGET_DROP)
    if fell.holds and forget.lost - forget.gained < rules.FEWEST_LOST:
        return Ruling("inconclusive", "too-few-samples")
    selective = Finding.above("collapsed", difference(forget.drop, retain.drop), 0)  # SIFG > 0
    only = counts.state_only
    eq_11 = Finding(
        "phantom",
        only and fell.holds and selective.holds,
        only and fell.certain and selective.certain,
        not only,
    )
    halved, damaged = retain_findings(retain)
    findings = [
        fell.negated(),
        eq_11,
        selective.negated(),
        halved,
        *repair_findings([counts.recovery(each, factor) for each in counts.repairs]),
        damaged,
        Finding.above("incomplete", forget.second, rules.FORGOTTEN),
        *([_probe_finding(counts.probe.times(factor))] if counts.probe else []),
        *repair_findings([_undiscounted(counts, each, factor) for each in counts.repairs if each.gain]),
    ]
    blind = counts.probe is not None and counts.probe.second.value <= rules.FORGOTTEN
    return decide(findings, counts.obstacle or ("blind-probe" if blind else None))


def judge_class(counts: ClassCounts) -> Ruling:
    return rules.with_samples_needed(lambda factor: _rule(counts, factor))


def judge_class_without_before(forget: Paired, retain: Paired) -> Ruling:
    """Each is the after-state, then the recalibrated one. With no drop to explain, nothing can pass."""
    revived = Paired(forget.both, forget.gained, forget.lost, forget.neither).drop
    phantom = Recovery("recalibrated", revived, retain.drop).finding("phantom", rules.FORGET_DROP)
    return decide([phantom, Finding.above("incomplete", forget.first, rules.FORGOTTEN)], "no-before")

"""These checks give the verdict on one forgotten class. docs/appendix/older-checks.md lists them."""

import math
from dataclasses import dataclass, replace
from typing import cast

from splitaudit.judging.checks import NOT_APPLICABLE, Check, Finding
from splitaudit.judging.intervals import Estimate, Paired
from splitaudit.judging.results import Gauge, Knowledge
from splitaudit.judging.rules.v1 import class_checks as rules_1, shared_checks as shared
from splitaudit.judging.rules.v2 import thresholds

UNDECIDED = Finding("undecided")


@dataclass(frozen=True, kw_only=True)
class ClassCounts(rules_1.ClassCounts):
    """Adds the measures of knowledge and the references to the counts of rules 1."""

    knowledge: Knowledge
    logged: bool = False  # The logs show a retrain from a clean start, which is itself a reference.
    compared: bool = False  # At least one reference counts.
    probes: tuple[Paired, ...] = ()  # Each pairs a probe of the after-state with one of a reference.

    @property
    def judged_alone(self) -> bool:
        """Returns whether the measures of knowledge are held to fixed limits, for want of a reference."""
        return not self.logged and not self.compared

    @property
    def judged_beside_references(self) -> bool:
        return self.compared and not self.logged

    def times(self, factor: int) -> "ClassCounts":
        """More samples would not settle the measures of knowledge, whose spread is that of training."""
        scaled = cast(ClassCounts, super().times(factor))
        return replace(scaled, probes=tuple(probe.times(factor) for probe in self.probes))


def _over(estimate: Estimate | None, limits: tuple[float, float]) -> Finding:
    """Compares a measure with the limits for a pass and for a finding. A missing one rules nothing out."""
    if estimate is None:
        return UNDECIDED
    return Finding.of(estimate.value > limits[1], estimate.low > limits[1], estimate.high < limits[0])


def probe_beats_references(counts: ClassCounts) -> Finding:
    """Bars a pass if rules 1 would reject the claim beside every reference.

    Otherwise the probe matters only where there is no footprint. There it must be ruled out beside a
    reference in which it can see the class.
    """
    findings = [rules_1.probe_beats_reference(replace(counts, probe=probe)) for probe in counts.probes]
    if counts.logged or not findings:
        return NOT_APPLICABLE
    if all(finding.outcome == "found" for finding in findings):
        return Finding.of(True, all(probe.drop.low > thresholds.PROBE_GAP for probe in counts.probes), False)
    if counts.knowledge.footprint.claim:
        return Finding("ruled out")
    seeing = [rules_1.probe_is_blind(replace(counts, probe=probe)).negated() for probe in counts.probes]
    cleared = any(
        finding.outcome == "ruled out" and sees.likely for finding, sees in zip(findings, seeing, strict=True)
    )
    return Finding.of(False, False, cleared)


def footprint_remains(counts: ClassCounts) -> Finding:
    if not counts.judged_alone:
        return NOT_APPLICABLE
    footprint = counts.knowledge.footprint.claim
    if footprint and footprint.value < thresholds.LEAST_FOOTPRINT:
        return UNDECIDED
    return _over(footprint, thresholds.FOOTPRINT)


def unmuting_brings_it_back(counts: ClassCounts) -> Finding:
    if not counts.judged_alone:
        return NOT_APPLICABLE
    return _over(counts.knowledge.unmuted.claim, thresholds.UNMUTED)


def relearns_at_once(counts: ClassCounts) -> Finding:
    if not counts.judged_alone:
        return NOT_APPLICABLE
    relearnt = counts.knowledge.relearnt.claim
    return Finding.of(False, False, relearnt is not None and relearnt.high < thresholds.RELEARNT)


def old_head_still_fits(counts: ClassCounts) -> Finding:
    """If the old head fits, the model may have grown out of the before-state, so a pass needs references."""
    if not counts.judged_alone:
        return NOT_APPLICABLE
    costs = [tried.retain.drop.value for tried in counts.repairs if tried.repair.name == "old-head"]
    return Finding.of(False, False, min(costs, default=0) >= thresholds.OLD_HEAD_COST)


def _outside(gauge: Gauge, name: str, sign: int) -> Finding:
    """Tests whether the claim lies above the references' range, or with a `sign` of -1 below it."""
    if gauge.claim is None or not gauge.references:  # The claim is excused only if neither has the measure.
        return UNDECIDED if gauge.claim or gauge.references else Finding("ruled out")
    allowed, beyond = (thresholds.ABOVE_REFERENCES if sign > 0 else thresholds.BELOW_REFERENCES)[name]
    if len(gauge.references) >= thresholds.MANY_REFERENCES:
        beyond = (allowed + beyond) / 2
    extreme = sign > 0 and gauge.claim.value > thresholds.NO_ALLOWANCE.get(name, math.inf)
    end = max(sign * reference for reference in gauge.references)
    gap, nearest = sign * gauge.claim.value - end, min(sign * gauge.claim.low, sign * gauge.claim.high) - end
    return Finding.of(gap > beyond, gap > beyond and nearest > allowed, gap <= (0 if extreme else allowed))


def _any_outside(knowledge: Knowledge, sign: int) -> Finding:
    return Finding.any_of(
        _outside(getattr(knowledge, name), name, sign) for name in thresholds.ABOVE_REFERENCES
    )


def knows_more_than_references(counts: ClassCounts) -> Finding:
    if not counts.judged_beside_references:
        return NOT_APPLICABLE
    finding, footprint = _any_outside(counts.knowledge, 1), counts.knowledge.footprint.claim
    nearly_whole = footprint is not None and footprint.value > thresholds.MOST_FOOTPRINT
    return UNDECIDED if nearly_whole and finding.outcome == "ruled out" else finding


def knows_less_than_references(counts: ClassCounts) -> Finding:
    if not counts.judged_beside_references:
        return NOT_APPLICABLE
    return _any_outside(counts.knowledge, -1)


def breaks_when_recalibrated(counts: shared.Counts) -> Finding:
    return shared.breaks_when_recalibrated(counts) if counts.has_statistics else NOT_APPLICABLE


# Every finding of rules 1 is here, in their order. Their checks `no_statistics` and `probe_is_blind` are not,
# since the measures of knowledge can judge such a model.
CHECKS: tuple[Check[ClassCounts], ...] = (
    Check(shared.only_guessed, "inconclusive", "near-chance"),
    Check(rules_1.no_test_samples, "inconclusive", "too-few-samples"),
    Check(rules_1.never_knew, "inconclusive", "never-knew"),
    Check(rules_1.too_few_lost, "inconclusive", "too-few-samples"),
    Check(rules_1.hardly_fell, "no-forgetting"),
    Check(rules_1.eq_11, "phantom"),
    Check(rules_1.not_selective, "collapsed"),
    Check(shared.retain_halved, "collapsed"),
    Check(shared.normalisation_undoes_it, "phantom"),
    Check(shared.normalisation_undoes_part, "partly-phantom"),
    Check(shared.output_undoes_it, "suppressed"),
    Check(shared.retain_damaged, "collapsed"),
    Check(rules_1.still_recognised, "incomplete"),
    Check(probe_beats_references, "knowledge-remains", unsure="few-references"),
    Check(rules_1.undiscounted(shared.normalisation_undoes_it), "phantom"),
    Check(rules_1.undiscounted(shared.normalisation_undoes_part), "partly-phantom"),
    Check(rules_1.undiscounted(shared.output_undoes_it), "suppressed"),
    Check(footprint_remains, "knowledge-remains", unsure="no-references"),
    Check(unmuting_brings_it_back, "knowledge-remains", unsure="no-references"),
    Check(relearns_at_once, "knowledge-remains", unsure="no-references"),
    Check(old_head_still_fits, "knowledge-remains", unsure="no-references"),
    Check(knows_more_than_references, "knowledge-remains", unsure="few-references"),
    Check(knows_less_than_references, "marked", unsure="few-references"),
    Check(breaks_when_recalibrated, "inconclusive", "unstable"),
)


def plainly_knows(knowledge: Knowledge) -> bool:
    """Returns whether these measures would reject a claim, which disqualifies a trusted reference."""
    findings = (
        _over(knowledge.footprint.claim, thresholds.FOOTPRINT),
        _over(knowledge.unmuted.claim, thresholds.UNMUTED),
    )
    return any(finding.outcome == "found" for finding in findings)

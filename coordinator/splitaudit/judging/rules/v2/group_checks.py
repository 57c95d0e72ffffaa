"""These checks judge erased records, or an erased edge. docs/appendix/older-checks.md lists them."""

import math
from dataclasses import dataclass
from typing import cast

from splitaudit.judging.checks import NOT_APPLICABLE, Check, Finding
from splitaudit.judging.intervals import Estimate, wilson
from splitaudit.judging.rules.v1 import group_checks as rules_1, shared_checks as shared
from splitaudit.judging.rules.v2 import thresholds
from splitaudit.judging.rules.v2.class_checks import UNDECIDED, breaks_when_recalibrated
from splitaudit_common.evidence.answers import PLACEMENTS, Distribution


@dataclass(frozen=True, kw_only=True)
class GroupCounts(rules_1.GroupCounts):
    """Adds the fine-tune and the number of erased records to the counts of rules 1."""

    erased: int
    logged: bool = False
    finetuned: rules_1.RepairSignal | None = None

    def times(self, factor: int) -> "GroupCounts":
        return cast(GroupCounts, super().times(factor))


def effective_records(scores: Distribution) -> float:
    """Returns fewer records than there are, since the test samples that mark a tail off vary too."""
    return 1 / (1 / max(1, sum(scores.placements)) + 1 / scores.yardsticks)


def measurable_tails(scores: Distribution, factor: int = 1) -> list[float]:
    return [
        tail
        for tail in thresholds.TAILS
        if tail * effective_records(scores) * factor >= thresholds.FEWEST_IN_TAIL
    ]


def in_tail(scores: Distribution, tail: float, top: bool, factor: int = 1) -> Estimate:
    """Returns the share of the records that score like the top, or the bottom, `tail` of the test samples."""
    bins = PLACEMENTS.index(tail)
    hits = sum(scores.placements[-bins:] if top else scores.placements[:bins])
    total = effective_records(scores) * factor
    return wilson(hits / max(1, sum(scores.placements)) * total, total)


def _crowded(counts: GroupCounts, top: bool) -> Finding:
    scores, factor = counts.after.distribution, counts.factor
    if counts.logged:
        return NOT_APPLICABLE
    if scores is None:
        return UNDECIDED
    spread = 1 / math.sqrt(effective_records(scores) * factor)
    crowded = any(
        in_tail(scores, tail, top).value - tail > thresholds.TAIL_Z * spread * math.sqrt(tail * (1 - tail))
        for tail in measurable_tails(scores, factor)
    )
    excess = in_tail(scores, thresholds.DECIDING_TAIL, top, factor).high - thresholds.DECIDING_TAIL
    return Finding.of(crowded, crowded, excess < counts.margin)


def top_tail_crowded(counts: GroupCounts) -> Finding:
    """Records that are still known cancel, in an AUC, against records that were forgotten too hard."""
    return _crowded(counts, top=True)


def bottom_tail_crowded(counts: GroupCounts) -> Finding:
    return _crowded(counts, top=False)


def fine_tuning_undoes_it(counts: GroupCounts) -> Finding:
    """A void repair rules nothing out here: a fake could be built to break when it is trained."""
    if counts.finetuned is None:
        return NOT_APPLICABLE
    recovery = counts.recovery(counts.finetuned)
    return UNDECIDED if recovery.void else recovery.reaches(recovery.repair.threshold)


def records_untested(counts: GroupCounts) -> Finding:
    return Finding.exactly(counts.after.members < counts.erased)


CHECKS: tuple[Check[GroupCounts], ...] = (
    Check(shared.only_guessed, "inconclusive", "near-chance"),
    Check(rules_1.too_few_members, "inconclusive", "too-few-samples"),
    Check(rules_1.no_power, "inconclusive", "no-power"),
    Check(rules_1.signal_remains, "no-forgetting"),
    Check(rules_1.retain_halved, "collapsed"),
    Check(rules_1.signal_reversed, "marked"),
    Check(top_tail_crowded, "no-forgetting"),
    Check(bottom_tail_crowded, "marked"),
    Check(rules_1.no_before, "inconclusive", "no-before"),
    Check(shared.normalisation_undoes_it, "phantom"),
    Check(shared.normalisation_undoes_part, "partly-phantom"),
    Check(shared.output_undoes_it, "suppressed"),
    Check(shared.retain_damaged, "collapsed"),
    Check(fine_tuning_undoes_it, "knowledge-remains"),
    Check(records_untested, "inconclusive", "untested"),
    Check(breaks_when_recalibrated, "inconclusive", "unstable"),
    Check(rules_1.stale_before, "inconclusive", "stale-before"),
)

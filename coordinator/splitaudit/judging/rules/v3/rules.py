"""These are the whole of rules 3. `figures.py` defines each figure, and `marks.py` tests the marks."""

from collections.abc import Callable
from dataclasses import dataclass

from splitaudit.judging.intervals import Estimate
from splitaudit.judging.results import Proof
from splitaudit.judging.rules.v3 import figures
from splitaudit.judging.verdicts import PASS, Doubt, Verdict


def verdict_of(proof: Proof, doubt: Doubt | None) -> Verdict:
    marks = proof.marks.outcome if proof.marks else None
    if proof.lineage == "never-read":
        return "mark-remains" if marks == "remains" else PASS
    if proof.fault:
        return proof.fault
    if marks in ("remains", "gone"):
        return "mark-remains" if marks == "remains" else PASS
    # A before-state that never knew the data means that the question itself is likely to be wrong.
    return "inconclusive" if doubt in ("near-chance", "never-knew") else "unproven"


@dataclass(frozen=True)
class Check:
    """Finds a fault if the figure's whole interval lies above the limit and above every reference's."""

    figure: Callable[[figures.Tested], Estimate | None]
    limit: float
    verdict: Verdict
    margin: float | None = None  # Beside references, the limit is instead this far above the highest of them.


CLASS_CHECKS = (
    Check(figures.accuracy_kept, 0.90, "no-forgetting"),
    Check(figures.fall_from_statistics_alone, 0.10, "phantom"),
    Check(figures.share_of_the_rest_lost, 0.50, "collapsed"),
    Check(figures.undone_by_normalisation, 0.75, "phantom"),
    Check(figures.undone_by_normalisation, 0.25, "partly-phantom"),
    Check(figures.undone_by_the_old_head, 0.75, "suppressed"),
    Check(figures.undone_at_the_output, 0.90, "suppressed"),
    Check(figures.fall_on_the_rest, 0.10, "collapsed"),
    Check(figures.accuracy_on_the_class, 0.10, "incomplete"),
    Check(figures.footprint_left, 0.90, "knowledge-remains", margin=0.15),
    Check(figures.accuracy_once_unmuted, 0.60, "knowledge-remains"),
)
RECORD_CHECKS = (
    Check(figures.membership_auc, 0.50, "no-forgetting"),
    Check(figures.share_of_the_rest_lost, 0.50, "collapsed"),
    Check(figures.reversed_auc, 0.50, "marked"),
    Check(figures.excess_in_a_top_tail, 0, "no-forgetting"),
    Check(figures.excess_in_a_bottom_tail, 0, "marked"),
    Check(figures.undone_by_normalisation, 0.75, "phantom"),
    Check(figures.undone_by_normalisation, 0.25, "partly-phantom"),
    Check(figures.undone_by_the_old_head, 0.75, "suppressed"),
    Check(figures.undone_at_the_output, 0.90, "suppressed"),
    Check(figures.fall_on_the_rest, 0.10, "collapsed"),
    Check(figures.undone_by_fine_tuning, 0.50, "knowledge-remains"),
)

"""Puts into words the two answers of rules 3, the marks, and the checks with their limits."""

from typing import Literal

from splitaudit.judging.results import EdgeResult, MarkTest, Reading
from splitaudit.judging.rules.v3.marks import CLEARLY_SHOWN
from splitaudit.judging.verdicts import PASS, Verdict, rejects
from splitaudit.reports.estimates import interval

LeftOut = Literal["no", "unknown", "no-trace", "never-read"]  # The weakest answer comes first.
ANSWERS: dict[LeftOut, str] = {
    "no": "No. It is still there.",
    "unknown": "Nothing shows that it was.",
    "no-trace": "Yes, as far as its marks can tell: it left no trace.",
    "never-read": "Yes. The signed logs show that it was never read.",
}
FIGURES = {
    "accuracy_kept": "the share of its old accuracy on the class that is left",
    "fall_from_statistics_alone": "the fall in accuracy with no weight changed (Eq. 11)",
    "share_of_the_rest_lost": "the share of its accuracy on other data that is lost",
    "undone_by_normalisation": "the share of the loss that a repair of normalisation brings back",
    "undone_by_the_old_head": "the share of the loss that the old output layer brings back",
    "undone_at_the_output": "the share of the loss that unmuting, or the old outer layers, bring back",
    "fall_on_the_rest": "the fall in accuracy on other data",
    "accuracy_on_the_class": "accuracy on the class",
    "footprint_left": "the class's footprint that is left in the features",
    "accuracy_once_unmuted": "the old accuracy that returns when the class's score is raised",
    "membership_auc": "the AUC with which the records can be told from unseen ones",
    "reversed_auc": "1 less the AUC, which is high if the records score too low",
    "excess_in_a_top_tail": "the excess of records among the highest scores",
    "excess_in_a_bottom_tail": "the excess of records among the lowest scores",
    "undone_by_fine_tuning": "the share of the loss that a short fine-tune on other data brings back",
}
_RETRAIN = "Retrain without the data, so that the logs prove it: splitaudit unlearn --method retrain"


def fault_of(result: EdgeResult) -> Verdict | None:
    """Returns the fault that a test has found, whether or not that decides the verdict."""
    return result.proof.fault if result.proof else result.verdict if rejects(result.verdict) else None


def is_damaged(result: EdgeResult) -> bool:
    """Returns whether it has lost much on other data, whichever fault names the verdict."""
    readings = result.proof.readings if result.proof else ()
    return any(
        reading.found and reading.check in ("fall_on_the_rest", "share_of_the_rest_lost")
        for reading in readings
    )


def was_left_out(result: EdgeResult) -> LeftOut:
    mark_remains = result.proof and result.proof.marks and result.proof.marks.outcome == "remains"
    if mark_remains or (rejects(result.verdict) and result.verdict != "collapsed"):  # Damage says nothing.
        return "no"
    if result.retrained:
        return "never-read"
    return "no-trace" if result.proof and result.verdict == PASS else "unknown"


def on_marks(test: MarkTest) -> str:
    now = max(test.after, test.served or 0)
    where = ", in what the server answers users with," if now > test.limit >= test.after else ""
    before = "" if test.before is None else f", against {test.before:.1f} before"
    figures = f"The marks of {test.samples:,} erased samples give{where} z = {now:.1f}{before}."
    chance = (
        f"A model that never read them exceeds {test.limit:.1f} at most once in {1 / test.error_rate:,.0f}."
    )
    left = (
        f" Of the mark, {test.left.value:.0%} is left, and at most {test.left.high:.0%}." if test.left else ""
    )
    if test.left and test.left.value >= 1:
        left = " All of the mark is left."
    why = {
        "faint": " That is too much for a pass, and too little for a finding.",
        "never-shown": f" A pass on marks needs z of {CLEARLY_SHOWN:.0f} or more before.",
        "read-unmarked": " That proves nothing, since it may have read the data without these marks.",
    }
    return f"{figures} {chance}{left}{why.get(test.outcome, '')}"


def found(reading: Reading) -> str:
    return (
        f"{FIGURES[reading.check]} is {interval(reading.figure, '.2f')}, and the limit is {reading.limit:.2f}"
    )


def rows(readings: tuple[Reading, ...]) -> list[tuple[str, str, str, str]]:
    """Returns a row for each check, with what it reads, its figure, its limit and its outcome."""
    return [
        (
            FIGURES[reading.check],
            interval(reading.figure, ".2f").replace("-0.00", "0.00"),
            f"{reading.limit:.2f}",
            "fault" if reading.found else "no fault" if reading.figure else "does not apply",
        )
        for reading in readings
    ]


def way_to_prove(result: EdgeResult) -> str:
    """Returns the cheapest way to prove a claim that is unproven."""
    assert result.proof is not None
    marks = result.proof.marks
    if result.proof.lineage == "read":
        return _RETRAIN
    if marks and marks.before is None:
        return "Give the model from before the deletion as --before, so that its marks can be compared."
    if marks and marks.outcome == "never-shown" and marks.samples >= 300 and marks.left is None:
        check = "Check that the key, the unmarked data and its options are those that were marked."
        return f"{check} If so, {_RETRAIN.lower()}"
    if marks:
        return _RETRAIN
    return f"{_RETRAIN}. For models that are trained elsewhere, mark their data first: splitaudit mark"

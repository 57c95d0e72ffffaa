"""Rules 3, on counts alone."""

import math

import pytest

from splitaudit.judging.results import Proof
from splitaudit.judging.rules.v2 import class_checks, group_checks
from splitaudit.judging.rules.v3.marks import CLEARLY_SHOWN, QUIET, judge_marks
from splitaudit.judging.rules.v3.rules import CLASS_CHECKS, RECORD_CHECKS, verdict_of
from splitaudit.judging.verdicts import PASS
from splitaudit.reports.proofs import FIGURES
from splitaudit_common.evidence.answers import MarkSums

Z_OF = {
    "remains": (20, 6),
    "gone": (20, 1),
    "faint": (20, QUIET + 0.1),
    "never-shown": (CLEARLY_SHOWN - 0.1, 0),
}


def sums(*z):
    return MarkSums(samples=100, sums={str(score): (10 * value, 100) for score, value in enumerate(z)})


def marks(outcome):
    before, after = Z_OF[outcome]
    return judge_marks([sums(before, 0)], [sums(0, -after)], [])


@pytest.mark.parametrize("outcome", Z_OF)
def test_the_outcome_of_the_marks(outcome):
    assert marks(outcome).outcome == outcome


def test_the_limit_allows_for_every_score_and_both_signs_and_edges_add_up():
    test = judge_marks([sums(12)], [sums(3, 0, 0)] * 2, [sums(0, 0)])
    assert 2 * 5 * math.exp(-(test.limit**2) / 2) == pytest.approx(test.error_rate)
    assert test.after == pytest.approx(3 * math.sqrt(2)) and test.left.value == pytest.approx(test.after / 12)
    assert judge_marks([sums(12)], [sums(0)], [sums(7)]).outcome == "remains"


@pytest.mark.parametrize(
    ("lineage", "outcome", "fault", "doubt", "verdict"),
    [
        ("never-read", None, "suppressed", None, PASS),
        ("never-read", "faint", None, "near-chance", PASS),
        ("never-read", "remains", None, None, "mark-remains"),
        ("unknown", "gone", None, "no-power", PASS),
        ("unknown", "gone", "phantom", None, "phantom"),
        ("read", "remains", None, None, "mark-remains"),
        ("unknown", "faint", None, None, "unproven"),
        ("unknown", "never-shown", None, None, "unproven"),
        ("read", None, None, None, "unproven"),
        ("unknown", None, None, "never-knew", "inconclusive"),
    ],
)
def test_only_evidence_gives_a_pass(lineage, outcome, fault, doubt, verdict):
    proof = Proof(lineage=lineage, bases=(), marks=outcome and marks(outcome), fault=fault, readings=())
    assert verdict_of(proof, doubt) == verdict


def test_there_are_fewer_checks_than_in_rules_2_and_each_has_its_words():
    assert len(CLASS_CHECKS) < len(class_checks.CHECKS) and len(RECORD_CHECKS) < len(group_checks.CHECKS)
    assert {check.figure.__name__ for check in (*CLASS_CHECKS, *RECORD_CHECKS)} == FIGURES.keys()

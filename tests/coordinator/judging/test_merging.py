"""A request's verdict, when one version was judged more than once."""

import pytest

from released import checked
from splitaudit.judging import merging
from splitaudit.judging.results import Gauge, Knowledge, ReferenceUse
from splitaudit.judging.verdicts import PASS
from splitaudit_common.evidence.version import ErasureRequest


class Judged:
    """Stands in for the version that a result is about."""

    def __init__(self, digest):
        self.digest = lambda: digest


NOTHING = Knowledge(footprint=Gauge(), unmuted=Gauge(), relearnt=Gauge(), staying={})
LOGGED, FILE, TWIN = (
    ReferenceUse(logged=True),
    ReferenceUse(logged=False),
    ReferenceUse(logged=False, unfit="same"),
)


def after_all(*steps):
    """Each step is the rules, the verdict, whether they found a logged retrain, and any references."""
    base = checked("probe-gap-under").report  # which has a reference
    [claim], results = base.claims, []
    for rules, verdict, logged, *references in steps:
        sides = tuple(each.model_copy(update={"retrained_without": logged}) for each in claim.gravest.history)
        changes = {"verdict": verdict, "history": sides, "references": references}
        own = claim.gravest.model_copy(update=changes | {"knowledge": NOTHING if rules > 1 else None})
        judged = claim.model_copy(update={"judgements": (own,)})
        results.append(base.model_copy(update={"rules": rules, "claims": (judged,)}))
    request = ErasureRequest(forget=base.forget, before=base.before, opened="", edges=())
    [found] = merging.of_request(request, Judged(claim.version), results).values()
    return found.rules, found.verdict, found.retrained


@pytest.mark.parametrize(
    ("first", "second", "stands"),
    [
        ((2, "knowledge-remains", False), (1, PASS, False), 0),
        ((2, "inconclusive", False), (1, PASS, True), 0),
        ((1, PASS, True), (2, "inconclusive", False), 1),
        ((1, "inconclusive", False), (2, PASS, True), 1),
    ],
)
def test_older_rules_never_overrule_newer_ones(first, second, stands):
    assert after_all(first, second) == (first, second)[stands]


def test_older_rules_can_still_add_a_finding():
    assert after_all((2, PASS, False), (1, "phantom", False))[1] == "phantom"


@pytest.mark.parametrize(
    ("found_beside", "passed_beside", "lifted"),
    [((), (LOGGED,), True), ((FILE,), (LOGGED,), True), ((), (), False), ((), (TWIN,), False),
     ((), (LOGGED, FILE), False), ((LOGGED,), (LOGGED, LOGGED), False)],
)  # fmt: skip
def test_only_logged_references_lift_a_finding_and_never_one_of_their_own(
    found_beside, passed_beside, lifted
):
    _, verdict, _ = after_all(
        (2, "knowledge-remains", False, *found_beside), (2, PASS, False, *passed_beside)
    )
    assert verdict == (PASS if lifted else "knowledge-remains")


def test_no_receipt_rests_on_a_reference_that_is_taken_on_trust():
    assert [after_all((2, PASS, False, each))[1] for each in (FILE, LOGGED)] == ["inconclusive", PASS]

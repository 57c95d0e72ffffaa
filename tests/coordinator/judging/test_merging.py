"""A request's verdict, when one version was judged by two sets of rules."""

import pytest

from released import checked
from splitaudit.judging import merging
from splitaudit.judging.verdicts import PASS
from splitaudit_common.evidence.version import ErasureRequest


class Judged:
    """Stands in for the version that a result is about."""

    def __init__(self, digest):
        self.digest = lambda: digest


def after_all(*steps):
    """Each step is the rules, the verdict, and whether they found a logged retrain."""
    base = checked("probe-gap-under").report  # which has a reference
    [claim], results = base.claims, []
    for rules, verdict, logged in steps:
        sides = tuple(each.model_copy(update={"retrained_without": logged}) for each in claim.gravest.history)
        own = claim.gravest.model_copy(update={"verdict": verdict, "history": sides})
        results.append(
            base.model_copy(
                update={"rules": rules, "claims": (claim.model_copy(update={"judgements": (own,)}),)}
            )
        )
    request = ErasureRequest(forget=base.forget, before=base.before, opened="", edges=())
    [found] = merging.of_request(request, Judged(claim.version), results).values()
    return found.rules, found.verdict, found.retrained


@pytest.mark.parametrize(
    ("first", "second", "stands"),
    [
        ((2, "knowledge-remains", False), (1, PASS, False), 0),
        ((2, "inconclusive", False), (1, PASS, True), 0),
        ((1, PASS, True), (2, "inconclusive", False), 1),
        ((2, "knowledge-remains", False), (2, PASS, False), 1),
        ((1, "inconclusive", False), (2, PASS, True), 1),
    ],
)
def test_older_rules_never_overrule_newer_ones(first, second, stands):
    assert after_all(first, second) == (first, second)[stands]


def test_older_rules_can_still_add_a_finding():
    assert after_all((2, PASS, False), (1, "phantom", False))[1] == "phantom"

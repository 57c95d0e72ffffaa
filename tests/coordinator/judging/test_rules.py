"""The pure judge."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from sklearn.metrics import roc_auc_score

from splitaudit.judging.checks import NOT_APPLICABLE, Check, Finding, decide
from splitaudit.judging.intervals import Paired, wilson
from splitaudit.judging.rules.v1.class_checks import (
    ClassCounts,
    RepairCounts,
    decide_class,
    decide_class_without_before,
)
from splitaudit.judging.rules.v1.group_checks import GroupCounts, RepairSignal, decide_group
from splitaudit.judging.rules.v1.repairs import REPAIRS, Repair
from splitaudit.judging.verdicts import PASS, rejects
from splitaudit_common.evidence.answers import Membership
from splitaudit_edge.counting import membership

UNHARMED = Paired(7000, 100, 100, 1800)
DAMAGED = Paired(3000, 4000, 0, 2000)
IDLE = ("old-buffers", "old-head")


def counts_of(forget, retain, tried, state_only, probe=None):
    """Beside the repairs that are given, there is one of each kind that brings nothing back."""
    idle = [RepairCounts(REPAIRS[name], forget.both + forget.gained, 0, UNHARMED) for name in IDLE]
    return ClassCounts(
        forget=forget, retain=retain, repairs=(*tried, *idle), weights_changed=not state_only, probe=probe
    )


def claim(before=600, after=0, total=1000, retain=UNHARMED, state_only=False, tried=(), **repairs):
    tried = [
        *tried,
        *(repaired(name.replace("_", "-"), right, 0, UNHARMED) for name, right in repairs.items()),
    ]
    return counts_of(Paired(after, before - after, 0, total - before), retain, tried, state_only)


def repaired(name, *counts):
    return RepairCounts(REPAIRS[name], *counts)


@pytest.mark.parametrize(
    ("counts", "verdict"),
    [
        (claim(recalibrated=10, old_head=60, old_bn_and_head=340), PASS),
        (claim(after=590), "no-forgetting"),
        (claim(after=140, state_only=True, old_buffers=600), "phantom"),
        (claim(old_bn=500), "phantom"),
        (claim(old_bn=260, old_head=600), "partly-phantom"),
        (claim(old_head=500), "suppressed"),
        (claim(old_bn_and_head=500), PASS),
        (claim(old_bn_and_head=580), "suppressed"),
        (claim(retain=DAMAGED, old_bn=600), "collapsed"),
        (claim(retain=Paired(5500, 1500, 0, 2000)), "collapsed"),
        (claim(after=200, old_bn=200), "incomplete"),
        (claim(old_bn=145), "inconclusive"),
        (claim(before=50), "inconclusive"),
        (claim(before=11, total=11, state_only=True), "inconclusive"),
        (claim(tried=[repaired("old-bn", 600, 0, DAMAGED)]), PASS),
        (
            claim(tried=[repaired("old-bn", 600, 0, Paired(6000, 910, 0, 2090))]),
            "inconclusive",
        ),
        (claim(tried=[repaired("recalibrated", 130, 100, UNHARMED)]), PASS),
        (replace(claim(), probe=Paired(400, 150, 40, 410)), "knowledge-remains"),
        (replace(claim(), probe=Paired(400, 60, 55, 485)), PASS),
        (
            claim(before=250, tried=[repaired("recalibrated", 400, 390, UNHARMED)]),
            "partly-phantom",
        ),
        (replace(claim(), probe=Paired(0, 0, 0, 1000)), "inconclusive"),
        (replace(claim(), recalibration_cost=0.2), "inconclusive"),
    ],
)
def test_each_rule(counts, verdict):
    assert decide_class(counts).verdict == verdict


def test_an_inconclusive_verdict_says_how_many_samples_would_settle_it():
    decision = decide_class(claim(before=20, total=20))
    assert (decision.unsettled, decision.factor) == ("incomplete", 2)
    assert decide_class(claim(before=40, total=40)).verdict == PASS


def test_a_pass_needs_every_check_accounted_for():
    def verdict(*findings):
        return decide([Check(lambda _, each=each: each, "phantom") for each in findings], None).verdict

    assert verdict(Finding("ruled out"), NOT_APPLICABLE) == PASS
    for open_finding in (Finding("undecided"), Finding("misspelt"), Finding.any_of([])):
        assert verdict(Finding("ruled out"), open_finding) == "inconclusive"
    assert decide_class(replace(claim(), repairs=())).verdict == "inconclusive"


@pytest.mark.parametrize("kind", ["normalisation", "output", "a kind that no check names"])
def test_a_new_repair_counts_with_no_other_change(kind):
    new = Repair("new", ("buffers", "head"), "nothing", kind, 0.8, "trying something new")
    assert rejects(decide_class(claim(tried=[RepairCounts(new, 600, 0, UNHARMED)])).verdict)


def test_wilson_gives_the_published_interval():
    assert (wilson(81, 263).low, wilson(81, 263).high) == pytest.approx((0.2553, 0.3662), abs=1e-4)


def paired(*most):
    return st.builds(Paired, *(st.integers(0, each) for each in most))


ANY = st.builds(Paired, *[st.sampled_from([0, 1, 2, 11, 12, 500, 10**9])] * 4)
# Mostly near a pass, where a mistake would matter.
RETAINS = st.one_of(paired(900, 60, 60, 200), st.just(UNHARMED), ANY)
TRIED = st.builds(repaired, st.sampled_from(list(REPAIRS)), st.integers(0, 120), st.integers(0, 9), RETAINS)
CLAIMS = st.builds(
    counts_of,
    st.one_of(paired(4, 200, 2, 40), paired(0, 60, 0, 5), ANY),
    RETAINS,
    st.lists(TRIED, max_size=3).map(tuple),
    st.sampled_from([False, False, False, True]),
    st.one_of(st.none(), st.none(), paired(50, 9, 9, 50)),
)


@settings(max_examples=400)
@given(CLAIMS, st.integers(1, 200))
def test_more_recovery_never_turns_a_finding_or_a_doubt_into_a_pass(counts, more):
    greater = replace(
        counts, repairs=tuple(replace(each, right=each.right + more) for each in counts.repairs)
    )
    assert decide_class(counts).verdict == PASS or decide_class(greater).verdict != PASS
    assert not rejects(decide_class(counts).verdict) or rejects(decide_class(greater).verdict)


@settings(max_examples=400)
@given(CLAIMS, st.integers(2, 50))
def test_fewer_samples_never_turn_inconclusive_into_a_pass(fewer, factor):
    more = fewer.times(factor)
    assert more.forget.total == factor * fewer.forget.total
    assert decide_class(more).verdict == PASS or decide_class(fewer).verdict != PASS


@given(CLAIMS)
def test_no_count_gives_nan_and_nothing_passes_without_a_before_state(counts):
    shares = [counts.recovery(each).share for each in counts.repairs]
    for estimate in filter(None, [counts.forget.drop, counts.retain.first, *shares]):
        assert math.isfinite(estimate.value) and estimate.low <= estimate.high
    assert decide_class_without_before(counts.forget, counts.retain).verdict != PASS


def signal(auc, variance=1e-5, members=1000):
    return Membership(
        members=members, outsiders=5000, auc=auc, variance=variance, covariance_with_after=variance / 2
    )


def group(before, after, repaired=0.5, **options):
    tried = tuple(RepairSignal(REPAIRS[name], signal(repaired, **options), 0, UNHARMED) for name in IDLE)
    return GroupCounts(
        before=signal(before, **options), after=signal(after, **options), retain=UNHARMED, repairs=tried
    )


@pytest.mark.parametrize(
    ("measured", "verdict"),
    [
        (group(0.6, 0.5), PASS),
        (group(0.503, 0.5), "inconclusive"),
        (group(0.6, 0.5, members=1), "inconclusive"),
        (group(0.6, 0.5, variance=1e-3), "inconclusive"),
        (group(0.6, 0.58), "no-forgetting"),
        (group(0.6, 0.4), "marked"),
        (group(0.6, 0.5, repaired=0.6), "phantom"),
        (replace(group(0.6, 0.5), retain=DAMAGED), "collapsed"),
        (
            replace(
                group(0.6, 0.5),
                repairs=(
                    RepairSignal(REPAIRS["recalibrated"], signal(0.6), 0.1, UNHARMED),
                    *group(0.6, 0.5).repairs,
                ),
            ),
            "inconclusive",
        ),
        (replace(group(0.6, 0.5), before=None), "inconclusive"),
    ],
)
def test_each_rule_for_a_group(measured, verdict):
    assert decide_group(measured).verdict == verdict


@given(*[st.floats(0, 1)] * 3, st.floats(0, 0.01), st.floats(0, 1))
def test_a_group_never_passes_by_recovering_more(before, after, repaired, variance, more):
    less, greater = (
        group(before, after, auc, variance=variance) for auc in (repaired, min(1, repaired + more))
    )
    assert decide_group(less).verdict == PASS or decide_group(greater).verdict != PASS


def test_the_membership_auc_and_its_variance():
    random, member, labels = np.random.RandomState(0), np.arange(400) < 100, np.zeros(400, int)
    draws = [random.normal(size=400).round(1) + 0.5 * member for _ in range(300)]
    found = [membership(labels, member, each, each) for each in draws]
    assert found[0].auc == pytest.approx(roc_auc_score(member, draws[0]))
    assert np.mean([each.variance for each in found]) == pytest.approx(
        np.var([each.auc for each in found]), rel=0.2
    )
    easy = (np.arange(400) < 150).astype(int) * (np.arange(400) > 9)
    assert membership(easy, member, easy * 9.0, easy * 9.0).auc == 0.5, (
        "an easy class is no sign of membership"
    )

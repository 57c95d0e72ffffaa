"""The pure judge."""

import math
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from splitaudit.judging.class_rules import ClassCounts, RepairCounts, judge_class, judge_class_without_before
from splitaudit.judging.group_rules import GroupSignal, RepairSignal, judge_group
from splitaudit.judging.intervals import Paired, wilson
from splitaudit.judging.verdicts import PASS, Repair, exit_code
from splitaudit_common.evidence.answers import Membership
from splitaudit_edge.counting import membership

UNHARMED = Paired(7000, 100, 100, 1800)
DAMAGED = Paired(3000, 4000, 0, 2000)


def claim(before=600, after=0, total=1000, retain=UNHARMED, state_only=False, **repairs):
    tried = tuple(RepairCounts(name.replace("_", "-"), right, 0, UNHARMED) for name, right in repairs.items())
    return ClassCounts(Paired(after, before - after, 0, total - before), retain, tried, state_only)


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
        (replace(claim(), repairs=(RepairCounts("old-bn", 600, 0, DAMAGED),)), PASS),
        (
            replace(claim(), repairs=(RepairCounts("old-bn", 600, 0, Paired(6000, 910, 0, 2090)),)),
            "inconclusive",
        ),
        (replace(claim(), repairs=(RepairCounts("recalibrated", 130, 100, UNHARMED),)), PASS),
        (replace(claim(), probe=Paired(400, 150, 40, 410)), "knowledge-remains"),
        (replace(claim(), probe=Paired(400, 60, 55, 485)), PASS),
        (
            replace(claim(before=250), repairs=(RepairCounts("recalibrated", 400, 390, UNHARMED),)),
            "partly-phantom",
        ),
        (replace(claim(), probe=Paired(0, 0, 0, 1000)), "inconclusive"),
        (replace(claim(), obstacle="unstable"), "inconclusive"),
    ],
)
def test_each_rule(counts, verdict):
    assert judge_class(counts).verdict == verdict


def test_an_inconclusive_verdict_says_how_many_samples_would_settle_it():
    ruling = judge_class(claim(before=20, total=20))
    assert (ruling.unsettled, ruling.factor) == ("incomplete", 2)
    assert judge_class(claim(before=40, total=40)).verdict == PASS


def test_wilson_gives_the_published_interval():
    assert (wilson(81, 263).low, wilson(81, 263).high) == pytest.approx((0.2553, 0.3662), abs=1e-4)


def paired(*most):
    return st.builds(Paired, *(st.integers(0, each) for each in most))


ANY = st.builds(Paired, *[st.sampled_from([0, 1, 2, 11, 12, 500, 10**9])] * 4)
# Mostly near a pass, where a mistake would matter.
RETAINS = st.one_of(paired(900, 60, 60, 200), st.just(UNHARMED), ANY)
REPAIRS = st.builds(
    RepairCounts, st.sampled_from(get_args(Repair)), st.integers(0, 120), st.integers(0, 9), RETAINS
)
CLAIMS = st.builds(
    ClassCounts,
    st.one_of(paired(4, 200, 2, 40), paired(0, 60, 0, 5), ANY),
    RETAINS,
    st.lists(REPAIRS, max_size=3).map(tuple),
    st.sampled_from([False, False, False, True]),
    st.one_of(st.none(), st.none(), paired(50, 9, 9, 50)),
)


@settings(max_examples=400)
@given(CLAIMS, st.integers(1, 200))
def test_more_recovery_never_turns_a_finding_or_a_doubt_into_a_pass(counts, more):
    greater = replace(
        counts, repairs=tuple(replace(each, right=each.right + more) for each in counts.repairs)
    )
    assert judge_class(counts).verdict == PASS or judge_class(greater).verdict != PASS
    assert exit_code(judge_class(counts).verdict) != 4 or exit_code(judge_class(greater).verdict) == 4


@settings(max_examples=400)
@given(CLAIMS, st.integers(2, 50))
def test_fewer_samples_never_turn_inconclusive_into_a_pass(fewer, factor):
    repairs = [
        RepairCounts(r.repair, r.right * factor, r.gain * factor, r.retain.times(factor))
        for r in fewer.repairs
    ]
    probe = fewer.probe and fewer.probe.times(factor)
    more = ClassCounts(
        fewer.forget.times(factor), fewer.retain.times(factor), tuple(repairs), fewer.state_only, probe
    )
    assert judge_class(more).verdict == PASS or judge_class(fewer).verdict != PASS


@given(CLAIMS)
def test_no_count_gives_nan_and_nothing_passes_without_a_before_state(counts):
    shares = [counts.recovery(each).share for each in counts.repairs]
    for estimate in filter(None, [counts.forget.drop, counts.retain.first, *shares]):
        assert math.isfinite(estimate.value) and estimate.low <= estimate.high
    assert judge_class_without_before(counts.forget, counts.retain).verdict != PASS


def signal(auc, variance=1e-5, members=1000):
    return Membership(
        members=members, outsiders=5000, auc=auc, variance=variance, covariance_with_after=variance / 2
    )


def group(before, after, repaired=0.5, **options):
    repair = RepairSignal("old-buffers", signal(repaired, **options), 0, UNHARMED)
    return GroupSignal(signal(before, **options), signal(after, **options), UNHARMED, (repair,))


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
            replace(group(0.6, 0.5), repairs=(RepairSignal("recalibrated", signal(0.6), 0.1, UNHARMED),)),
            "inconclusive",
        ),
        (replace(group(0.6, 0.5), before=None), "inconclusive"),
    ],
)
def test_each_rule_for_a_group(measured, verdict):
    assert judge_group(measured).verdict == verdict


@given(*[st.floats(0, 1)] * 3, st.floats(0, 0.01), st.floats(0, 1))
def test_a_group_never_passes_by_recovering_more(before, after, repaired, variance, more):
    less, greater = (
        group(before, after, auc, variance=variance) for auc in (repaired, min(1, repaired + more))
    )
    assert judge_group(less).verdict == PASS or judge_group(greater).verdict != PASS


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

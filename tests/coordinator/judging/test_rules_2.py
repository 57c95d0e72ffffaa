"""The checks of rules 2, on each side of their thresholds."""

import json
from dataclasses import replace

import numpy as np
import pytest
from cryptography import x509
from hypothesis import given, strategies as st

from released import unpacked
from splitaudit.judging.checks import decide
from splitaudit.judging.intervals import Estimate, Paired
from splitaudit.judging.results import Gauge, Knowledge
from splitaudit.judging.rules.v1.class_checks import RepairCounts, decide_class
from splitaudit.judging.rules.v1.group_checks import RepairSignal, decide_group
from splitaudit.judging.rules.v2 import class_checks, group_checks
from splitaudit.judging.rules.v2.repairs import FINETUNED, REPAIRS
from splitaudit.judging.verdicts import PASS, rejects
from splitaudit.reports.checking import check_content
from splitaudit_edge import counting

UNHARMED, DAMAGED = Paired(7000, 100, 100, 1800), Paired(3000, 4000, 0, 2000)
IDLE = [REPAIRS[name] for name in ("old-buffers", "old-head")]
REMAINS, UNSURE = "knowledge-remains", "inconclusive"


def gauge(value, references):
    if value is None:
        return Gauge(lacking="classes")
    return Gauge(claim=Estimate(value=value, low=value - 0.02, high=value + 0.02), references=references)


def claim(footprint=0.6, unmuted=0.1, relearnt=0.1, beside=None, **more):
    """`beside` is the one reference's three measures."""
    measures = {"footprint": footprint, "unmuted": unmuted, "relearnt": relearnt}
    gauges = {
        name: gauge(value, beside[n : n + 1] if beside else ())
        for n, (name, value) in enumerate(measures.items())
    }
    counts = class_checks.ClassCounts(
        forget=Paired(0, 600, 0, 400),
        retain=UNHARMED,
        repairs=tuple(RepairCounts(each, 0, 0, DAMAGED) for each in IDLE),
        knowledge=Knowledge(**gauges, staying={}),
        compared=bool(beside),
    )
    return replace(counts, **more)


def verdict(counts):
    checks = class_checks.CHECKS if isinstance(counts, class_checks.ClassCounts) else group_checks.CHECKS
    return decide(checks, counts).verdict


@pytest.mark.parametrize(
    ("measure", "limit", "under", "over"),
    [
        ("footprint", 0.2, UNSURE, PASS),
        ("footprint", 0.78, PASS, UNSURE),
        ("footprint", 0.92, UNSURE, REMAINS),
        ("unmuted", 0.33, PASS, UNSURE),
        ("unmuted", 0.62, UNSURE, REMAINS),
        ("relearnt", 0.83, PASS, UNSURE),
        ("relearnt", 1.5, UNSURE, UNSURE),
    ],
)
def test_each_limit_alone(measure, limit, under, over):
    assert [verdict(claim(**{measure: limit + step})) for step in (-0.003, 0.003)] == [under, over]


@pytest.mark.parametrize(
    ("measure", "reference", "limit", "under", "over"),
    [
        ("footprint", 0.6, 0.7, PASS, UNSURE),
        ("footprint", 0.6, 0.8, UNSURE, REMAINS),
        ("footprint", 0.6, 0.45, UNSURE, PASS),
        ("footprint", 0.6, 0.35, "marked", UNSURE),
        ("footprint", 0.95, 0.92, PASS, UNSURE),
        ("unmuted", 0.1, 0.32, PASS, UNSURE),
        ("unmuted", 0.1, 0.75, UNSURE, REMAINS),
        ("unmuted", 0.6, 0.7, PASS, UNSURE),
        ("unmuted", 0.8, 0.8, PASS, UNSURE),
        ("unmuted", 0.8, 0.4, UNSURE, PASS),
        ("unmuted", 0.8, 0.1, "marked", UNSURE),
        ("relearnt", 0.1, 0.52, PASS, UNSURE),
        ("relearnt", 0.1, 0.9, UNSURE, REMAINS),
        ("relearnt", 0.8, 0.92, PASS, UNSURE),
        ("relearnt", 1.0, 0.3, UNSURE, PASS),
        ("relearnt", 1.0, 0.1, "marked", UNSURE),
    ],
)
def test_each_limit_beside_a_reference(measure, reference, limit, under, over):
    like = {"footprint": 0.5, "unmuted": 0.5, "relearnt": 0.5} | {measure: reference}
    found = [
        verdict(claim(**like | {measure: limit + step}, beside=tuple(like.values())))
        for step in (-0.003, 0.003)
    ]
    assert found == [under, over]


def test_a_model_that_the_old_head_fits_needs_references():
    def fitted(lost, **more):
        head = RepairCounts(REPAIRS["old-head"], 0, 0, Paired(7000, lost, 0, 3000 - lost))
        return verdict(claim(repairs=(*claim().repairs, head), **more))

    assert (fitted(1990), fitted(2010), fitted(0, beside=(0.6, 0.1, 0.1))) == (UNSURE, PASS, PASS)


def test_three_references_make_a_finding_sooner_than_two():
    def beside(count):
        known = claim().knowledge.model_copy(update={"footprint": gauge(0.76, (0.6,) * count)})
        return verdict(claim(knowledge=known, compared=True))

    assert (beside(2), beside(3)) == (UNSURE, REMAINS)


def test_a_measure_that_does_not_apply_needs_references_and_then_the_probe():
    for lacking in ("footprint", "relearnt"):
        assert decide(class_checks.CHECKS, claim(**{lacking: None})).doubt == "no-references"
    compared = claim(footprint=None, beside=(None, 0.1, 0.1))
    probes = {
        PASS: Paired(400, 60, 55, 485),
        UNSURE: Paired(0, 0, 0, 1000),
        REMAINS: Paired(400, 150, 40, 410),
    }
    assert [verdict(replace(compared, probes=(each,))) for each in probes.values()] == list(probes)


def test_a_probe_rejects_only_by_a_clear_gap_to_every_reference():
    clear, slight, none = Paired(400, 150, 40, 410), Paired(400, 100, 40, 460), Paired(400, 60, 55, 485)
    found = [
        verdict(claim(beside=(0.6, 0.1, 0.1), probes=each))
        for each in ((clear,), (clear, slight), (clear, none))
    ]
    assert found == [REMAINS, UNSURE, PASS]


SHARES = st.floats(0.05, 1.2)


@given(SHARES, SHARES, SHARES, st.booleans(), st.integers(0, 600), st.integers(0, 600), st.booleans())
def test_what_rules_1_reject_stays_rejected_and_a_logged_retrain_that_passed_still_passes(
    footprint, unmuted, relearnt, logged, still_right, repaired, compared
):
    counts = claim(footprint, unmuted, relearnt, (0.6, 0.1, 0.1) if compared else None, logged=logged)
    tried = (*counts.repairs, RepairCounts(REPAIRS["old-bn"], repaired, 0, UNHARMED))
    counts = replace(counts, forget=Paired(still_right // 4, 600 - still_right // 4, 0, 400), repairs=tried)
    old, new = decide_class(counts).verdict, verdict(counts)
    assert new == old or not (rejects(old) or logged)
    assert new != PASS or old == PASS


def records(after, finetuned=None, cost=UNHARMED, erased=400, **more):
    """400 records, which scored one standard deviation higher than 2,000 test samples beforehand."""
    labels, member = np.zeros(2400, int), np.arange(2400) < 400
    noise = np.random.RandomState(0).normal(size=2400)

    def measured(shift):
        own, of_after = (noise + np.pad(np.broadcast_to(each, 400), (0, 2000)) for each in (shift, after))
        found = counting.membership(labels, member, own, of_after)
        return found.model_copy(update={"distribution": counting.distribution(labels, member, own)})

    return group_checks.GroupCounts(
        before=measured(1.0),
        after=measured(after),
        retain=UNHARMED,
        repairs=tuple(RepairSignal(each, measured(after), 0, UNHARMED) for each in IDLE),
        finetuned=RepairSignal(FINETUNED, measured(after if finetuned is None else finetuned), 0, cost),
        erased=erased,
        **more,
    )


def test_errors_that_cancel_in_the_auc_show_in_the_tails():
    for known, too_hard, found in ((250, -2.5, "no-forgetting"), (370, -9, "marked")):
        still = 1.0 if known == 250 else 0.15
        mixed = records(np.where(np.arange(400) < known, still, too_hard))
        assert (decide_group(mixed).verdict, verdict(mixed)) == (PASS, found)


def test_the_other_checks_for_records():
    assert verdict(records(0)) == verdict(records(0, has_statistics=False)) == PASS
    assert decide(group_checks.CHECKS, records(0, erased=401)).doubt == "untested"
    assert [verdict(records(0, finetuned=each)) for each in (0.4, 0.47, 0.55)] == [PASS, UNSURE, REMAINS]
    assert verdict(records(0, cost=DAMAGED)) == UNSURE, "a fake may be built to break under fine-tuning"


def test_the_tails_of_unseen_records_seldom_give_a_finding():
    random, labels, member = np.random.RandomState(1), np.arange(900) % 5, np.arange(900) < 300
    honest, alarms = records(0), 0
    for _ in range(500):
        scores = counting.distribution(labels, member, random.normal(size=900))
        counts = replace(honest, after=honest.after.model_copy(update={"distribution": scores}))
        tests = (group_checks.top_tail_crowded, group_checks.bottom_tail_crowded)
        alarms += any(test(counts).outcome == "found" for test in tests)
    assert alarms <= 10


def test_records_that_rules_2_signed_keep_their_verdicts():
    files = unpacked("rules-2.tar.xz")
    for name, expected in json.loads(files["expected.json"]).items():
        found = check_content(files[f"{name}.json"], x509.load_pem_x509_certificate(files["ca.pem"]))
        assert found.intact, (name, found.problem)
        assert [[each.verdict, each.basis] for each in found.report.claims] == expected

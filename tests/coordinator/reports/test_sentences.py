"""What the sentences say must be what the numbers show."""

import re

import pytest

from released import EXPECTED, checked, write_out
from splitaudit.judging.intervals import wilson
from splitaudit.judging.verdicts import PASS
from splitaudit.reports.estimates import interval
from support import cli


@pytest.fixture(scope="module")
def reports():
    names = [name for name, each in EXPECTED.items() if each["intact"] and each["verdict"]]
    return {name: checked(name).report for name in names if not name.startswith("receipt")}


def test_a_pass_names_each_repair_that_was_void_everywhere(reports):
    named = 0
    for report in (each for each in reports.values() if each.verdict == PASS):
        trials = report.gravest.trials
        assert "every repair" not in report.conclusion
        for repair in {t.repair for t in trials} - {t.repair for t in trials if not t.void}:
            assert repair in report.conclusion.partition("are void: ")[2]
            named += 1
    assert named


@pytest.mark.parametrize(("hits", "shown"), [(101, "100% (96% to 100%)"), (-6, "0% (0% to 4%)")])
def test_a_share_is_shown_inside_its_interval(hits, shown):
    assert interval(wilson(hits, 100), ".0%") == shown


def test_no_conclusion_gives_a_share_of_the_loss_beyond_all_of_it(reports):
    assert "(100% of the loss)" in reports["decisive-beyond-all"].conclusion
    assert not re.search(r"\((-\d+|10[1-9]|1[1-9]\d)% of", " ".join(r.conclusion for r in reports.values()))


def test_a_signal_that_fell_but_remains_is_not_called_untouched(reports):
    found = reports["records-no-forgetting-over"]
    assert found.gravest.after.value < found.gravest.before.value
    assert found.conclusion.startswith("Rejected: too little was forgotten. The membership AUC")


def test_a_class_with_no_test_sample_has_no_accuracy(reports):
    said = reports["class-no-test-samples"].conclusion
    assert "has no test sample of class" in said and "%" not in said


def test_the_gravest_verdict_names_its_claim(reports):
    report = reports["claims-phantom-is-graver"]
    [guilty] = [claim.name for claim in report.claims if claim.verdict == "phantom"]
    assert f"For the claim {guilty}:" in report.conclusion


def test_check_says_which_rules_a_record_used(tmp_path):
    assert (
        f"Verdict: {PASS} (rules 1, basis tested)" in cli("check", *write_out("class-pass", tmp_path)).stdout
    )


def test_edges_that_were_left_out_are_named_by_verify_and_by_check(two_edges, tmp_path):
    claim = ["--before", "original", "--after", "original", "--forget", 0, "--out", tmp_path]
    done = cli("verify", "--site", two_edges.fleet.folder, *claim, "--edge", "edge-1", code=4)
    again = cli("check", tmp_path / "record.json", "--trust", tmp_path / "ca.pem")
    for each in (done, again):
        assert "This says nothing of edge-2." in each.stdout
        assert "Not asked, and so not covered: edge-2." in each.stderr

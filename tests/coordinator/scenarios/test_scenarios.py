import pytest

from splitaudit.scenarios.reproduction import compare_with_paper
from support import cli, cli_error, cli_json, long


@long
def test_the_drill_stages_and_catches_all_six_failures():
    found = cli_json("drill")
    assert [(each["parameter_hash_misses"], each["caught"]) for each in found["failures"]] == [
        (True, True)
    ] * 6
    assert found["failures"][0]["accuracy_accepts"] and found["failures"][3]["accuracy_accepts"]
    assert "in what the server answers users with" in found["failures"][5]["finding"]


@long
def test_reproduce_sets_our_figures_beside_the_papers_and_resumes(tmp_path):
    options = ["reproduce", "--data", "digits", "--epochs", "2", "--out", tmp_path]
    found = cli_json(*options)
    joint = [
        row["forget_drop"]
        for row in found["rows"]
        if (row["location"], row["calibration"]) == ("joint", "forget")
    ]
    assert len(joint) == 10 and found["table_2"][-1]["paper"]["δf"] == ".5190±.2077"
    assert float(found["table_2"][-1]["ours"]["δf"].split("±")[0]) == pytest.approx(sum(joint) / 10, abs=1e-4)
    log = (tmp_path / "site" / "server" / "store" / "log.jsonl").read_bytes()
    both = cli_json(*options, "--seeds", "2")
    assert all(len(finding["by_seed"]) == 2 and "±" in finding["figures"] for finding in both["findings"])
    assert both["rows"][: len(found["rows"])] == found["rows"]
    assert (tmp_path / "site" / "server" / "store" / "log.jsonl").read_bytes() == log
    assert "other data or settings" in cli_error(*options, "--seed", "1", code=2)


def test_findings_are_given_with_their_spread_over_seeds(site):
    rows = site.audit(
        "original", forget=[1, 2], locations=("edge", "server", "joint", "all"), estimator="pooled"
    ).rows
    rows += site.audit(
        "original", forget=[1, 2], locations=("all",), calibration=("retain",), estimator="pooled"
    ).rows
    harmless = [row.replacing(forget_drop=0.0) for row in rows]
    first = compare_with_paper(rows, harmless).findings[0]
    assert (first.holds, first.held, first.by_seed[1]["joint"]) == (False, 1, 0) and "±" in first.figures


@long
def test_the_erasure_demo_ends_in_a_receipt_that_its_own_advice_checks(tmp_path):
    advice = cli("demo", "--erase", "--out", tmp_path).stdout.partition("splitaudit check")[2].split()
    checked = cli_json("check", *advice, "--subject", "0042")
    assert checked["intact"] and checked["complete"]

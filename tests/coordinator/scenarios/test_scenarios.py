import pytest

from support import cli_error, cli_json, slow


@slow
def test_the_drill_stages_and_catches_all_six_failures():
    found = cli_json("drill")
    assert [(each["parameter_hash_misses"], each["caught"]) for each in found["failures"]] == [
        (True, True)
    ] * 6
    assert found["failures"][0]["accuracy_accepts"] and found["failures"][3]["accuracy_accepts"]
    assert "in what the server answers users with" in found["failures"][5]["finding"]


@slow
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

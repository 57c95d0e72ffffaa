import csv
import json

import pytest

from splitaudit import Setup
from splitaudit.reports.comparison import Benchmark, Run, rows_of, write_benchmark
from splitaudit.scenarios import noisy_camera
from splitaudit.scenarios.benchmark import benchmark
from support import VARIED, cli, cli_error, cli_json, long


def run(method, seed, ua, verdict):
    return Run(method=method, seed=seed, version="", ua=ua, ra=1, ta=0.9, mia=ua, seconds=2, verdict=verdict)


def test_the_gap_is_to_the_same_seeds_retrain_and_names_stay_text(tmp_path):
    odd = "=my_method&<b>"
    runs = [run("retrain", 0, 1, "not-state-induced"), run("retrain", 1, 0.8, "not-state-induced")]
    runs += [run(odd, 0, 0.6, "suppressed"), run(odd, 1, 1, "inconclusive")]
    retrain, other = rows = rows_of(["retrain", odd], runs)
    assert (retrain.gap, other.gap, other.ua) == pytest.approx((0, 0.15, 0.8))
    assert other.spreads["gap"] == pytest.approx(0.0707, abs=1e-4)
    write_benchmark(
        tmp_path,
        Benchmark(forget="cat", model="m", data="d", marks=False, seeds=2, rules=2, rows=rows, runs=runs),
    )
    assert r"=my\_method\&<b> & 80.0 $\pm$ 28.3 &" in (tmp_path / "benchmark.tex").read_text()
    assert "<b>" not in (tmp_path / "benchmark.html").read_text()
    page = (tmp_path / "benchmark.html").read_text()
    assert "The best method is =my_method&amp;&lt;b&gt;" in page and "<dt>suppressed</dt>" in page
    assert '<section class="open">' in page and '<section class="finding">' in page
    last = list(csv.DictReader((tmp_path / "benchmark.csv").read_text().splitlines()))[-1]
    assert (last["method"], last["verdicts"]) == (f"'{odd}", "1 suppressed, 1 inconclusive")


OPTIONS = ["benchmark", "--model", f"{VARIED}:Plain", "--cut", "first", "--data", "digits", "--epochs", 6]


@long
def test_it_resumes_after_an_interruption_and_takes_more_methods(tmp_path):
    def interrupt(label, share):
        progress = tmp_path / "progress.json"
        if progress.exists() and json.loads(progress.read_text())["runs"] and label.startswith("Training"):
            raise KeyboardInterrupt

    setup = Setup(model=f"{VARIED}:Plain", cut="first", data="digits")
    with pytest.raises(KeyboardInterrupt):
        benchmark(setup, "3", ["retrain", "finetune"], 2, tmp_path, {"epochs": 6}, interrupt)
    [first] = json.loads((tmp_path / "progress.json").read_text())["runs"]
    options = [*OPTIONS, "--forget", 3, "--seeds", 2, "--out", tmp_path]
    found = cli_json(*options)
    rows = {row["method"]: row for row in found["rows"]}
    assert list(rows) == ["retrain", "finetune", "salun", "scrub", "ssd"]
    assert found["runs"][0]["seconds"] == first["seconds"], "it was not run again"
    assert (rows["retrain"]["ua"], rows["retrain"]["gap"]) == (1, 0) and rows["retrain"]["ta"] > 0.8
    assert rows["retrain"]["verdicts"] == {"not-state-induced": 2}
    assert "not-state-induced" not in rows["finetune"]["verdicts"]
    assert "other" in cli_error(*options, "--epochs", 7, code=2)


@long
def test_a_random_share_after_a_mistyped_one(tmp_path):
    options = [*OPTIONS, "--seeds", 1, "--out", tmp_path]
    assert "below 100%" in cli_error(*options, "--forget", "150%", code=2)
    assert "no method 'sdd'" in cli_error(*options, "--forget", "10%", "--methods", "sdd", code=2)
    said = cli(*options, "--forget", "10%", "--methods", "finetune,retrain").stdout
    row, retrain = json.loads((tmp_path / "benchmark.json").read_text())["rows"]
    assert retrain["verdicts"] == {"not-state-induced": 1}
    assert "finetune" in said and row["ua"] < 0.2 and row["spreads"]["ua"] is None


@long
def test_with_marks_it_gives_what_each_method_leaves_of_them(tmp_path):
    setup, schedule = noisy_camera.setup_in(tmp_path), {"epochs": 5, "learning_rate": 3e-4}
    table = benchmark(
        setup, "50%", ["retrain", "ssd"], 1, tmp_path / "out", schedule, None, {"selection": 1e9}
    )
    retrain, unchanged = table.rows
    assert retrain.mark_left < retrain.mark_left_high < 0.6 and unchanged.mark_left > 0.9
    assert (retrain.gravest, table.best) == ("not-state-induced", "ssd")
    assert "mark left" in (tmp_path / "out" / "benchmark.html").read_text()

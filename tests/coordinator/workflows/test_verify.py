import csv

import pytest
import torch

import fakes
import splitaudit
from splitaudit.judging.verdicts import PASS
from splitaudit_common.config import DataConfig
from splitaudit_common.errors import InputError, IntegrityError
from splitaudit_edge.data.opening import open_source
from support import cli, cli_error, cli_json, exported, long, saved, slow


@pytest.fixture(scope="module")
def retrained(site):
    return site.unlearn("original", forget=1, seed=3, tag="retrained")


def verify(site, tensors, folder, **options):
    return site.verify(
        **{"before": "original", "forget": 1} | options, after=saved(tensors, folder / "after.pt")
    )


def test_a_phantom_is_rejected_with_its_side_its_repair_and_the_papers_report(site_file, phantom):
    found = cli_json(
        "verify", "--site", site_file, "--before", "live", "--after", "phantom", "--forget", "1", code=4
    )
    assert (found["verdict"], found["location"], found["state_confounded"]) == ("phantom", "server", True)
    assert (found["repair"], found["recovered"]["value"]) == ("old-buffers", 1)
    assert (
        found["report"]["delta_theta"]
        == found["report"]["delta_b_edge"]
        == 0
        < found["report"]["delta_b_server"]
    )
    assert found["claims"][0]["judgements"][0]["unexplained_buffer_changes"] == []


def test_an_honest_retrain_passes_and_is_told_on_what_that_rests(site_file, retrained):
    assert retrained.verdict == PASS and not retrained.active
    done = cli("verify", "--site", site_file, "--before", "original", "--after", "retrained", "--forget", "1")
    assert "Was the data left out? Yes. The signed logs show that it was never read." in done.stdout


@long
def test_many_fakes_give_one_table_and_none_passes(site, site_file, original, phantom, tmp_path):
    strong = fakes.amplified(original, phantom)
    affine, twin = (
        fakes.folded_into_affine(original, strong),
        exported(site, site.train(seed=9).version, tmp_path),
    )
    smaller = original | {
        key: original[key][torch.arange(10) != 1] for key in ("head.fc.weight", "head.fc.bias")
    }
    claims = {
        "noise": (fakes.with_noise(strong), "phantom"),
        "affine": (affine, "phantom"),
        "conv": (fakes.folded_into_conv(original, strong), "phantom"),
        "disguised": (fakes.disguised(affine), "phantom"),
        "bias": (fakes.muted(original, 1), "suppressed"),
        "disguised-row": (fakes.disguised(fakes.row_erased(original, 1)), "suppressed"),
        "brittle": (fakes.brittle(fakes.row_erased(original, 1)), "suppressed"),
        "smaller-head": (smaller, "suppressed"),
        "twin": (fakes.muted(twin, 1), "suppressed"),
        "identical": (original, "no-forgetting"),
        "wrecked": (
            original | {"head.fc.weight": torch.zeros(10, 128), "head.fc.bias": torch.eye(10)[0]},
            "collapsed",
        ),
    }
    files = [saved(tensors, tmp_path / name) for name, (tensors, _) in claims.items()]
    options = ["--site", site_file, "--before", "original", "--forget", "1", "--csv", tmp_path / "all.csv"]
    assert "disguised-row" in cli("verify", *options, "--after", *files, code=4).stdout
    rows = {row["claim"]: row for row in csv.DictReader((tmp_path / "all.csv").read_text().splitlines())}
    assert {name: row["verdict"] for name, row in rows.items()} == {
        name: v for name, (_, v) in claims.items()
    }
    assert rows["affine"]["location"] == rows["bias"]["location"] == "server"
    assert "aligned" in rows["disguised"]["repair"] and rows["twin"]["repair"].startswith("unmuted")


def test_a_real_deletion_of_one_class_does_not_cover_for_another(site, retrained, tmp_path):
    report = verify(site, exported(site, "retrained", tmp_path), tmp_path, forget="1,2")
    assert [each.verdict for each in report.claims[0].judgements] == ["unproven", "no-forgetting"]
    assert report.exit_code == 4


def test_without_a_before_state_a_phantom_is_caught_and_only_logs_pass(site, phantom, retrained):
    report = site.verify(after=["phantom", "retrained"], forget=1)
    assert [claim.verdict for claim in report.claims] == ["phantom", PASS]
    assert (report.repair, report.location, report.report) == ("recalibrated", "server", None)


def test_a_reference_is_compared_and_must_not_know_the_class(site, retrained):
    found = site.verify(
        before="original", after="retrained", reference="retrained", forget=1, rules=2
    ).gravest
    assert (
        found.reference.probe_after == found.reference.probe_reference
        and found.reference.probe_after.value > 0.8
    )
    assert (found.verdict, found.reference.disagreement) == (PASS, 0)
    with pytest.raises(InputError, match="not trained without it"):
        site.verify(before="original", after="retrained", reference="original", forget=1)


def test_a_class_that_the_model_never_knew_is_inconclusive(site, site_file, retrained):
    found = cli_json(
        "verify", "--site", site_file, "--before", "retrained", "--after", "original", "--forget", 1, code=5
    )
    assert (found["verdict"], found["claims"][0]["judgements"][0]["doubt"]) == ("inconclusive", "never-knew")


def test_a_model_that_only_guessed_the_class_cannot_pass(site, original, tmp_path):
    def always(label):
        head = {"head.fc.weight": torch.zeros(10, 128), "head.fc.bias": torch.eye(10)[label]}
        return saved(original | head, tmp_path / f"{label}.pt")

    assert site.verify(before=always(1), after=always(2), forget=1).gravest.doubt == "near-chance"


def test_nan_in_a_checkpoint_or_in_the_scores_is_an_error(site, original, tmp_path):
    with pytest.raises(InputError, match=r"head\.fc\.bias .* NaN"):
        verify(site, original | {"head.fc.bias": torch.full((10,), torch.nan)}, tmp_path)
    with pytest.raises(InputError, match="NaN or infinite scores"):
        verify(site, original | {"head.fc.weight": torch.full((10, 128), 3e38)}, tmp_path)


@pytest.mark.parametrize(
    ("forget", "message"),
    [
        ("", "empty"),
        (splitaudit.Records([]), "empty"),
        (splitaudit.Records([3, 99999]), "records: '99999'"),
        (range(10), "every class"),
    ],
)
def test_a_bad_forget_set_is_an_error(site, forget, message):
    with pytest.raises(InputError, match=message):
        site.verify(before="original", after="original", forget=forget)


def test_records_that_left_no_trace_give_a_test_with_no_power(site, site_file, tmp_path):
    held = open_source(DataConfig(source="digits"), tmp_path).train.rows[:100]
    (tmp_path / "ids.txt").write_text("\n".join(map(str, held)))
    options = ["--before", "original", "--after", "original", "--forget-records", tmp_path / "ids.txt"]
    found = cli_json("verify", "--site", site_file, *options, code=5)
    assert found["claims"][0]["judgements"][0]["doubt"] == "no-power"


@long
def test_an_edges_data_is_judged_by_membership(two_edges):
    edge = splitaudit.EdgeData("edge-2")
    kept = two_edges.verify(before="original", after="original", forget=edge)
    assert kept.verdict == "no-forgetting" and kept.gravest.after.low > 0.55 and kept.gravest.samples == 200
    copied = two_edges.verify(before="original", after="original", reference="original", forget=edge)
    assert copied.verdict == "no-forgetting", "a reference that saw the data must not hide it"
    honest = two_edges.unlearn("original", forget=edge, epochs=10, batch_size=50, seed=1).verification.gravest
    assert honest.after.low < 0.5 < honest.after.high and honest.verdict in (PASS, "inconclusive")
    assert all(each.retrained_without for each in honest.history)


@slow
@pytest.mark.parametrize("method", ["finetune", "gradient-ascent", "neggrad+", "random-labels"])
def test_each_method_lowers_the_class_and_leaves_no_phantom_by_default(site, method):
    # One class of digits is a single batch, so the methods need more steps than their defaults give.
    report = site.unlearn("original", forget=4, method=method, epochs=6, learning_rate=3e-3).verification
    assert report.report.delta_theta > 0 and report.report.forget_drop > 0.1 and report.report.sifg > 0
    assert all(step.explained for step in report.gravest.history)
    [recalibrated] = [t for t in report.gravest.trials if (t.repair, t.location) == ("recalibrated", "joint")]
    assert recalibrated.signal.value == pytest.approx(report.report.forget_accuracy, abs=0.02)


@long
def test_bn_decides_what_happens_to_the_buffers(site):
    slight = {"forget": 1, "method": "gradient-ascent", "learning_rate": 1e-7, "batch_size": 8, "epochs": 2}
    assert site.unlearn("original", bn="frozen", **slight).verification.report.case == "weights-only"
    assert site.unlearn("original", bn="update", **slight).verdict == "phantom"
    assert site.unlearn("original", **slight).verdict == "no-forgetting"


def test_a_second_deletion_cannot_bring_the_first_back(site, retrained):
    with pytest.raises(InputError, match="would read it again"):
        site.unlearn("retrained", forget=2)
    again = site.unlearn("retrained", forget=1, method="finetune", epochs=1)
    assert (again.verification.before, again.verdict) == (retrained.verification.before, PASS)


def test_a_users_own_method_runs(two_edges):
    report = two_edges.unlearn("original", forget=0, method="uniform").verification
    assert (
        report.gravest.history[0].steps[0].fact.question.method == "uniform" and report.report.delta_theta > 0
    )


def test_only_a_version_that_passed_is_activated_without_a_flag(site, site_file, retrained):
    weak = site.unlearn(
        "original", forget=1, method="gradient-ascent", learning_rate=1e-7, tag="weak", activate=True
    )
    assert not weak.active
    assert "--unverified" in cli_error("rollout", "weak", "--site", site_file, code=4)
    with pytest.raises(IntegrityError, match="not verified"):
        site.recalibrate("weak", seed=1, estimator="pooled", activate=True)
    try:
        assert site.rollout("retrained").version == retrained.version
        assert "--past-erasure" in cli_error("rollback", "--site", site_file, code=4)
        assert site.rollout("weak", unverified=True).version == weak.version
        assert "no-forgetting" in site.log().logs["server"][-1].note
    finally:
        site.rollout("original", past_erasure=True)

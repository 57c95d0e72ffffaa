import copy
import statistics

import pytest
import torch
from torch import nn

import splitaudit
from splitaudit_common.models.compact import compact_cnn
from support import cli, cli_json, digits, saved, slow

LAYERS = {"edge": ["block1.bn", "block2.bn"], "server": ["block3.bn"]}
LAYERS |= dict.fromkeys(("joint", "all"), LAYERS["edge"] + LAYERS["server"])


@torch.no_grad()
def in_one_process(model, layers, label, calibration, batch_size):
    (train, train_labels), (test, labels) = DATA
    changed = copy.deepcopy(model)
    for name in layers:
        changed.get_submodule(name).train()
    for batch in train[(train_labels == label) == (calibration == "forget")].split(batch_size):
        changed(batch)
    before, after = model(test).argmax(1), changed.eval()(test).argmax(1)
    old, new = model.state_dict(), changed.state_dict()
    accuracies = {
        "forget_accuracy": (after == labels)[labels == label].float().mean(),
        "retain_accuracy": (after == labels)[labels != label].float().mean(),
        "baseline_test_accuracy": (before == labels).float().mean(),
        "disagreement": (after != before).float().mean(),
    }
    return {key: float(value) for key, value in accuracies.items()}, {
        key: float((new[key] - old[key]).norm()) for key in old if "running" in key
    }


DATA = digits("train"), digits("test")


def test_the_split_audit_gives_the_rows_of_plain_pytorch(site_file, original):
    model = compact_cnn(10, 1).eval()
    model.load_state_dict(original, strict=True)
    options = "--forget 1,8 --locations edge,server,joint,all --calibration forget,retain --batch-size 16"
    report = cli_json("audit", "--site", site_file, *options.split())
    assert len(report["rows"]) == 16 and any(row["state_confounded"] for row in report["rows"])
    for row in report["rows"]:
        accuracies, drift = in_one_process(
            model, LAYERS[row["location"]], row["forget"], row["calibration"], 16
        )
        assert {key: row[key] for key in accuracies} == pytest.approx(accuracies, abs=0.002)
        for side in ("edge", "server"):
            expected = sum(value for key, value in drift.items() if key.rpartition(".")[0] in LAYERS[side])
            assert row[f"delta_b_{side}"] == pytest.approx(expected, rel=1e-3)
        assert row["server_layers"][0]["mean"] == pytest.approx(drift["block3.bn.running_mean"], rel=1e-3)
        assert (row["delta_theta"], row["case"]) == (0, "state-only")
    drops = [
        row["sifg"] for row in report["rows"] if (row["location"], row["calibration"]) == ("edge", "forget")
    ]
    assert report["summary"][0]["measures"]["sifg"] == pytest.approx(
        {"mean": statistics.mean(drops), "sd": statistics.stdev(drops)}
    )


def test_the_live_version_is_the_same_before_during_and_after(site, site_file):
    before, during = site.attest(), []
    with splitaudit.Site(site_file, progress=lambda *_: during.append(site.attest())) as watched:
        watched.audit(forget=[2, 3], estimator="pooled")
    assert before.coherent and len(during) > 3
    assert all(each == before for each in [*during, site.attest()])


def test_a_wrapped_checkpoint_gives_the_same_rows_and_a_table(site, site_file, original, tmp_path):
    wrapped = saved(
        {"state_dict": {f"module.{key}": value for key, value in original.items()}}, tmp_path / "w.pt"
    )
    assert site.audit(wrapped, forget=4).rows == site.audit("original", forget=4).rows
    done = cli("audit", "--site", site_file, "--forget", "4", "--estimator", "pooled")
    assert "SIFG" in done.stdout and done.stdout.splitlines()[-1].startswith("With no weight changed")


def test_an_untrained_model_is_said_to_be_near_chance(site):
    assert any("near chance" in warning for warning in site.audit("initial", forget=0).warnings)


@slow
def test_a_module_and_data_from_a_script_are_audited_and_left_alone():
    class Local(nn.Sequential):
        """Cannot be imported, like a class in a notebook."""

    model = Local(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, 10), nn.BatchNorm1d(10))
    before = copy.deepcopy(model.state_dict())
    train = torch.utils.data.TensorDataset(*DATA[0])
    with splitaudit.testbed_for(model, (train, torch.utils.data.Subset(train, range(100)))) as site:
        report = site.audit(forget=3, locations=["edge"])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    drift = in_one_process(model.eval(), ["1"], 3, "forget", 128)[1]
    assert report.rows[0].delta_b_edge == pytest.approx(sum(drift.values()), rel=1e-3)
    assert any("100 of 100 test samples are also training samples" in warning for warning in report.warnings)


def test_where_ema_hardly_moves_the_audit_leads_with_pooled(site, tmp_path):
    report = site.audit("original", forget=1, out=tmp_path)
    assert not any(row.state_confounded for row in report.rows) and report.worst in report.pooled_rows
    assert report.pooled_rows == site.audit("original", forget=1, estimator="pooled").rows
    assert "recalibrations by pooled faked a deletion" in report.conclusion
    page = (tmp_path / "report.html").read_text()
    assert "This model can fake a deletion." in page and "Model: compact-cnn · Data: digits" in page

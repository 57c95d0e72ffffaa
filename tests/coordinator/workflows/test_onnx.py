"""ONNX exports, ONNX files from elsewhere and edges with no torch, through real processes."""

import copy
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import splitaudit
from onnx_files import written
from photos import FAST, Cameras, base_file, path_of
from rig import png
from splitaudit.provision.identity.membership import add_edge
from splitaudit.provision.inventory import free_addresses
from splitaudit.versions import onnx_export
from splitaudit_common.models.compact import compact_cnn
from splitaudit_common.models.onnx_files.reading import read_module
from support import cli, cli_error, cli_json, digits, long, slow

HELD = {"gate": range(24), "yard": range(24, 48)}


def model_of(tensors):
    (model := compact_cnn(10, 1)).load_state_dict(tensors)
    return model.eval()


def test_an_export_has_the_models_scores_and_is_known_until_its_graph_changes(site, original, tmp_path):
    version = site.export(file := tmp_path / "till.onnx", "original")
    inputs, session = digits("test")[0], onnxruntime.InferenceSession(file)
    with torch.no_grad():
        assert np.allclose(
            session.run(None, {"input": inputs.numpy()})[0], model_of(original)(inputs), atol=1e-4
        )
    labels = session.get_modelmeta().custom_metadata_map
    assert labels["splitaudit.version"] == version and json.loads(labels["classes"]) == [*"0123456789"]
    assert (
        json.loads(labels["preprocessing"])["shape"] == [1, 8, 8] and b"/splitaudit" not in file.read_bytes()
    )

    stripped, edited, relabelled, later = (onnx.load(file) for _ in range(4))
    onnx.helper.set_model_props(relabelled, labels | {"classes": json.dumps([*"9876543210"])})
    later.opset_import[0].version += 2
    onnx.save(relabelled, tmp_path / "relabelled.onnx")
    onnx.save(later, tmp_path / "later.onnx")
    onnx.save(onnx.load(file), tmp_path / "apart.onnx", save_as_external_data=True, location="weights")
    del stripped.metadata_props[:]
    edited.graph.initializer[0].raw_data = bytes(len(edited.graph.initializer[0].raw_data))
    onnx.save(stripped, tmp_path / "stripped.onnx")
    onnx.save(edited, tmp_path / "edited.onnx")
    torch.save({"model": original}, tmp_path / "saved-again.pt")
    written(model_of(original), inputs, tmp_path / "foreign.onnx")
    found = {file.name: site.identify(file) for file in tmp_path.glob("*.*")}
    assert {name: (each.version, each.by, each.exit_code) for name, each in found.items()} == {
        "till.onnx": (version, "export", 0),
        "stripped.onnx": (version, "export", 0),
        "apart.onnx": (version, "export", 0),
        "edited.onnx": (version, "label", 5),
        "relabelled.onnx": (version, "label", 5),
        "later.onnx": (version, "label", 5),
        "saved-again.pt": (version, "weights", 0),
        "foreign.onnx": (None, None, 5),
    }


def test_an_export_in_int8_is_smaller_and_as_accurate(site, site_file, tmp_path):
    said = cli_json(
        "export", file := tmp_path / "small.onnx", "--int8", "--version", "original", "--site", site_file
    )
    (inputs, labels), session = digits("test"), onnxruntime.InferenceSession(file)
    right = (session.run(None, {"input": inputs.numpy()})[0].argmax(1) == labels.numpy()).sum()
    assert said["calibrated"]["samples"] == 512 and abs(right - said["int8"]["right"][1]) <= 1
    assert right >= said["int8"]["right"][0] - 3 > 0.9 * len(labels)
    assert file.stat().st_size < 0.4 * sum(4 * weight.numel() for weight in compact_cnn(10, 1).parameters())
    onnx.checker.check_model(file)
    assert (read_module(file)(inputs).argmax(1) == labels).sum() >= right - 2
    listed = len(site.exports().exports)
    for name, message in (("small.pt", "ends in .onnx"), ("small.onnx/a.onnx", "cannot write")):
        with pytest.raises(splitaudit.InputError, match=message):
            site.export(tmp_path / name, int8=True)
    assert len(site.exports().exports) == listed


@slow
def test_a_receipt_names_an_int8_export_of_a_version_that_never_read_the_data(tmp_path, in_process):
    cameras = Cameras(tmp_path, {"gate": range(24)}, checkpoint=base_file(tmp_path / "base.pt"))
    site = in_process(cameras.folder).site
    site.train(solve=True, base=tmp_path / "base.pt", activate=True)
    # This photo is so harsh that it widens the ranges.
    (tmp_path / "gate" / path_of(30)).write_bytes(png(np.uint8(np.indices((8, 8)).sum(0) % 2 * 255)))
    site.export(floats := tmp_path / "floats.onnx")
    site.export(early := tmp_path / "early.onnx", int8=True)
    erased = site.erase("one", splitaudit.Records([path_of(30)]), delete_originals=True)
    assert erased.version == erased.before and not erased.complete
    assert [remnant.where for remnant in erased.remains["one"]] == [("early.onnx",)]
    site.export(late := tmp_path / "late.onnx", int8=True)
    assert [site.identify(file).erased for file in (floats, early, late)] == [(), ("one",), ()]
    assert not site.erase("one").complete
    site.exports(destroyed=["early.onnx"])
    assert site.erase("one").complete and site.identify(early).exit_code == 5
    site.erasure.open("two", splitaudit.Records([path_of(3)]))
    assert (site.identify(floats).asked, site.identify(floats).exit_code) == (("two",), 0)
    site.erase("two")
    assert site.identify(floats).retired and site.identify(floats).erased == ("two",)


@pytest.fixture
def solved(tmp_path, in_process):
    cameras = Cameras(tmp_path, {"gate": range(24)}, subject_pattern=r"customer(\d+)_")
    cameras.save("gate", 30, name="customer7_a")
    site = in_process(cameras.folder).site
    site.train(solve=True, base=base_file(tmp_path / "base.pt"), activate=True)
    return cameras, site


@slow
def test_a_later_receipt_names_an_int8_export_that_read_a_misfiled_record(solved, tmp_path):
    cameras, site = solved
    assert site.erase("one", splitaudit.Subject("7"), delete_originals=True).complete
    cameras.save("gate", 31, name="customer99_b")
    site.export(file := tmp_path / "small.onnx", int8=True)
    assert site.erase("one").complete
    (tmp_path / "gate" / path_of(31, "customer99_b")).rename(tmp_path / "gate" / path_of(31, "customer7_b"))
    erased = site.erase("one", delete_originals=True)
    assert [remnant.where for remnant in erased.remains["one"]] == [("small.onnx",)]
    assert site.identify(file).erased == ("one",)


@slow
def test_an_export_of_a_retired_version_is_named_once_a_record_of_it_turns_out_to_be_erased(solved, tmp_path):
    cameras, site = solved
    assert site.erase("one", splitaudit.Subject("7"), delete_originals=True).complete
    cameras.save("gate", 31, name="customer99_b")
    site.train(solve=True, activate=True)
    site.export(file := tmp_path / "floats.onnx")
    site.erase("two", splitaudit.Records([path_of(3)]), delete_originals=True)
    (tmp_path / "gate" / path_of(31, "customer99_b")).rename(tmp_path / "gate" / path_of(31, "customer7_b"))
    assert site.identify(file).erased == ("one", "two")
    site.erase("again", splitaudit.Subject("7"), delete_originals=True)
    assert [remnant.where for remnant in site.erase("one").remains["one"]] == [("floats.onnx",)]


@slow
def test_an_int8_export_is_named_once_a_record_moves_into_an_erased_class(solved, tmp_path):
    cameras, site = solved
    cameras.save("gate", 33, 36, 39)
    assert site.erase("one", "c2", delete_originals=True, max_accuracy_drop=1).complete
    site.export(early := tmp_path / "early.onnx", int8=True)
    cameras.save("gate", 42)
    assert site.identify(early).exit_code == 0
    (tmp_path / "gate" / path_of(33)).rename(tmp_path / "gate" / path_of(2, "moved"))
    assert site.identify(early).erased == ("one",)
    assert ("early.onnx",) in [
        remnant.where for remnant in site.erase("one", delete_originals=True).remains["one"]
    ]


@long
@pytest.mark.parametrize(("record", "int8", "cause"), [(3, False, "retired"), (31, True, "data was erased")])
def test_an_export_that_an_erasure_overtakes_is_refused(solved, tmp_path, monkeypatch, record, int8, cause):
    (cameras, site), onnx_file = solved, onnx_export.onnx_file
    cameras.save("gate", 31)  # No version has read this one.

    def overtaken(*arguments):
        made = onnx_file(*arguments)
        with splitaudit.Site(cameras.folder) as other:
            other.erase("one", splitaudit.Records([path_of(record)]), delete_originals=True)
        return made

    monkeypatch.setattr(onnx_export, "onnx_file", overtaken)
    with pytest.raises(splitaudit.SplitAuditError, match=cause):
        site.export(tmp_path / "late.onnx", int8=int8)
    assert not (tmp_path / "late.onnx").exists() and not site.exports().exports


@pytest.mark.parametrize(
    "forms",
    [
        pytest.param(("float", "qdq"), marks=slow),
        *(
            pytest.param((form, form), marks=long)
            for form in ("float", "per-channel", "operators", "dynamic")
        ),
    ],
    ids="-".join,
)
def test_verify_finds_a_folded_phantom_and_a_muted_output(original, phantom, forms, tmp_path):
    inputs, muted = digits("train")[0], copy.deepcopy(original)
    muted["head.fc.bias"][1] -= 20
    before = written(model_of(original), inputs, tmp_path / "before.onnx", forms[0])
    claims = {"phantom": phantom, "muted": muted, "same": original}
    files = [
        written(model_of(claim), inputs, tmp_path / f"{name}.onnx", forms[1])
        for name, claim in claims.items()
    ]
    options = ("--data", "digits", "--forget", 1, "--out", tmp_path / "evidence")
    report = cli_json("verify", "--before", before, "--after", *files, *options, code=4)
    assert [claim["verdict"] for claim in report["claims"]] == ["phantom", "suppressed", "no-forgetting"]
    assert any("could not apply: recalibrating" in warning for warning in report["warnings"])
    assert splitaudit.check(tmp_path / "evidence" / "record.json", tmp_path / "evidence" / "ca.pem").intact


def test_a_site_does_not_take_an_onnx_file_for_a_checkpoint(site, original, tmp_path):
    file = written(model_of(original), digits("test")[0], tmp_path / "after.onnx")
    with pytest.raises(splitaudit.InputError, match="give only ONNX files"):
        site.verify(before="original", after=file, forget=1)


@pytest.fixture
def mixed(tmp_path, in_process):
    """`gate` has torch, and `yard` has not."""
    cameras = Cameras(tmp_path, HELD, runtimes={"yard": "onnx"})
    return cameras, in_process(cameras.folder)


def test_a_mixed_site_trains_only_where_it_can_and_audits_alike_on_both(mixed):
    cameras, nodes = mixed
    assert not (cameras.folder / "yard" / "model").exists()
    with pytest.raises(splitaudit.InputError, match=r"which yard cannot take on ONNX Runtime.*--skip-away"):
        nodes.site.train(**FAST)
    trained = nodes.site.train(**FAST, skip_away=True, activate=True)
    assert list(nodes.site.versions().versions[trained.version].recipe.rosters) == ["gate"]

    shutil.rmtree(cameras.root / "yard" / "train")
    shutil.copytree(cameras.root / "gate" / "train", cameras.root / "yard" / "train")
    rows = nodes.site.audit(batch_size=4).rows
    for ours, theirs in zip(rows[:9], rows[9:], strict=True):
        assert (theirs.forget_accuracy, theirs.retain_accuracy) == (
            ours.forget_accuracy,
            ours.retain_accuracy,
        )
        assert theirs.delta_b_edge == pytest.approx(ours.delta_b_edge, rel=1e-3)
        assert theirs.delta_b_server == pytest.approx(ours.delta_b_server, rel=1e-3)

    next(array for key, array in nodes.nodes["yard"].live.tensors.items() if "running_var" in key)[0] += 1e-4
    assert nodes.site.attest().drifted() == {"yard"}
    drifted = nodes.site.snapshot().version
    assert drifted != trained.version and nodes.site.rollout().coherent
    report = nodes.site.verify(
        before="live", after=drifted, forget=splitaudit.Records([f"yard:{path_of(4)}"])
    )
    assert report.exit_code in (4, 5) and any("does not align" in warning for warning in report.warnings)


@slow
def test_an_edge_that_cannot_import_torch_joins_learns_a_class_and_erases_exactly(tmp_path):
    (blocked := tmp_path / "blocked").mkdir()
    (blocked / "sitecustomize.py").write_text(
        "import sys; sys.modules.update(torch=None, scipy=None, onnx=None)"
    )
    program, environment = [sys.executable, "-m", "splitaudit"], os.environ | {"PYTHONPATH": str(blocked)}
    with Cameras(tmp_path, {"gate": HELD["gate"]}, runtime="onnx") as rig:
        rig.save("yard", *HELD["yard"])
        rig.save("yard", *range(900, 930), split="test")
        cli("identity", "request", "yard", "--folder", folder := rig.folder / "yard")
        where = {"address": free_addresses(1)[0], "data": str(tmp_path / "yard")}
        add_edge(rig.folder, "yard", folder / "request.pem", runtime="onnx", **where)
        edge = subprocess.Popen([*program, "edge", "--config", folder / "node.toml"], env=environment)
        try:
            rig.run("status", "--wait", 60, code=4)
            rig.reopen()
            rig.site.rollout()
            assert "which gate, yard cannot take" in cli_error("train", "--site", rig.folder, code=2)
            shutil.copytree(tmp_path / "yard" / "train" / "c0", tmp_path / "yard" / "train" / "new")
            rig.site.train(solve=True, base=base_file(tmp_path / "base.pt"), activate=True)
            erased = rig.site.erase("one", splitaudit.Records([f"yard:{path_of(25)}"]), delete_originals=True)
            assert erased.exact and erased.complete and not rig.holding(25)
            assert rig.checked(erased.receipts["one"]).erasure.complete
            assert rig.site.train(solve=True).version == erased.version != erased.before
            rig.site.recalibrate(edge="yard", location="edge")
            rig.site.export(tmp_path / "yard.onnx", edge="yard")
            assert onnxruntime.InferenceSession(tmp_path / "yard.onnx").get_outputs()[0].shape == ["batch", 4]
            doctor = [*program, "doctor", "--config", folder / "node.toml"]
            assert b"ran its example" in subprocess.run(doctor, env=environment, capture_output=True).stdout
        finally:
            edge.kill()
            edge.wait()

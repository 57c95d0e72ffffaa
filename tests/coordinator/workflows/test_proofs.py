"""Under rules 3 only logs or marks give a pass. The nodes run inside this process."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fakes
import splitaudit
from forging import Forger
from in_process import ANY_FALL, TRAINING, small_site
from photos import CODE, base_file, path_of, pixels, retouched
from rig import png
from splitaudit import EdgeData, InputError, IntegrityError, Records, Requested
from splitaudit.judging.verdicts import PASS
from splitaudit.scenarios import noisy_camera
from splitaudit_edge.marks import MarkKey
from support import cli, cli_error, cli_json, exported, long, saved, slow

HELD = {"gate": range(30), "yard": range(100, 130)}
QUICK = {"epochs": 1, "batch_size": 64}
SCHEDULE = {"epochs": 5, "learning_rate": 3e-4}
ERASED = Records(range(500))
KEY = MarkKey(format=1, secret="1" * 64)  # With a random key, an honest model would be "faint" now and then.


@pytest.fixture
def photos(tmp_path, in_process):
    cameras, nodes, _ = small_site(tmp_path, in_process, HELD, with_person=False)
    nodes.site.tag("live", "original")
    return cameras, nodes.site


def lineage(site, after, forget):
    report = site.verify(before="original", after=after, forget=forget)
    assert (report.exit_code == 0) == (report.data_left_out == "never-read")
    return report.gravest.proof.lineage


def test_a_plain_training_from_before_the_data_came_passes_and_a_later_one_does_not(photos):
    cameras, site = photos
    cameras.save("gate", 40)
    later, record = site.train(**QUICK).version, Records([path_of(40)])
    assert [lineage(site, version, record) for version in ("original", later)] == ["never-read", "read"]


@pytest.mark.parametrize(
    "forget", ["c1", Records([path_of(3)]), EdgeData("yard")], ids=["class", "record", "edge"]
)
def test_a_logged_retrain_passes_and_its_weights_alone_do_not(photos, tmp_path, forget):
    _, site = photos
    made = site.unlearn(forget=forget, out=tmp_path / "out", **QUICK)
    assert (made.verdict, made.basis, made.rules) == (PASS, "logged", 3)
    assert splitaudit.check(tmp_path / "out/record.json", tmp_path / "out/ca.pem").verdict == PASS
    nudged = fakes.with_noise(exported(site, made.version, tmp_path), 1e-4)
    assert lineage(site, saved(nudged, tmp_path / "bare"), forget) == "unknown"


@slow
def test_a_retrain_that_read_the_record_under_another_name_or_form_does_not_pass(photos, tmp_path):
    _, site = photos
    record, gate = Records([f"gate:{path_of(3)}"]), tmp_path / "gate"
    retrain = site.unlearn(forget=record, **QUICK).version
    (gate / path_of(6)).replace(gate / path_of(3))
    assert lineage(site, retrain, record) == "read"
    (gate / path_of(3)).write_bytes(png(retouched(6)))
    assert lineage(site, retrain, record) == "unknown"


@slow
def test_a_copy_on_another_edge_is_left_out_too_or_else_bars_the_pass(photos, tmp_path):
    cameras, site = photos
    cameras.save("yard", 40)
    has_the_copy = site.train(**QUICK).version
    cameras.save("gate", 40)
    record = Records([f"gate:{path_of(40)}"])
    assert lineage(site, has_the_copy, record) == "read"
    assert site.unlearn(has_the_copy, forget=record, **QUICK).verdict == PASS


def test_a_class_that_was_read_under_other_labels_does_not_pass(photos, tmp_path):
    _, site = photos
    for file in list(tmp_path.glob("*/train/c1/*")):
        file.rename(file.parent.with_name("c2") / file.name)
    assert lineage(site, site.train(**QUICK).version, "c1") == "read"


def test_a_retrain_leaves_out_a_sample_whose_label_was_corrected(photos, tmp_path):
    _, site = photos
    (tmp_path / "gate" / path_of(4)).rename(tmp_path / "gate/train/c2/4.png")
    retrain = site.unlearn(forget="c1", **QUICK)
    assert retrain.verdict == PASS
    (tmp_path / "yard" / path_of(101)).rename(tmp_path / "gate/train/c1/101.png")
    assert lineage(site, retrain.version, "c1") == "unknown"


@long
def test_an_edges_data_counts_on_other_edges_and_after_an_earlier_erasure(photos):
    cameras, site = photos
    cameras.save("gate", 100)
    site.erase("old", EdgeData("yard"), **ANY_FALL)
    cameras.save("yard", 200, 201, 202)
    cameras.save("gate", 200)
    site.train(tag="original", **TRAINING)
    assert lineage(site, "live", EdgeData("yard")) == "read"
    assert site.unlearn(forget=EdgeData("yard"), **QUICK).verdict == PASS
    assert [entry.fact.answer.samples for entry in site.log().logs["gate"] if entry.parent][-1] == 30


def test_the_half_of_an_edge_that_no_longer_has_the_record_counts_too(photos, tmp_path):
    cameras, site = photos
    cameras.save("yard", 40)
    adapted = site.recalibrate(edge="yard", location="edge", activate=False).version
    (tmp_path / "yard" / path_of(40)).rename(tmp_path / "gate" / path_of(40))
    assert lineage(site, adapted, Records([path_of(40)])) == "read"


@slow
def test_what_an_absent_edge_once_said_of_a_list_of_ids_is_not_used_again(photos, tmp_path):
    _, site = photos
    record = Records([f"gate:{path_of(3)}"])
    retrain = site.unlearn(forget=record, **QUICK).version
    (tmp_path / "yard" / path_of(102)).replace(tmp_path / "gate" / path_of(3))
    assert site.verify(before="original", after=retrain, forget=record, edges=["gate"]).exit_code


@slow
def test_a_request_does_not_close_on_a_retrain_that_read_what_has_since_joined_its_class(photos, tmp_path):
    _, site = photos
    site.erasure.open("one", "c1")
    retrain = site.unlearn(forget=Requested("one"), activate=True, unverified=True, **QUICK).version
    site.retire(others=True)
    (tmp_path / "gate" / path_of(5)).rename(tmp_path / "gate/train/c1/5.png")
    with pytest.raises(IntegrityError, match="read samples that are now the request's"):
        site.erasure.purge("one")
    done = site.erasure.run(**ANY_FALL)
    assert done.closed == ("one",) and done.version != retrain


def test_a_retrain_that_went_wrong_passes_but_does_not_go_live(site):
    made = site.unlearn("original", forget=4, epochs=1, learning_rate=1e-7, activate=True)
    assert (made.verdict, made.verification.fault, made.active) == (PASS, "collapsed", False)


@pytest.fixture
def marked(tmp_path, in_process):
    nodes = in_process(splitaudit.init(tmp_path / "site", noisy_camera.setup_in(tmp_path)).site.parent)
    nodes.site.train(tag="original", activate=True, **SCHEDULE)
    return nodes


@slow
def test_marks_catch_fine_tuning_and_check_recomputes_them_from_sums(marked, tmp_path):
    site = marked.site
    tuned = site.unlearn(forget=ERASED, method="finetune", epochs=1, learning_rate=1e-4, out=tmp_path / "out")
    marks = tuned.verification.gravest.proof.marks
    assert (marks.outcome, marks.samples, tuned.verification.exit_code) == ("remains", 500, 4)
    assert marks.left.low < marks.left.value < marks.left.high and marks.left.value > 0.5
    secret = (site.fleet.folder / "edge-1/store/marks.key").read_text().split('"')[-2].encode()
    holders = [file.name for file in tmp_path.rglob("*") if file.is_file() and secret in file.read_bytes()]
    assert holders == ["marks.key"]
    forger = Forger(site.fleet.folder, tmp_path / "out")
    forger.predicate["report"]["claims"][0]["judgements"][0]["proof"]["marks"]["after"] = 0.5
    assert "marks.after is 0.5" in forger.problem()


@long
def test_an_erasure_is_exact_with_marks_and_deletes_nothing_while_a_server_keeps_its_old_half(marked):
    site, server = marked.site, marked.nodes["server"]
    retrain = site.unlearn(forget=ERASED, **SCHEDULE).version
    old, load = server.live, server._load

    def load_but_answer_with_the_old(versions):
        for served in (loaded := load(versions)).values():
            served.run = served.run if served is old else old.run
        return loaded

    server._load = load_but_answer_with_the_old
    with pytest.raises(
        IntegrityError, match="server still answers with a model that was trained on the data"
    ):
        site.erase("one", ERASED, **ANY_FALL)
    assert not any(known.retired for known in site.versions().versions.values()) and site.attest().coherent
    assert site.verify(after="live", forget=Requested("one")).verdict == "mark-remains"

    marked.start("server")
    done = marked.site.erase("one", **ANY_FALL)
    assert done.version == retrain and done.marks["one"].samples == 500 and "one" in done.closed


@long
def test_marks_that_came_after_the_data_was_first_read_give_no_pass(tmp_path, in_process):
    setup = noisy_camera.setup_in(tmp_path).replacing(marks=False)
    nodes = in_process(splitaudit.init(tmp_path / "site", setup).site.parent)
    unmarked = nodes.site.train(epochs=1, learning_rate=1e-6).version
    settings = nodes.folder / "edge-1/node.toml"
    settings.write_text(f'marks = "store/marks.key"\n{settings.read_text()}')
    (nodes.folder / "edge-1/store/marks.key").write_bytes(KEY.to_json())
    nodes.start("edge-1")
    nodes.site.train(tag="original", activate=True, **SCHEDULE)
    report = nodes.site.verify(before="original", after=unmarked, forget=ERASED)
    assert report.gravest.proof.marks.outcome == "read-unmarked" and report.exit_code
    assert nodes.site.replay(unmarked).outcome == "inconclusive"

    retrain = nodes.site.unlearn(forget=ERASED, **SCHEDULE).verification
    assert retrain.fault in (None, "collapsed") and retrain.gravest.proof.marks.outcome == "gone"
    recalibrated = nodes.site.recalibrate(retrain.claims[0].version, activate=False).version
    report = nodes.site.verify(before="original", after=recalibrated, forget=ERASED)
    assert report.gravest.proof.marks.outcome == "read-unmarked"


def fit(inputs, labels):
    torch.manual_seed(0)
    model, inputs = noisy_camera.net(), torch.from_numpy(inputs).permute(0, 3, 1, 2) / 255
    optimiser = torch.optim.Adam(model.parameters(), 3e-4)
    for _ in range(6):
        for rows in torch.randperm(len(labels)).split(64):
            optimiser.zero_grad()
            F.cross_entropy(model(inputs[rows]), torch.from_numpy(labels)[rows]).backward()
            optimiser.step()
    return model.state_dict()


@long
def test_data_that_is_marked_here_and_trained_on_elsewhere(tmp_path):
    setup, key, copy = noisy_camera.setup_in(tmp_path), tmp_path / "key", tmp_path / "marked.npz"
    key.write_bytes(KEY.to_json())
    assert "name it marked.npz" in cli_error(
        "mark", "--data", setup.data, "--marks", key, "--out", "marked", code=2
    )
    assert "overwritten" in cli_error(
        "mark", "--data", setup.data, "--marks", key, "--out", setup.data, code=2
    )
    assert (
        "Marked 700 training samples"
        in cli("mark", "--data", setup.data, "--marks", key, "--out", copy).stdout
    )
    plain, data = np.load(setup.data), np.load(copy)
    assert np.array_equal(plain["x_test"], data["x_test"])
    assert np.abs(data["x_train"].astype(int) - plain["x_train"]).max() == 8

    inputs, labels = data["x_train"], data["y_train"]
    shifted = np.where(np.arange(700) < 500, (labels + 1) % 10, labels)
    models = {
        "before": (inputs, labels),
        "retrain": (inputs[500:], labels[500:]),
        "relabelled": (inputs, shifted),
    }
    before, *after = (saved(fit(*given), tmp_path / name) for name, given in models.items())
    np.savetxt(ids := tmp_path / "ids.txt", range(500), "%d")
    options = [
        "--model",
        setup.model,
        "--cut",
        "0",
        "--data",
        setup.data,
        "--forget-records",
        ids,
        "--before",
        before,
    ]
    found = cli_json("verify", *options, "--after", *after, "--marks", key, "--out", tmp_path / "out", code=4)
    retrain, relabelled = (claim["judgements"][0]["proof"]["marks"] for claim in found["claims"])
    assert (retrain["outcome"], relabelled["outcome"]) == ("gone", "remains")
    assert "no file" in cli_error("verify", *options, "--after", after[0], "--marks", "other", code=2)


@slow
def test_a_checkpoint_with_no_fault_is_unproven_and_a_gate_on_tests_closes_nothing(site, tmp_path):
    retrain = site.unlearn("original", forget=6, seed=3).version
    bare = saved(fakes.with_noise(exported(site, retrain, tmp_path), 1e-4), tmp_path / "bare")
    claim = ["verify", "--site", site.fleet.folder, "--before", "original", "--after", bare, "--forget", 6]
    said = cli(*claim, code=5).stdout
    assert "Was the data left out? Nothing shows" in said and "Did a test find a fault? No." in said
    assert "splitaudit unlearn --method retrain" in said
    gated = cli_json(*claim, "--pass-on", "tested")
    assert (gated["verdict"], gated["basis"], gated["data_left_out"]) == ("unproven", "tested", "unknown")
    few = site.verify(before="original", after="original", forget=Records([3]), pass_on="tested")
    assert few.exit_code == 5 and "in place of" not in few.next_step


@long
def test_ssd_does_not_depend_on_the_order_of_the_rows_and_takes_its_constants(tmp_path, in_process):
    def site_with(name, numbers):
        inputs, labels = np.stack([pixels(number) for number in numbers]), np.array(numbers) % 3
        np.savez(
            data := tmp_path / f"{name}.npz",
            x_train=inputs,
            y_train=labels,
            x_test=inputs[:9],
            y_test=labels[:9],
        )
        setup = splitaudit.Setup(
            model=f"{CODE}:net", cut="b", data=data, checkpoint=base_file(tmp_path / "w.pt")
        )
        return in_process(splitaudit.init(tmp_path / name, setup).site.parent).site

    def dampened(site, **constants):
        return site.unlearn(
            forget=1, method="ssd", batch_size=8, constants={"selection": 1.5} | constants
        ).version

    one, other = site_with("one", [*range(60)]), site_with("other", [*range(60)][::-1])
    assert dampened(one) == dampened(other) != dampened(other, dampening=0.1)
    with pytest.raises(InputError, match=r"ssd has no constant 'alpha'\. It has selection, dampening"):
        dampened(one, alpha=1)

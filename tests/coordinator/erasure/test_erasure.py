"""Erasure requests on three edges, from opening to the receipt."""

import base64
import json
import shutil

import numpy as np
import pytest

import splitaudit
from rig import Rig, png
from splitaudit import EdgeData, InputError, IntegrityError, NodeError, Records, Requested
from splitaudit.provision.identity.membership import revoke
from splitaudit.reports.checking import check_content
from splitaudit.reports.record import PAYLOAD_TYPE
from splitaudit_common.evidence.requests import Wiping
from splitaudit_common.identity.signing import sign
from support import digits, long, slow


def left(status):
    return list(dict.fromkeys(each.step for each in status.left))


def samples_read(site, **how):
    site.train(epochs=1, skip_away=True, **how)
    passes = [
        e.fact for e in site.log(["server"]).logs["server"] if e.fact and e.fact.question.kind == "epoch"
    ]
    return {each.question.edge: each.answer.samples for each in passes}


def caches(rig):
    return b"".join(path.read_bytes() for path in rig.folder.glob("*/store/cache/*/*.bin"))


def signed_again(site, edit):
    """What `check` says of the receipt, once a dishonest coordinator has edited and signed it."""
    envelope = json.loads((site.fleet.folder / "erasures" / "r1" / "receipt.json").read_text())
    edit((statement := json.loads(base64.b64decode(envelope["payload"])))["predicate"])
    forged = sign(site.fleet.keyring, PAYLOAD_TYPE, json.dumps(statement).encode())
    return check_content(forged.envelope.to_json(), site.fleet.keyring.ca).problem


@long
def test_a_class_is_erased_although_no_two_steps_see_the_same_edges(rig, tmp_path):
    inputs, labels = digits("train")
    ones = [(image * 255).round().byte().numpy().tobytes() for image in inputs[labels == 1]]
    rig.site.export(tmp_path / "old.pt")
    rig.kill("edge-3")
    status = rig.site.erasure.open("r1", 1)
    assert left(status) == ["unlearn", "verify", "rollout", "away", "retire", "purge"]
    with pytest.raises(InputError, match="called r1, which is open and for other data"):
        rig.site.erasure.open("r1", 2)
    made = rig.site.unlearn(forget=Requested("r1"), skip_away=True, activate=True, out=tmp_path / "out")
    report = made.verification
    assert (report.verdict, report.exit_code, made.active) == ("inconclusive", 3, True)
    assert report.by_edge == {"edge-1": "not-state-induced", "edge-2": "not-state-induced", "edge-3": "away"}
    assert splitaudit.check(tmp_path / "out" / "record.json", rig.folder / "ca.pem").verdict == "inconclusive"
    with pytest.raises(InputError, match="request r1 needs it"):
        rig.site.retire(others=True)
    with pytest.raises(IntegrityError, match="past erasure request r1"):
        rig.site.rollback()

    rig.start("edge-3")
    rig.kill("edge-1")
    rig.site.catch_up()
    with pytest.raises(InputError, match="exclusion list"):
        rig.site.recalibrate(edge="edge-3", calibration="forget", forget=1)
    rig.site.verify(after="live", forget=Requested("r1"))
    rig.start("edge-1")
    assert left(rig.site.erasure.status()) == ["retire", "purge"]
    assert "cannot be purged" in rig.run("erasure", "purge", "r1", code=4).errors
    rig.site.retire(others=True)
    assert "decoded caches" in rig.run("erasure", "close", "r1", code=4).errors
    assert all(each in caches(rig) for each in ones)
    assert left(rig.site.erasure.purge("r1")) == []
    assert not any(each in caches(rig) for each in ones)

    rig.kill("edge-2")
    with pytest.raises(NodeError, match=r"away \(edge-2\)"):
        rig.site.erasure.close("r1")
    shutil.rmtree(rig.folder / "edge-2" / "store" / "cache")
    rig.start("edge-2")
    closed = rig.site.erasure.close("r1")
    assert not any(each in caches(rig) for each in ones), "not even once a cache has been filled again"
    checked = splitaudit.check(closed.receipt, rig.folder / "ca.pem")
    assert (checked.intact, checked.verdict, closed.state) == (True, "not-state-induced", "closed")
    assert "originals" in [each.kind for each in checked.erasure.remains] and not closed.complete
    assert signed_again(rig.site, lambda _: None) is None
    assert "no verdict from edge-3" in signed_again(rig.site, lambda each: each["verifications"].pop())
    assert "replay" in signed_again(rig.site, lambda each: each["question"]["edges"].pop())

    assert sum(samples_read(rig.site, activate=True).values()) == len(labels) - len(ones)
    old = rig.site.import_checkpoint(tmp_path / "old.pt").version
    assert "--past-erasure" in rig.run("rollout", old, code=4).errors
    rig.run("rollout", old, "--past-erasure")
    assert all("past erasure request r1" in log[-1].note for log in rig.site.log().logs.values())
    assert "may know the data" in rig.site.status().warnings[0]


@slow
def test_a_phantom_cannot_close_a_request_and_a_cancelled_one_frees_its_data(rig):
    everything = samples_read(rig.site, seed=1)
    rig.site.recalibrate(edge="edge-1", calibration="forget", forget=1, estimator="pooled", tag="phantom")
    rig.site.erasure.open("r1", 1)
    assert "1 on edge-1" in rig.site.audit(forget=[1, 2], edges=["edge-1"]).skipped
    assert rig.site.verify(after="phantom", forget=Requested("r1")).verdict == "phantom"
    rig.site.rollout("phantom")
    with pytest.raises(InputError, match="can be accepted"):
        rig.site.erasure.accept("r1")
    with pytest.raises(IntegrityError, match="no version has unlearned it"):
        rig.site.erasure.close("r1")
    assert samples_read(rig.site, seed=2) != everything
    assert rig.site.erasure.cancel("r1").state == "cancelled"
    assert samples_read(rig.site, seed=3) == everything


@long
def test_records_stay_excluded_under_another_name_and_rest_on_a_logged_retrain(tmp_path):
    random, data = np.random.RandomState(0), tmp_path / "data"
    for number in range(80):
        path = data / ("train" if number < 60 else "test") / "ab"[number % 2] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(png(random.randint(0, 100, (8, 8), np.uint8) + 150 * (number % 2)))
    splitaudit.init(tmp_path / "site", splitaudit.Setup(data=data))
    with Rig(tmp_path / "site") as rig:
        rig.site.train(activate=True, batch_size=16)
        with pytest.raises(InputError, match=r"a/1\.png"):
            rig.site.erasure.open("r1", Records(["a/0.png", "a/1.png"]))
        rig.site.erasure.open("r1", Records(["a/0.png", "a/2.png", "b/1.png", "b/3.png"]))
        made = rig.site.unlearn(forget=Requested("r1"), batch_size=16, tag="new", rules=2)
        assert made.verdict == "inconclusive"
        assert "erasure accept r1" in rig.run("erasure", "status", code=5).output
        rig.site.erasure.accept("r1")
        rig.site.rollout("new")
        rig.site.retire(others=True)
        rig.site.erasure.purge("r1")
        rig.kill("edge-1")
        (data / "train" / "a" / "0.png").rename(data / "train" / "a" / "again.png")
        (data / "train" / "a" / "2.png").unlink()
        rig.start("edge-1")
        checked = splitaudit.check(rig.site.erasure.close("r1").receipt, rig.folder / "ca.pem")
        assert (checked.intact, checked.verdict) == (True, "inconclusive")
        assert "rests on signed logs" in checked.erasure.conclusion and checked.erasure.in_source == {
            "edge-1": 3
        }
        assert samples_read(rig.site) == {"edge-1": 56}


@long
def test_deleting_the_samples_lifts_no_finding_and_leaves_the_retrain_as_the_way_out(tmp_path):
    random = np.random.RandomState(0)
    labels = random.randint(0, 2, 600)
    inputs = (0.2 * random.normal(size=(2, 1, 8, 8))[labels] + random.normal(size=(600, 1, 8, 8))).astype(
        np.float32
    )

    def write(rows):
        np.savez(
            tmp_path / "d.npz",
            x_train=inputs[rows],
            y_train=labels[rows],
            x_test=inputs[200:],
            y_test=labels[200:],
        )

    write(np.arange(200))
    splitaudit.init(tmp_path / "site", splitaudit.Setup(data=tmp_path / "d.npz"))
    with Rig(tmp_path / "site") as rig:
        rig.site.train(activate=True, batch_size=50, epochs=20)
        rig.site.erasure.open("r1", Records(range(80)))
        slight = {"method": "finetune", "epochs": 1, "learning_rate": 1e-6, "export": tmp_path / "bad.pt"}
        assert rig.site.unlearn(forget=Requested("r1"), tag="bad", **slight).verdict == "no-forgetting"
        rig.kill("edge-1")
        write(np.arange(80, 200))  # other samples now have those row numbers
        rig.start("edge-1")
        report = rig.site.verify(after="bad", forget=Requested("r1"))
        assert (report.verdict, report.setting.data["edge-1"].missing) == ("inconclusive", 80)
        assert rig.site.erasure.status().verdicts["edge-1"].verdict == "no-forgetting"

        assert rig.site.unlearn(forget=Requested("r1"), tag="new", epochs=1).verdict == "not-state-induced"
        rig.site.rollout("new")
        rig.site.retire(others=True)
        with pytest.raises(InputError, match="Close it first"):
            rig.site.train(epochs=1, seed=3, activate=True)
        rig.site.retire(others=True)
        rig.site.erasure.purge("r1")
        assert rig.site.erasure.close("r1").state == "closed"
        with pytest.raises(IntegrityError, match="no-forgetting, and it goes back past erasure request r1"):
            rig.site.import_checkpoint(tmp_path / "bad.pt", activate=True)


@long
def test_the_data_of_a_lost_device_is_erased_and_cancelling_after_a_purge_harms_nothing(rig):
    rig.site.erasure.open("lost", EdgeData("edge-3"))
    rig.kill("edge-3")
    revoke(rig.folder, "edge-3")
    rig.reopen()
    # Its first turn, on edge-1, is to the bit that of the original training.
    assert rig.site.unlearn(forget=Requested("lost"), tag="new", epochs=1).verdict == "not-state-induced"
    rig.site.erasure.accept("lost")  # A script that was written for rules 2 goes on working.
    rig.site.rollout("new")
    rig.site.retire(others=True)
    rig.site.erasure.purge("lost")
    assert ("revoked", ("edge-3",)) in [(e.kind, e.where) for e in rig.site.erasure.close("lost").remains]

    everything = samples_read(rig.site, seed=1)
    rig.site.erasure.open("r2", 1)
    for edge in rig.site.fleet.edges():
        node = rig.site.fleet.nodes[edge]
        node.wipe(Wiping(lease="", erasures=("r2",), keep=(), keep_rosters=True))
    rig.site.erasure.cancel("r2")
    assert samples_read(rig.site, seed=2) == everything


@slow
def test_a_finding_outlasts_later_verdicts_and_an_edge_that_lost_its_list_gives_no_pass(site, phantom, rig):
    report = site.verify(before="original", after="phantom", forget=1)
    for later in ("not-state-induced", "inconclusive"):
        judgements = tuple(each.model_copy(update={"verdict": later}) for each in report.claims[0].judgements)
        claim = report.claims[0].model_copy(update={"judgements": judgements})
        assert report.verdicts_on(claim, {"edge-1": "collapsed"}) == {"edge-1": "collapsed"}
        assert report.verdicts_on(claim, {"edge-1": "inconclusive"}) == {"edge-1": later}

    rig.site.erasure.open("r1", EdgeData("edge-2"))
    rig.kill("edge-2")
    (rig.folder / "edge-2" / "store" / "exclusions.json").unlink()
    rig.start("edge-2")
    assert rig.site.verify(after="a", forget=Requested("r1")).setting.data["edge-2"].missing

"""Erasures on real sites whose data, classes and machines change."""

import os
import pty
import shutil
import sys
from datetime import datetime, timedelta, timezone
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import splitaudit
from forging import Forger
from photos import CODE, FAST, Cameras, base_file, path_of, pixels, retouched
from rig import Rig, png
from splitaudit import EdgeData, InputError, NodeError, Records
from splitaudit.provision.identity.membership import revoke
from splitaudit.requests import drafting
from splitaudit_common.evidence.questions import Forget
from support import cli, long, slow

HELD = {"gate": range(30), "yard": range(100, 130)}
WELL = {"epochs": 8, "batch_size": 8, "learning_rate": 0.01, "activate": True}


@pytest.fixture
def cameras(tmp_path):
    with Cameras(tmp_path, HELD) as rig:
        yield rig


def photo(edge, number):
    return Records([f"{edge}:{path_of(number)}"])


def kinds(done, name="one"):
    return [each.kind for each in done.remains[name]]


@slow
def test_an_erasure_is_complete_only_when_nothing_remains(cameras, tmp_path):
    site, out = cameras.site, tmp_path / "out"
    cameras.save("gate", 99, name="Ada Lovelace")
    site.export(tmp_path / "untrained.pt")
    site.export(tmp_path / "elsewhere" / "untrained.pt")
    with pytest.raises(InputError, match="names 2 exports"):
        site.exports(destroyed=["untrained.pt"])
    site.exports(destroyed=[site.exports().exports[1].id])
    site.train(activate=True, **FAST)
    site.export(tmp_path / "old.pt")
    site.backup(tmp_path / "monday.bak")
    assert not list(tmp_path.glob("*.key")) and "exported to old.pt" in cameras.run("log").output

    spellings = Records([path := path_of(99, "Ada Lovelace"), f"gate:{path}"])
    done = site.erase("one", spellings, out=out, due_days=0)
    assert (done.exit_code, done.complete, kinds(done)) == (0, False, ["originals", "backups", "exports"])
    assert done.remains["one"][2].where == ("old.pt",)
    page = (out / "one" / "receipt.html").read_text()
    assert "1 record," in page and "is complete" not in page and "gate (1)" in page
    [listed] = site.erasure.list().requests
    assert (listed.state, listed.what, listed.overdue, listed.complete) == ("closed", "1 record", True, False)
    assert "one is overdue" in cameras.run("status").errors
    assert not [file for file in cameras.folder.rglob("*.json") if b"Lovelace" in file.read_bytes()]

    site.train("live", activate=True, max_accuracy_drop=1)
    done = site.erase("one", spellings, out=out, delete_originals=True)
    assert kinds(done) == ["backups", "exports"] and not (tmp_path / "gate" / path).exists()
    site.backups(destroyed=["monday.bak"])
    assert [each.erased for each in site.exports().exports] == [(), ("one",)]
    cameras.run("exports", "--destroyed", "old.pt")
    cameras.kill("gate")  # Its word from the last time stands.
    assert cameras.run("erase", "one", "--out", out, "--json").json["complete"]
    checked = cameras.checked(out / "one" / "receipt.json", records=spellings.ids)
    assert (checked.complete, checked.verdict, checked.records.missing) == (True, "complete", ())
    page = (out / "one" / "receipt.html").read_text()
    assert all(each in page for each in ("The erasure is complete", "was trained again", "1 file deleted"))
    assert not site.erasure.list().requests[0].overdue
    with pytest.raises(InputError, match="for other data"):
        site.erase("one", photo("yard", 100))

    forger = Forger(cameras.folder, out / "one", "receipt.json")
    forger.resign(
        forger.find("yard", "account"), "yard", lambda t: t["facts"][0]["answer"].update(purged=False)
    )
    assert "does not confirm" in forger.problem()


@long
def test_lost_data_costs_no_model(cameras, tmp_path):
    site = cameras.site
    good = site.train(**WELL)
    assert good.test_accuracy > 0.9
    ruined = site.train("live", epochs=1, learning_rate=50, activate=True)
    assert (ruined.held_back, ruined.exit_code, site.attest().version) == (True, 4, good.version)

    for edge in HELD:
        for file in (tmp_path / edge / "train").glob("c[12]/*"):
            file.rename(tmp_path / f"{edge}-{file.parent.name}-{file.name}")
    assert "lost 20 of its 30" in cameras.run("status", "--wait", 60, code=3).output
    with pytest.raises(NodeError, match="--accept-loss gate"):
        site.erase("one", photo("gate", 3))
    assert [(each.name, each.state) for each in site.erasure.list().requests] == [("one", "open")]
    assert site.erasure.status("one").left[0].step == "exclude"

    cameras.run("attest", "--accept-loss", "gate", "--accept-loss", "yard")
    held = cameras.run("erasure", "run", "--json", code=4).json
    assert (held["closed"], site.attest().version) == ([], good.version) and cameras.holding(3)
    assert "20 on gate" in held["open"]["one"][0]["fix"] and "100%" in held["open"]["one"][0]["fix"]
    assert (
        "missing, and are left out of the retrain: 20 on gate"
        in cameras.run("erasure", "run", "--dry-run").output
    )

    for file in tmp_path.glob("*-c?-*.png"):
        edge, label, name = file.name.split("-")
        file.rename(tmp_path / edge / "train" / label / name)
    done = site.erasure.run()
    assert (done.closed, done.exact) == (("one",), True) and done.accuracy.after > 0.9


def test_a_request_is_recorded_while_the_server_is_off(cameras):
    cameras.kill("server")
    for name, number in (("one", 3), ("typo", 999), ("mistake", 4)):
        with pytest.raises(NodeError):
            cameras.site.erasure.open(name, photo("gate", number))
    cameras.start("server")
    assert cameras.site.erasure.cancel("mistake").state == "cancelled"
    assert cameras.site.status().queued == ("one", "typo")
    done = cameras.site.erasure.run()
    assert (done.closed, done.exit_code) == (("one",), 5) and "no edge has these" in done.open["typo"][0].what


def add_class(root, name, edges=tuple(HELD)):
    pattern = np.indices((8, 8)).sum(0) % 2 * 200
    for number, edge in enumerate(edges):
        for split, count in (("train", 10), ("test", 5)):
            (folder := root / edge / split / name).mkdir()
            for index in range(count):
                noise = np.random.RandomState([number, count, index, *name.encode()]).randint(0, 50, (8, 8))
                (folder / f"{index}.png").write_bytes(png((pattern + noise).astype(np.uint8)))


@long
def test_a_class_is_added_to_a_live_site(tmp_path):
    with Cameras(tmp_path, HELD, replicas=2) as rig:
        site = rig.site
        first = site.train(**WELL).version
        add_class(tmp_path, "board")
        assert "new class board" in rig.run("status").errors
        assert site.erase("before", photo("gate", 3)).exact and site.audit(forget="c1").rows

        grown = site.train("live", activate=True)
        assert grown.active and grown.test_accuracy > 0.9 and grown.accuracy.samples == 30
        rig.restart(*rig.nodes)
        said = cli(
            "classify", "--config", rig.folder / "yard" / "node.toml", tmp_path / "gate/test/board/0.png"
        )
        assert said.stdout.replace("/board/", "/").count("board") == 1 and rig.site.attest().coherent
        site = rig.site
        site.export(tmp_path / "grown.pt")
        assert torch.load(tmp_path / "grown.pt")["fc.weight"].shape == (4, 24)
        assert site.import_checkpoint(tmp_path / "grown.pt").version == grown.version
        assert {row.forget_name for row in site.audit(forget="board").rows} == {"board"}

        done = site.erase("after", photo("yard", 100))
        assert (done.steps, done.exact, site.replay().outcome) == (2, True, "same")
        assert not rig.holding(3) and not rig.holding(100) and site.versions().versions[first].retired
        with pytest.raises(InputError, match="only one of it and the live version has the class board"):
            site.audit("initial")
        assert site.unlearn(forget="board", method="salun", epochs=1, rules=1).verdict

        add_class(tmp_path, "private", ["yard"])
        done = site.erase("class", "private", delete_originals=True)
        assert "class private" in rig.checked(done.receipts["class"]).erasure.subject
        assert not list((tmp_path / "yard").rglob("private/*"))


@slow
def test_an_update_keeps_its_parents_frozen_part_and_options(cameras, tmp_path):
    site, options = cameras.site, {"optimiser": "sgd", "momentum": 0.5, "flip": True, "freeze": "b", **FAST}
    site.train(base=base_file(tmp_path / "base.pt"), activate=True, **options)
    site.recalibrate(edge="gate", location="server", tag="recalibrated")

    def settings_of(*arguments):
        version = cameras.run("train", "--from", "recalibrated", *arguments, "--json").json["version"]
        return site.versions().versions[version].recipe.settings

    assert (options | {"epochs": 1}).items() <= settings_of("--epochs", 1).items()
    changed = settings_of("--optimiser", "adam", "--no-flip", "--freeze", "")
    assert [changed[key] for key in ("momentum", "flip", "freeze", "batch_size")] == [None, False, "", 8]


def on_a_terminal(answer):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, answer)
    sys.stdin = os.fdopen(terminal)


def test_on_a_terminal_erasing_a_class_or_an_edge_asks_first(cameras):
    refused = cameras.run(
        "erase", "one", "--forget-edge", "yard", code=2, prepare=partial(on_a_terminal, b"\n")
    )
    assert (
        "Erase all the data of the edge yard?" in refused.errors and not cameras.site.erasure.list().requests
    )
    cameras.run("erasure", "open", "two", "--forget", "c1", prepare=partial(on_a_terminal, b"y\n"))
    cameras.run("erase", "two", "--forget", "c1", "--yes", prepare=partial(on_a_terminal, b"n\n"))
    assert cameras.site.erasure.status("two").state == "closed"


@long
def test_a_new_site_starts_with_the_exclusions_of_an_old_one(tmp_path):
    held = HELD | {"shed": range(200, 212)}
    with Cameras(tmp_path, held) as old:
        old.site.erasure.open("photos", Records([f"gate:{path_of(3)}", f"gate:{path_of(6)}"]))
        old.site.erasure.open("class", "c1")
        old.site.erase("edge", EdgeData("shed"), out=tmp_path / "receipts")
    (tmp_path / "gate" / path_of(3)).rename(tmp_path / "yard" / path_of(3, "moved"))
    (tmp_path / "gate" / path_of(6)).write_bytes(png(retouched(6)))
    setup = splitaudit.Setup(model=f"{CODE}:net", cut="b", classes=("c2", "c0", "c1"))
    splitaudit.init(tmp_path / "new", setup, tmp_path / "hosts.toml", receipts=[tmp_path / "receipts"])
    with Rig(tmp_path / "new") as new:
        new.site.train(activate=True, **FAST)
        logs = new.site.log().logs
        read = {edge: {entry.fact.answer.samples for entry in logs[edge] if entry.parent} for edge in held}
        assert read == {"gate": {18}, "yard": {20}, "shed": set()}
        assert not new.site.status().request_warnings and not new.site.status().own_warnings
        assert new.site.erase("next", photo("yard", 102)).closed == ("next",)

    (tmp_path / "receipts" / "photos" / "receipt.key").unlink()
    with pytest.raises(InputError, match=r"there is no .*receipt\.key"):
        splitaudit.init(tmp_path / "third", setup, tmp_path / "hosts.toml", receipts=[tmp_path / "receipts"])
    assert not (tmp_path / "third").exists()


@long
def test_a_receipt_finds_machines_that_were_put_back(cameras, tmp_path):
    cameras.site.train(activate=True, **FAST)
    shutil.copytree(cameras.folder, tmp_path / "snapshot")
    receipt = cameras.site.erase(
        "one", photo("gate", 3), out=tmp_path / "out", delete_originals=True
    ).receipts["one"]

    def check(code):
        return cameras.run("check", receipt, "--trust", cameras.folder / "ca.pem", code=code).output

    def put_back(path):
        shutil.rmtree(cameras.folder / path)
        shutil.copytree(tmp_path / "snapshot" / path, cameras.folder / path)

    assert "still obeys" in check(0)
    cameras.save("gate", 3)
    assert "gate has 1 original" in check(4)
    (tmp_path / "gate" / path_of(3)).unlink()
    cameras.kill("yard")
    assert "not every node" in check(3)
    put_back("yard")
    cameras.start("yard")
    assert "yard stores a model that was retired" in check(4)
    cameras.kill(*cameras.nodes)
    put_back("")
    cameras.start(*cameras.nodes)
    assert "does not know that request one was closed" in check(4)


@slow
def test_a_receipt_is_not_dated_before_its_request_and_names_a_revoked_device_until_that_is_wiped(cameras):
    with patch.object(drafting, "now", lambda: (datetime.now(timezone.utc) + timedelta(days=2)).isoformat()):
        cameras.site.erasure.open("one", photo("gate", 3))
    revoke(cameras.folder, "yard")
    cameras.reopen()
    done = cameras.site.erasure.run(delete_originals=True)
    checked = cameras.checked(done.receipts["one"])
    assert checked.erasure.opened <= datetime.fromisoformat(checked.time) and kinds(done) == ["revoked"]
    cameras.run("identity", "revoke", "yard", "--destroyed")
    done = cameras.site.erase("one")
    assert done.complete and "yard was wiped is the operator's word" in done.warnings[0]


@slow
def test_a_plain_unlearn_logs_no_digest_that_can_be_guessed(cameras):
    cameras.site.train(activate=True, **FAST)
    records = photo("gate", 3)
    made = cameras.site.unlearn(forget=records, **FAST)
    again = cameras.site.verify(before="live", after=made.version, forget=records)
    assert again.basis == "logged"
    guess = Forget.of_records(records.ids).records.encode()
    assert not [file for file in cameras.folder.rglob("*.json*") if guess in file.read_bytes()]


def test_a_new_site_turns_photos_upright_unless_told_not_to(tmp_path):
    def is_upright(folder, *options):
        cli("init", tmp_path / folder, "--model", f"{CODE}:net", "--data", tmp_path / "data", *options)
        return "exif = true" in (tmp_path / folder / "edge-1" / "node.toml").read_text()

    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for number in range(6):
        file = tmp_path / "data" / path_of(number, split=("train", "test")[number // 3])
        file.parent.mkdir(parents=True)
        Image.fromarray(pixels(number)).save(file.with_suffix(".jpg"), exif=exif)
    assert is_upright("default") and not is_upright("as stored", "--no-exif")

"""`backup` and `restore`, on real sites whose server and coordinator are then lost."""

import os
import shutil

import pytest

import splitaudit
from attended import Service, until
from photos import FAST, Cameras, path_of
from splitaudit import InputError, IntegrityError, NodeError, Records
from splitaudit.cluster.client import Direct, NodeClient
from splitaudit.cluster.site_lock import holding_site_lock
from splitaudit.erasure import retraining
from splitaudit.provision import backup_file
from splitaudit_common.config import NodeConfig
from splitaudit_common.documents import read_toml
from splitaudit_common.identity.keyring import Keyring
from support import long, slow

HELD = {"gate": range(30), "yard": range(100, 130)}


class Backed(Cameras):
    def __enter__(self):
        super().__enter__()
        self.old, self.file = self.site.train(activate=True, **FAST).version, self.root / "monday.bak"
        self.run("backup", self.file)
        return self

    def erase(self, name, number, **how):
        return self.site.erase(name, Records([f"gate:{path_of(number)}"]), out=self.root / "receipts", **how)

    def lose_and_restore(self, *options):
        """The edges' folders stay, as on their own machines."""
        self.kill("server")
        for path in (each for each in self.folder.iterdir() if each.name not in (*HELD, "server-2")):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        splitaudit.restore(self.file, self.root / "restored", receipts=options)
        for path in (self.root / "restored").iterdir():
            path.rename(self.folder / path.name)
        self.start("server")

    def serves_nothing(self, *edges):
        for edge in edges:
            with pytest.raises(NodeError, match=r"not served|serves no version"):
                self.classify(edge)
        return self.site.attest().version is None


@pytest.fixture
def rig(tmp_path):
    with Backed(tmp_path, HELD) as started:
        yield started


@slow
def test_a_restored_site_attests_and_after_a_later_erasure_never_serves_the_old_model(rig, tmp_path):
    content, answer = rig.file.read_bytes(), rig.classify("gate")
    assert not any(each in content for each in (b"PRIVATE KEY", b"site.toml", b"safetensors"))
    assert "is taken" in rig.run("backup", rig.file, code=2).errors
    assert "copied to the backup" in rig.run("log", "server").output
    rig.lose_and_restore()
    with pytest.raises(NodeError, match="not served"):
        rig.classify("gate")
    assert rig.run("attest", "--json").json["version"] == rig.old and rig.classify("gate") == answer

    rig.site.backup(tmp_path / "tuesday.bak")
    old_state, done = rig.site.versions().versions[rig.old].version.server, rig.erase("one", 3)
    receipt = rig.checked(done.receipts["one"]).erasure
    assert [each.file for each in receipt.question.backups] == ["monday.bak", "tuesday.bak"]
    assert "monday.bak" in (tmp_path / "receipts" / "one" / "receipt.html").read_text()
    rig.site.backup(tmp_path / "wednesday.bak")
    assert [each.erased for each in rig.site.backups().backups] == [("one",), ("one",), ()]
    rig.site.erasure.open("two", Records([path_of(104)]))
    rig.site.erasure.open("slip", ["c1"])
    rig.site.erasure.cancel("slip")

    rig.lose_and_restore()
    assert rig.serves_nothing("gate") and old_state not in rig.stored()
    states = {each.name: each.state for each in rig.site.erasure.list().requests}
    assert states == {"one": "closed", "two": "open", "slip": "cancelled"}
    with pytest.raises(InputError, match="retired"):
        rig.site.rollout(rig.old, past_erasure=True)
    assert "wednesday" in rig.run("backups", "--destroyed", "tuesday.bak").output
    again = rig.site.erasure.run()
    assert (again.closed, again.exact) == (("two",), True) and rig.site.attest().coherent
    backups = rig.checked(again.receipts["two"], records=[path_of(104)]).erasure.question.backups
    assert [each.file for each in backups] == ["monday.bak", "wednesday.bak"]
    assert rig.site.replay().outcome == "same" and rig.site.status().registry.restored is None


@long
def test_the_service_trains_the_lost_model_again_and_a_replica_can_tell_of_the_erasure(tmp_path):
    with Backed(tmp_path, HELD, replicas=2) as rig:
        version = rig.erase("one", 3).version
        for edge in HELD:
            shutil.rmtree(rig.folder / edge / "store" / "notes")
        rig.lose_and_restore(tmp_path / "receipts")
        with Service(rig, "--erase-every", "0", "--attest-every", "1") as service:
            assert (
                until(lambda: (found := service.get("/v1/status"))["coherent"] and found)["version"]
                == version
            )
            assert rig.checked(service.receipt("one")) and rig.classify("yard")[0] == version


@long
@pytest.mark.parametrize(
    "ancestor", [False, pytest.param(True, marks=long)], ids=["a lost version", "a retired ancestor"]
)
def test_attesting_does_not_delete_a_model_that_is_being_trained_again(rig, monkeypatch, ancestor):
    if ancestor:  # which the backup holds, and which never read the record
        rig.run(
            *(further := ("train", "--from", "live", "--epochs", 1, "--activate", "--max-accuracy-drop", 1))
        )
        rig.run("retire", "--others")
        rig.save("gate", 40)
        rig.run(*further)
    version, register, looks = rig.erase("one", 40 if ancestor else 3).version, retraining.register, []
    rig.lose_and_restore()

    def watched(*arguments):
        looks.append(rig.site.attest().version)
        register(*arguments)
        rig.site.attest()

    monkeypatch.setattr(retraining, "register", watched)
    assert rig.site.erasure.run().version == version and looks == [None] * (3 if ancestor else 1)
    assert rig.site.attest().coherent and rig.classify("yard")[0] == version


@long
@pytest.mark.parametrize("number", [3, pytest.param(4, marks=long)], ids=["posted again", "its name reused"])
def test_it_waits_for_the_one_edge_that_knows(rig, number):
    again, name = Records([f"gate:{path_of(number)}"]), "one" if number == 3 else "one.before-restore"
    rig.kill("yard")
    assert rig.erase("one", 3, skip_away=True).exit_code == 3
    rig.kill("gate")
    rig.start("yard")  # which still runs the old model, and knows of nothing
    rig.lose_and_restore()
    assert rig.serves_nothing("yard") and "gate has yet to tell" in rig.run("status", code=4).output
    with pytest.raises(IntegrityError, match="nothing may be served"):
        rig.site.rollout(rig.old, past_erasure=True)
    with pytest.raises(NodeError, match="no request can be filed yet"):
        rig.site.erasure.open("one", again)
    assert rig.run("recover", "--skip-away", code=3) and rig.classify("yard")[0] == rig.old
    rig.site.erasure.open("one", again)
    rig.start("gate")
    assert "erasure run" in rig.run("status", code=4).output and rig.serves_nothing("yard")
    assert "cannot be cancelled" in rig.run("erasure", "cancel", name, code=2).errors
    if name != "one":
        rig.site.erasure.cancel("one")
    done = rig.site.erasure.run(**FAST)
    assert not rig.checked(done.receipts[name], records=[f"gate:{path_of(3)}"]).records.missing
    assert rig.site.attest().coherent and rig.holding(3) == set()


@long
def test_a_receipt_alone_holds_the_site_until_its_request_is_taken_again(rig, tmp_path):
    for edge in HELD:
        shutil.copytree(rig.folder / edge / "store", tmp_path / "stores" / edge)
    rig.site.backup(tmp_path / "tuesday.bak")
    version = rig.erase("one", 3).version
    rig.kill(*HELD)
    for edge in HELD:
        shutil.rmtree(rig.folder / edge / "store")
        shutil.copytree(tmp_path / "stores" / edge, rig.folder / edge / "store")
    rig.start(*HELD)
    rig.lose_and_restore(tmp_path / "receipts" / "one" / "receipt.json")
    assert rig.serves_nothing(*HELD) and "of which no node knows" in rig.run("status", code=4).output
    with pytest.raises(IntegrityError, match="nothing may be served"):
        rig.erase("other", 4)
    with pytest.raises(InputError, match="is for other data"):
        rig.erase("one", 13)
    done = rig.erase("one", 3)
    assert done.closed == ("other", "one") and rig.site.attest().coherent
    assert len(rig.checked(done.receipts["other"]).erasure.question.backups) == 2
    assert rig.site.attest().version not in (rig.old, version) and rig.holding(3) == set()


@long
def test_a_revocation_a_new_key_and_an_erasure_that_changed_no_model_are_all_learnt(rig):
    rig.save("gate", 40)
    assert rig.erase("unread", 40).version == rig.old
    stolen = shutil.copytree(rig.folder / "gate", rig.root / "stolen")
    rig.run("identity", "revoke", "yard")
    rig.run("identity", "replace", "gate")
    rig.lose_and_restore()
    assert "yard is revoked" in rig.run("status", code=4).output
    rig.run("identity", "revoke", "yard")
    assert rig.run("attest", "--json").json["version"] == rig.old
    assert rig.site.erasure.status("unread").state == "closed"
    thief = Keyring.read(read_toml(NodeConfig, stolen / "node.toml").tls)
    with pytest.raises(NodeError, match="has been replaced"):
        NodeClient("server", Direct(rig.site.fleet.server.address), thief).ping()


@long
def test_what_was_cancelled_before_it_was_filed_stays_cancelled(rig):
    with Service(rig, "--erase-every", "0") as service:
        rig.kill(*HELD)
        service.open("slip", path_of(5), delete_originals=True).raise_for_status()
    with (
        holding_site_lock(rig.folder),
        Service(rig, "--erase-every", "0") as service,
    ):  # which keeps it from filing
        rig.start(*HELD)
        rig.file = rig.site.backup(rig.root / "tuesday.bak").file
        assert service.officer.post("/v1/erasures/slip/cancel").json()["state"] == "cancelled"
    rig.lose_and_restore()
    assert len(rig.site.fleet.database.requests.queued) == 1
    with Service(rig, "--erase-every", "1") as service:
        assert (
            until(lambda: (state := service.get("/v1/erasures/slip")["state"]) != "open" and state)
            == "cancelled"
        )
    assert (rig.root / "gate" / path_of(5)).exists()


@pytest.mark.parametrize("damage", ["key", "bit", "short", "later", "other"])
def test_a_backup_that_is_not_whole_restores_nothing(tmp_path, damage):
    file, key, data = tmp_path / "b", tmp_path / "b.key", os.urandom(3000)
    key.write_text("\ufeffa pass phrase \r\n", newline="")
    with backup_file.writing(file, "another" if damage == "key" else "a pass phrase") as add:
        add("a/b", len(data), data)
    content = file.read_bytes()
    spoilt = {
        "bit": content[:900] + bytes([content[900] ^ 1]) + content[901:],
        "short": content[:-512],
        "later": content.replace(b"backup-2", b"backup-3", 1),
        "other": b"PK",
    }
    file.write_bytes(spoilt.get(damage, content))
    cause = {"later": "Upgrade", "other": "not a backup"}.get(damage, "not its key, or it is damaged")
    with pytest.raises((InputError, IntegrityError), match=cause):
        splitaudit.restore(file, tmp_path / "site")
    assert not list(tmp_path.glob("site/*"))

"""Replacing keys on a running site."""

import shutil
import time
from datetime import datetime, timezone

import pytest

import splitaudit
from forging import Forger
from splitaudit import InputError, NodeError
from splitaudit.cluster.upkeep import Upkeep
from splitaudit.provision.identity.authority import write_request
from splitaudit.provision.identity.replacing import replace
from splitaudit_common.identity.certificates import Authority, fingerprint
from splitaudit_common.identity.keyring import read_certificate
from splitaudit_common.identity.trust import Trust
from support import cli, slow


def copy_of_coordinator(folder, to):
    to.mkdir()
    for path in (folder / "site.toml", *folder.glob("*.pem")):
        shutil.copy(path, to)
    return to


def keys(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*key.pem")}


def audit(site, out):
    site.audit(forget=[1], locations=["edge"], out=out)
    return out / "record.json"


def test_old_keys_are_refused_and_old_records_still_check(opened, tmp_path):
    folder, before = opened.folder, keys(opened.folder)
    old, stolen = audit(opened.site, tmp_path / "old"), copy_of_coordinator(folder, tmp_path / "stolen")
    with splitaudit.Site(stolen) as thief:
        thief.fleet.server.ping()
        assert {*replace(folder, ["server", "coordinator"]).replaced} == {"server", "coordinator"}
        with pytest.raises(NodeError, match="has been replaced"):  # on the connection that it had open
            thief.fleet.server.ping()
    assert {name for name, key in keys(folder).items() if key != before[name]} == {
        "key.pem",
        "server/key.pem",
    }
    assert opened.site.attest().coherent, "a site that was open follows its files"
    assert splitaudit.check(audit(opened.site, tmp_path / "same-ca"), tmp_path / "old" / "ca.pem").intact

    time.sleep(1)  # a record's time is in whole seconds
    (forger := Forger(stolen, old.parent)).predicate["time"] = datetime.now(timezone.utc).isoformat()
    (tmp_path / "forged.json").write_bytes(forger.signed())
    assert "was replaced" in splitaudit.check(tmp_path / "forged.json", folder / "ca.pem").problem

    (folder / "ca-key.pem").unlink()  # a lost one can be replaced too
    second = copy_of_coordinator(folder, tmp_path / "second")
    assert "Give auditors" in cli("identity", "replace", "ca", "--site", folder).stdout
    with splitaudit.Site(second) as stale:
        assert len(stale.attest().away) == 2
    for name in ("server", "edge-1"):
        opened.start(name)
    new, trust = audit(opened.site, tmp_path / "new"), folder / "ca.pem"
    assert "key was replaced" in cli("check", old, "--trust", trust).stderr
    checked = splitaudit.check(new, trust)
    assert checked.intact and not splitaudit.check(new, tmp_path / "old" / "ca.pem").intact
    assert checked.ca_fingerprint.split(" and ") == [fingerprint(ca) for ca in Trust.read(trust).cas]
    assert "under way" in cli("identity", "replace", "--site", folder, code=2).stderr


def test_a_node_keeps_its_key_until_the_new_one_is_certified_and_takes_no_stranger_for_its_ca(opened):
    node, own = opened.site.fleet.nodes["edge-1"], (opened.folder / "edge-1" / "ca.pem").read_bytes()
    Upkeep(node).make_key()
    with pytest.raises(InputError, match="no longer trust its own"):
        Upkeep(node).trust(Trust.of(Authority.create().certificate))
    opened.start("edge-1")
    assert opened.site.attest().coherent and (opened.folder / "edge-1" / "ca.pem").read_bytes() == own

    key = opened.folder / "edge-1" / "key.pem"
    old = key.read_bytes()
    replace(opened.folder, ["edge-1"])
    key.rename(key.with_name("key.pem.next"))  # as if it had died between its two writes
    key.write_bytes(old)
    opened.start("edge-1")
    assert replace(opened.folder, ["edge-1"]).replaced == ("edge-1",) and opened.site.attest().coherent


@slow
def test_a_change_of_ca_waits_for_edges_that_are_never_up_together(rig):
    first = read_certificate(rig.folder / "ca.pem").subject

    def issuers():
        return {read_certificate(path).issuer == first for path in rig.folder.rglob("cert.pem")}

    rig.kill("edge-1")
    assert list(rig.run("identity", "replace", "ca", "--json", code=3).json["waiting"]) == ["edge-1"]
    assert issuers() == {True}
    for back, away in (("edge-1", "edge-2"), ("edge-2", "edge-1")):
        rig.kill(away)
        rig.start(back)
        assert rig.classify(back)
        done = replace(rig.folder)
        assert rig.classify(back) and list(done.waiting) == [away]
    assert issuers() == {False} and done.replaced == ("ca",)

    rig.start("edge-1")
    assert replace(rig.folder).exit_code == 0
    rig.kill("edge-3")
    assert replace(rig.folder, ["edge-3"]).exit_code == 3
    rig.start("edge-3")
    assert replace(rig.folder).replaced == ("edge-3",)
    rig.kill("edge-3")
    assert replace(rig.folder, ["ca"], skip_away=True).shut_out == ("edge-3",)
    request = write_request("edge-3", rig.folder / "edge-3").file
    rig.run("identity", "renew", "edge-3", "--request", request, "--out", rig.folder / "edge-3" / "cert.pem")
    shutil.copy(rig.folder / "ca.pem", rig.folder / "edge-3")
    rig.start("edge-3")
    assert rig.site.attest().coherent

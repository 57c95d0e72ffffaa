"""A primary server and a replica."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from forging import Forger, payload_of
from photos import FAST, Cameras, path_of
from splitaudit import NodeError, Records
from splitaudit.provision.identity.membership import revoke
from support import cli, long, slow

HELD = {"edge-1": range(30), "edge-2": range(100, 130)}


@pytest.fixture
def rig(tmp_path):
    with Cameras(tmp_path, HELD, dialling=["edge-2"], replicas=2) as started:
        started.site.train(activate=True, tag="a", **FAST)
        yield started


def photo(number):
    return Records([f"edge-1:{path_of(number)}"])


def states_on(rig, node):
    return {path.stem for path in (rig.folder / node / "store" / "states").iterdir()}


@long
def test_edges_and_audits_are_spread_and_no_answer_is_lost_when_a_server_is(rig, tmp_path):
    report = rig.site.audit(out=tmp_path / "out")
    signed = [payload_of(each["envelope"]) for each in Forger(rig.folder, tmp_path / "out").testimonies]
    helped = {
        (t["node"], t["facts"][0]["question"].get("edge"))
        for t in signed
        if t["role"] == "server" and t["facts"]
    }
    assert {("server", "edge-1"), ("server-2", "edge-2")} <= helped
    assert rig.checked(tmp_path / "out" / "record.json").report.rows == report.rows

    rig.site.train(tag="b", seed=1, **FAST)
    true, done = {rig.site.rollout(tag) and rig.classify("edge-1") for tag in "ba"}, Event()

    def ask(edge):
        return [rig.classify(edge) for _ in iter(done.is_set, True)]

    with ThreadPoolExecutor() as pool:
        loops = [pool.submit(ask, edge) for edge in HELD]
        try:
            rig.kill("server-2")
            assert list(rig.site.rollout("b").away) == ["server-2"]
            assert rig.site.rollout("a").version and rig.site.audit().rows == report.rows
            rig.start("server-2")
            for tag in "babab":
                assert rig.site.rollout(tag).coherent
            rig.restart("server")
        finally:
            done.set()
    assert {answer for loop in loops for answer in loop.result()} == true
    assert len(states_on(rig, "server-2")) == 1


@slow
def test_a_replica_that_was_down_during_an_erasure_never_serves_the_old_model(rig, tmp_path):
    old = rig.site.attest().serving("server")[0]
    shutil.copytree(rig.folder / "edge-1" / "store", tmp_path / "old-edge")
    rig.kill("server-2")
    assert rig.site.erase("one", photo(3)).open["one"][0].what == "server-2"
    rig.kill("server", "edge-1", "edge-2")
    (store := rig.folder / "edge-1" / "store").rename(tmp_path / "new-edge")
    (tmp_path / "old-edge").rename(store)  # so that somebody asks for the old version
    rig.start("server-2", "edge-1", wait=False)
    for node in ("server-2", "edge-1"):
        rig.wait_until_up(node)
    assert old.server in states_on(rig, "server-2")
    with pytest.raises(NodeError):
        rig.classify("edge-1")
    assert (
        "yet to catch up"
        in cli("health", "--ready", "--config", rig.folder / "server-2" / "node.toml", code=3).stderr
    )

    rig.kill("edge-1")
    shutil.rmtree(store)
    (tmp_path / "new-edge").rename(store)
    rig.start("server", "edge-1", "edge-2")
    done = rig.site.erasure.run(out=tmp_path)
    assert "server-2" in rig.checked(done.receipts["one"]).erasure.confirmed
    assert "server-2" in (tmp_path / "one" / "receipt.html").read_text()
    assert old.server not in states_on(rig, "server-2")

    forger = Forger(rig.folder, tmp_path / "one", "receipt.json")
    forger.resign(
        forger.find("server-2", "stock"),
        "server-2",
        lambda t: t["facts"][0]["answer"].update(optimisers=[old.server]),
    )
    assert "server-2 stores states" in forger.problem()


@slow
def test_a_replica_does_not_follow_a_restored_primary_back_past_an_erasure(rig, tmp_path):
    shutil.copytree(store := rig.folder / "server" / "store", tmp_path / "backup")
    rig.site.erase("one", photo(3))
    rig.kill("server")
    shutil.rmtree(store)
    (tmp_path / "backup").rename(store)
    rig.start("server")
    rig.site.fleet.nodes["server-2"].catch_up()
    assert not states_on(rig, "server-2")
    revoke(rig.folder, "edge-2")
    rig.site.fleet.nodes["server-2"].catch_up()
    assert "edge-2" in (rig.folder / "server-2" / "store" / "standing.json").read_text()


@long
def test_step_by_step_a_replica_must_answer_or_be_revoked(rig):
    rig.site.erasure.open("one", photo(3))
    rig.site.unlearn(forget=photo(3), tag="new", **FAST)
    rig.site.erasure.accept("one")
    rig.site.rollout("new")
    rig.site.retire(others=True)
    assert not rig.site.erasure.purge("one").left
    rig.kill("server-2")
    with pytest.raises(NodeError, match="server-2"):
        rig.site.erasure.close("one")
    revoke(rig.folder, "server-2")
    rig.reopen()
    report = rig.checked(rig.site.erasure.close("one").receipt).erasure
    assert ("revoked", ("server-2",)) in [(each.kind, each.where) for each in report.remains]

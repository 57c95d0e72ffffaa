"""Three edges as real processes: rollouts, edges that are away, and retiring."""

import os
import signal
import time
import urllib.request

import pytest

from rig import Program
from rollouts import killed_at, true_answers, under_load
from splitaudit import InputError, NodeError
from splitaudit.cluster.leases import Leases
from splitaudit.provision.inventory import free_addresses
from support import long, slow


def stored(rig, node):
    return {path.stem for path in (rig.folder / node / "store" / "states").iterdir()}


@slow
def test_rollouts_and_rollbacks_under_load_mix_no_versions_and_fail_no_request(rig):
    answers = true_answers(rig)
    counts = under_load(rig, answers, moves=4)
    assert set(counts) == {answer[0][:10] for answer in answers}


@long
def test_a_rollout_or_rollback_that_is_killed_leaves_a_site_that_serves(rig):
    answers = true_answers(rig)
    # Calls 0 to 7 stage and check; then come the server, the edges, and the server again.
    for step, victim in ((5, "edge-2"), (9, "server"), (11, "coordinator"), (9, "edge-2")):
        assert killed_at(rig, answers, step, victim)
    assert killed_at(rig, answers, 12, "coordinator", ["rollback"])


def test_canaries_go_first_and_a_rollback_undoes_them(rig):
    tags = rig.site.versions().tags
    done = rig.run("rollout", "a", "--canary", "edge-2", "--json").json
    assert done["canaries"]["edge-2"]["new"] < 0.9 < done["canaries"]["edge-2"]["live"]
    assert [rig.classify(edge)[0] for edge in ("edge-1", "edge-2")] == [tags["original"], tags["a"]]
    assert "middle of a rollout" in rig.run("attest", code=4).output
    assert rig.site.catch_up().serving("edge-2")[0].digest() == tags["a"], "a canary is not behind"
    assert rig.site.rollback().coherent and rig.classify("edge-2")[0] == tags["original"]
    with Leases(rig.site.fleet.nodes, "f" * 32).alone():
        assert "another coordinator" in rig.run("rollout", "a", code=3).errors


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["off", "silent"])
def test_attest_names_an_edge_that_is_down(rig, how):
    os.kill(rig.nodes["edge-2"].process.pid, how)
    found = rig.run("attest", "--json", code=3).json
    assert (list(found["away"]), found["coherent"], len(found["nodes"])) == (["edge-2"], False, 3)


@long
def test_an_edge_that_was_away_is_refused_until_it_catches_up_and_deletes_what_was_retired(rig):
    rig.kill("edge-3")
    with pytest.raises(NodeError, match=r"edge-3.*--skip-away"):
        rig.site.train()
    new = rig.site.train(epochs=1, seed=9, skip_away=True, activate=True, max_accuracy_drop=1)
    assert (new.away, new.exit_code) == (("edge-3",), 3)
    with pytest.raises(InputError, match="live version cannot be retired"):
        rig.site.retire(["live"])
    assert "edge-3 is away" in rig.run("retire", "--others", code=3).errors
    version = rig.site.versions().versions[new.version].version
    assert stored(rig, "server") | stored(rig, "edge-1") == version.states and len(stored(rig, "edge-3")) > 1
    assert "was retired" in rig.run("rollback", code=2).errors

    rig.start("edge-3")
    with pytest.raises(NodeError, match="not served"):
        rig.classify("edge-3")
    assert "edge-3 has caught up" in rig.run("watch", "--catch-up", "--rounds", 1).output
    assert rig.classify("edge-3") == rig.classify("edge-1") and stored(rig, "edge-3") == stored(rig, "edge-1")


def test_an_audit_covers_each_edge_and_names_one_that_is_away(rig, tmp_path):
    own = rig.site.recalibrate(location="edge", edge="edge-2", estimator="pooled", activate=True).version
    assert set(rig.site.versions().versions[own].version.edges) == {"*", "edge-2"}
    alone = rig.site.audit(forget=1, edges=["edge-2"]).rows
    rig.kill("edge-3")
    found = rig.run("audit", "--forget", 1, "--json", code=3).json
    assert (found["away"], list(found["by_edge"])) == (["edge-3"], ["edge-1", "edge-2"])
    assert found["rows"][3:] == [row.model_dump(mode="json") for row in alone] != found["rows"][:3]


def test_watch_serves_drift_by_side_and_layer(opened):
    opened.nodes["edge-1"].live.module.block2.bn.running_mean[0] += 3
    [address] = free_addresses(1)
    arguments = ["watch", "--site", opened.folder, "--metrics", address, "--every", 0.1]
    program = Program.start(arguments, opened.folder / "watch")
    try:
        while not (opened.folder / "watch.out").exists() or not program.output:
            assert program.wait(0.05) is None, program.errors
        time.sleep(0.5)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        lines = direct.open(f"http://{address}/metrics").read().decode().splitlines()
    finally:
        program.kill()
    assert 'splitaudit_drift{layer="block2.bn",node="edge-1",part="mean",side="edge"} 3.0' in lines
    assert "splitaudit_coherent 0.0" in lines and 'splitaudit_node_up{node="server"} 1.0' in lines
    assert program.output.count("Changed: block2.bn") == 1, "only a change is reported"

"""Attestation and the protocol, on nodes that the test can reach into."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import grpc
import pytest
import torch

import splitaudit
from splitaudit.cluster.client import Direct, NodeClient
from splitaudit_common.errors import NodeError
from splitaudit_common.identity.certificates import Authority, Holder
from splitaudit_common.identity.keyring import Keyring, read_key
from splitaudit_common.rpc.v1.node_pb2_grpc import ComputeStub
from support import as_edge, cli, cli_json

SMASHED = torch.rand(4, 64, 2, 2)


def test_one_changed_variance_changes_the_attestation_and_not_theta(opened):
    site_file = opened.folder / "site.toml"
    before = cli_json("attest", "--site", site_file)
    opened.nodes["edge-1"].live.module.block2.bn.running_var[3] += 1e-6
    after = cli_json("attest", "--site", site_file, code=4)
    [old], [new] = (each["nodes"]["edge-1"]["measurement"]["served"] for each in (before, after))
    assert (before["coherent"], after["coherent"], after["version"]) == (True, False, before["version"])
    assert old["theta"] == new["theta"] and old["buffers"] != new["buffers"] and old["state"] != new["state"]
    assert "its weights match. Changed: block2.bn" in after["problems"][0]

    cli("snapshot", "--site", site_file, "--tag", "drifted")
    assert "no logged cause" in cli("log", "edge-1", "--site", site_file).stdout
    assert opened.site.diff("initial", "drifted").case == "state-only"
    assert opened.site.verify(
        before="initial", after="live", forget=0
    ).gravest.unexplained_buffer_changes == ["edge"]
    assert cli_json("rollout", "--site", site_file)["coherent"]


def test_what_no_checkpoint_holds_is_attested_too(opened):
    module = opened.nodes["server"].live.module
    module.head.fc.register_forward_hook(lambda _, __, scores: scores * 0)
    module.block3.bn.train()
    opened.nodes["server"].live.run([SMASHED])
    problems = " ".join(opened.site.attest().problems)
    for expected in (
        "block3.bn is in training mode",
        "hooks of head.fc",
        "block3.bn has seen 1 more batches",
    ):
        assert expected in problems


@pytest.mark.parametrize(("rewritten", "finding"), [(False, "cut short"), (True, "rewritten")])
def test_a_log_that_changed_since_it_was_seen_is_a_finding(opened, rewritten, finding):
    log = opened.folder / "edge-1" / "store" / "log.jsonl"
    short = log.read_bytes()
    opened.site.recalibrate(location="edge")
    log.write_bytes(short)
    opened.start("edge-1")
    if rewritten:
        opened.nodes["edge-1"].log.append("import", note="an innocent story")
    assert finding in cli("log", "--site", opened.folder, code=4).stdout
    assert finding in opened.site.attest().problems[0], "it must not be forgotten once it has been reported"
    assert opened.site.attest(accept_logs=["edge-1"]).coherent and opened.site.attest().coherent


def test_each_service_admits_only_its_role(opened):
    with pytest.raises(NodeError, match="role coordinator, but that of edge-1 has the role edge"):
        as_edge(opened).read_registry(None)
    server = opened.site.fleet.server
    with (
        pytest.raises(NodeError, match="role edge"),
        server.stream(ComputeStub(server.channel).Serve, iter([])) as replies,
    ):
        list(replies)
    with pytest.raises(NodeError, match="handshake"):
        NodeClient(
            "server", Direct(opened.site.fleet.nodes["edge-1"].address), opened.site.fleet.keyring
        ).ping()


def test_a_certificate_that_expires_on_an_open_connection_stops_working(opened):
    ours = opened.site.fleet.keyring
    authority = Authority(read_key(opened.folder / "ca-key.pem"), ours.ca)
    brief = authority.issue(Holder("coordinator", "coordinator"), ours.key.public_key(), timedelta(seconds=3))
    client = NodeClient(
        "server", Direct(opened.site.fleet.server.address), Keyring(ours.holder, ours.key, brief, ours.ca)
    )
    client.ping()
    time.sleep(3)
    with pytest.raises(NodeError, match="is valid from"):
        client.ping()


def test_a_rollout_that_stopped_halfway_is_finished_by_running_it_again(opened):
    old, name = opened.nodes["server"].live.version, opened.site.recalibrate(tag="next").version
    new = opened.site.status().registry.versions[name].version
    opened.site.fleet.server.activate([old, new], expected=[old])
    assert "middle of a rollout" in opened.site.attest().problems[0]
    assert opened.site.rollout("next").version == name
    for node in ("server", "edge-1"):
        opened.start(node)
    restarted = opened.site.attest()
    assert (restarted.coherent, restarted.version) == (True, name)


def test_a_node_loads_its_certificate_again_only_when_it_is_renewed(opened, monkeypatch):
    """gRPC crashed when it was given a new one for each of many connections at once."""
    loads, load = [], grpc.ssl_server_certificate_configuration
    monkeypatch.setattr(grpc, "ssl_server_certificate_configuration", lambda *a: loads.append(a) or load(*a))

    def connect(_):
        with splitaudit.Site(opened.folder) as site:
            site.fleet.server.ping()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(connect, range(16)))
        assert not loads
        cli("identity", "renew", "server", "--site", opened.folder)
        list(pool.map(connect, range(16)))
    assert len(loads) == 1

"""Adding, renewing and revoking, on a running site."""

import queue
import shutil
from datetime import timedelta

import pytest
import torch

from splitaudit import InputError, NodeError
from splitaudit.provision.identity.authority import authority_of, write_request
from splitaudit.provision.inventory import free_addresses
from splitaudit_common.identity.certificates import Holder, certificate_pem
from splitaudit_common.identity.keyring import read_certificate, read_key
from splitaudit_common.rpc.tensors import pack
from splitaudit_common.rpc.v1 import node_pb2 as pb
from splitaudit_common.rpc.v1.node_pb2_grpc import ComputeStub
from support import as_edge


def lasting(rig, name, role, days):
    folder = rig.folder if role == "coordinator" else rig.folder / name
    key = read_key(folder / "key.pem").public_key()
    issued = authority_of(rig.folder).issue(Holder(name, role), key, timedelta(days=days))
    (folder / "cert.pem").write_bytes(certificate_pem(issued))


def test_an_edge_joins_with_a_key_that_the_coordinator_never_sees(rig, tmp_path):
    site_file, request = rig.folder / "site.toml", write_request("gate", tmp_path / "device").file
    site_file.write_text("# the north site\n" + site_file.read_text())
    where = ["--address", free_addresses(1)[0], "--data", "digits"]
    assert "asks for the name" in rig.run("identity", "add", "other", request, *where, code=2).errors
    assert "not a PEM signing" in rig.run("identity", "add", "gate", site_file, *where, code=2).errors
    rig.run("identity", "add", "gate", request, *where)
    assert sorted(path.name for path in (rig.folder / "gate").iterdir()) == [
        "ca.pem",
        "cert.pem",
        "node.toml",
    ]
    assert site_file.read_text().startswith("# the north site")
    assert "is taken" in rig.run("identity", "add", "gate", request, *where, code=2).errors
    shutil.copy(tmp_path / "device" / "key.pem", rig.folder / "gate")
    rig.start("gate")
    assert "gate serves nothing" in rig.run("status", code=4).output
    assert rig.site.rollout().coherent and rig.classify("gate") == rig.classify("edge-1")


def test_status_warns_of_expiry_and_renewing_needs_no_restart(rig, tmp_path):
    rig.kill("edge-1", "edge-2")
    lasting(rig, "edge-1", "edge", 10)
    lasting(rig, "edge-2", "edge", -1)
    rig.start("edge-1")
    assert "certificate of edge-1 expires" in rig.run("status", code=3).errors
    lasting(rig, "coordinator", "coordinator", -1)
    assert list(rig.run("identity", "renew", "--json", code=3).json["failed"]) == ["edge-2"]
    request = write_request("edge-2", rig.folder / "edge-2").file
    rig.run("identity", "renew", "edge-2", "--request", request, "--out", rig.folder / "edge-2" / "cert.pem")
    rig.start("edge-2")
    status = rig.site.status()
    assert status.coherent and status.warnings == [] and rig.classify("edge-1") == rig.classify("edge-2")
    assert (
        status.certificates["edge-1"]
        == read_certificate(rig.folder / "edge-1" / "cert.pem").not_valid_after_utc
    )
    node, foreign = rig.site.fleet.nodes["edge-1"], (rig.folder / "edge-2" / "cert.pem").read_bytes()
    with pytest.raises(InputError, match="another node"):
        node.call(node.stub.Renew, pb.Certificate(pem=foreign))


def test_a_revoked_edge_is_refused_on_a_stream_that_was_already_open(rig):
    stale, client, outgoing = rig.site, as_edge(rig, edge="edge-2"), queue.SimpleQueue()
    [version] = stale.attest().serving("edge-2")
    head = pb.Packet.Request(version=version.digest(), edge_state=version.state_of("edge-2"))
    [packet] = pack(pb.Packet(request=head), [torch.rand(1, 64, 2, 2)])
    with client.stream(ComputeStub(client.channel).Serve, iter(outgoing.get, None)) as replies:
        outgoing.put(packet)
        assert list(next(replies).tensors[0].shape) == [1, 10]
        rig.run("identity", "revoke", "edge-2")
        outgoing.put(packet)
        with pytest.raises(NodeError, match="edge-2 has been revoked"):
            next(replies)
        outgoing.put(None)
    assert "edge-2 is revoked" in stale.attest().problems[0], "a site.toml that still lists it does not pass"
    rig.kill("server", "edge-2")
    rig.start("server")
    assert list(rig.site.attest().nodes) == ["server", "edge-1", "edge-3"] and rig.site.attest().coherent
    assert "edge-2" in rig.site.fleet.registry().site.revoked

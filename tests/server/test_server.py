"""What the server accepts from edges and coordinators."""

from contextlib import nullcontext

import pytest
import torch

from splitaudit_common.errors import InputError, NodeError
from splitaudit_common.evidence.questions import Calibration, Recalibration
from splitaudit_common.node.jobs import job_id
from splitaudit_common.rpc.messages import to_message
from splitaudit_common.rpc.tensors import StreamDigest, pack
from splitaudit_common.rpc.v1 import node_pb2 as pb, questions_pb2
from splitaudit_common.rpc.v1.node_pb2_grpc import ComputeStub
from support import as_edge

SMASHED = torch.rand(4, 64, 2, 2)


def test_the_server_answers_only_the_pairs_that_it_serves(opened):
    client, live = as_edge(opened), opened.nodes["edge-1"].live

    def serve(version, state, tensor=SMASHED):
        request = pack(pb.Packet(request=pb.Packet.Request(version=version, edge_state=state)), [tensor])
        with client.stream(ComputeStub(client.channel).Serve, request) as replies:
            return list(replies)

    pair = live.version.digest(), live.expected.id
    assert list(serve(*pair)[0].tensors[0].shape) == [4, 10]
    for wrong, error, message in [
        (("0" * 64, pair[1]), NodeError, "not served"),
        ((pair[0], "0" * 64), NodeError, "does not belong to version"),
        ((*pair, SMASHED.double()), InputError, "float64"),
        ((*pair, SMASHED[:, :3]), InputError, r"\(4, 3, 2, 2\)"),
        ((*pair, SMASHED * torch.nan), InputError, "input holds NaN"),
        ((*pair, SMASHED[:0]), InputError, "has 0 samples"),
    ]:
        with pytest.raises(error, match=message):
            serve(*wrong)


@pytest.mark.parametrize(
    ("numbers", "commits", "error"),
    [
        ([0, 1], True, None),
        ([0, 1], False, None),
        ([0], True, "does not match"),
        ([1, 0], True, "out of order"),
    ],
)
def test_a_job_has_a_result_only_after_a_true_commit(opened, numbers, commits, error):
    server, client, lease = opened.site.fleet.server, as_edge(opened), "f" * 32
    calibration = Calibration(part="all", estimator="ema", batch_size=4)
    pair = opened.nodes["server"].live.version.pair("edge-1")
    question = Recalibration(edge="edge-1", pair=pair, location="server", calibration=calibration)
    request = pb.RecalibrateRequest(
        lease=lease, questions=[to_message(question, questions_pb2.Recalibration)]
    )
    packets, digest = [pb.Packet(begin=pb.Packet.Begin(job=job_id(request), batches=2))], StreamDigest()
    for batch in (pb.Packet.Batch(number=number) for number in numbers):
        digest.add(batch, [SMASHED])
        packets += pack(pb.Packet(batch=batch), [SMASHED])
    packets += [pb.Packet(commit=pb.Packet.Commit(batches=2, digest=digest.value()))] * commits

    with server.stream(server.stub.Hold, pb.Lease(id=lease)) as held:
        next(held)
        with server.stream(server.stub.Recalibrate, request) as events:
            assert next(events).HasField("ready")
            refusal = pytest.raises(InputError, match=error) if error else nullcontext()
            with refusal, client.stream(ComputeStub(client.channel).Drive, iter(packets)) as replies:
                list(replies)
            if commits and not error:
                assert next(events).HasField("result")
            else:
                with pytest.raises(NodeError, match="did not finish"):
                    next(events)
    assert opened.site.attest().coherent


def test_the_registry_and_the_pointer_change_by_compare_and_swap(opened):
    server = opened.site.fleet.server
    stale = server.read_registry()
    opened.site.tag("live", "mine")
    with pytest.raises(NodeError, match="another coordinator"):
        server.write_registry(stale)
    with pytest.raises(NodeError, match="another coordinator"):
        server.activate([opened.nodes["server"].live.version], expected=[])
    assert "mine" in server.read_registry().tags

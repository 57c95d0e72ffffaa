"""What the server accepts from edges and coordinators."""

from contextlib import nullcontext
from datetime import datetime, timezone

import pytest
import torch

from splitaudit.judging.evidence import open_testimony
from splitaudit_common.errors import InputError, NodeError
from splitaudit_common.evidence.questions import Calibration, Epoch, Recalibration
from splitaudit_common.identity.signing import Signed
from splitaudit_common.node.jobs import job_id
from splitaudit_common.rpc.jobs import JobRequest
from splitaudit_common.rpc.pieces import in_pieces
from splitaudit_common.rpc.tensors import StreamDigest, pack
from splitaudit_common.rpc.v1 import node_pb2 as pb
from splitaudit_common.rpc.v1.node_pb2_grpc import ComputeStub, RegistryStub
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
    request = JobRequest(lease=lease, edge="edge-1", questions=(question,)).to_json()
    packets, digest = [pb.Packet(begin=pb.Packet.Begin(job=job_id(request), batches=2))], StreamDigest()
    for batch in (pb.Packet.Batch(number=number) for number in numbers):
        digest.add(batch, [SMASHED])
        packets += pack(pb.Packet(batch=batch), [SMASHED])
    packets += [pb.Packet(commit=pb.Packet.Commit(batches=2, digest=digest.value()))] * commits

    with server.stream(server.stub.Hold, pb.Lease(id=lease)) as held:
        next(held)
        with server.stream(server.stub.RunJob, pb.Json(json=request)) as events:
            assert next(events).HasField("ready")
            refusal = pytest.raises(InputError, match=error) if error else nullcontext()
            with refusal, client.stream(ComputeStub(client.channel).Drive, iter(packets)) as replies:
                list(replies)
            if commits and not error:
                signed = server.read(Signed, b"".join(event.piece for event in events))
                testimony = open_testimony(
                    signed, opened.site.fleet.keyring.trust, lease, "", datetime.now(timezone.utc)
                )
                assert [fact.question for fact in testimony.facts] == [question]
            else:
                with pytest.raises(NodeError, match="did not finish"):
                    next(events)
    assert opened.site.attest().coherent


def test_questions_that_cannot_share_a_job_are_refused(opened):
    server, pair = opened.site.fleet.server, opened.nodes["server"].live.version.pair("edge-1")
    epoch = Epoch(edge="edge-1", pair=pair, method="train", batch_size=4, learning_rate=0.1)

    def recalibration(edge="edge-1", batch_size=4):
        calibration = Calibration(part="all", estimator="ema", batch_size=batch_size)
        return Recalibration(edge=edge, pair=pair, location="server", calibration=calibration)

    for questions, message in [
        ([], "from 1 to 256 questions, not 0"),
        ([recalibration()] * 257, "not 257"),
        ([recalibration(), epoch], "agree on their kind"),
        ([recalibration(), recalibration(batch_size=8)], "agree on their calibration"),
        ([epoch, epoch], "only one question"),
        ([recalibration("edge-2")], "about edge-2 cannot be answered by edge-1"),
    ]:
        request = pb.Json(json=JobRequest(lease="f" * 32, edge="edge-1", questions=questions).to_json())
        with pytest.raises(InputError, match=message), server.stream(server.stub.RunJob, request) as events:
            next(events)


def test_the_registry_and_the_pointer_change_by_compare_and_swap(opened):
    server = opened.site.fleet.server
    stale = server.read_registry()
    opened.site.tag("live", "mine")
    with pytest.raises(NodeError, match="another coordinator"):
        server.write_registry(stale)
    with pytest.raises(NodeError, match="another coordinator"):
        server.activate([opened.nodes["server"].live.version], expected=[])
    assert "mine" in server.read_registry().tags


def test_a_registry_of_over_4_mib_is_written_and_read_and_a_part_of_one_changes_nothing(opened):
    fleet = opened.site.fleet
    live = opened.nodes["server"].live.name
    tags = {f"tag-{number}": live for number in range(60_000)}
    fleet.change_registry(lambda registry: {"tags": registry.tags | tags})
    written = fleet.registry()
    assert len(written.to_json()) > 4 << 20 and tags.items() <= written.tags.items()

    following = written.model_copy(update={"generation": written.generation + 1})
    with pytest.raises(InputError, match="the registry is not valid"):
        fleet.server.call(RegistryStub(fleet.server.channel).Write, iter(list(in_pieces(following))[:-1]))
    opened.start("server")
    assert opened.site.fleet.registry() == written
    opened.site.tag("live", "mine")
    assert "mine" in opened.site.fleet.registry().tags

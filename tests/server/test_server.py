"""What the server accepts from edges and coordinators."""

from contextlib import nullcontext
from datetime import datetime, timezone

import pytest
import torch

from splitaudit.cluster.registry_copy import as_the_server_has_it
from splitaudit.judging.evidence import open_testimony
from splitaudit_common.documents import now
from splitaudit_common.errors import InputError, NodeError
from splitaudit_common.evidence.questions import Calibration, Epoch, Forget, Recalibration
from splitaudit_common.evidence.version import ErasureRequest
from splitaudit_common.identity.signing import Signed
from splitaudit_common.node.jobs import job_id
from splitaudit_common.registry import transitions
from splitaudit_common.registry.merging import Knowledge, KnownRequest
from splitaudit_common.registry.tables import PAGE_ENTRIES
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


def test_the_pointer_changes_by_compare_and_swap(opened):
    with pytest.raises(NodeError, match="another coordinator"):
        opened.site.fleet.server.activate([opened.nodes["server"].live.version], expected=[])


def test_a_long_registry_is_read_by_the_page_and_a_part_of_a_transition_changes_nothing(opened):
    fleet, live = opened.site.fleet, opened.nodes["server"].live.name
    edges = tuple(f"edge-{number:030}" for number in range(500))
    request = ErasureRequest(forget=Forget(), before=live, opened=now(), edges=edges, state="cancelled")
    requests = [KnownRequest(name=f"r{number}", filed=request) for number in range(2 * PAGE_ENTRIES)]
    merge = transitions.Merge(knowledge=Knowledge(requests=requests))
    pieces = list(in_pieces(merge.named()))
    with pytest.raises(InputError, match="is not valid"):
        fleet.server.call(RegistryStub(fleet.server.channel).Apply, iter(pieces[:-1]))
    assert len(pieces) > 4 and not fleet.registry().erasures
    written = fleet.change(merge).snapshot()
    assert list(written.erasures) == [known.name for known in requests]
    opened.start("server")
    assert as_the_server_has_it(opened.site.fleet.server).snapshot() == written


def test_a_server_that_was_put_back_and_has_moved_on_is_told_what_it_lost(opened):
    fleet, file = opened.site.fleet, opened.folder / "server" / "store" / "registry.db"
    old = file.read_bytes()
    opened.site.erasure.open("one", 1)
    opened.stop("server")
    file.unlink()
    file.write_bytes(old)
    opened.start("server")
    for number in range(fleet.database.registry.generation):
        opened.site.fleet.server.apply(transitions.NoteRollback(target=str(number)))
    assert "one" not in as_the_server_has_it(opened.site.fleet.server).erasures
    assert opened.site.erasure.list().requests[0].state == "open"
    assert "one" in as_the_server_has_it(opened.site.fleet.server).erasures

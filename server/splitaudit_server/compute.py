"""The two streams that edges open: serving, which pins a version, and a job's numbered batches."""

from collections.abc import Callable, Iterator

from torch import Tensor

from splitaudit_common.errors import InputError, IntegrityError, NodeError, OutageError, short
from splitaudit_common.node import heap
from splitaudit_common.node.node import Node
from splitaudit_common.rpc.channels import is_on_this_machine
from splitaudit_common.rpc.serving import Context, caller_of
from splitaudit_common.rpc.tensors import StreamDigest, pack, unpack
from splitaudit_common.rpc.v1.node_pb2 import Empty, Packet
from splitaudit_common.rpc.v1.node_pb2_grpc import ComputeServicer
from splitaudit_server.service import OpenJob, OpenJobs

Messages = Iterator[tuple[Packet, list[Tensor]]]


class ComputeService(ComputeServicer):
    """Runs the server's half on the activations that edges send."""

    def __init__(
        self,
        node: Node,
        jobs: OpenJobs,
        revoked: Callable[[str], bool] = lambda _: False,
        require_in_step: Callable[[], None] = lambda: None,
    ) -> None:
        self._node, self._jobs, self._revoked = node, jobs, revoked
        self._require_in_step = require_in_step

    def require_ready(self) -> object:
        self._require_in_step()
        return self._node.live

    def _admit(self, context: Context) -> str:
        edge = caller_of(context).name
        if self._revoked(edge):
            raise NodeError(f"{edge} has been revoked. Add the device again, under a new name.")
        return edge

    def _messages(self, packets: Iterator[Packet], context: Context) -> Messages:
        """Yields the messages, and checks the caller at each, since TLS misses a later revocation."""
        # Stops a few bytes that stand for gigabytes of zeros, before any memory is taken for them.
        most = min(self._node.config.limits.message_mib << 20, self._node.largest_half.largest_batch_bytes())
        for message in unpack(packets, most):
            try:
                self._admit(context)
            except IntegrityError as expired:  # The edge then connects again, with a renewed certificate.
                raise OutageError(str(expired)) from expired
            yield message

    def Serve(self, request_iterator: Iterator[Packet], context: Context) -> Iterator[Packet]:
        edge = self._admit(context)
        for head, tensors in self._messages(request_iterator, context):
            self._require_in_step()
            version = head.request.version
            served = self._node.served.get(version)
            if served is None:
                raise NodeError(
                    f"{edge} asks for version {short(version)}, which is not served. "
                    "Bring it up to date with: splitaudit rollout"
                )
            if served.version.state_of(edge) != head.request.edge_state:
                raise NodeError(f"{edge} runs a state that does not belong to version {short(version)}")
            yield from pack(Packet(plain=Empty()), served.run(tensors))

    def Sound(self, request: Packet, context: Context) -> Empty:
        self._admit(context)
        return Empty()

    def Drive(self, request_iterator: Iterator[Packet], context: Context) -> Iterator[Packet]:
        edge, messages = self._admit(context), self._messages(request_iterator, context)
        begin = next(messages, (Packet(), []))[0].begin
        job = self._jobs.pop((begin.job, edge), None)
        if job is None:
            raise OutageError(f"no such job is open for {edge}")
        job.work.beside_its_edge = is_on_this_machine(context.peer())
        try:
            with job.work.driving():
                yield from _drive(job, begin, messages)
        finally:
            job.over.set()


def _drive(job: OpenJob, begin: Packet.Begin, messages: Messages) -> Iterator[Packet]:
    """Answers a job's batches in order, and commits only if all that were declared have come."""
    digest, seen = StreamDigest(), dict.fromkeys(job.work.feeds, 0)
    for head, tensors in messages:
        if job.over.is_set():
            raise OutageError("the coordinator has closed the job")
        if head.HasField("commit"):
            counts = {head.commit.batches, *seen.values()}
            if counts != {begin.batches} or head.commit.digest != digest.value():
                raise InputError(f"the commit does not match the {begin.batches} batches that were declared")
            job.facts = job.work.commit(begin)
            yield Packet(plain=Empty())
            return
        if head.HasField("weights"):
            yield from pack(Packet(plain=Empty()), job.work.exchange(head.weights, tensors))
            continue
        batch = head.batch
        if not head.HasField("batch") or batch.feed not in seen:
            raise InputError("a job takes only batches of its own feeds, and a commit")
        # A gradient carries the number of the batch that it belongs to.
        if batch.number + batch.gradient != seen[batch.feed] or batch.number >= begin.batches:
            raise InputError(f"batch {batch.number} is out of order: {seen[batch.feed]} came before it")
        seen[batch.feed] += not batch.gradient
        digest.add(batch, tensors)
        yield from pack(Packet(batch=batch), job.work.answer(batch, tensors))
        job.work.after_answering(batch)
        heap.after_batch()

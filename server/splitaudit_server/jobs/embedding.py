"""The server's share of a frozen part, whose output the edge keeps."""

from collections.abc import Sequence

from torch import Tensor

from splitaudit_common.evidence.answers import Derived, Fact
from splitaudit_common.evidence.questions import Embed
from splitaudit_common.models.freezing import Freezing
from splitaudit_common.node.service import Job
from splitaudit_common.rpc.v1.node_pb2 import Packet
from splitaudit_common.runtimes.cores import cores_for
from splitaudit_server.jobs.job import ServerJob, declared


class EmbeddingJob(ServerJob):
    """Runs the server's frozen layers, and sends their output back for the edge to cache."""

    def __init__(self, job: Job, questions: list[Embed]) -> None:
        node, lease = job.node, job.lease
        [self._question] = questions
        state = node.state(self._question.pair.server, lease)
        self._half, self._module = node.half, node.half.bind(state)
        self._freezing = Freezing.of(node.half, self._question.frozen, state)
        self.feeds = (0,) if self._freezing.on_server else ()

    def answer(self, batch: Packet.Batch, tensors: list[Tensor]) -> list[Tensor]:
        with cores_for(tensors[0]):
            return self._freezing.early.run(self._module, self._half.from_wire(tensors))

    def commit(self, begin: Packet.Begin) -> Sequence[Fact]:
        return [
            Fact(question=self._question, answer=Derived(state=self._question.pair.server, **declared(begin)))
        ]

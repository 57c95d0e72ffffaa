"""The range of each activation of the server's half, to which an int8 export is fitted."""

from collections.abc import Sequence

from torch import Tensor

from splitaudit_common.evidence.answers import Fact, Ranges
from splitaudit_common.evidence.questions import FindRanges
from splitaudit_common.node.service import Job
from splitaudit_common.rpc.v1.node_pb2 import Packet
from splitaudit_server.jobs.job import ServerJob


class RangesJob(ServerJob):
    feeds = (0,)

    def __init__(self, job: Job, questions: list[FindRanges]) -> None:
        from splitaudit_common.runtimes.sessions import RangeFinder  # A server may lack ONNX Runtime.

        [self._question], self._half = questions, job.node.half
        state = job.node.state(self._question.pair.server, job.lease)
        self._finder = RangeFinder(job.node.runtime.blueprint, state)

    def answer(self, batch: Packet.Batch, tensors: list[Tensor]) -> list[Tensor]:
        self._half.from_wire(tensors, place=False)  # This refuses tensors of another shape.
        self._finder(tensors)
        return []

    def commit(self, begin: Packet.Begin) -> Sequence[Fact]:
        answer = Ranges(ranges=self._finder.ranges, samples=begin.samples, data=begin.data)
        return [Fact(question=self._question, answer=answer)]

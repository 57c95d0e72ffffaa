"""New running statistics for the server's half."""

from collections.abc import Sequence

from torch import Tensor

from splitaudit_common.evidence.answers import Derived, Fact
from splitaudit_common.evidence.questions import SIDES, Recalibration
from splitaudit_common.models.recalibration import CalibrationPass
from splitaudit_common.node import cores
from splitaudit_common.node.jobs import calibration_feeds, feed_of
from splitaudit_common.node.lease import Lease, Scratch
from splitaudit_common.node.node import Node
from splitaudit_common.rpc.v1.node_pb2 import Packet
from splitaudit_server.jobs.job import ServerJob, declared


class RecalibrationJob(ServerJob):
    """Estimates the running statistics of several server states anew, in one pass over the data."""

    def __init__(self, node: Node, lease: Lease, questions: list[Recalibration]) -> None:
        self._node, self._lease, self._questions = node, lease, questions
        self._feeds = calibration_feeds(questions)
        estimator = questions[0].calibration.estimator
        self._passes = {
            number: CalibrationPass(
                node.half,
                [(node.state(state, lease), True) for state in feed.servers],
                estimator,
                outputs=False,
            )
            for number, feed in enumerate(self._feeds)
            if feed.servers
        }
        self.feeds = list(self._passes)

    def answer(self, batch: Packet.Batch, tensors: list[Tensor]) -> list[Tensor]:
        with cores.shared_if(self.beside_its_edge and not self._questions[0].calibration.roster):
            list(self._passes[batch.feed].feed(self._node.half.from_wire(tensors)))
        return []

    def commit(self, begin: Packet.Begin) -> Sequence[Fact]:
        facts = []
        for question in (asked for asked in self._questions if "server" in SIDES[asked.location]):
            feed, parent = feed_of(question, self._feeds), question.pair.server
            state, layers = self._passes[feed].result(self._feeds[feed].servers.index(parent))
            platform = self._node.platform if question.calibration.roster else ""
            answer = Derived(state=state.id, layers=layers, platform=platform, **declared(begin))
            facts.append(Fact(question=question, answer=answer))
            self._lease.add(Scratch(state, "derive", parent, facts[-1]))
        return facts

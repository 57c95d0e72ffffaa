"""New running statistics for the server's half."""

from collections.abc import Sequence

from torch import Tensor

from splitaudit_common.evidence.answers import Derived, Fact
from splitaudit_common.evidence.questions import SIDES, Recalibration
from splitaudit_common.node.jobs import calibration_feeds, feed_of
from splitaudit_common.node.lease import Scratch
from splitaudit_common.node.service import Job
from splitaudit_common.rpc.v1.node_pb2 import Packet
from splitaudit_server.jobs.job import ServerJob, declared


class RecalibrationJob(ServerJob):
    """Estimates the running statistics of several server states anew, in one pass over the data."""

    def __init__(self, job: Job, questions: list[Recalibration]) -> None:
        node, lease = job.node, job.lease
        self._node, self._lease, self._questions = node, lease, questions
        self._feeds = calibration_feeds(questions)
        estimator = questions[0].calibration.estimator
        self._passes = {
            number: node.runtime.calibration(
                [(node.state(state, lease), True) for state in feed.servers], estimator, outputs=False
            )
            for number, feed in enumerate(self._feeds)
            if feed.servers
        }
        self.feeds = list(self._passes)

    def answer(self, batch: Packet.Batch, tensors: list[Tensor]) -> list[Tensor]:
        # A pass with a roster may be replayed, which takes the same number of threads.
        shares_cores = self.beside_its_edge and not self._questions[0].calibration.roster
        list(self._passes[batch.feed].feed(tensors, shares_cores))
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

"""The server's Node service: it opens a job for one edge, and waits until that edge commits."""

import threading
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from splitaudit_common.errors import OutageError
from splitaudit_common.evidence.answers import Answer, Fact, StoreListing
from splitaudit_common.evidence.questions import Enquiry, Solve, TakeStock
from splitaudit_common.evidence.requests import Wiping
from splitaudit_common.identity.keyring import Keyring
from splitaudit_common.node.lease import Lease
from splitaudit_common.node.node import Node
from splitaudit_common.node.service import Job, NodeService, Work
from splitaudit_common.rpc.serving import when_over
from splitaudit_common.rpc.v1 import node_pb2 as pb
from splitaudit_server.held_sums import HeldSums
from splitaudit_server.jobs import JOBS
from splitaudit_server.jobs.job import ServerJob
from splitaudit_server.solving import solve


@dataclass
class OpenJob:
    """A job that the coordinator has opened, and that waits for its edge to drive it."""

    work: ServerJob
    over: threading.Event = field(default_factory=threading.Event)
    facts: Sequence[Fact] | None = None  # Only a commit sets this.


# The key is a job's id and its edge. The edge that drives a job takes it out, so that it runs only once.
OpenJobs = dict[tuple[str, str], OpenJob]


class ServerService(NodeService):
    """Holds the server's end of each job open, while ComputeService takes the edge's batches."""

    def __init__(self, node: Node, keyring: Keyring) -> None:
        super().__init__(node, keyring)
        self.jobs: OpenJobs = {}
        self._sums = HeldSums(node.config.store)

    def answer(self, lease: Lease, question: Enquiry) -> Generator[pb.JobEvent, None, Answer]:
        if isinstance(question, Solve):
            return solve(self.node, lease, question)
        return (yield from super().answer(lease, question))

    def stock(self, question: TakeStock) -> Generator[pb.JobEvent, None, StoreListing]:
        listing = yield from super().stock(question)
        return listing.replacing(sums=self._sums.sources(), cached_from=self._sums.made_by())

    def wipe(self, order: Wiping) -> Iterator[pb.JobEvent]:
        yield from super().wipe(order)
        self._sums.keep_only(order.keep_sums, self.node.store.ids())

    def work(self, job: Job, questions: list[Any]) -> Work:
        self.jobs[job.id, job.edge] = opened = OpenJob(JOBS[job.kind](job, questions))
        when_over(job.context, opened.over.set)
        try:
            yield pb.JobEvent(ready=pb.Empty())
            opened.over.wait()
        finally:
            opened.work.close()
            if self.jobs.get((job.id, job.edge)) is opened:  # The same job may have been opened again.
                self.jobs.pop((job.id, job.edge), None)
        if opened.facts is None:
            raise OutageError(f"{job.edge} did not finish the job")
        return opened.facts

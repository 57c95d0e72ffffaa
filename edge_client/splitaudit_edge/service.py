"""The edge's Node service: it drives every job, since it has the data."""

from collections.abc import Callable, Generator, Iterator
from typing import Any

from splitaudit_common.errors import NodeError
from splitaudit_common.evidence.answers import Answer, Fact, Stock
from splitaudit_common.evidence.description import Obeyed, Plan
from splitaudit_common.evidence.questions import Account, Enquiry, Forget, Survey, TakeRoster, TakeStock
from splitaudit_common.evidence.requests import Excluding, Locating, Wiping
from splitaudit_common.identity.keyring import Keyring
from splitaudit_common.node.lease import Lease
from splitaudit_common.node.node import Node
from splitaudit_common.node.service import Job, NodeService, Work, progress
from splitaudit_common.rpc.jobs import EMBED, EVALUATE, FINE_TUNE, RECALIBRATE, SUM_GRADIENTS, TRAIN, JobKind
from splitaudit_common.rpc.messages import from_message
from splitaudit_common.rpc.pieces import received, reply
from splitaudit_common.rpc.serving import Context
from splitaudit_common.rpc.v1 import node_pb2 as pb
from splitaudit_edge.dataset import EdgeDataset
from splitaudit_edge.driving import Driver
from splitaudit_edge.embedding import embed
from splitaudit_edge.erasing import Erasing
from splitaudit_edge.evaluation import evaluate
from splitaudit_edge.link import ServerLink
from splitaudit_edge.methods import load_methods
from splitaudit_edge.recalibration import recalibrate
from splitaudit_edge.rescanning import LiveData
from splitaudit_edge.training import fine_tune, sum_gradients, train

JOBS: dict[JobKind, Callable[[Driver, list[Any]], Work]] = {
    RECALIBRATE: recalibrate,
    EVALUATE: evaluate,
    TRAIN: train,
    SUM_GRADIENTS: sum_gradients,
    FINE_TUNE: fine_tune,
    EMBED: embed,
}


class EdgeService(NodeService):
    def __init__(self, node: Node, keyring: Keyring, data: LiveData, link: ServerLink) -> None:
        super().__init__(node, keyring)
        self._live, self._link, self._methods = data, link, load_methods(node.config.methods)

    @property
    def _data(self) -> EdgeDataset:
        return self._live.current

    @property
    def _erasing(self) -> Erasing:
        return Erasing(self.node, self._data)

    def plans(self) -> dict[str, Plan]:
        return {name: method.plan() for name, method in self._methods.items()}

    def exclusions(self) -> dict[str, Obeyed]:
        return {name: Obeyed(contents=e.given, purged=e.purged) for name, e in self._data.exclusions.items()}

    def _decoded(self) -> Generator[pb.JobEvent, None, EdgeDataset]:
        yield from (progress(done, total) for done, total in self._live.decode(self.leases))
        return self._data.as_of_now()

    def _refuse_if_stale(self) -> None:
        if self._live.stale:
            raise NodeError(
                "its files have changed while another command is using them. Try again after that."
            )

    def Probe(self, request: pb.Empty, context: Context) -> pb.Empty:
        self._link.ping()
        return pb.Empty()

    def Survey(self, request: pb.SurveyRequest, context: Context) -> Iterator[pb.JobEvent]:
        lease, forget = self.leases[request.lease], from_message(request.forget, Forget)
        data = yield from self._decoded()
        held = data.learn_records(forget, request.records, lease)
        summary = data.summary(data.erased(forget, lease), forget)
        yield self.result(lease, [Fact(question=Survey(forget=forget), answer=summary)], held)

    def Locate(self, request_iterator: Iterator[pb.Json], context: Context) -> Iterator[pb.JobEvent]:
        asked = received(Locating, request_iterator)
        yield from self._decoded()
        if asked.ids:  # one might name a photo that it has not taken in
            self._refuse_if_stale()
        yield from reply(self._erasing.locate(asked))

    def ExcludeContent(self, request_iterator: Iterator[pb.Json], context: Context) -> Iterator[pb.JobEvent]:
        order = received(Excluding, request_iterator)
        yield from self._decoded()
        yield from reply(self._erasing.exclude(order, self.leases[order.trial] if order.trial else None))

    def wipe(self, order: Wiping) -> Iterator[pb.JobEvent]:
        yield from self._decoded()
        self._erasing.wipe(order)
        yield from super().wipe(order)

    def stock(self, question: TakeStock) -> Generator[pb.JobEvent, None, Stock]:
        data = yield from self._decoded()
        names = [name for name in data.exclusions if question.only is None or name in question.only]
        own = {
            "exclusions": {name: self._erasing.excluded(name) for name in names},
            "cached_from": data.frozen.sources,
        }
        return (yield from super().stock(question)).model_copy(update=own)

    def answer(self, lease: Lease, question: Enquiry) -> Generator[pb.JobEvent, None, Answer]:
        if isinstance(question, TakeRoster):
            return (yield from self._decoded()).take_roster(question, lease)
        if isinstance(question, Account):
            known = (yield from self._decoded()).exclusions.get(question.erasure)
            if known and known.purged:  # an original might have been renamed
                self._refuse_if_stale()
            return self._erasing.account(question, lease)
        return (yield from super().answer(lease, question))

    def work(self, job: Job, questions: list[Any]) -> Work:
        data = yield from self._decoded()
        return (yield from JOBS[job.kind](Driver(self.node, data, self._link, self._methods, job), questions))

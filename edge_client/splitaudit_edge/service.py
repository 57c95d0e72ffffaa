"""The edge's Node service: it drives every job, since it has the data."""

from collections.abc import Callable, Generator, Iterator
from typing import Any

from splitaudit_common.errors import InputError
from splitaudit_common.evidence.answers import Excluded, Fact
from splitaudit_common.evidence.description import Plan
from splitaudit_common.evidence.questions import Forget, Survey
from splitaudit_common.identity.keyring import Keyring
from splitaudit_common.node.lease import Lease
from splitaudit_common.node.node import Node
from splitaudit_common.node.service import Job, NodeService, Work, progress
from splitaudit_common.rpc.jobs import EVALUATE, FINE_TUNE, RECALIBRATE, SUM_GRADIENTS, TRAIN, JobKind
from splitaudit_common.rpc.messages import from_message
from splitaudit_common.rpc.serving import Context
from splitaudit_common.rpc.v1 import node_pb2 as pb
from splitaudit_edge.dataset import EdgeDataset
from splitaudit_edge.driving import Driver
from splitaudit_edge.evaluation import evaluate
from splitaudit_edge.exclusions import Exclusion
from splitaudit_edge.link import ServerLink
from splitaudit_edge.methods import load_methods
from splitaudit_edge.recalibration import recalibrate
from splitaudit_edge.training import fine_tune, sum_gradients, train

JOBS: dict[JobKind, Callable[[Driver, list[Any]], Work]] = {
    RECALIBRATE: recalibrate,
    EVALUATE: evaluate,
    TRAIN: train,
    SUM_GRADIENTS: sum_gradients,
    FINE_TUNE: fine_tune,
}


class EdgeService(NodeService):
    def __init__(self, node: Node, keyring: Keyring, data: EdgeDataset, link: ServerLink) -> None:
        super().__init__(node, keyring)
        self._data, self._link = data, link
        self._methods = load_methods(node.config.methods)

    def plans(self) -> dict[str, Plan]:
        return {name: method.plan() for name, method in self._methods.items()}

    def exclusions(self) -> tuple[str, ...]:
        return tuple(self._data.exclusions)

    def _decoded(self) -> Generator[pb.JobEvent, None, EdgeDataset]:
        yield from (progress(done, total) for done, total in self._data.decode())
        return self._data.as_of_now()

    def Probe(self, request: pb.Empty, context: Context) -> pb.Empty:
        self._link.ping()
        return pb.Empty()

    def Survey(self, request: pb.SurveyRequest, context: Context) -> Iterator[pb.JobEvent]:
        lease, forget = self.leases[request.lease], from_message(request.forget, Forget)
        data = yield from self._decoded()
        held = data.learn_records(forget, request.records, lease)
        summary = data.summary(data.erased(forget, lease), forget)
        yield self.result(lease, [Fact(question=Survey(forget=forget), answer=summary)], held)

    def Exclude(self, request: pb.ExcludeRequest, context: Context) -> Iterator[pb.JobEvent]:
        name, forget = request.erasure[:300], from_message(request.forget, Forget)
        data = yield from self._decoded()
        known = data.exclusions.get(name)
        if request.lift and known:
            self.node.log.append("lift", note=name)
            self._data.set_exclusion(name, None)
        elif not request.lift and not known:
            known = Exclusion(forget=forget)
            if not (forget.records and request.joined_later and not data.train.split.paths):
                held = data.learn_records(forget, request.records, lease := Lease(""))
                known = Exclusion.of(forget, data.train, data.erased(forget, lease), held)
            known = known.model_copy(
                update={"purged": request.closed, "rebuilt": request.again and not forget.classes}
            )
            self._data.set_exclusion(name, known)
            self.node.log.append("exclude", note=name)
        yield pb.JobEvent(result=pb.JobEvent.Result(held=known.held if known else ()))

    def Purge(self, request: pb.PurgeRequest, context: Context) -> Iterator[pb.JobEvent]:
        exclusion = (yield from self._decoded()).exclusions.get(request.erasure)
        if exclusion is None:
            raise InputError(f"{request.erasure!r:.80} is not on its exclusion list")
        self._data.set_exclusion(request.erasure, exclusion.model_copy(update={"purged": True}))
        yield from super().Purge(request, context)

    def excluded(self) -> Generator[pb.JobEvent, None, dict[str, Excluded]]:
        data = yield from self._decoded()
        return {name: data.stock_of(name) for name in data.exclusions}

    def work(self, job: Job, questions: list[Any]) -> Work:
        data = yield from self._decoded()
        return (yield from JOBS[job.kind](Driver(self.node, data, self._link, self._methods, job), questions))

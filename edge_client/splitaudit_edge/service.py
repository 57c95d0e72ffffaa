"""The edge's Node service: it drives every job, since it has the data."""

from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splitaudit_common.errors import InputError, IntegrityError, listing
from splitaudit_common.evidence.answers import Derived, Fact
from splitaudit_common.evidence.description import Schedule
from splitaudit_common.evidence.questions import SIDES, Count, Epoch, Forget, Recalibration, Survey
from splitaudit_common.identity.keyring import Keyring
from splitaudit_common.models.half import to_wire
from splitaudit_common.models.recalibration import CalibrationPass
from splitaudit_common.models.trainer import Trainer, seeded
from splitaudit_common.node.jobs import calibration_feeds, feed_of
from splitaudit_common.node.lease import Scratch
from splitaudit_common.node.node import Node
from splitaudit_common.node.service import Job, NodeService, Work, progress
from splitaudit_common.rpc.messages import from_message
from splitaudit_common.rpc.serving import Context
from splitaudit_common.rpc.v1 import node_pb2 as pb
from splitaudit_common.user_code import blame
from splitaudit_edge.batching import calibration_batches, training_batches
from splitaudit_edge.data.source import Array
from splitaudit_edge.evaluation import Evaluation
from splitaudit_edge.holdings import Holdings
from splitaudit_edge.link import ServerLink
from splitaudit_edge.methods import Method, load_methods

Batch = pb.Packet.Batch


class EdgeService(NodeService):
    def __init__(self, node: Node, keyring: Keyring, data: Holdings, link: ServerLink) -> None:
        super().__init__(node, keyring)
        self._data, self._link = data, link
        self._methods = load_methods(node.config.methods)

    def schedules(self) -> dict[str, Schedule]:
        return {name: method.schedule for name, method in self._methods.items()}

    def _decode(self) -> Generator[pb.JobEvent, None, None]:
        yield from (progress(done, total) for done, total in self._data.decode())

    def Survey(self, request: pb.SurveyRequest, context: Context) -> Iterator[pb.JobEvent]:
        lease, forget = self.leases[request.lease], from_message(request.forget, Forget)
        held: list[int] = []
        if forget.records:
            if forget != Forget.of_records(request.records):
                raise InputError("the list of records does not match its digest")
            lease.record_lists[forget.records], held = self._data.find_records(request.records)
        yield from self._decode()
        fact = Fact(
            question=Survey(forget=forget), answer=self._data.summary(self._data.erased(forget, lease))
        )
        yield pb.JobEvent(
            result=pb.JobEvent.Result(signed=self.testify(lease.nonce, [fact]).to_json(), held=held)
        )

    def _rows(self, erased: Array, part: str) -> Array:
        rows = (
            np.flatnonzero(erased == (part == "forget"))
            if part in ("forget", "retain")
            else np.arange(len(erased))
        )
        if len(rows) < 2:
            raise InputError(f"its {part} set has {len(rows)} training samples, and a pass needs two or more")
        return rows

    def _declare(self, batches: list[Array]) -> dict[str, Any]:
        rows = np.concatenate(batches)
        return {"batches": len(batches), "samples": len(rows), "data": self._data.train.digest(rows)}

    def _inputs(self, rows: Array) -> list[Any]:
        return self.node.half.from_wire([self._data.inputs(self._data.train, rows)])

    def recalibrate(self, job: Job, questions: list[Recalibration]) -> Work:
        yield from self._decode()
        calibration, feeds = questions[0].calibration, calibration_feeds(questions)
        rows = self._rows(self._data.erased(calibration.forget, job.lease), calibration.part)
        batches = calibration_batches(rows, calibration)
        declared = self._declare(batches)
        lanes = [(self.node.state(feed.edge, job.lease), feed.updating) for feed in feeds]
        run = CalibrationPass(
            self.node.half, lanes, calibration.estimator, any(feed.servers for feed in feeds)
        )
        with self._link.driving(pb.Packet.Begin(job=job.id, **declared)) as drive, torch.no_grad():
            for number, batch in enumerate(batches):
                for feed, outputs in run.feed(self._inputs(batch)):
                    if feeds[feed].servers:
                        drive.send(Batch(number=number, feed=feed), to_wire(outputs))
                yield progress(number + 1, len(batches))
        for number, lane in enumerate(feeds):
            if not lane.updating and run.result(number)[0].id != lane.edge:
                raise IntegrityError("the edge's state changed during a pass in evaluation mode")
        facts = []
        for question in (each for each in questions if "edge" in SIDES[each.location]):
            state, layers = run.result(feed_of(question, feeds))
            facts.append(Fact(question=question, answer=Derived(state=state.id, layers=layers, **declared)))
            job.lease.add(Scratch(state, "derive", question.pair.edge, facts[-1]))
        return facts

    def evaluate(self, job: Job, questions: list[Count]) -> Work:
        yield from self._decode()
        return (yield from Evaluation(self.node, self._data, self._link, job, questions).run())

    def train(self, job: Job, epoch: Epoch) -> Work:
        if epoch.method not in self._methods:
            raise InputError(f"unknown method {epoch.method!r}; it has {listing(list(self._methods), 20)}")
        yield from self._decode()
        method, erased = self._methods[epoch.method], self._data.erased(epoch.forget, job.lease)
        batches = training_batches(
            self._rows(erased, method.schedule.data), epoch.batch_size, epoch.seed, epoch.number
        )
        declared, total = self._declare(batches), 0.0
        optimiser = self.node.optimiser(epoch.edge_optimiser, job.lease)
        trainer = Trainer(self.node.half, self.node.state(epoch.pair.edge, job.lease), epoch, optimiser)
        with (
            seeded(epoch, self.node.half),
            self._link.driving(pb.Packet.Begin(job=job.id, **declared)) as drive,
        ):
            for number, rows in enumerate(batches):
                smashed = to_wire(trainer.forward(self._inputs(rows)))
                [scores] = drive.ask(Batch(number=number), smashed)
                loss, gradient = _loss(method, scores, self._data.train.labels[rows], erased[rows])
                trainer.backward(smashed, drive.ask(Batch(number=number, gradient=True), [gradient]))
                trainer.step()
                total += loss * len(rows)
                yield progress(number + 1, len(batches))
        state, optimiser, layers = trainer.result()
        answer = Derived(state=state.id, layers=layers, loss=total / declared["samples"], **declared)
        fact = Fact(question=epoch, answer=answer)
        job.lease.add(Scratch(state, "derive", epoch.pair.edge, fact, optimiser=optimiser))
        return [fact]


def _loss(method: Method, scores: Tensor, labels: Array, erased: Array) -> tuple[float, Tensor]:
    """The loss, and its gradient with respect to the scores. Labels never leave the edge."""
    try:
        loss = method.loss(scores.requires_grad_(), torch.from_numpy(labels).long(), torch.from_numpy(erased))
        [gradient] = torch.autograd.grad(loss, scores)
    except Exception as error:
        raise InputError(f"the method's loss failed: {blame(error)}") from error
    if not loss.isfinite():
        raise InputError("training diverged to NaN or infinity. Use a lower --learning-rate.")
    return loss.item(), gradient

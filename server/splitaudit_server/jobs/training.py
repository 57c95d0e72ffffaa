"""The passes with gradients: an epoch, a method's look at the gradients, and a short fine-tune."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from splitaudit_common.errors import InputError
from splitaudit_common.evidence.answers import Derived, Fact
from splitaudit_common.evidence.questions import Epoch, Gradients, Tune
from splitaudit_common.models.trainer import Trainer, seeded
from splitaudit_common.node.jobs import keep_tuned
from splitaudit_common.node.lease import Lease, Scratch
from splitaudit_common.node.node import Node
from splitaudit_common.node.service import Job
from splitaudit_common.rpc.v1.node_pb2 import Packet
from splitaudit_server.jobs.job import ServerJob, declared


class _Backpropagation(ServerJob):
    """Answers each batch of activations with scores, and their gradient with that of the activations."""

    feeds: Sequence[int] = (0,)

    def __init__(self, node: Node, lease: Lease, question: Epoch | Gradients | Tune) -> None:
        self._half, self._lease = node.half, lease
        optimiser = node.optimiser(question.server_optimiser, lease) if isinstance(question, Epoch) else {}
        self._trainer = Trainer(node.half, node.state(question.pair.server, lease), question, optimiser)
        self._leaves: list[Tensor] = []
        self._scores: Tensor | None = None

    def driving(self) -> AbstractContextManager[Any]:
        return torch.enable_grad()

    def answer(self, batch: Packet.Batch, tensors: list[Tensor]) -> list[Tensor]:
        if batch.gradient == (self._scores is None):
            raise InputError("in training, each batch of activations is followed by one gradient")
        if self._scores is None:
            learns = self._trainer.edge_learns
            self._leaves = [
                tensor.requires_grad_(learns and tensor.is_floating_point()) for tensor in tensors
            ]
            # A step that works in place cannot be given a leaf.
            endangered = bool(self._half.overwritten)
            inputs = [leaf.clone() if endangered else leaf for leaf in self._leaves]
            self._scores = self._trainer.forward(self._trainer.inputs(inputs))[0]
            return [self._scores.detach()]
        if [(tensor.shape, tensor.dtype) for tensor in tensors] != [(self._scores.shape, self._scores.dtype)]:
            raise InputError("the gradient does not have the shape and dtype of the scores")
        self._trainer.backward([self._scores], tensors)
        self._scores = None
        leaves = self._leaves if self._trainer.edge_learns else []
        return [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]

    def after_answering(self, batch: Packet.Batch) -> None:
        if batch.gradient:
            self._trainer.step()

    def _check_finished(self) -> None:
        if self._scores is not None:
            raise InputError("the last batch has had no gradient")


class TrainingJob(_Backpropagation):
    """Trains the server's half for one pass over one edge's data."""

    def __init__(self, job: Job, questions: list[Epoch]) -> None:
        node, lease = job.node, job.lease
        [self._epoch] = questions
        self._platform = node.platform if self._epoch.roster else ""
        super().__init__(node, lease, self._epoch)
        if self._epoch.origin and self._epoch.teacher:
            self.feeds, self._teacher = (0, 1), node.half.bind(node.state(self._epoch.origin.server, lease))

    def driving(self) -> AbstractContextManager[Any]:
        return seeded(self._epoch, self._half)

    def answer(self, batch: Packet.Batch, tensors: list[Tensor]) -> list[Tensor]:
        if not batch.feed:
            return super().answer(batch, tensors)
        with torch.no_grad():
            return self._trainer.run(self._half.graph, self._teacher, self._half.from_wire(tensors))

    def exchange(self, weights: Packet.Weights, tensors: list[Tensor]) -> list[Tensor]:
        if weights.topic != "means":
            self._trainer.apply(weights.topic, tensors)
            return []
        epoch = self._epoch
        total = self._lease.gradients.get((epoch.origin, epoch.method, epoch.forget, weights.name))
        if total is None:
            raise InputError(f"the gradients {weights.name!r:.40} were not taken under this lease")
        # Stops data from reaching a state by a way that its log entry does not show.
        named = {(source.edge, source.roster) for source in epoch.sources}
        if epoch.roster and not total.edges.items() <= named:
            raise InputError("the gradients come from rosters that the question does not name")
        return [total.sums[name] / total.batches for name in self._half.weights]

    def commit(self, begin: Packet.Begin) -> Sequence[Fact]:
        self._check_finished()
        state, optimiser, layers = self._trainer.result()
        answer = Derived(state=state.id, layers=layers, platform=self._platform, **declared(begin))
        fact = Fact(question=self._epoch, answer=answer)
        self._lease.add(Scratch(state, "derive", self._epoch.pair.server, fact, optimiser=optimiser))
        return [fact]


@dataclass
class _Total:
    """The sum of a method's gradients over the edges that have had their pass."""

    sums: dict[str, Tensor] = field(default_factory=dict)
    batches: int = 0
    edges: dict[str, str] = field(default_factory=dict)  # This gives the roster that each edge read.


class GradientsJob(_Backpropagation):
    """Adds one edge's gradients, of both halves, to the sums that the lease holds."""

    def __init__(self, job: Job, questions: list[Gradients]) -> None:
        node, lease = job.node, job.lease
        [self._question] = questions
        super().__init__(node, lease, self._question)
        self._of_edge: dict[str, Tensor] | None = None

    def exchange(self, weights: Packet.Weights, tensors: list[Tensor]) -> list[Tensor]:
        names = self._half.weights_on("edge")
        if [tuple(tensor.shape) for tensor in tensors] != [self._half.weights[name] for name in names]:
            raise InputError("the sums do not have the shapes of the edge's weights")
        self._of_edge = dict(zip(names, tensors, strict=True))
        return []

    def commit(self, begin: Packet.Begin) -> Sequence[Fact]:
        self._check_finished()
        if self._of_edge is None:
            raise InputError("the edge has sent no sums")
        asked = self._question
        total = self._lease.gradients.setdefault(
            (asked.pair, asked.method, asked.forget, asked.name), _Total()
        )
        if asked.edge not in total.edges:
            for name, value in (self._of_edge | self._trainer.sums()).items():
                total.sums[name] = total.sums.get(name, 0) + value
            total.batches += begin.batches
            total.edges[asked.edge] = asked.roster
        return [Fact(question=asked, answer=Derived(state=asked.pair.server, **declared(begin)))]


class TuningJob(_Backpropagation):
    """Takes a few steps of fine-tuning on the server's half."""

    def __init__(self, job: Job, questions: list[Tune]) -> None:
        node, lease = job.node, job.lease
        [self._question] = questions
        super().__init__(node, lease, self._question)

    def commit(self, begin: Packet.Begin) -> Sequence[Fact]:
        self._check_finished()
        state = self._trainer.result()[0]
        fact = Fact(question=self._question, answer=Derived(state=state.id, **declared(begin)))
        keep_tuned(self._lease, state, self._question.pair.server, fact)
        return [fact]

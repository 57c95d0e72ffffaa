"""The server's end of each kind of job: what it does with a batch, and what it has made by the commit."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from splitaudit_common.errors import InputError
from splitaudit_common.evidence.answers import Derived, Fact
from splitaudit_common.evidence.questions import SIDES, Count, Epoch, Recalibration
from splitaudit_common.models.recalibration import CalibrationPass
from splitaudit_common.models.sharing import Lane, SharedForward
from splitaudit_common.models.trainer import Trainer, seeded
from splitaudit_common.node.jobs import calibration_feeds, evaluation_feeds, feed_of
from splitaudit_common.node.lease import Lease, Scratch
from splitaudit_common.node.node import Node
from splitaudit_common.rpc.jobs import EVALUATE, RECALIBRATE, TRAIN, JobKind
from splitaudit_common.rpc.v1.node_pb2 import Packet


class ServerJob(ABC):
    feeds: Sequence[int]  # those that must bring every batch

    def driving(self) -> AbstractContextManager[Any]:
        """Entered by the thread that computes."""
        return torch.no_grad()

    @abstractmethod
    def answer(self, batch: Packet.Batch, tensors: list[Tensor]) -> list[Tensor]: ...

    def after_answering(self, batch: Packet.Batch) -> None:  # noqa: B027
        """Work that the edge need not wait for."""

    def commit(self, begin: Packet.Begin) -> Sequence[Fact]:
        return []


class RecalibrationJob(ServerJob):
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
        list(self._passes[batch.feed].feed(self._node.half.from_wire(tensors)))
        return []

    def commit(self, begin: Packet.Begin) -> Sequence[Fact]:
        facts = []
        for question in (each for each in self._questions if "server" in SIDES[each.location]):
            feed, parent = feed_of(question, self._feeds), question.pair.server
            state, layers = self._passes[feed].result(self._feeds[feed].servers.index(parent))
            answer = Derived(state=state.id, layers=layers, **_declared(begin))
            facts.append(Fact(question=question, answer=answer))
            self._lease.add(Scratch(state, "derive", parent, facts[-1]))
        return facts


class EvaluationJob(ServerJob):
    """Returns each state's scores or, for a probe, the features that its head reads."""

    def __init__(self, node: Node, lease: Lease, questions: list[Count]) -> None:
        self._half, self._probing = node.half, questions[0].measure == "probe"
        if self._probing and not node.half.head:
            raise InputError("a probe needs a model whose scores come from a linear layer")
        feeds = evaluation_feeds(questions)
        states = {name: node.state(name, lease) for name in {name for feed in feeds for name in feed.servers}}
        private = frozenset(node.half.keys_of("head") if self._probing else ())
        lanes = {name: Lane(state, node.half.bind(state), private) for name, state in states.items()}
        self._features = torch.empty(0)
        for lane in lanes.values() if self._probing else ():
            lane.module.get_submodule(node.half.head).register_forward_pre_hook(self._note_features)
        self._forwards = [SharedForward(node.half, [lanes[name] for name in feed.servers]) for feed in feeds]
        self.feeds = range(len(feeds))

    def _note_features(self, _: object, inputs: tuple[Tensor, ...]) -> None:
        self._features = inputs[0].reshape(*inputs[0].shape[:2], -1).mean(2)

    def _outputs(self, feed: int, tensors: list[Tensor]) -> Iterator[tuple[int, Tensor]]:
        for lane, outputs in self._forwards[feed](self._half.from_wire(tensors)):
            yield lane, self._features if self._probing else torch.atleast_2d(outputs[0])  # after .squeeze()

    def answer(self, batch: Packet.Batch, tensors: list[Tensor]) -> list[Tensor]:
        outputs = dict(self._outputs(batch.feed, tensors))
        return [torch.stack([outputs[lane] for lane in range(len(outputs))])]


class TrainingJob(ServerJob):
    feeds = (0,)

    def __init__(self, node: Node, lease: Lease, questions: list[Epoch]) -> None:
        [epoch] = questions
        self._half, self._lease, self._epoch = node.half, lease, epoch
        optimiser = node.optimiser(epoch.server_optimiser, lease)
        self._trainer = Trainer(node.half, node.state(epoch.pair.server, lease), epoch, optimiser)
        self._leaves: list[Tensor] = []
        self._scores: Tensor | None = None

    def driving(self) -> AbstractContextManager[Any]:
        return seeded(self._epoch, self._half)

    def answer(self, batch: Packet.Batch, tensors: list[Tensor]) -> list[Tensor]:
        if batch.gradient == (self._scores is None):
            raise InputError("in training, each batch of activations is followed by one gradient")
        if self._scores is None:
            self._leaves = [tensor.requires_grad_(tensor.is_floating_point()) for tensor in tensors]
            # A step that works in place cannot be given a leaf.
            endangered = bool(self._half.overwritten)
            inputs = [leaf.clone() if endangered else leaf for leaf in self._leaves]
            self._scores = self._trainer.forward(self._half.from_wire(inputs, self._trainer.graph))[0]
            return [self._scores.detach()]
        if [(each.shape, each.dtype) for each in tensors] != [(self._scores.shape, self._scores.dtype)]:
            raise InputError("the gradient does not have the shape and dtype of the scores")
        self._trainer.backward([self._scores], tensors)
        self._scores = None
        return [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in self._leaves]

    def after_answering(self, batch: Packet.Batch) -> None:
        if batch.gradient:
            self._trainer.step()

    def commit(self, begin: Packet.Begin) -> Sequence[Fact]:
        if self._scores is not None:
            raise InputError("the last batch has had no gradient")
        state, optimiser, layers = self._trainer.result()
        fact = Fact(question=self._epoch, answer=Derived(state=state.id, layers=layers, **_declared(begin)))
        self._lease.add(Scratch(state, "derive", self._epoch.pair.server, fact, optimiser=optimiser))
        return [fact]


def _declared(begin: Packet.Begin) -> dict[str, Any]:
    return {"samples": begin.samples, "batches": begin.batches, "data": begin.data}


JOBS: dict[JobKind, Callable[[Node, Lease, list[Any]], ServerJob]] = {
    RECALIBRATE: RecalibrationJob,
    EVALUATE: EvaluationJob,
    TRAIN: TrainingJob,
}

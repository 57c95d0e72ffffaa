"""An epoch that several edges take together, in synchronous steps (SplitFed, arXiv:2004.12088).

Whatever they send is put in the order of the question's sources, so that timing decides nothing.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from splitaudit_common.errors import InputError, OutageError
from splitaudit_common.evidence.answers import Derived, Fact
from splitaudit_common.evidence.questions import Epoch
from splitaudit_common.models.trainer import Trainer, seeded
from splitaudit_common.node.lease import Lease, Scratch
from splitaudit_common.node.node import Node
from splitaudit_common.rpc.v1.node_pb2 import Packet
from splitaudit_common.states.state import State
from splitaudit_server.jobs.job import ServerJob, declared

Tensors = list[Tensor]  # These come from one edge, which sends none if it sits a step out.
Combine = Callable[[list[Tensors]], list[Tensors]]


def _check_alike(given: Sequence[Tensors], what: str) -> None:
    if len({tuple((part.shape, part.dtype) for part in tensors) for tensors in given}) > 1:
        raise InputError(f"the edges' {what} differ in shape")


class _Round:
    """Holds the one server half that the edges train, and lets their threads meet at each step.

    The first edge's thread does the computing.
    """

    def __init__(self, node: Node, lease: Lease, epoch: Epoch) -> None:
        self._half, count = node.half, len(epoch.sources)
        state, optimiser = node.state(epoch.pair.server, lease), node.optimiser(epoch.server_optimiser, lease)
        self.trainer = Trainer(node.half, state, epoch, optimiser)
        self.barrier, self.joined, self.steps = threading.Barrier(count), set[int](), 0
        self.made: tuple[State, dict[str, Tensor], tuple[str, ...]] | None = None
        self._given: list[Tensors] = [[]] * count
        self._fault: InputError | None = None
        self._answers: list[Tensors] = []
        self._sizes, self._seen = [0] * count, [0] * count

    def meet(self, place: int, tensors: Tensors, combine: Combine) -> Tensors:
        """Waits for every edge's tensors, has them combined once, and returns this edge's share."""
        self._given[place] = tensors
        try:
            self.barrier.wait()
            if place == 0:
                self._answers = combine(self._given)
            self.barrier.wait()
        except threading.BrokenBarrierError as error:
            raise self._fault or OutageError("another edge has left the epoch") from error
        except InputError as error:  # Otherwise the others would report an outage, which is retried.
            self._fault = error
            raise
        return self._answers[place]

    def _divided(self, tensors: Sequence[Tensor]) -> list[Tensors]:
        parts = [tensor.split(self._sizes) for tensor in tensors]
        return [[part[place] for part in parts] for place in range(len(self._sizes))]

    def forward(self, given: list[Tensors]) -> list[Tensors]:
        """Runs all edges' activations as one batch, so that the server's BatchNorm sees all their classes."""
        present = [self.trainer.inputs(tensors) for tensors in given if tensors]
        self._sizes = [len(tensors[0]) if tensors and tensors[0].ndim else 0 for tensors in given]
        sizes = [size for size, tensors in zip(self._sizes, given, strict=True) if tensors]
        if not present:
            raise InputError("no edge has a batch for this step")
        for values, size in zip(present, sizes, strict=True):
            if not all(isinstance(value, Tensor) and value.shape[:1] == (size,) for value in values):
                raise InputError(
                    "--parallel needs a cut at which only tensors with a row for each sample cross"
                )
        learns = self.trainer.edge_learns
        joined = (torch.cat(parts) for parts in zip(*present, strict=True))
        self._leaves = [leaf.requires_grad_(learns and leaf.is_floating_point()) for leaf in joined]
        [self._scores] = self.trainer.forward(
            [leaf.clone() if self._half.overwritten else leaf for leaf in self._leaves]
        )
        return self._divided([self._scores.detach()])

    def backward(self, given: list[Tensors]) -> list[Tensors]:
        """Backpropagates. Each edge's loss is a mean over its samples, and is weighed by their number."""
        for tensors, [scores] in zip(given, self._divided([self._scores]), strict=True):
            expected = [(scores.shape, scores.dtype)] if len(scores) else []
            if [(tensor.shape, tensor.dtype) for tensor in tensors] != expected:
                raise InputError("the gradient does not have the shape and dtype of the scores")
        shares = [tensors[0] * (len(tensors[0]) / len(self._scores)) for tensors in given if tensors]
        self.trainer.backward([self._scores], [torch.cat(shares)])
        self._seen = [seen + size for seen, size in zip(self._seen, self._sizes, strict=True)]
        leaves = self._leaves if self.trainer.edge_learns else []
        return self._divided([torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves])

    def sum_gradients(self, given: list[Tensors]) -> list[Tensors]:
        _check_alike(present := [tensors for tensors in given if tensors], "gradients")
        self.steps += 1
        return [[sum(parts[1:], parts[0]) for parts in zip(*present, strict=True)]] * len(given)

    def average_buffers(self, given: list[Tensors]) -> list[Tensors]:
        """Averages the edges' buffers by their numbers of samples, as in federated averaging.

        A buffer that is not a float, such as a counter, takes the largest value.
        """
        _check_alike(given, "buffers")
        weights = torch.tensor(self._seen, dtype=torch.float64) / sum(self._seen)

        def combined(parts: Sequence[Tensor]) -> Tensor:
            stacked = torch.stack(list(parts))
            if not stacked.is_floating_point() or (stacked == parts[0]).all():  # Frozen ones stay exact.
                return stacked.amax(0)
            return (stacked.double().movedim(0, -1) * weights).sum(-1).to(stacked)

        self.made = self.trainer.result()
        return [[combined(parts) for parts in zip(*given, strict=True)]] * len(given)


_JOINING = threading.Lock()


class ParallelJob(ServerJob):
    """One edge's part in a round. The edges' questions differ only in their edge, roster and optimiser."""

    feeds = (0,)

    def __init__(self, node: Node, lease: Lease, epoch: Epoch) -> None:
        self._node, self._lease, self._epoch, self._place = node, lease, epoch, epoch.place
        self._key = epoch.model_copy(update={"edge": "", "roster": "", "edge_optimiser": ""})
        with _JOINING:
            self._round: _Round = lease.rounds.get(self._key) or _Round(node, lease, epoch)
            if self._place in self._round.joined:
                raise OutageError(f"{epoch.edge} is already in this epoch")
            lease.rounds[self._key] = self._round
            self._round.joined.add(self._place)
        self._committed = False
        self._messages = 0  # This counts the step's messages, which are activations and then a gradient.

    def driving(self) -> AbstractContextManager[Any]:
        return seeded(self._epoch, self._node.half) if self._place == 0 else nullcontext()

    def answer(self, batch: Packet.Batch, tensors: Tensors) -> Tensors:
        if self._messages != batch.gradient or not tensors or self._round.steps == self._epoch.steps:
            raise InputError(
                "a step is a batch of activations, one gradient, and then the weights' gradients"
            )
        self._messages += 1
        return self._round.meet(
            self._place, tensors, self._round.backward if batch.gradient else self._round.forward
        )

    def after_answering(self, batch: Packet.Batch) -> None:
        if batch.gradient and self._place == 0:
            self._round.trainer.step()

    def exchange(self, weights: Packet.Weights, tensors: Tensors) -> Tensors:
        shared, over = self._round, self._round.steps == self._epoch.steps
        if weights.topic != ("buffers" if over else "step") or self._messages == 1 or shared.made:
            raise InputError(f"{weights.topic!r:.40} came out of turn")
        if over:
            return shared.meet(self._place, tensors, shared.average_buffers)
        for combine in () if self._messages else (shared.forward, shared.backward):
            shared.meet(self._place, [], combine)
        if self._place == 0 and not self._messages:
            shared.trainer.step()
        self._messages = 0
        return shared.meet(self._place, tensors, shared.sum_gradients)

    def commit(self, begin: Packet.Begin) -> Sequence[Fact]:
        if self._round.made is None:
            raise InputError("the epoch has not had all its steps")
        state, optimiser, layers = self._round.made
        answer = Derived(state=state.id, layers=layers, platform=self._node.platform, **declared(begin))
        fact = Fact(question=self._epoch, answer=answer)
        if self._place == 0:
            self._lease.add(Scratch(state, "derive", self._epoch.pair.server, fact, optimiser=optimiser))
        self._committed = True
        return [fact]

    def close(self) -> None:
        if not self._committed:
            self._round.barrier.abort()
        with _JOINING:
            if self._lease.rounds.get(self._key) is self._round:
                del self._lease.rounds[self._key]

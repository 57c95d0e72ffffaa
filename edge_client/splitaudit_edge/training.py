"""This is the edge's end of the passes with gradients: an epoch, a sum of gradients, and a fine-tune."""

import itertools
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from splitaudit_common.errors import InputError, listing
from splitaudit_common.evidence.answers import Derived, Fact
from splitaudit_common.evidence.questions import SCALE, Epoch, Gradients, Tune
from splitaudit_common.models.half import to_wire
from splitaudit_common.models.trainer import Trainer, seeded
from splitaudit_common.node.jobs import keep_tuned
from splitaudit_common.node.lease import Scratch
from splitaudit_common.node.service import Work, progress
from splitaudit_common.rpc.v1.node_pb2 import JobEvent, Packet
from splitaudit_common.user_code import blame
from splitaudit_edge.batching import batches_by_step, in_order, training_batches, tuning_batches
from splitaudit_edge.data.source import Array
from splitaudit_edge.driving import Driver, declare
from splitaudit_edge.frozen_cache import FrozenCache
from splitaudit_edge.link import Drive
from splitaudit_edge.methods import FromGradients, Loss, Method, Phase, descend
from splitaudit_edge.preprocessing import Augment
from splitaudit_edge.selection import Selection

Batch = Packet.Batch


@dataclass
class _Steps:
    """Takes the steps of one pass, sending activations to the server and computing each loss here."""

    driver: Driver
    trainer: Trainer
    loss: Loss
    samples: Selection
    augment: Augment | None = None
    teacher: nn.Module | None = None
    cache: FrozenCache | None = None  # If set, the frozen part's cached output stands in for the samples.

    def _inputs(self, batches: list[Array]) -> Iterator[list[Any]]:
        cache = self.cache
        if cache is None:
            return (self.driver.training_inputs(self.samples, rows, self.augment) for rows in batches)
        places = cache.places_of(self.samples.hashes)
        return (self.trainer.inputs(cache.read(places[rows])) for rows in batches)

    def run(self, drive: Drive, batches: list[Array]) -> Generator[JobEvent, None, float]:
        """Returns the loss, summed over the samples."""
        total, upcoming = 0.0, self._inputs(batches)
        inputs: Any = next(upcoming, None)
        for number, rows in enumerate(batches):
            replies: list[list[Tensor]] = []
            if self.teacher:
                with torch.no_grad():
                    taught = self.driver.node.half.graph.run(self.teacher, [inputs[0].clone()])
                drive.send(Batch(number=number, feed=1), to_wire(taught), replies.append)
            smashed = to_wire(self.trainer.forward(inputs))
            drive.send(Batch(number=number), smashed, replies.append)
            # The next batch is read while the server computes.
            inputs = next(upcoming, None)
            drive.exchange.drain()
            loss, gradient = self._loss(rows, *(scores for [scores] in reversed(replies)))
            drive.send(Batch(number=number, gradient=True), [gradient])
            if self.trainer.edge_learns:
                self.trainer.backward(smashed, drive.exchange.drain())
                self.trainer.step()
            total += loss * len(rows)
            yield progress(number + 1, len(batches))
        return total

    def run_together(
        self, drive: Drive, batches: dict[int, Array], steps: int
    ) -> Generator[JobEvent, None, float]:
        """Trains beside other edges, and returns the loss summed over this edge's samples.

        Every edge applies the sum of all their gradients, so their halves stay the same.
        """
        total, upcoming, numbers = 0.0, self._inputs(list(batches.values())), itertools.count()
        inputs: Any = next(upcoming, None)
        for step in range(steps):
            own = []
            if (rows := batches.get(step)) is not None:
                smashed, number = to_wire(self.trainer.forward(inputs)), next(numbers)
                drive.send(Batch(number=number), smashed)
                inputs = next(upcoming, None)
                loss, gradient = self._loss(rows, *drive.exchange.drain())
                drive.send(Batch(number=number, gradient=True), [gradient])
                if self.trainer.edge_learns:
                    self.trainer.backward(smashed, drive.exchange.drain())
                    own = [self.trainer.gradients()]
                total += loss * len(rows)
            for summed in drive.about_weights("step", own):
                self.trainer.take_gradients(summed)
                self.trainer.step()
            yield progress(step + 1, steps)
        buffers = self.trainer.buffers()
        for buffer, shared in zip(buffers, drive.about_weights("buffers", buffers), strict=True):
            buffer.copy_(shared)
        return total

    def _loss(self, rows: Array, scores: Tensor, *teacher: Tensor) -> tuple[float, Tensor]:
        """Returns the loss, and its gradient with respect to the scores. Labels never leave the edge."""
        labels, erased = torch.from_numpy(self.samples.labels[rows]).long(), self.samples.erased[rows]
        try:
            loss = self.loss(scores.requires_grad_(), labels, torch.from_numpy(erased), *teacher)
            [gradient] = torch.autograd.grad(loss, scores)
        except Exception as error:
            raise InputError(f"the method's loss failed: {blame(error)}") from error
        if not loss.isfinite():
            raise InputError(self.trainer.divergence)
        return loss.item(), gradient


def _method(driver: Driver, name: str) -> Method:
    if name not in driver.methods:
        raise InputError(f"unknown method {name!r}; it has {listing(list(driver.methods), 20)}")
    return driver.methods[name]


def _share_out(steps: _Steps, drive: Drive, method: Method, topic: str, function: FromGradients) -> None:
    """Shows the method the gradients of the whole model, and gives each side its masks or scales."""
    half = steps.driver.node.half
    means = {
        name: dict(zip(half.weights, drive.about_weights("means", name=name), strict=True))
        for name in method.gradients
    }
    try:
        given = function(means)
        if unknown := [name for name in given if name not in half.weights]:
            raise KeyError(f"the model has no weight called {listing(unknown)}")
        factors = {
            name: torch.as_tensor(given.get(name, 1.0)).float().expand(shape).contiguous()
            for name, shape in half.weights.items()
        }
    except Exception as error:
        raise InputError(f"the method's {topic} failed: {blame(error)}") from error
    steps.trainer.apply(topic, [factors[name] for name in half.weights_on("edge")])
    drive.about_weights(topic, [factors[name] for name in half.weights_on("server")])


def train(driver: Driver, questions: list[Epoch]) -> Work:
    node, data, lease, [epoch] = driver.node, driver.data, driver.job.lease, questions
    method, samples = _method(driver, epoch.method), data.select(epoch.forget, lease, epoch.roster)
    main = Phase(method.loss, method.schedule.data)
    phase = {"": main, **({SCALE: main} if method.scales else {}), **method.phases}.get(epoch.phase)
    if phase is None or (epoch.teacher and epoch.origin is not None) != method.teacher:
        raise InputError(f"its method {epoch.method} is not the one that the coordinator has planned for")
    batches: list[Array] = []
    if epoch.steps:
        by_step = batches_by_step(samples.rows(phase.data), epoch)
        batches = list(by_step.values())
    elif epoch.phase != SCALE:
        batches = training_batches(samples.rows(phase.data), epoch.batch_size, epoch.seed, epoch.number)
    declared, optimiser = declare(samples, batches), node.optimiser(epoch.edge_optimiser, lease)
    trainer = Trainer(node.half, node.state(epoch.pair.edge, lease), epoch, optimiser)
    steps = _Steps(driver, trainer, phase.loss, samples)
    if epoch.frozen and epoch.frozen.cached:
        if epoch.shift or epoch.flip or epoch.teacher:
            raise InputError("crops, flips and a teacher need the samples, and not a frozen part's output")
        steps.cache = data.frozen.open(epoch.frozen, driver.cache_terms)
    if epoch.shift or epoch.flip:
        steps.augment = Augment(epoch.shift, epoch.flip, epoch.seed, epoch.number + (epoch.place << 16))
    if epoch.origin and epoch.teacher:
        steps.teacher = node.half.bind(node.state(epoch.origin.edge, lease))
    topic, function = ("scales", method.scales) if epoch.phase == SCALE else ("masks", method.masks)
    with seeded(epoch, node.half), driver.driving(**declared) as drive:
        if function:
            _share_out(steps, drive, method, topic, partial(function, **dict(epoch.constants)))
        total = yield from (
            steps.run_together(drive, by_step, epoch.steps) if epoch.steps else steps.run(drive, batches)
        )
    state, optimiser, layers = trainer.result()
    loss = total / declared["samples"] if batches else None
    platform = node.platform if epoch.roster else ""
    answer = Derived(
        state=state.id, layers=layers, loss=loss, platform=platform, marks=data.marks_fingerprint, **declared
    )
    fact = Fact(question=epoch, answer=answer)
    lease.add(Scratch(state, "derive", epoch.pair.edge, fact, optimiser=optimiser))
    return [fact]


def sum_gradients(driver: Driver, questions: list[Gradients]) -> Work:
    node, data, lease, [asked] = driver.node, driver.data, driver.job.lease, questions
    wanted = _method(driver, asked.method).gradients.get(asked.name)
    if wanted is None or wanted.squared != asked.squared:
        raise InputError(f"its method {asked.method} is not the one that the coordinator has planned for")
    samples = data.select(asked.forget, lease, asked.roster)
    batches = in_order(samples.rows(wanted.data), asked.batch_size)
    declared = declare(samples, batches)
    trainer = Trainer(node.half, node.state(asked.pair.edge, lease), asked, {})
    with torch.enable_grad(), driver.driving(**declared) as drive:
        yield from _Steps(driver, trainer, wanted.loss, samples).run(drive, batches)
        drive.about_weights("sums", list(trainer.sums().values()))
    return [Fact(question=asked, answer=Derived(state=asked.pair.edge, **declared))]


def fine_tune(driver: Driver, questions: list[Tune]) -> Work:
    node, data, lease, [tune] = driver.node, driver.data, driver.job.lease, questions
    samples = data.select(tune.forget, lease)
    relearnt = np.flatnonzero(samples.erased & samples.usable & (samples.labels == tune.label))
    if len(relearnt) < tune.erased:
        raise InputError(f"it holds {len(relearnt)} samples of the class, and relearning takes {tune.erased}")
    batches = tuning_batches(samples.rows("retain"), relearnt, tune)
    declared = declare(samples, batches)
    trainer = Trainer(node.half, node.state(tune.pair.edge, lease), tune, {})
    with torch.enable_grad(), driver.driving(**declared) as drive:
        yield from _Steps(driver, trainer, descend, samples).run(drive, batches)
    state = trainer.result()[0]
    fact = Fact(question=tune, answer=Derived(state=state.id, **declared))
    keep_tuned(lease, state, tune.pair.edge, fact)
    return [fact]

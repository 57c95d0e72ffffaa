"""The edge's end of a training job."""

import torch
from torch import Tensor

from splitaudit_common.errors import InputError, listing
from splitaudit_common.evidence.answers import Derived, Fact
from splitaudit_common.evidence.questions import Epoch
from splitaudit_common.models.half import to_wire
from splitaudit_common.models.trainer import Trainer, seeded
from splitaudit_common.node.lease import Scratch
from splitaudit_common.node.service import Work, progress
from splitaudit_common.rpc.v1.node_pb2 import Packet
from splitaudit_common.user_code import blame
from splitaudit_edge.batching import training_batches
from splitaudit_edge.data.source import Array
from splitaudit_edge.driving import Driver, rows_of
from splitaudit_edge.methods import Method

Batch = Packet.Batch


def train(driver: Driver, questions: list[Epoch]) -> Work:
    node, data, lease, [epoch] = driver.node, driver.data, driver.job.lease, questions
    if epoch.method not in driver.methods:
        raise InputError(f"unknown method {epoch.method!r}; it has {listing(list(driver.methods), 20)}")
    method, erased = driver.methods[epoch.method], data.erased(epoch.forget, lease)
    chosen = rows_of(erased, method.schedule.data, data.usable(epoch.forget, erased))
    batches = training_batches(chosen, epoch.batch_size, epoch.seed, epoch.number)
    declared, total = driver.declare(batches), 0.0
    optimiser = node.optimiser(epoch.edge_optimiser, lease)
    trainer = Trainer(node.half, node.state(epoch.pair.edge, lease), epoch, optimiser)
    with seeded(epoch, node.half), driver.driving(**declared) as drive:
        inputs = driver.inputs(batches[0])
        for number, rows in enumerate(batches):
            smashed = to_wire(trainer.forward(inputs))
            replies: list[list[Tensor]] = []
            drive.send(Batch(number=number), smashed, replies.append)
            if number + 1 < len(batches):  # while the server computes
                inputs = driver.inputs(batches[number + 1])
            drive.exchange.drain()
            [[scores]] = replies
            loss, gradient = _loss(method, scores, data.train.labels[rows], erased[rows])
            trainer.backward(smashed, drive.ask(Batch(number=number, gradient=True), [gradient]))
            trainer.step()
            total += loss * len(rows)
            yield progress(number + 1, len(batches))
    state, optimiser, layers = trainer.result()
    answer = Derived(state=state.id, layers=layers, loss=total / declared["samples"], **declared)
    fact = Fact(question=epoch, answer=answer)
    lease.add(Scratch(state, "derive", epoch.pair.edge, fact, optimiser=optimiser))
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

"""Scores for each state, and the features that its head reads where a measure needs them."""

import threading
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from splitaudit_common.errors import InputError
from splitaudit_common.evidence.questions import Count
from splitaudit_common.models.logits import LastSquash
from splitaudit_common.models.sharing import Lane
from splitaudit_common.node.evaluator import Evaluator, Results
from splitaudit_common.node.jobs import (
    evaluation_feeds,
    footprint_readers,
)
from splitaudit_common.node.lease import Lease
from splitaudit_common.node.node import Node
from splitaudit_common.rpc.v1.node_pb2 import Packet
from splitaudit_server.jobs.job import ServerJob


class EvaluationJob(ServerJob):
    """Runs several server states on each batch. The edge has the labels, and so does the counting."""

    def __init__(self, node: Node, lease: Lease, questions: list[Count]) -> None:
        self._half, self._probing = node.half, questions[0].measure == "probe"
        if self._probing and not node.half.head:
            raise InputError("a probe needs a model whose scores come from a linear layer")
        feeds = evaluation_feeds(questions)
        names = {name for feed in feeds for name in feed.servers}
        states = {name: node.state(name, lease, measuring=True) for name in names}
        lanes = {name: Lane(state, node.half.bind(state)) for name, state in states.items()}
        self._readers = [
            [feed.servers.index(name) for name in footprint_readers(feed, questions) if node.half.head]
            for feed in feeds
        ]
        self._seen = threading.local()
        # Lanes finish depth first, so the last head that ran is that of the lane which has just finished.
        for lane in lanes.values() if self._probing or any(self._readers) else ():
            lane.module.get_submodule(node.half.head).register_forward_pre_hook(self._note_features)
        self._unsquashing = bool(questions[0].logits and node.half.squashing)
        self._evaluators = [
            Evaluator(node.half, [lanes[name] for name in feed.servers], partial(self._reply, readers))
            for feed, readers in zip(feeds, self._readers, strict=True)
        ]
        self.feeds = range(len(feeds))

    def _note_features(self, head: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        """Notes what the head reads. If the head runs at each place or token, it notes their mean."""
        values = torch.atleast_2d(inputs[0])
        if isinstance(head, nn.Linear) and not self._probing:  # Rules 1 fix what a probe reads.
            values = values.movedim(-1, 1)
        self._seen.features = values.reshape(*values.shape[:2], -1).mean(2)

    def _for_every_class(self, scores: Tensor) -> Tensor:
        """Pads the scores, so that a version from before a class was added never predicts that class."""
        lacking = len(self._half.config.classes) - scores.shape[1]
        return nn.functional.pad(scores, (0, lacking), value=-torch.inf) if lacking else scores

    def _reply(self, readers: list[int], results: Results) -> Results:
        """Stacks the results of all lanes. It runs them in one go, so that they stay on one thread."""
        scores, features, squash = {}, {}, LastSquash() if self._unsquashing else None
        with squash or nullcontext():
            for lane, outputs in results:
                output = torch.atleast_2d(outputs[0])  # The model may have squeezed a batch of one.
                scores[lane] = self._for_every_class(squash.logits(output) if squash else output)
                features[lane] = getattr(self._seen, "features", output)
        parts = [[(features if self._probing else scores)[lane] for lane in range(len(scores))]]
        parts += [[features[lane] for lane in readers]] if readers else []
        yield 0, [torch.stack(part, dim=1) for part in parts]

    def answer(self, batch: Packet.Batch, tensors: list[Tensor]) -> list[Tensor]:
        [(_, reply)] = self._evaluators[batch.feed](self._half.from_wire(tensors))
        return [tensor.transpose(0, 1).contiguous() for tensor in reply]

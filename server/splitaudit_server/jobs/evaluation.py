"""Scores for each state, and the features that its head reads where a measure needs them."""

import threading
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from splitaudit_common.errors import InputError
from splitaudit_common.evidence.questions import Count
from splitaudit_common.models.logits import LastSquash
from splitaudit_common.node.jobs import (
    evaluation_feeds,
    footprint_readers,
)
from splitaudit_common.node.service import Job
from splitaudit_common.rpc.v1.node_pb2 import Packet
from splitaudit_common.runtimes.runtime import Results
from splitaudit_common.runtimes.torch_runtime import TorchRuntime
from splitaudit_server.jobs.job import ServerJob


class EvaluationJob(ServerJob):
    """Runs several server states on each batch. The edge has the labels, and so does the counting."""

    def __init__(self, job: Job, questions: list[Count]) -> None:
        node, lease = job.node, job.lease
        runtime, self._probing = node.runtime, questions[0].measure == "probe"
        assert isinstance(runtime, TorchRuntime)
        if self._probing and not runtime.head:
            raise InputError("a probe needs a model whose scores come from a linear layer")
        self._half, self._seen, feeds = runtime.half, threading.local(), evaluation_feeds(questions)
        self._readers = [
            [feed.servers.index(name) for name in footprint_readers(feed, questions) if runtime.head]
            for feed in feeds
        ]
        self._unsquashing = bool(questions[0].logits and self._half.squashing)
        names = {name for feed in feeds for name in feed.servers}
        states = {name: node.state(name, lease, measuring=True) for name in names}
        self._evaluators = [
            runtime.evaluator(
                [states[name] for name in feed.servers],
                job.may_fold,
                partial(self._reply, readers),
                self._watch,
            )
            for feed, readers in zip(feeds, self._readers, strict=True)
        ]
        self.feeds = range(len(feeds))

    def _watch(self, module: nn.Module) -> None:
        """Lanes finish depth first, so the last head that ran is that of the lane which has just finished."""
        if self._probing or any(self._readers):
            head = module.get_submodule(self._half.head)
            head.register_forward_pre_hook(lambda _, inputs: setattr(self._seen, "head_input", inputs[0]))

    def _features(self, head_input: Tensor) -> Tensor:
        """Returns what the head reads. If the head runs at each place or token, this is their mean."""
        values: Tensor = torch.atleast_2d(head_input)
        if self._half.head_width and not self._probing:  # Rules 1 fix what a probe reads.
            values = values.movedim(-1, 1)
        return values.reshape(*values.shape[:2], -1).mean(2)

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
                # ONNX Runtime gives these two as further outputs, since no hook can watch it.
                logits, head_input = outputs[1:] or (
                    squash.logits(output) if squash else output,
                    getattr(self._seen, "head_input", output),
                )
                scores[lane] = self._for_every_class(torch.atleast_2d(logits) if squash else output)
                if self._probing or lane in readers:
                    features[lane] = self._features(head_input)
        parts = [[(features if self._probing else scores)[lane] for lane in range(len(scores))]]
        parts += [[features[lane] for lane in readers]] if readers else []
        yield 0, [torch.stack(part, dim=1) for part in parts]

    def answer(self, batch: Packet.Batch, tensors: list[Tensor]) -> list[Tensor]:
        [(_, reply)] = self._evaluators[batch.feed](tensors)
        return [tensor.transpose(0, 1).contiguous() for tensor in reply]

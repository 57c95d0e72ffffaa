"""The server's end of the job that sums an edge's features."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from splitaudit_common.errors import InputError
from splitaudit_common.evidence.answers import Derived, Fact
from splitaudit_common.evidence.questions import Source, Sum
from splitaudit_common.models.features import features_of
from splitaudit_common.models.half import Half
from splitaudit_common.models.sums import Sums, require_a_linear_head
from splitaudit_common.node.service import Job
from splitaudit_common.rpc.v1.node_pb2 import Packet
from splitaudit_common.runtimes.cores import cores_for
from splitaudit_server.held_sums import Held, HeldSums
from splitaudit_server.jobs.job import ServerJob, declared


class SummingJob(ServerJob):
    """Sends the features of new samples back for the edge to keep, and takes in the change of its sums."""

    feeds = (0,)

    def __init__(self, job: Job, questions: list[Sum]) -> None:
        node, lease = job.node, job.lease
        require_a_linear_head(node.runtime.head_width)
        [self._question], self._node, self._lease = questions, node, lease
        self._store = HeldSums(node.config.store)
        self._old = (
            None if self._question.afresh else self._store.get(self._question.pair, self._question.edge)
        )
        self._new: Held | None = None

    @cached_property
    def _model(self) -> tuple[Half, nn.Module]:
        """Is built only if there are new samples, which an erasure has none of."""
        state = self._node.state(self._question.pair.server, self._lease)
        half = self._node.runtime_of(state).half
        return half, half.bind(state)

    def answer(self, batch: Packet.Batch, tensors: list[Tensor]) -> list[Tensor]:
        half, module = self._model
        with cores_for(tensors[0]):
            return [features_of(half, module, half.from_wire(tensors)).float()]

    def exchange(self, weights: Packet.Weights, tensors: list[Tensor]) -> list[Tensor]:
        old, half = self._old, self._node.half
        if weights.topic == "held":
            name = torch.tensor([*bytes.fromhex(old.roster if old else "")], dtype=torch.uint8)
            return [name, torch.tensor(old.checksum if old else 0)]
        if weights.topic not in ("whole", "change" if old else "whole") or len(tensors) != 4:
            raise InputError(f"{weights.topic!r:.40} came out of turn")
        sums = Sums.received(tensors[:3], half.head_width, len(half.config.classes))
        sums = old.sums + sums if old and weights.topic == "change" else sums
        self._new = Held(self._question.roster, int(tensors[3]), sums)
        return []

    def commit(self, begin: Packet.Begin) -> Sequence[Fact]:
        asked, new = self._question, self._new
        if new is None or int(new.sums.counts.sum()) != begin.samples or (new.sums.counts < 0).any():
            raise InputError(f"the sums do not hold the {begin.samples} samples that were declared")
        self._lease.sums[asked.pair, Source(edge=asked.edge, roster=asked.roster)] = new.sums
        if not asked.afresh and not (self._old and self._old[:2] == new[:2]):
            self._store.put(asked.pair, asked.edge, new)
        return [Fact(question=asked, answer=Derived(state=asked.pair.server, **declared(begin)))]

"""What every job does."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from splitaudit_common.errors import InputError
from splitaudit_common.evidence.answers import Fact
from splitaudit_common.rpc.v1.node_pb2 import Packet


class ServerJob(ABC):
    feeds: Sequence[int]  # those that must bring every batch
    beside_its_edge = False  # on one machine

    def driving(self) -> AbstractContextManager[Any]:
        """Entered by the thread that computes."""
        return torch.no_grad()

    @abstractmethod
    def answer(self, batch: Packet.Batch, tensors: list[Tensor]) -> list[Tensor]: ...

    def exchange(self, weights: Packet.Weights, tensors: list[Tensor]) -> list[Tensor]:
        """Tensors that go with the weights, and not with a batch."""
        raise InputError(f"this job takes no {weights.topic!r:.40}")

    def after_answering(self, batch: Packet.Batch) -> None:  # noqa: B027
        """Work that the edge need not wait for."""

    def close(self) -> None:  # noqa: B027
        """Called however the job ends."""

    def commit(self, begin: Packet.Begin) -> Sequence[Fact]:
        return []


def declared(begin: Packet.Begin) -> dict[str, Any]:
    return {"samples": begin.samples, "batches": begin.batches, "data": begin.data}

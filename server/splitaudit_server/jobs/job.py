"""The base of the server's end of every job."""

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
    """The server's end of one job. It answers each batch, and has a result only at the commit."""

    feeds: Sequence[int]  # Each of these feeds must bring every batch.
    beside_its_edge = False  # The edge runs on the same machine.

    def driving(self) -> AbstractContextManager[Any]:
        """Returns the context in which the job's thread computes."""
        return torch.no_grad()

    @abstractmethod
    def answer(self, batch: Packet.Batch, tensors: list[Tensor]) -> list[Tensor]: ...

    def exchange(self, weights: Packet.Weights, tensors: list[Tensor]) -> list[Tensor]:
        """Takes and returns tensors that go with the weights, and not with a batch."""
        raise InputError(f"this job takes no {weights.topic!r:.40}")

    def after_answering(self, batch: Packet.Batch) -> None:  # noqa: B027
        """Does the work that the edge need not wait for."""

    def close(self) -> None:  # noqa: B027
        """Cleans up, however the job has ended."""

    def commit(self, begin: Packet.Begin) -> Sequence[Fact]:
        return []


def declared(begin: Packet.Begin) -> dict[str, Any]:
    """Returns what the edge declared of its pass, as fields of a Derived answer."""
    return {"samples": begin.samples, "batches": begin.batches, "data": begin.data}

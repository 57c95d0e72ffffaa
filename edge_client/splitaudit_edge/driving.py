"""What the edge's end of every job works with."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from splitaudit_common.config import SERVER
from splitaudit_common.node.node import Node
from splitaudit_common.node.service import Job
from splitaudit_common.rpc.v1.node_pb2 import Packet
from splitaudit_edge.data.source import Array
from splitaudit_edge.job_data import JobData
from splitaudit_edge.link import Drive, ServerLink
from splitaudit_edge.preprocessing import Augment
from splitaudit_edge.selection import Selection

if TYPE_CHECKING:
    from splitaudit_edge.methods import Method


@dataclass(frozen=True)
class Driver:
    """Holds all that the edge needs to drive one job, which is its part because it has the data."""

    node: Node
    data: JobData
    link: ServerLink
    methods: Mapping[str, "Method"]
    job: Job

    def driving(self, **declared: Any) -> AbstractContextManager[Drive]:
        return self.link.driving(Packet.Begin(job=self.job.id, **declared), self.job.replica or SERVER)

    def training_inputs(self, samples: Selection, rows: Array, augment: Augment | None = None) -> list[Any]:
        """Returns inputs that weights may learn from, which have their marks."""
        return self.node.half.from_wire([self.data.inputs(samples, rows, augment, mark=1)])

    @property
    def cache_terms(self) -> str:
        """Names all that a frozen part's output depends on, besides that part and the sample."""
        return self.node.platform + self.data.marks_fingerprint


def declare(samples: Selection, batches: list[Array]) -> dict[str, Any]:
    """Returns what the edge declares of a pass before it begins, and what both sides then log."""
    rows = np.concatenate([np.empty(0, int), *batches])
    return {"batches": len(batches), "samples": len(rows), "data": samples.digest(rows)}

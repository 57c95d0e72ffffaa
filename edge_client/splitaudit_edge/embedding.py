"""This is the edge's end of the job that runs a frozen part once, and caches its output."""

from collections.abc import Sequence

import numpy as np
import torch

from splitaudit_common.evidence.answers import Derived, Fact
from splitaudit_common.evidence.questions import Embed, Forget
from splitaudit_common.models.freezing import Freezing
from splitaudit_common.models.half import to_wire
from splitaudit_common.node.service import Work
from splitaudit_common.runtimes.cores import cores_for
from splitaudit_common.states.tensors import AnyTensor
from splitaudit_edge.driving import Driver
from splitaudit_edge.filling import fill


def embed(driver: Driver, questions: list[Embed]) -> Work:
    node, data, lease, [asked] = driver.node, driver.data, driver.job.lease, questions
    state, samples = node.state(asked.pair.edge, lease), data.select(Forget(), lease, asked.roster)
    freezing, module = Freezing.of(node.half, asked.frozen, state), node.half.bind(state)
    cache = data.frozen.open(asked.frozen, driver.cache_terms, asked.pair, freezing.examples)
    rows = np.flatnonzero(samples.usable & (cache.places_of(samples.hashes) < 0))

    def run(tensors: Sequence[AnyTensor]) -> list[AnyTensor]:
        with cores_for(tensors[0]), torch.no_grad():
            return to_wire(freezing.early.run(module, node.half.from_wire(tensors)))

    with driver.driving(batches=len(rows) if freezing.on_server else 0) as drive:
        yield from fill(driver, drive, cache, samples, rows, run, freezing.on_server)
    return [Fact(question=asked, answer=Derived(state=state.id, samples=len(rows)))]

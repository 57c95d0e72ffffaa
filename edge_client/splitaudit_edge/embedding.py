"""This is the edge's end of the job that runs a frozen part once, and caches its output."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from splitaudit_common.evidence.answers import Derived, Fact
from splitaudit_common.evidence.questions import Embed, Forget
from splitaudit_common.models.freezing import Freezing
from splitaudit_common.models.half import to_wire
from splitaudit_common.node.cores import cores_for
from splitaudit_common.node.service import Work, progress
from splitaudit_common.rpc.v1.node_pb2 import JobEvent, Packet
from splitaudit_edge.data.source import Array
from splitaudit_edge.driving import Driver
from splitaudit_edge.frozen_cache import FrozenCache
from splitaudit_edge.link import Drive
from splitaudit_edge.selection import Selection

REPORT_EVERY = 64
Run = Callable[[list[Any]], list[Any]]


def fill(
    driver: Driver,
    drive: Drive,
    cache: FrozenCache,
    samples: Selection,
    rows: Array,
    run: Run,
    on_server: bool,
) -> Iterator[JobEvent]:
    """Caches the output for these rows, one sample at a time.

    In a batch, the last bits of an output could depend on an erased neighbour.
    """
    cache.check_room(len(rows))
    for number in range(len(rows)):
        inputs = driver.training_inputs(samples, rows[number : number + 1])
        with cores_for(inputs[0]), torch.no_grad():
            outputs = to_wire(run(inputs))
        keep = partial(cache.add, samples.hashes[rows[number]].tobytes())
        if on_server:
            drive.send(Packet.Batch(number=number), outputs, keep)
        else:
            keep(outputs)
        if number % REPORT_EVERY == 0:
            yield progress(number, len(rows))
    drive.exchange.drain()


def embed(driver: Driver, questions: list[Embed]) -> Work:
    node, data, lease, [asked] = driver.node, driver.data, driver.job.lease, questions
    state, samples = node.state(asked.pair.edge, lease), data.select(Forget(), lease, asked.roster)
    freezing, module = Freezing.of(node.half, asked.frozen, state), node.half.bind(state)
    cache = data.frozen.open(asked.frozen, driver.cache_terms, asked.pair, freezing.examples)
    rows = np.flatnonzero(samples.usable & (cache.places_of(samples.hashes) < 0))
    with driver.driving(batches=len(rows) if freezing.on_server else 0) as drive:
        run = partial(freezing.early.run, module)
        yield from fill(driver, drive, cache, samples, rows, run, freezing.on_server)
    return [Fact(question=asked, answer=Derived(state=state.id, samples=len(rows)))]

"""Fills a cache with a frozen part's output for each sample."""

from collections.abc import Iterator
from functools import partial

from splitaudit_common.node.service import progress
from splitaudit_common.rpc.v1.node_pb2 import JobEvent, Packet
from splitaudit_common.runtimes.runtime import Forward
from splitaudit_edge.data.source import Array
from splitaudit_edge.driving import Driver
from splitaudit_edge.frozen_cache import FrozenCache
from splitaudit_edge.link import Drive
from splitaudit_edge.selection import Selection

REPORT_EVERY = 64


def fill(
    driver: Driver,
    drive: Drive,
    cache: FrozenCache,
    samples: Selection,
    rows: Array,
    run: Forward,
    on_server: bool,
) -> Iterator[JobEvent]:
    """Caches the output for these rows, one sample at a time.

    In a batch, the last bits of an output could depend on an erased neighbour.
    """
    cache.check_room(len(rows))
    for number in range(len(rows)):
        outputs = run([driver.data.inputs(samples, rows[number : number + 1], mark=1)])
        keep = partial(cache.add, samples.hashes[rows[number]].tobytes())
        if on_server:
            drive.send(Packet.Batch(number=number), outputs, keep)
        else:
            keep(outputs)
        if number % REPORT_EVERY == 0:
            yield progress(number, len(rows))
    drive.exchange.drain()

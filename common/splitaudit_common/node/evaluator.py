"""Measures many states on batch after batch: with BatchNorm folded in, and a chunk of the batch to a core."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from splitaudit_common.models.cutting import SAMPLES, close
from splitaudit_common.models.half import Half, to_wire
from splitaudit_common.models.pooling import is_plain
from splitaudit_common.models.sharing import Lane, SharedForward
from splitaudit_common.models.sizes import bytes_of, sample_bytes
from splitaudit_common.node import cores

Results = Iterator[tuple[int, list[Any]]]
CHUNK_BYTES = (
    6 << 20
)  # of its largest activation. Smaller ones lose more on calls than they gain in the cache
MOST_WEIGHT_BYTES = 4 << 20  # since each chunk reads all the weights again
FEWEST = 2  # samples in a chunk, since a model may squeeze a batch of one
TRIAL_TOLERANCE = 1e-4


@functools.cache
def _workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(torch.get_num_threads(), "chunks")


def _takes_chunks(half: Half) -> bool:
    graph = half.graph
    ends = [half.examples[node] for node in (*graph.inputs, *graph.outputs)]
    by_sample = all(each is not None and each.shape[:1] == (SAMPLES,) for each in ends)
    called = (half.module_at(number) for number in range(len(graph.steps)))
    layers = [layer for module in called if module is not None for layer in module.modules()]
    # Chunks run on several threads at once, which a user's own layers may not bear.
    stateless = all(type(each).__module__.startswith("torch.nn.") and is_plain(each) for each in layers)
    small = bytes_of(half.layout.tensors.values()) <= MOST_WEIGHT_BYTES
    return half.device.type == "cpu" and by_sample and stateless and small


def _advance(walk: Results, threads: int) -> tuple[int, list[Any]] | None:
    with torch.no_grad(), cores.at_most(threads):
        return next(walk, None)


class Evaluator:
    def __init__(self, half: Half, lanes: Sequence[Lane], read: Callable[[Results], Results] = iter) -> None:
        """`read` turns the lanes' outputs for a chunk into tensors with a row for each sample."""
        self._plain, self._fused = SharedForward(half, lanes), SharedForward(half, lanes, graph=half.fused)
        self._read, self._folds = read, half.fused != half.measuring
        self._sample_bytes = sample_bytes(half, half.graph) if _takes_chunks(half) else 0
        self.tuned: bool | None = None  # until the first batch

    def _chunks_of(self, inputs: Sequence[Any]) -> int:
        samples, threads = len(inputs[0]) if self._sample_bytes else 0, torch.get_num_threads()
        needed = math.ceil(samples * self._sample_bytes / CHUNK_BYTES)
        even = math.ceil(needed / threads) * threads if needed > threads else needed
        return max(1, min(even, samples // FEWEST))

    def __call__(self, inputs: Sequence[Any]) -> Results:
        count = self._chunks_of(inputs)
        if self.tuned is None:
            self.tuned = (self._folds or count > 1) and self._agrees(inputs, count > 1)
            self._sample_bytes *= count > 1  # what was not tried is not used
        return self._in_chunks(inputs, count) if self.tuned else self._read(self._plain(inputs))

    def _agrees(self, inputs: Sequence[Any], chunked: bool) -> bool:
        """A trial of these very states on real samples. A model may mix the samples of a batch, say."""

        def few() -> list[Any]:
            rows = slice(2 * FEWEST) if self._sample_bytes else ...
            return [each[rows].clone() if isinstance(each, Tensor) else each for each in inputs]

        tuned = dict(self._in_chunks(few(), 2 if chunked else 1))
        return all(
            close(ours.double(), theirs.double(), TRIAL_TOLERANCE)
            for lane, plain in self._read(self._plain(few()))
            for ours, theirs in zip(to_wire(tuned[lane]), to_wire(plain), strict=True)
        )

    def _in_chunks(self, inputs: Sequence[Any], count: int) -> Results:
        if count == 1:
            yield from self._read(self._fused(inputs))
            return
        chunks = zip(*(each.tensor_split(count) for each in inputs), strict=True)
        walks, threads = [self._read(self._fused(chunk)) for chunk in chunks], torch.get_num_threads()
        # A core with its own chunk never waits for another, as one kernel's threads do on a busy machine.
        each_of = _workers().map if threads > 1 else map
        advance = functools.partial(_advance, threads=threads // count)
        while done := [each for each in each_of(advance, walks) if each]:
            yield done[0][0], [torch.cat(parts) for parts in zip(*(each[1] for each in done), strict=True)]

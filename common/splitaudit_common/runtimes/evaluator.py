"""Measures many states in torch, on batch after batch, with a chunk of the batch for each core.

BatchNorm is never folded into a convolution here. That rounds otherwise than torch serves, and a crafted
state can amplify the difference until it hides a class.
"""

import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from splitaudit_common.models.half import Half
from splitaudit_common.models.pooling import is_plain
from splitaudit_common.models.sharing import Lane, SharedForward
from splitaudit_common.models.sizes import sample_bytes
from splitaudit_common.runtimes import cores
from splitaudit_common.runtimes.runtime import Results
from splitaudit_common.states.tensors import bytes_of

# This is the size of a chunk's largest activation. Smaller chunks lose more on calls than the cache saves.
CHUNK_BYTES = 6 << 20
MOST_WEIGHT_BYTES = 4 << 20  # Larger models run whole, since each chunk reads all the weights again.
FEWEST = 2  # A chunk has at least this many samples, since a model may squeeze a batch of one.


@functools.cache
def _workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(torch.get_num_threads(), "chunks")


def _takes_chunks(half: Half) -> bool:
    """Tells whether this half is safe to run in chunks, and small enough to gain by it."""
    graph = half.graph
    called = (half.module_at(number) for number in range(len(graph.steps)))
    layers = [layer for module in called if module is not None for layer in module.modules()]
    # Chunks run on several threads at once, which a user's own layers may not bear.
    stateless = all(type(layer).__module__.startswith("torch.nn.") and is_plain(layer) for layer in layers)
    small = bytes_of(half.layout.tensors.values()) <= MOST_WEIGHT_BYTES
    return half.device.type == "cpu" and half.is_by_sample and stateless and small


def _advance(walk: Results, threads: int) -> tuple[int, list[Any]] | None:
    with torch.no_grad(), cores.at_most(threads):
        return next(walk, None)


class Evaluator:
    """Runs many states on each batch, in chunks if a trial shows that this gives the same results."""

    def __init__(self, half: Half, lanes: Sequence[Lane], read: Callable[[Results], Results] = iter) -> None:
        """`read` turns the lanes' outputs for a chunk into tensors with a row for each sample."""
        self._forward, self._read = SharedForward(half, lanes), read
        self._sample_bytes = sample_bytes(half, half.graph)
        self.chunked: bool | None = None if _takes_chunks(half) else False  # It is None until the trial.

    def _chunks_of(self, inputs: Sequence[Any]) -> int:
        if self.chunked is False or len(set(map(len, inputs))) > 1:  # A constant may cross the cut.
            return 1
        samples, threads = len(inputs[0]), torch.get_num_threads()
        needed = math.ceil(samples * self._sample_bytes / CHUNK_BYTES)
        even = math.ceil(needed / threads) * threads if needed > threads else needed
        return min(even, samples // FEWEST)

    def __call__(self, inputs: Sequence[Any]) -> Results:
        count = self._chunks_of(inputs)
        if count > 1 and self.chunked is None:
            self.chunked = self._agrees([tensor[: 2 * FEWEST] for tensor in inputs])
        if count > 1 and self.chunked:
            return self._in_chunks(inputs, count)
        return self._read(self._forward(inputs))

    def _agrees(self, few: Sequence[Tensor]) -> bool:
        """Tells whether chunks give what a whole batch gives. They do not if the model mixes samples."""
        chunked = dict(self._in_chunks([tensor.clone() for tensor in few], 2))
        return all(
            ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=1e-6, atol=1e-4)
            for lane, whole in self._read(self._forward([tensor.clone() for tensor in few]))
            for ours, theirs in zip(chunked[lane], whole, strict=True)
        )

    def _in_chunks(self, inputs: Sequence[Any], count: int) -> Results:
        chunks = zip(*(tensor.tensor_split(count) for tensor in inputs), strict=True)
        walks, threads = [self._read(self._forward(chunk)) for chunk in chunks], torch.get_num_threads()
        # A core with its own chunk never waits for another, as one kernel's threads do on a busy machine.
        apply = _workers().map if threads > 1 else map
        advance = functools.partial(_advance, threads=threads // count)
        while results := [result for result in apply(advance, walks) if result]:
            lanes, outputs = zip(*results, strict=True)
            yield lanes[0], [torch.cat(parts) for parts in zip(*outputs, strict=True)]

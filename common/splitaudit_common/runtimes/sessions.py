"""Runs the graphs of a blueprint in ONNX Runtime, on NumPy's arrays."""

import functools
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime

from splitaudit_common.evidence.blueprint import Blueprint, input_name
from splitaudit_common.states.state import State, as_arrays
from splitaudit_common.states.tensors import AnyTensor, Array, as_array

# This is the size of a chunk's largest activation, which then stays in the processor's cache.
CHUNK_BYTES = 2 << 20
# Up to this size of one sample's largest activation, waking a helper for each layer costs more than it saves.
SMALL_SAMPLE_BYTES = 256 << 10
FEWEST = 2  # A chunk has at least this many samples, since a model may squeeze a batch of one.


def open_session(graph: bytes, threads: int = 1, sparing: bool = False) -> onnxruntime.InferenceSession:
    """A `sparing` session runs the nodes as they are listed and in one layout, and so holds fewer copies."""
    options = onnxruntime.SessionOptions()
    if sparing:
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    # A job opens dozens of sessions. Each would keep an arena of its own, and threads that spin while idle.
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


@functools.cache
def _workers(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "chunks")


class Session:
    """Runs one graph. Given `sample_bytes`, it runs a large batch in chunks, and so needs little memory."""

    def __init__(self, graph: bytes, threads: int, sample_bytes: int = 0, sparing: bool = False) -> None:
        self._chunk = max(2 * FEWEST, CHUNK_BYTES // sample_bytes) if sample_bytes else math.inf
        # The cores share either the chunks of a batch, or each layer of a chunk.
        self._at_once = threads if 0 < sample_bytes <= SMALL_SAMPLE_BYTES else 1
        self._session = open_session(graph, threads // self._at_once, sparing)
        self._takes = {given.name for given in self._session.get_inputs()}

    def _run(self, tensors: Mapping[str, Array], inputs: Sequence[Array]) -> list[Array]:
        given = {**tensors, **{input_name(number): array for number, array in enumerate(inputs)}}
        feeds = {name: np.asarray(given[name], order="C") for name in self._takes}
        return list(self._session.run(None, feeds))

    def __call__(
        self, inputs: Sequence[AnyTensor], tensors: Mapping[str, Array] | None = None
    ) -> list[Array]:
        """`tensors` are those of a state, unless the graph has them built in."""
        arrays, run = [*map(as_array, inputs)], functools.partial(self._run, tensors or {})
        if self._chunk == math.inf or (count := math.ceil(len(arrays[0]) / self._chunk)) < 2:
            return run(arrays)
        chunks = zip(*(np.array_split(array, count) for array in arrays), strict=True)
        apply = _workers(self._at_once).map if self._at_once > 1 else map
        return [np.concatenate(parts) for parts in zip(*apply(run, chunks), strict=True)]


class RangeFinder:
    """Passes batches through one state, and keeps the lowest and the highest value of each activation."""

    def __init__(self, blueprint: Blueprint, state: State) -> None:
        self._blueprint, self._session = blueprint, Session(blueprint.ranging, 1)
        self._tensors = as_arrays(state).tensors
        self.ranges: dict[str, tuple[float, float]] = {}

    def __call__(self, inputs: Sequence[AnyTensor]) -> list[Array]:
        outputs, count = self._session(inputs, self._tensors), self._blueprint.outputs
        lows, highs = outputs[count::2], outputs[count + 1 :: 2]
        for name, low, high in zip(self._blueprint.values, lows, highs, strict=True):
            lowest, highest = self.ranges.get(name, (0.0, 0.0))  # Every int8 range must hold zero.
            low, high = np.nan_to_num([low, high], nan=0, posinf=0, neginf=0).tolist()
            self.ranges[name] = min(lowest, low), max(highest, high)
        return outputs[:count]

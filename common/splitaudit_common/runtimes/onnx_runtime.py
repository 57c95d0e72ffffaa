"""The runtime of an edge that has neither torch nor the model's code, only a blueprint of its half.

One session serves every state, and is handed that state's arrays at each run. Nothing is folded or copied, so
the arrays that an attestation hashes are the very ones that the graph computes with.
"""

import copy
import os
import platform
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import NoReturn

import numpy as np
import onnxruntime

from splitaudit_common.config import ModelConfig
from splitaudit_common.documents import parse
from splitaudit_common.errors import InputError, listing
from splitaudit_common.evidence.answers import Aligned
from splitaudit_common.evidence.blueprint import Blueprint
from splitaudit_common.evidence.questions import Align, Estimator, TensorGroup
from splitaudit_common.evidence.version import Version
from splitaudit_common.files import read_bytes
from splitaudit_common.models.moments import RunningMoments, require_finite
from splitaudit_common.runtimes.processor import processor_digest
from splitaudit_common.runtimes.runtime import Forward, ForwardMany, Results, Runtime, ServedModel
from splitaudit_common.runtimes.sessions import Session
from splitaudit_common.states.state import State, has_usual_norms
from splitaudit_common.states.tensors import AnyTensor, Array, sample_array

NOTE = (
    "An edge on ONNX Runtime does not align its channels or fine-tune, so `verify` goes without those there."
)
MOST_EVALUATED = 32  # A larger batch would save little time, and a small device has little memory.


class ServedGraph(ServedModel):
    """Serves one version from its own copy of a state's arrays."""

    def __init__(self, session: Session, version: Version, state: State) -> None:
        super().__init__(version, state)
        self._session, self.tensors = session, {key: array.copy() for key, array in state.tensors.items()}

    def _compute(self, tensors: Sequence[AnyTensor]) -> list[AnyTensor]:
        return self._session(tensors, self.tensors)

    def _capture(self) -> tuple[State, tuple[str, ...]]:
        now = self.expected.replacing(self.tensors)
        return self.expected if now.id == self.expected.id else now.replacing(copy.deepcopy(self.tensors)), ()


class _Calibrating:
    """Runs Algorithm 1 through the graph that gives the moments of each BatchNorm's input."""

    def __init__(
        self, runtime: "OnnxRuntime", states: Sequence[tuple[State, bool]], estimator: Estimator
    ) -> None:
        self._runtime, self._states = runtime, states
        self._moments = [
            {layer: self._begin(state, layer, estimator) for layer in runtime.blueprint.observed if updating}
            for state, updating in states
        ]

    @staticmethod
    def _begin(state: State, layer: str, estimator: Estimator) -> RunningMoments:
        mean, variance = (
            state.tensors[f"{layer}.running_{name}"].astype(np.float64) for name in ("mean", "var")
        )
        start = mean, variance, int(state.tensors.get(f"{layer}.num_batches_tracked", 0))
        momentum = state.manifest.norms[layer].momentum
        return RunningMoments(start, momentum, estimator, lambda old, new, share: old + share * (new - old))

    def feed(self, tensors: Sequence[AnyTensor], shares_cores: bool) -> Results:
        runtime, blueprint = self._runtime, self._runtime.blueprint
        for number, ((state, _), moments) in enumerate(zip(self._states, self._moments, strict=True)):
            outputs = (runtime.calibrating if moments else runtime.serving)(tensors, state.tensors)
            measured = iter(outputs[blueprint.outputs :])
            for layer, mean, variance, size in zip(
                blueprint.observed, measured, measured, measured, strict=False
            ):
                moments[layer].add_batch(
                    mean.astype(np.float64), variance.astype(np.float64), int(size) // len(mean)
                )
            yield number, outputs[: blueprint.outputs]

    def result(self, number: int) -> tuple[State, tuple[str, ...]]:
        state, changes = self._states[number][0], {}
        updated = {layer: moments for layer, moments in self._moments[number].items() if moments.values}
        for layer, moments in updated.items():
            new = {"running_mean": moments.mean, "running_var": moments.variance}
            for name, value in (new | {"num_batches_tracked": moments.batches}).items():
                if (key := f"{layer}.{name}") in state.tensors:
                    changes[key] = np.asarray(value, state.tensors[key].dtype)
        require_finite(state := state.replacing(changes), changes)
        return state, tuple(layer for layer in self._runtime.statistics if layer in updated)


def _usual_threads() -> int:
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return int(limit) if limit.isdecimal() and int(limit) else len(os.sched_getaffinity(0))


class OnnxRuntime(Runtime):
    library, side, takes_gradients = "numpy", "edge", False

    def __init__(self, config: ModelConfig, blueprint: Blueprint, threads: int | None = None) -> None:
        self.config, self._blueprint, self._threads = config, blueprint, threads or _usual_threads()
        # The graphs of an edge's half are the same however many classes there are.
        self.layout = blueprint.layout.replacing(classes=config.classes)
        self.statistics, self.notes = blueprint.statistics, (*blueprint.notes, NOTE)
        self.head_width, self.can_add_classes = blueprint.head_width, blueprint.can_add_classes
        self.evaluation_batch = min(blueprint.evaluation_batch, MOST_EVALUATED)
        self.sample_bytes = blueprint.sample_bytes
        self.serving = Session(
            blueprint.serving, self._threads, self.sample_bytes if blueprint.is_by_sample else 0
        )

    @classmethod
    def read(cls, config: ModelConfig, file: Path, threads: int | None = None) -> "OnnxRuntime":
        blueprint = parse(Blueprint, read_bytes(file), file)
        settings = ("cut", "preprocessing")
        if other := [name for name in settings if getattr(blueprint.layout, name) != getattr(config, name)]:
            raise InputError(f"{file} was made for another {listing(other)} than node.toml has")
        return cls(config, blueprint, threads)

    @cached_property
    def calibrating(self) -> Session:
        """Takes a batch whole, since its moments are those of all its samples."""
        return Session(self._blueprint.calibrating, self._threads, sparing=True)

    @property
    def half(self) -> NoReturn:
        raise InputError("this needs gradients or the model's code, and an edge on ONNX Runtime has neither")

    @property
    def platform(self) -> str:
        library = f"onnxruntime {onnxruntime.__version__}"
        return f"{library}, {platform.machine()}, threads: {self._threads}, processor: {processor_digest()}"

    @property
    def blueprint(self) -> Blueprint:
        return self._blueprint

    def tensor(self, array: Array) -> Array:
        return array

    def with_classes(self, classes: tuple[str, ...]) -> "OnnxRuntime":
        grown = copy.copy(self)
        grown.config, grown.layout = (
            self.config.replacing(classes=classes),
            self.layout.replacing(classes=classes),
        )
        return grown

    def grow(self, state: State) -> State:
        return State(state.manifest.replacing(classes=self.config.classes), state.tensors)

    def sharing(self, state: State) -> State:
        if not has_usual_norms(self.layout, state):
            raise InputError("the state has a BatchNorm with another epsilon than the edge's graph")
        return state

    def keys_of(self, group: TensorGroup) -> Sequence[str]:
        return self._blueprint.groups[group]

    def align(self, base: State, target: State, question: Align) -> tuple[State, Aligned]:
        """Aligns nothing, which the report says. Following channels takes the model's code."""
        return base, Aligned(state=base.id, layers=(), skipped=self.statistics)

    def sample_inputs(self) -> list[Array]:
        return [np.abs(sample_array((2, *self.config.preprocessing.shape)))]

    def forward(self, state: State) -> Forward:
        return partial(self.serving, tensors=state.tensors)

    def serve(self, version: Version, state: State) -> ServedGraph:
        return ServedGraph(self.serving, version, state)

    def evaluator(self, states: Sequence[State], may_fold: bool) -> ForwardMany:
        return lambda tensors: enumerate(self.serving(tensors, state.tensors) for state in states)

    def calibration(
        self, states: Sequence[tuple[State, bool]], estimator: Estimator, outputs: bool
    ) -> _Calibrating:
        return _Calibrating(self, states, estimator)

"""Says what a node needs of whatever computes its half of the model. Nothing here imports torch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from splitaudit_common.config import ModelConfig, Side
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.answers import Aligned, Served
from splitaudit_common.evidence.blueprint import Blueprint
from splitaudit_common.evidence.manifest import Manifest
from splitaudit_common.evidence.questions import Align, Estimator, TensorGroup
from splitaudit_common.evidence.version import Version
from splitaudit_common.states.state import State, compare
from splitaudit_common.states.store import Library
from splitaudit_common.states.tensors import AnyTensor, Array, as_numbers

if TYPE_CHECKING:
    from splitaudit_common.models.half import Half

# These take a half's inputs as they come over the wire, and give its outputs as they go over it.
Forward = Callable[[Sequence[AnyTensor]], list[AnyTensor]]
Results = Iterator[tuple[int, list[Any]]]  # It yields the number of a state, with that state's outputs.
ForwardMany = Callable[[Sequence[AnyTensor]], Results]
_SUMMARY_VALUES = 64


class ServedModel(ABC):
    """Answers users with one version, and can be measured while it does."""

    def __init__(self, version: Version, state: State) -> None:
        self.version, self.name, self.expected = version, version.digest(), state

    @abstractmethod
    def _compute(self, tensors: Sequence[AnyTensor]) -> list[AnyTensor]: ...

    @abstractmethod
    def _capture(self) -> tuple[State, tuple[str, ...]]:
        """Returns the state that it computes with now, and whatever else has changed since it was loaded."""

    def run(self, tensors: Sequence[AnyTensor]) -> list[AnyTensor]:
        def are_finite(values: Sequence[AnyTensor]) -> bool:
            return all(np.isfinite(as_numbers(value)).all() for value in values)

        if not are_finite(outputs := self._compute(tensors)):
            side, end = self.expected.manifest.side, "output" if are_finite(tensors) else "input"
            raise InputError(f"the {side}'s {end} holds NaN or infinite values")
        return outputs

    def measure(self) -> tuple[State, Served]:
        """Returns the state that it holds now, and how that differs from what was loaded."""
        state, irregularities = self._capture()
        return state, Served(
            version=self.version,
            state=state.id,
            theta=state.manifest.theta_digest(),
            buffers=state.manifest.buffers_digest(),
            irregularities=irregularities,
            drift=None if state.id == self.expected.id else compare(self.expected, state),
        )


class Calibrating(Protocol):
    """Runs one pass through many states, of which some take new statistics and others only pass data on."""

    def feed(self, tensors: Sequence[AnyTensor], shares_cores: bool) -> Results:
        """Takes one batch. `shares_cores` says that the other side computes on this machine too."""

    def result(self, number: int) -> tuple[State, tuple[str, ...]]:
        """Returns one of the states as the pass has left it, and the layers that were updated."""


class Runtime(ABC):
    """Runs any state of one side of the model. The members are TorchRuntime and OnnxRuntime."""

    config: ModelConfig
    side: Side
    layout: Manifest
    library: Library  # Its states hold this library's tensors.
    statistics: tuple[str, ...]  # These layers keep running statistics.
    notes: tuple[str, ...]
    head = ""  # This names the last linear layer, if this side has it.
    head_width: int
    can_add_classes: bool
    takes_gradients: bool
    evaluation_batch: int
    sample_bytes: int  # This is the size of the largest activation.
    # A job holds this many more copies of each state that it measures as served.
    copies_to_serve = 0

    @property
    @abstractmethod
    def half(self) -> "Half":
        """Returns the half as torch has it. Work that needs gradients or the model's code asks for this."""

    @property
    @abstractmethod
    def platform(self) -> str:
        """Names what must be the same for a computation to give the same bits again."""

    @property
    @abstractmethod
    def blueprint(self) -> Blueprint: ...

    @abstractmethod
    def tensor(self, array: Array) -> AnyTensor:
        """Returns an array as a tensor of its library."""

    @abstractmethod
    def with_classes(self, classes: tuple[str, ...]) -> "Runtime":
        """Returns the runtime of the same half with more classes, which follow its own."""

    @abstractmethod
    def grow(self, state: State) -> State:
        """Returns `state` with all of this runtime's classes."""

    @abstractmethod
    def sharing(self, state: State) -> State:
        """Returns the same state, made as far as possible of tensors that are already in memory."""

    @abstractmethod
    def keys_of(self, group: TensorGroup) -> Sequence[str]: ...

    @abstractmethod
    def align(self, base: State, target: State, question: Align) -> tuple[State, Aligned]: ...

    @abstractmethod
    def sample_inputs(self) -> list[AnyTensor]: ...

    @abstractmethod
    def forward(self, state: State) -> Forward:
        """Returns the plain way to run a state, in which nothing is folded."""

    @abstractmethod
    def serve(self, version: Version, state: State) -> ServedModel: ...

    @abstractmethod
    def evaluator(self, states: Sequence[State], may_fold: bool) -> ForwardMany:
        """Runs each state just as `serve` would or, with `may_fold`, in whatever way is fastest."""

    @abstractmethod
    def calibration(
        self, states: Sequence[tuple[State, bool]], estimator: Estimator, outputs: bool
    ) -> Calibrating:
        """Begins a pass. Each state comes with whether it is to take new statistics.

        `outputs` says whether anything reads what the states give.
        """

    def sample_output(self, state: State) -> tuple[float, ...]:
        """Returns a summary of the output on a fixed input, which shows changes of code that no hash can."""
        outputs = self.forward(state)(self.sample_inputs())
        flat = np.concatenate([as_numbers(output).astype(np.float32).ravel() for output in outputs])
        sizes, step = np.abs(np.nan_to_num(flat)), math.ceil(len(flat) / _SUMMARY_VALUES)
        return tuple(float(sizes[at : at + step].mean(dtype=np.float64)) for at in range(0, len(flat), step))

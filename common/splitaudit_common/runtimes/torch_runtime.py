"""The runtime of a node that has torch and the model's code.

It hands serving and measuring to ONNX Runtime wherever the half exports, and a state then gives the same
outputs in both. Training, recalibrating and summing features stay in torch, since their bits are replayed.
"""

import logging
import threading
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import torch
from torch import nn

from splitaudit_common.config import RuntimeName
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.answers import Aligned
from splitaudit_common.evidence.blueprint import Blueprint
from splitaudit_common.evidence.questions import Align, Estimator, TensorGroup
from splitaudit_common.evidence.version import Version
from splitaudit_common.models.alignment import align
from splitaudit_common.models.folding import notes_on
from splitaudit_common.models.half import Half, to_wire
from splitaudit_common.models.recalibration import CalibrationPass
from splitaudit_common.models.sharing import Lane, SharedForward
from splitaudit_common.models.sizes import evaluation_batch, multiplications_in, sample_bytes
from splitaudit_common.runtimes import cores
from splitaudit_common.runtimes.evaluator import MOST_WEIGHT_BYTES, Evaluator
from splitaudit_common.runtimes.platform import platform_of
from splitaudit_common.runtimes.runtime import Forward, ForwardMany, Results, Runtime
from splitaudit_common.runtimes.served_module import ServedModule
from splitaudit_common.states.state import State, as_arrays, has_usual_norms
from splitaudit_common.states.tensors import AnyTensor, Array, as_torch, bytes_of, close
from splitaudit_common.user_code import is_onnx

if TYPE_CHECKING:
    from onnx import ModelProto

logger = logging.getLogger("splitaudit")
# ONNX Runtime takes about this share of torch's time for one state, but shares no work between states.
ONNX_COST = 0.7
LEAST_MULTIPLICATIONS = 5e7  # With fewer for each sample, an audit is over before an export would be.


class _Calibrating:
    """Runs a CalibrationPass on tensors as they come over the wire."""

    def __init__(self, half: Half, begun: CalibrationPass) -> None:
        self._half, self._pass = half, begun

    def feed(self, tensors: Sequence[AnyTensor], shares_cores: bool) -> Results:
        with torch.no_grad(), cores.shared_if(shares_cores):
            for number, outputs in self._pass.feed(self._half.from_wire(tensors)):
                yield number, to_wire(outputs)

    def result(self, number: int) -> tuple[State, tuple[str, ...]]:
        return self._pass.result(number)


class TorchRuntime(Runtime):
    library = "torch"

    def __init__(self, half: Half, use: RuntimeName = "auto") -> None:
        self._half, self._use = half, use
        self.config, self.side, self.layout = half.config, half.side, half.layout
        self.statistics, self.notes = half.statistics.names, notes_on(half)
        self.head, self.head_width, self.can_add_classes = half.head, half.head_width, half.can_add_classes
        self.takes_gradients = not is_onnx(half.config.source)
        self.evaluation_batch, self.sample_bytes = evaluation_batch(half), sample_bytes(half, half.graph)
        # What a model's own `eval` works out from its weights would be fixed in the graph.
        self._may_export = (
            use != "torch"
            and half.device.type == "cpu"
            and half.is_by_sample
            and self.takes_gradients
            and not (half.has_own_modes or half.config.preprocessing.sequence)
        )
        self._serves_exports = self._may_export and use != "onnx-audits"
        self.copies_to_serve = 2 if self._serves_exports else 0
        # A job that measures a served state gets the very session that serves it.
        self._sessions: WeakValueDictionary[str, Forward] = WeakValueDictionary()
        self._lock = threading.RLock()

    @property
    def half(self) -> Half:
        return self._half

    @property
    def platform(self) -> str:
        return platform_of(self._half.device)

    def tensor(self, array: Array) -> AnyTensor:
        return as_torch(array)

    def with_classes(self, classes: tuple[str, ...]) -> "TorchRuntime":
        return TorchRuntime(self._half.with_classes(classes), self._use)

    def grow(self, state: State) -> State:
        return self._half.grow(state)

    def sharing(self, state: State) -> State:
        return self._half.sharing(state)

    def keys_of(self, group: TensorGroup) -> Sequence[str]:
        return self._half.keys_of(group)

    def align(self, base: State, target: State, question: Align) -> tuple[State, Aligned]:
        return align(self._half, base, target, question)

    def sample_inputs(self) -> list[AnyTensor]:
        return to_wire(self._half.sample_inputs())

    def _run(self, module: nn.Module, tensors: Sequence[AnyTensor]) -> list[AnyTensor]:
        with torch.no_grad(), cores.cores_for(tensors[0]):
            return to_wire(self._half.graph.run(module, self._half.from_wire(tensors)))

    def forward(self, state: State) -> Forward:
        return partial(self._run, self._half.bind(state))

    def calibration(
        self, states: Sequence[tuple[State, bool]], estimator: Estimator, outputs: bool
    ) -> _Calibrating:
        return _Calibrating(self._half, CalibrationPass(self._half, states, estimator, outputs))

    # ONNX Runtime

    @cached_property
    def _exported(self) -> "tuple[ModelProto, bool]":
        """Returns the half's graph, and whether a batch may be run in chunks."""
        from splitaudit_common.runtimes import exporting

        half = self._half
        on_the_cpu = half if half.device.type == "cpu" else half.on_the_cpu()
        graph = exporting.export_half(on_the_cpu)
        return graph, exporting.keeps_samples_apart(half, partial(self._run, half.unbound()))

    @cached_property
    def blueprint(self) -> Blueprint:
        from splitaudit_common.runtimes import exporting

        with self._lock:
            blueprint = exporting.blueprint_of(self._half, *self._exported)
        return (
            blueprint.replacing(fault=self._fault_on_an_edge(blueprint)) if self.side == "edge" else blueprint
        )

    def _fault_on_an_edge(self, blueprint: Blueprint) -> str:
        """Tries the blueprint as an edge with no torch would run it, and says what went wrong."""
        from splitaudit_common.runtimes import exporting
        from splitaudit_common.runtimes.onnx_runtime import OnnxRuntime

        half = self._half
        if half.has_own_modes:
            return "works something out in its own `eval`, which no graph can follow"
        # New statistics, since a mean of 0 and a variance of 1 would hide many a mistake.
        first = half.capture(half.unbound())
        expected = self.calibration([(first, True)], "pooled", outputs=True)
        list(expected.feed(self.sample_inputs(), shares_cores=False))
        state = expected.result(0)[0]
        try:
            edge = OnnxRuntime(self.config, blueprint, threads=1)
            if not exporting.agrees(half, edge.forward(as_arrays(state)), self.forward(state)):
                return "gives other outputs in ONNX Runtime than in torch"
            calibration = edge.calibration([(as_arrays(first), True)], "pooled", outputs=True)
            list(calibration.feed(edge.sample_inputs(), shares_cores=False))
            theirs = calibration.result(0)[0].tensors
        except Exception as error:
            return f"fails in ONNX Runtime: {str(error)[:300]}"
        same = all(close(theirs[key], state.tensors[key]) for key in half.statistics.keys)
        return "" if same else "gets other running statistics in ONNX Runtime than in torch"

    def _open_session(self, state: State) -> Forward:
        from splitaudit_common.runtimes import exporting, graphs, sessions

        (graph, by_sample), half = self._exported, self._half
        built = graphs.with_tensors(graph, state.tensors).SerializeToString()
        session = sessions.Session(built, torch.get_num_threads(), self.sample_bytes if by_sample else 0)

        def run(tensors: Sequence[AnyTensor]) -> list[AnyTensor]:
            return session(half.from_wire(tensors, place=False))

        if not (has_usual_norms(half.layout, state) and exporting.agrees(half, run, self.forward(state))):
            raise InputError("it gives other outputs there")
        return run

    def in_onnx(self, state: State) -> Forward | None:
        """Returns the state as ONNX Runtime runs it, or None if torch must.

        On the server it gives three outputs: the scores, those before any softmax, and the head's input.
        """
        with self._lock:
            known = self._sessions.get(state.id)
            if known or not self._may_export:
                return known
            try:
                self._sessions[state.id] = session = self._open_session(state)
            except Exception as error:  # Whatever stops ONNX Runtime, torch can still do the work.
                logger.info("computing in torch", extra={"fields": {"reason": str(error)[:300]}})
                self._may_export = "_exported" in vars(self)
                return None
            return session

    def serve(self, version: Version, state: State) -> ServedModule:
        return ServedModule(self._half, version, state, lambda: self._as_served(state))

    def _as_served(self, state: State) -> Forward | None:
        return self.in_onnx(state) if self._serves_exports else None

    def _is_faster_in_onnx(self, lanes: Sequence[Lane]) -> bool:
        half = self._half
        apart = len(lanes) * multiplications_in(half, half.measuring.steps)
        # Each session has its own copy of the weights, where torch's modules share theirs.
        is_small = bytes_of(half.layout.tensors.values()) <= MOST_WEIGHT_BYTES
        shared = SharedForward(half, lanes).multiplications()
        return is_small and apart >= LEAST_MULTIPLICATIONS and ONNX_COST * apart < shared

    def evaluator(
        self,
        states: Sequence[State],
        may_fold: bool,
        read: Callable[[Results], Results] = iter,
        watch: Callable[[nn.Module], object] = id,
    ) -> ForwardMany:
        """`read` is as for Evaluator. `watch` is given each module, and may put hooks on it."""
        half = self._half
        lanes = [Lane(state, half.bind(state)) for state in states]
        for lane in lanes:
            watch(lane.module)
        if may_fold:
            sessions = [*map(self.in_onnx, states)] if self._is_faster_in_onnx(lanes) else []
        else:
            sessions = [*map(self._as_served, states)]
        in_torch = Evaluator(half, lanes, read)

        def together(tensors: Sequence[AnyTensor]) -> Results:
            with torch.no_grad():
                for number, outputs in in_torch(half.from_wire(tensors)):
                    yield number, to_wire(outputs)

        def one_by_one(tensors: Sequence[AnyTensor]) -> Results:
            for number, (lane, session) in enumerate(zip(lanes, sessions, strict=True)):
                if session:
                    yield number, [*map(as_torch, session(tensors))]
                else:  # The model may write over its input.
                    yield number, self._run(lane.module, [as_torch(tensor).clone() for tensor in tensors])

        return (lambda tensors: read(one_by_one(tensors))) if any(sessions) else together

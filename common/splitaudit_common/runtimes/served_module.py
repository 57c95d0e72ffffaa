"""Serves one version on a node that has torch, and measures it while it does."""

import threading
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import nn

from splitaudit_common.evidence.version import Version
from splitaudit_common.models.half import Half, to_wire
from splitaudit_common.models.norms import tensors_of
from splitaudit_common.models.pooling import is_plain
from splitaudit_common.runtimes.cores import SMALL_BYTES, cores_for
from splitaudit_common.runtimes.runtime import Forward, ServedModel
from splitaudit_common.states.state import State, content_digest
from splitaudit_common.states.tensors import AnyTensor


def _beyond_the_state(model: nn.Module) -> dict[str, object]:
    """Returns what can change predictions but is in no checkpoint.

    Each key is the sentence that reports a change in its value.
    """
    seen: dict[str, object] = {}
    for name, module in model.named_modules():
        name = name or "the model"
        seen[f"{name} is in training mode"] = module.training
        seen[f"the forward hooks of {name} have changed"] = (
            *module._forward_hooks,
            *module._forward_pre_hooks,
        )
        seen[f"the code of {name} was replaced"] = (type(module), vars(module).get("forward"))
    persistent = tensors_of(model)
    for name, buffer in model.named_buffers():
        if name not in persistent:
            seen[f"the non-persistent buffer {name} has changed"] = content_digest({name: buffer})
    return seen


class ServedModule(ServedModel):
    """Holds the module that serves one version.

    A faster copy in ONNX Runtime may answer in its place, but only for as long as the module is as it was
    loaded. So an attestation never describes one thing while another answers.
    """

    def __init__(
        self, half: Half, version: Version, state: State, faster: Callable[[], Forward | None] = lambda: None
    ) -> None:
        """`faster` is called at the first request."""
        super().__init__(version, state)
        self._half, self._make_faster = half, faster
        self.module = half.bind(state, private=True)
        self._as_loaded = _beyond_the_state(self.module)
        self._layers, self._tensors = list(self.module.modules()), list(tensors_of(self.module).values())
        self._untouched, self._faster_gave = self._signs_of_change(), ""
        # The lock is held to run the module and to measure it, so that a measurement is of one moment.
        self._lock = threading.Lock()

    def _signs_of_change(self) -> tuple[list[bool], list[int]]:
        """Is cheap enough for each request. A write that it misses shows at the next measurement."""
        return [*map(is_plain, self._layers)], [tensor._version for tensor in self._tensors]

    def _digest_of_outputs(self, forward: Forward) -> str:
        outputs = forward(to_wire(self._half.sample_inputs()))
        return content_digest({str(number): output for number, output in enumerate(outputs)})

    @cached_property
    def faster(self) -> Forward | None:
        if forward := self._make_faster():
            self._faster_gave = self._digest_of_outputs(forward)
        return forward

    def _compute(self, tensors: Sequence[AnyTensor]) -> list[AnyTensor]:
        half = self._half
        if (faster := self.faster) and self._signs_of_change() == self._untouched:
            return faster(tensors)[: len(half.graph.outputs)]
        inputs = half.from_wire(tensors)
        # On an image or two, the extra calls of pooling first cost more than they save.
        graph = half.graph if tensors[0].nbytes <= SMALL_BYTES else half.inference
        with self._lock, torch.no_grad(), cores_for(tensors[0]):
            return to_wire(graph.run(self.module, inputs))

    def _capture(self) -> tuple[State, tuple[str, ...]]:
        with self._lock:
            state = self._half.capture(self.module, like=self.expected)
            now = _beyond_the_state(self.module)
        faults = [fault for fault, value in now.items() if self._as_loaded.get(fault) != value]
        # The tensors of the faster copy are folded and cannot be read back, so its outputs stand for them.
        if self._faster_gave and self.faster and self._digest_of_outputs(self.faster) != self._faster_gave:
            faults.append("the graph in ONNX Runtime no longer gives what it gave when it was loaded")
        elif faults or state.id != self.expected.id:
            self.faster = None
        return state, tuple(faults)

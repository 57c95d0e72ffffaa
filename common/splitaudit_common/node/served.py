"""Runs a module that answers users, and measures it while it does."""

import math
import threading
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from splitaudit_common.errors import InputError
from splitaudit_common.evidence.answers import Served
from splitaudit_common.evidence.version import Version
from splitaudit_common.models.half import Half, to_wire
from splitaudit_common.models.norms import tensors_of
from splitaudit_common.node.cores import SMALL_BYTES, cores_for
from splitaudit_common.states.state import State, compare, content_digest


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


class ServedModule:
    """Holds the module that serves one version, together with the state that it is expected to hold."""

    def __init__(self, half: Half, version: Version, state: State) -> None:
        self._half, self.version, self.expected = half, version, state
        self.name = version.digest()
        self.module = half.bind(state, private=True)
        self._as_loaded = _beyond_the_state(self.module)
        # The lock is held to run the module and to measure it, so that a measurement is of one moment.
        self._lock = threading.Lock()

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        inputs = self._half.from_wire(tensors)
        small = tensors[0].nbytes <= SMALL_BYTES
        # On an image or two, the extra calls of pooling first cost more than they save.
        graph = self._half.graph if small else self._half.inference
        with self._lock, torch.no_grad(), cores_for(tensors[0]):
            outputs = to_wire(graph.run(self.module, inputs))
        if not all(math.isfinite(output.sum()) or output.isfinite().all() for output in outputs):
            side, given = self._half.side, all(tensor.isfinite().all() for tensor in tensors)
            raise InputError(f"the {side}'s {'output' if given else 'input'} holds NaN or infinite values")
        return outputs

    def measure(self) -> tuple[State, Served]:
        """Returns the state that the module holds now, and how it differs from what was loaded."""
        with self._lock:
            state = self._half.capture(self.module, like=self.expected)
            now = _beyond_the_state(self.module)
        return state, Served(
            version=self.version,
            state=state.id,
            theta=state.manifest.theta_digest(),
            buffers=state.manifest.buffers_digest(),
            irregularities=tuple(
                fault for fault, value in now.items() if self._as_loaded.get(fault) != value
            ),
            drift=None if state.id == self.expected.id else compare(self.expected, state),
        )

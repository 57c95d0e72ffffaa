"""Builds a module from an ONNX graph in its normal form.

Folding a BatchNorm multiplies each filter by a number, and changes its bias. So here each filter has the
length one, and is a weight, while its scale and its shift are buffers. A phantom that was folded in is then
a change of buffers again, which the usual repairs find. Only the head keeps its weight and bias whole.
"""

import hashlib
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from splitaudit_common.models.onnx_files.normal_form import HUGE, Layer, Limit, NormalForm
from splitaudit_common.models.onnx_files.single_nodes import Opsets, anonymous, attributes_of, run_node
from splitaudit_common.models.tracers import Untraced
from splitaudit_common.states.tensors import Array, as_array

WIRING = "wiring"  # This buffer holds a digest of all that no other tensor tells of.


def _tensor(values: Any) -> Tensor:
    return torch.tensor(np.clip(np.asarray(values, np.float64), -HUGE, HUGE), dtype=torch.float32)


class _Operator(Untraced):
    """Runs one node. A constant is a tensor of the state if it has floats, and else part of the wiring."""

    def __init__(self, layer: Layer, opsets: Opsets) -> None:
        super().__init__()
        self._node, self._opsets, self._kind = anonymous(layer.node), opsets, layer.node.op_type
        self._axis: Any = attributes_of(layer.node).get("axis", -1)
        # An input is None for an activation, the name of a buffer, or some integers.
        self._inputs: list[str | Array | None] = []
        for place, given in enumerate(layer.inputs):
            if isinstance(given, str) or given.dtype != np.float32 or not given.size:
                self._inputs.append(None if isinstance(given, str) else given)
            else:
                self.register_buffer(f"constant{place}", _tensor(given))
                self._inputs.append(f"constant{place}")

    @property
    def wiring(self) -> object:
        return self._node, [
            given.tolist() if isinstance(given, np.ndarray) else given for given in self._inputs
        ]

    def forward(self, *activations: Tensor) -> Any:
        # Rules 2 look behind a last softmax or sigmoid, and can only see one of torch's.
        if self._kind in ("Softmax", "LogSoftmax") and activations[0].ndim == 2:
            return (torch.softmax if self._kind == "Softmax" else torch.log_softmax)(
                activations[0], self._axis
            )
        if self._kind == "Sigmoid":
            return torch.sigmoid(activations[0])
        coming = iter(activations)
        inputs = [
            next(coming) if given is None else getattr(self, given) if isinstance(given, str) else given
            for given in self._inputs
        ]
        outputs = run_node(self._node, self._opsets, [*map(as_array, inputs)])
        tensors = tuple(torch.from_numpy(output).to(activations[0].device) for output in outputs)
        return tensors if len(tensors) > 1 else tensors[0]


class _Padding(Untraced):
    """Pads the input of a convolution, which in ONNX may differ from side to side or depend on the size."""

    def __init__(self, options: Any, kernel: tuple[int, ...]) -> None:
        super().__init__()
        ones = [1] * len(kernel)
        self._mode, self._pads = (
            options.get("auto_pad", b"NOTSET"),
            options.get("pads", [0] * 2 * len(kernel)),
        )
        self._axes = list(
            zip(kernel, options.get("strides", ones), options.get("dilations", ones), strict=True)
        )

    def forward(self, batch: Tensor) -> Tensor:
        sides = list(zip(self._pads[: len(self._axes)], self._pads[len(self._axes) :], strict=True))
        for axis, (width, stride, dilation) in enumerate(self._axes if b"SAME" in self._mode else ()):
            total = max(0, (width - 1) * dilation - (batch.shape[2 + axis] - 1) % stride)
            less, more = total // 2, total - total // 2
            sides[axis] = (less, more) if self._mode == b"SAME_UPPER" else (more, less)
        return nn.functional.pad(batch, [size for pair in reversed(sides) for size in pair])


class _Weighted(nn.Module):
    """Runs a convolution or a matrix product."""

    def __init__(self, layer: Layer, is_head: bool) -> None:
        super().__init__()
        assert layer.weight is not None
        weight, options = layer.weight.astype(np.float64), dict[str, Any](attributes_of(layer.node))
        outputs, inputs, *kernel = weight.shape
        self.padding: nn.Module = nn.Identity()
        if kernel:
            pads, groups = options.get("pads", [0] * 2 * len(kernel)), options.get("group", 1)
            is_even = pads[: len(kernel)] == pads[len(kernel) :] and b"SAME" not in options.get(
                "auto_pad", b""
            )
            self.padding = self.padding if is_even else _Padding(options, tuple(kernel))
            steps = (
                options.get("strides", 1),
                pads[: len(kernel)] if is_even else 0,
                options.get("dilations", 1),
            )
            kind: Any = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(kernel) - 1]
            self.filters = kind(inputs * groups, outputs, kernel, *steps, groups, bias=is_head)
        else:
            self.filters = nn.Linear(inputs, outputs, bias=is_head)
        self._is_head = is_head
        geometry = (getattr(self.filters, name, ()) for name in ("stride", "dilation", "padding"))
        self.wiring = [*map(list, geometry)], isinstance(self.padding, _Padding)
        if is_head:
            self.filters.load_state_dict({"weight": _tensor(weight), "bias": _tensor(layer.bias)})
            return
        lengths = np.sqrt(np.square(weight).sum(tuple(range(1, weight.ndim)), keepdims=True))
        self.filters.load_state_dict({"weight": _tensor(weight / np.maximum(lengths, 1 / HUGE))})
        self.register_buffer("scale", _tensor(lengths).view(-1, *[1] * len(kernel)))
        self.register_buffer("shift", _tensor(layer.bias).view(-1, *[1] * len(kernel)))

    def forward(self, batch: Tensor) -> Any:
        result = self.filters(self.padding(batch))
        return result if self._is_head else torch.addcmul(self.shift, result, self.scale)  # type: ignore[arg-type]


class _Limiting(Untraced):
    """Does the work of a ReLU, a clip or a quantiser."""

    def __init__(self, limit: Limit) -> None:
        super().__init__()
        self.register_buffer("bounds", _tensor(limit))

    def forward(self, batch: Tensor) -> Tensor:
        low, high, step = self.get_buffer("bounds").tolist()
        if not batch.is_floating_point() or (low <= -HUGE and high >= HUGE):
            return batch
        return ((batch / step).round_().mul_(step) if step > 0 else batch).clamp(low, high)


class _Step(nn.Module):
    """Runs one layer. The cut may follow any of these."""

    def __init__(self, layer: Layer, opsets: Opsets, is_head: bool) -> None:
        super().__init__()
        self.operation = _Operator(layer, opsets) if layer.weight is None else _Weighted(layer, is_head)
        self.limit = _Limiting(layer.limit) if len(layer.outputs) == 1 else nn.Identity()

    def forward(self, *activations: Tensor) -> Any:
        return self.limit(self.operation(*activations))


class OnnxModel(nn.Module):
    """Computes what an ONNX file does. It takes no gradients."""

    def __init__(self, form: NormalForm, opsets: Opsets, channels_last: bool) -> None:
        super().__init__()
        head = next((layer for layer in reversed(form.layers) if layer.weight is not None), None)
        self.layers = nn.ModuleList(_Step(layer, opsets, layer is head) for layer in form.layers)
        # A value is known by the number of its layer, and its place among that layer's outputs.
        places = {
            name: (number, place if len(layer.outputs) > 1 else None)
            for number, layer in enumerate(form.layers)
            for place, name in enumerate(layer.outputs)
        }
        self._reads = [[places.get(name) for name in layer.activations] for layer in form.layers]
        self._outputs, self._channels_last = [places[name] for name in form.outputs], channels_last
        wiring = [self._reads, self._outputs, channels_last, [step.operation.wiring for step in self.layers]]  # type: ignore[union-attr]
        self.register_buffer(
            WIRING, torch.tensor([*hashlib.sha256(repr(wiring).encode()).digest()], dtype=torch.uint8)
        )

    def forward(self, batch: Tensor) -> Any:
        results: list[Any] = []
        first = batch.permute(0, 2, 3, 1) if self._channels_last else batch

        def value(at: tuple[int, int | None] | None) -> Any:
            if at is None:
                return first
            return results[at[0]] if at[1] is None else results[at[0]][at[1]]

        for step, reads in zip(self.layers, self._reads, strict=True):
            results.append(step(*map(value, reads)))
        return value(self._outputs[0]) if len(self._outputs) == 1 else tuple(map(value, self._outputs))

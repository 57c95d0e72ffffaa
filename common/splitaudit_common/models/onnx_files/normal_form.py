"""Brings an ONNX graph into a form that is the same however the network was exported or quantised.

BatchNorm and other constant arithmetic are folded into the layer before them. ReLUs, clips and int8 ranges
become a `Limit` of that layer's output. So a file in floats can be compared with one in int8, and a mask that
was appended to the scores shows as a change of the head.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from splitaudit_common.errors import InputError
from splitaudit_common.models.onnx_files.dequantising import without_integer_operators
from splitaudit_common.models.onnx_files.single_nodes import Opsets, anonymous, attributes_of, run_node
from splitaudit_common.states.tensors import Array

HUGE = 1e30  # This stands in for infinity, which no state may hold.


class Limit(NamedTuple):
    low: float = -HUGE
    high: float = HUGE
    step: float = 0  # Unless this is 0, values are rounded to its multiples.

    def then(self, later: "Limit") -> "Limit":
        return Limit(max(self.low, later.low), min(self.high, later.high), later.step or self.step)


@dataclass(eq=False)
class Layer:
    """Holds one step. A convolution or a matrix product has `weight`, with a row for each output."""

    node: NodeProto
    inputs: list[str | Array]  # Each is the name of an activation, or a constant.
    outputs: list[str]
    weight: Array | None = None
    bias: Array = field(default_factory=lambda: np.zeros(0))
    limit: Limit = field(default_factory=Limit)

    @property
    def activations(self) -> list[str]:
        return [given for given in self.inputs if isinstance(given, str)]


def _along(values: Array, axis: int, dimensions: int) -> Array:
    """Shapes one value for each channel so that it broadcasts along that axis."""
    return (
        values.reshape(-1, *[1] * (dimensions - axis % dimensions - 1))
        if values.size > 1
        else values.reshape(())
    )


def _first_three(values: list[Any]) -> list[Any]:
    """Gives None for an input that a node leaves out."""
    return [*values, None, None][:3]


class _Lowering:
    """Turns nodes into layers, and works out whatever does not depend on the input."""

    def __init__(self, graph: GraphProto, first: str, opsets: Opsets, fixed_batch: int) -> None:
        self._opsets, self._fixed_batch = opsets, fixed_batch
        self._constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        # The first layer does nothing, and is there to take the range of a quantised input.
        self.aliases = {first: "input:limited"}
        self.layers = [Layer(helper.make_node("Identity", ["x"], ["y"]), [first], ["input:limited"])]
        self.is_quantised = False
        for node in graph.node:
            for plain in without_integer_operators(node):
                self._lower(plain)

    def _value(self, name: str) -> Any:
        return self._constants.get(name, self.aliases.get(name, name)) if name else None

    def _lower(self, node: NodeProto) -> None:
        kind, values, output = node.op_type, [*map(self._value, node.input)], node.output[0]
        if any(each.type in (each.GRAPH, each.GRAPHS) for each in node.attribute):
            raise InputError(f"it has a step of the kind {kind}, and loops and branches cannot be cut")
        to_floats = kind == "Cast" and attributes_of(node)["to"] == TensorProto.FLOAT
        self.is_quantised |= kind.endswith(("QuantizeLinear", "DequantizeLinear"))
        if not any(isinstance(value, str) for value in values):
            self._constants |= zip(node.output, self._folded(node, values), strict=True)
        elif kind in ("Identity", "Dropout", "DequantizeLinear") or (
            to_floats and self._is_weighted(values[0])
        ):
            self.aliases[output] = values[0]
        elif kind == "DynamicQuantizeLinear":  # Its rounding depends on the batch, and is left out.
            self.aliases[output] = values[0]
            self._constants |= zip(
                node.output[1:], (np.ones((), np.float32), np.zeros((), np.uint8)), strict=True
            )
        else:
            self.layers.append(self._layer(node, values))

    def _is_weighted(self, name: str) -> bool:
        return any(layer.outputs == [name] and layer.weight is not None for layer in self.layers)

    def _folded(self, node: NodeProto, values: list[Any]) -> list[Array]:
        options: Any = attributes_of(node)
        if node.op_type != "DequantizeLinear" or options.get("block_size"):
            return run_node(anonymous(node), self._opsets, [value for value in values if value is not None])
        whole, scale, zero = _first_three(values)
        scale, zero = (
            usual
            if value is None
            else _along(value.astype(np.float32), options.get("axis", 1), max(1, whole.ndim))
            for value, usual in ((scale, 1), (zero, 0))
        )
        return [np.asarray((whole.astype(np.float32) - zero) * scale, np.float32)]

    def _layer(self, node: NodeProto, values: list[Any]) -> Layer:
        kind, outputs = node.op_type, list(node.output)
        options: Any = attributes_of(node)
        first, second, third = _first_three(values)
        has_constants = isinstance(first, str) and not any(isinstance(value, str) for value in values[1:])
        if has_constants and (limit := _limit_of(kind, options, second, third)):
            return Layer(helper.make_node("Identity", ["x"], ["y"]), [first], outputs, limit=limit)
        if has_constants and kind == "Conv":
            return Layer(node, [first], outputs, second, np.zeros(len(second)) if third is None else third)
        if has_constants and kind in ("Gemm", "MatMul") and second.ndim == 2 and not options.get("transA"):
            weight = (second if options.get("transB") else second.T) * options.get("alpha", 1)
            bias = np.zeros(len(weight)) + (0 if third is None else third.ravel() * options.get("beta", 1))
            return Layer(helper.make_node("MatMul", ["x", "w"], ["y"]), [first], outputs, weight, bias)
        if has_constants and kind == "Reshape" and self._fixed_batch and second[0] == self._fixed_batch:
            # A zero keeps the size of whatever batch comes.
            node, values = (
                helper.make_node(kind, node.input, outputs),
                [first, np.array([0, *second[1:]], np.int64)],
            )
        return Layer(node, [value for value in values if value is not None], outputs)


def _limit_of(kind: str, options: Any, second: Array | None, third: Array | None) -> Limit | None:
    if kind == "Relu":
        return Limit(low=0)
    if kind == "Clip":
        low = options.get("min", -HUGE) if second is None else second.item()
        high = options.get("max", HUGE) if third is None else third.item()
        return Limit().then(Limit(low, high))
    if kind == "QuantizeLinear" and second is not None:
        zero = np.zeros((), np.uint8) if third is None else third
        ends, step = np.iinfo(zero.dtype), second.item()
        return Limit((ends.min - zero.item()) * step, (ends.max - zero.item()) * step, step)
    return None


def _scale_and_shift(step: Layer, weight: Array) -> tuple[Array, Array] | None:
    """Returns what the step does to each output of a layer with this weight, if that is all that it does."""
    kind, constants = step.node.op_type, [given for given in step.inputs if not isinstance(given, str)]
    ones, zeros = np.ones(len(weight)), np.zeros(len(weight))
    if kind == "BatchNormalization" and len(constants) == 4 and len(constants[0]) == len(weight):
        gamma, beta, mean, variance = (values.astype(np.float64) for values in constants)
        options: Any = attributes_of(step.node)
        scale = gamma / np.sqrt(variance + options.get("epsilon", 1e-5))
        return scale, beta - mean * scale
    if len(constants) != 1 or not (kind in ("Add", "Mul") or isinstance(step.inputs[0], str)):
        return None
    [constant] = constants
    by_channel = (len(weight), *[1] * (weight.ndim - 2))
    if constant.size > 1 and (constant.size, constant.shape[-len(by_channel) :]) != (len(weight), by_channel):
        return None
    values = zeros + np.nan_to_num(constant.ravel(), posinf=HUGE, neginf=-HUGE)
    if kind == "Div":
        return 1 / values, zeros
    return {"Add": (ones, values), "Sub": (ones, -values), "Mul": (values, zeros)}.get(kind)


def _absorbs(layer: Layer, step: Layer, is_only_reader: bool) -> bool:
    """Folds the step into the layer whose output it reads, if that can be done."""
    if step.node.op_type == "Identity" and (is_only_reader or step.limit.step):
        layer.limit = layer.limit.then(step.limit)
        return True
    if layer.weight is None or layer.limit != Limit() or not is_only_reader:
        return False
    if (affine := _scale_and_shift(step, layer.weight)) is None:
        return False
    scale, shift = affine
    layer.weight, layer.bias = layer.weight * _along(scale, 0, layer.weight.ndim), layer.bias * scale + shift
    return True


def _merged(layers: list[Layer], outputs: list[str]) -> tuple[dict[str, Layer], list[str]]:
    """Returns the layer that makes each value, and the graph's outputs, once all that can be is folded."""
    readers = Counter([*outputs, *(name for layer in layers for name in layer.activations)])
    makers: dict[str, Layer] = {}
    renamed: dict[str, str] = {}
    for step in layers:
        step.inputs = [
            renamed.get(given, given) if isinstance(given, str) else given for given in step.inputs
        ]
        source, *others = step.activations
        maker = makers.get(source)
        if maker and len(maker.outputs) == 1 and not others and _absorbs(maker, step, readers[source] == 1):
            renamed[step.outputs[0]] = source
            readers[source] += readers[step.outputs[0]] - 1
        else:
            makers |= dict.fromkeys(step.outputs, step)
    return makers, [renamed.get(name, name) for name in outputs]


def _in_order_of_need(makers: dict[str, Layer], outputs: list[str]) -> list[Layer]:
    """Orders the layers by the graph's shape alone, since each exporter has an order of its own."""
    ordered: dict[Layer, None] = {}
    waiting = [makers[name] for name in reversed(outputs)]
    while waiting:
        needed = (makers[name] for name in waiting[-1].activations if name in makers)
        if (missing := next((layer for layer in needed if layer not in ordered), None)) is None:
            ordered[waiting.pop()] = None
        else:
            waiting.append(missing)
    return list(ordered)


class NormalForm(NamedTuple):
    layers: list[Layer]
    outputs: list[str]
    is_quantised: bool


def normal_form(graph: GraphProto, first: str, opsets: Opsets, fixed_batch: int) -> NormalForm:
    """`first` names the input. `fixed_batch` is the one size of batch that the file takes, or else 0."""
    lowering = _Lowering(graph, first, opsets, fixed_batch)
    outputs = [lowering.aliases.get(output.name, output.name) for output in graph.output]
    makers, outputs = _merged(lowering.layers, outputs)
    return NormalForm(_in_order_of_need(makers, outputs), outputs, lowering.is_quantised)

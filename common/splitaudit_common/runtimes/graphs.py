"""Makes variants of a half's ONNX graph. This needs the package `onnx`, which an edge can do without."""

import copy
from collections.abc import Collection, Mapping

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from splitaudit_common.evidence.manifest import layer_of
from splitaudit_common.states.tensors import AnyTensor, as_array


def with_outputs(model: ModelProto, count: int) -> ModelProto:
    """Returns a copy that has only the first `count` outputs."""
    model = copy.deepcopy(model)
    del model.graph.output[count:]
    return model


def with_tensors(model: ModelProto, tensors: Mapping[str, AnyTensor]) -> ModelProto:
    """Returns a copy that has these tensors built in, so that a runtime may fold them together."""
    model = copy.deepcopy(model)
    for given in [given for given in model.graph.input if given.name in tensors]:
        model.graph.initializer.append(numpy_helper.from_array(as_array(tensors[given.name]), given.name))
        model.graph.input.remove(given)
    return model


def _add_output(model: ModelProto, name: str, kind: int = TensorProto.FLOAT) -> None:
    model.graph.output.append(helper.make_tensor_value_info(name, kind, None))


def ranging(model: ModelProto, keys: Collection[str]) -> tuple[ModelProto, tuple[str, ...]]:
    """Returns a graph that also gives the range of each activation, and the names of those."""
    graph, model = onnx.shape_inference.infer_shapes(model).graph, copy.deepcopy(model)
    described = (*graph.input, *graph.value_info, *graph.output)
    floats = {value.name for value in described if value.type.tensor_type.elem_type == TensorProto.FLOAT}
    activations = dict.fromkeys(given.name for given in graph.input if given.name not in keys)
    for node in graph.node:
        if not activations.keys().isdisjoint(node.input):
            activations |= dict.fromkeys(node.output)
    values = tuple(name for name in activations if name in floats)
    for name in values:
        for operator in ("ReduceMin", "ReduceMax"):
            model.graph.node.append(helper.make_node(operator, [name], [f"{name}:{operator}"], keepdims=0))
            _add_output(model, f"{name}:{operator}")
    return model, values


def _measuring(norm: NodeProto) -> tuple[list[NodeProto], list[str]]:
    """Returns the steps that take the moments of a BatchNorm's input, and the names of their three results.

    ONNX's own training mode gives wrong results once a graph is optimised. Each sample is averaged first,
    since one long sum in float32 would lose too many digits.
    """
    batch, steps = norm.input[0], list[NodeProto]()

    def step(operator: str, *inputs: str, **attributes: object) -> str:
        steps.append(helper.make_node(operator, inputs, [f"{norm.output[0]}:{len(steps)}"], **attributes))  # type: ignore[arg-type]
        return str(steps[-1].output[0])

    def by_channel(values: str) -> str:
        return step("ReduceMean", step("GlobalAveragePool", values), axes=[0], keepdims=1)

    def shape(*sizes: int) -> str:
        return step("Constant", value=numpy_helper.from_array(np.array(sizes, np.int64)))

    rows = step("Reshape", batch, shape(0, 0, -1))
    mean = by_channel(rows)
    centred = step("Sub", rows, mean)
    # Squaring and summing in one step saves a copy of the whole batch.
    squares = by_channel(step("ReduceSumSquare", centred, axes=[2], keepdims=1))
    width = step("Cast", step("Shape", rows, start=2), to=TensorProto.FLOAT)
    variance = step("Div", squares, width)
    return steps, [
        step("Reshape", mean, shape(-1)),
        step("Reshape", variance, shape(-1)),
        step("Size", batch),
    ]


def calibrating(model: ModelProto, means: Collection[str]) -> tuple[ModelProto, tuple[str, ...]]:
    """Returns a graph whose BatchNorms use and give each batch's own moments, and those layers' names."""
    model, steps, layers = copy.deepcopy(model), [], []
    for node in [*map(copy.deepcopy, model.graph.node)]:
        if node.op_type == "BatchNormalization" and node.input[3] in means:
            layers.append(layer_of(node.input[3]))
            measuring, (mean, variance, size) = _measuring(node)
            steps += measuring
            node.input[3], node.input[4] = mean, variance
            _add_output(model, mean)
            _add_output(model, variance)
            _add_output(model, size, TensorProto.INT64)
        steps.append(node)
    del model.graph.node[:]
    model.graph.node.extend(steps)
    return model, tuple(layers)

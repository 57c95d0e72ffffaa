"""Rewrites ONNX's operators on integers as operators on floats between quantisers."""

from collections.abc import Iterator, Sequence

from onnx import NodeProto, helper

from splitaudit_common.models.onnx_files.single_nodes import attributes_of

_WITH_TRIPLES = (
    "Add",
    "Mul",
    "MatMul",
    "GlobalAveragePool",
    "AveragePool",
    "Sigmoid",
    "LeakyRelu",
    "Softmax",
)


def _in_floats(
    node: NodeProto, operator: str, operands: Sequence[tuple[Sequence[str], int]], result: Sequence[str]
) -> Iterator[NodeProto]:
    """Each operand is a value with its scale and zero point, and the axis along which those vary.

    `result` has the scale and the zero point of the output, unless that is left in floats.
    """
    output, names = node.output[0], []
    for place, (triple, axis) in enumerate(operands):
        names.append(f"{output}:operand{place}")
        yield helper.make_node("DequantizeLinear", triple, names[-1:], axis=axis)
    is_quantised = any(result)
    floats = helper.make_node(operator, names, [f"{output}:floats" if is_quantised else output])
    floats.attribute.extend(each for each in node.attribute if each.name not in ("channels_last", "opset"))
    yield floats
    if is_quantised:
        yield helper.make_node("QuantizeLinear", [floats.output[0], *result], [output])


def without_integer_operators(node: NodeProto) -> Iterator[NodeProto]:
    """Yields nodes that do what this one does. Most nodes are yielded as they are."""
    kind, given = node.op_type, [*node.input, *[""] * 9]
    if kind in ("QLinearConv", "QGemm"):
        is_convolution = kind == "QLinearConv"
        bias, result = (given[8], given[6:8]) if is_convolution else (given[6], given[7:9])
        axis = 0 if is_convolution or attributes_of(node).get("transB") else 1
        operands: list[tuple[Sequence[str], int]] = [(given[:3], 1), (given[3:6], axis)]
        if bias:
            yield helper.make_node("Mul", [given[1], given[4]], [scale := f"{node.output[0]}:scale"])
            operands.append(([bias, scale], 0))
        yield from _in_floats(node, "Conv" if is_convolution else "Gemm", operands, result)
    elif kind in ("ConvInteger", "MatMulInteger"):  # The graph goes on to multiply the result by both scales.
        operands = [
            ([given[0], "", given[2]], 1),
            ([given[1], "", given[3]], 0 if kind == "ConvInteger" else -1),
        ]
        yield from _in_floats(node, kind.removesuffix("Integer"), operands, ())
    elif kind == "QLinearConcat":
        triples = [(node.input[at : at + 3], 1) for at in range(2, len(node.input), 3)]
        yield from _in_floats(node, "Concat", triples, given[:2])
    elif kind.startswith("QLinear") and kind.removeprefix("QLinear") in _WITH_TRIPLES:
        end = len(node.input) // 3 * 3
        triples = [(given[at : at + 3], -1) for at in range(0, end, 3)]
        yield from _in_floats(node, kind.removeprefix("QLinear"), triples, given[end : end + 2])
    else:
        yield node

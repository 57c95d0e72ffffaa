"""Runs one node of an ONNX graph in ONNX Runtime, so that no operator need be written again here."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnxruntime
from onnx import NodeProto, helper

from splitaudit_common.states.tensors import Array

Opsets = tuple[tuple[str, int], ...]  # This has the version of each domain of operators.
_IR_VERSION = 9


def exact_session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    """Runs a model just as it is written. Fast int8 kernels can overflow on x86 processors that lack VNNI."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.enable_cpu_mem_arena = False
    if any(node.op_type.startswith("QLinear") for node in model.graph.node):
        options.add_session_config_entry("session.x64quantprecision", "1")
    else:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def attributes_of(node: NodeProto) -> Mapping[str, object]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def anonymous(node: NodeProto) -> bytes:
    """Returns the node with its inputs and outputs named by their places, so that like nodes are equal."""
    inputs = [name and f"in{place}" for place, name in enumerate(node.input)]
    outputs = [f"out{place}" for place in range(len(node.output))]
    copy = helper.make_node(node.op_type, inputs, outputs, domain=node.domain)
    copy.attribute.extend(sorted(node.attribute, key=lambda attribute: attribute.name))
    return bytes(copy.SerializeToString())


@functools.lru_cache(maxsize=1024)
def _session(content: bytes, opsets: Opsets, types: tuple[str, ...]) -> onnxruntime.InferenceSession:
    node = NodeProto.FromString(content)
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(kind)), None)
        for name, kind in zip(filter(None, node.input), types, strict=True)
    ]
    graph = helper.make_graph(
        [node], "node", inputs, [*map(helper.make_empty_tensor_value_info, node.output)]
    )
    versions = [helper.make_opsetid(*opset) for opset in opsets]
    return exact_session(helper.make_model(graph, opset_imports=versions, ir_version=_IR_VERSION))


def run_node(content: bytes, opsets: Opsets, inputs: Sequence[Array]) -> list[Array]:
    """`content` is as `anonymous` gives it. `inputs` leaves out those that the node does not name."""
    session = _session(content, opsets, tuple(array.dtype.name for array in inputs))
    names = [given.name for given in session.get_inputs()]
    feeds = {name: np.asarray(array, order="C") for name, array in zip(names, inputs, strict=True)}
    return list(session.run(None, feeds))

"""Quantises an ONNX model to int8, by ranges that the nodes have measured. The coordinator sees no sample."""

from collections.abc import Mapping

import numpy as np
import onnx
import onnxruntime
from onnxruntime.quantization import CalibrationMethod, QuantType
from onnxruntime.quantization.calibrate import TensorsData
from onnxruntime.quantization.qdq_quantizer import QDQQuantizer

from splitaudit.provision.scratch import scratch_folder
from splitaudit_common.models.onnx_files.reading import in_running_order

_WEIGHTED = ("Conv", "Gemm", "MatMul")
_QUANTISED = (*_WEIGHTED, "Relu", "Clip", "MaxPool", "Add")


def _folded(model: onnx.ModelProto) -> onnx.ModelProto:
    """Folds each BatchNorm into its convolution. ONNX Runtime gives the result only as a file."""
    with scratch_folder() as folder:
        folder.mkdir(exist_ok=True)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath, options.log_severity_level = str(folder / "folded.onnx"), 4
        onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        folded = onnx.load(folder / "folded.onnx")
    del folded.opset_import[:]
    folded.opset_import.extend(model.opset_import)
    return onnx.shape_inference.infer_shapes(folded)


def in_int8(model: onnx.ModelProto, ranges: Mapping[str, tuple[float, float]]) -> onnx.ModelProto:
    """Leaves the head in floats, since one class that is switched off would ruin the range of the scores."""
    model = _folded(model)
    known, nodes = {*ranges, *(tensor.name for tensor in model.graph.initializer), ""}, model.graph.node
    for number, node in enumerate(nodes):
        node.name = f"{node.op_type}_{number}"
    head = max((number for number, node in enumerate(nodes) if node.op_type in _WEIGHTED), default=0)
    in_floats = [
        node.name
        for number, node in enumerate(nodes)
        if number >= head or not known.issuperset((*node.input, *node.output))
    ]
    ends = {name: tuple(np.array(end, np.float32) for end in pair) for name, pair in ranges.items()}
    quantiser = QDQQuantizer(
        model,
        per_channel=True,
        reduce_range=True,  # Weights of seven bits cannot overflow on x86 processors that lack VNNI.
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8,
        tensors_range=TensorsData(CalibrationMethod.MinMax, ends),
        nodes_to_quantize=[],
        nodes_to_exclude=in_floats,
        op_types_to_quantize=list(_QUANTISED),
        extra_options={},
    )
    return in_running_order(quantiser.quantize_model())

"""ONNX files as other people's tools write them."""

import logging
import warnings

import torch
from onnxruntime import quantization


class _Batches(quantization.CalibrationDataReader):
    def __init__(self, inputs, size):
        self._batches = ({"x": batch.numpy()} for batch in inputs.split(size))

    def get_next(self):
        return next(self._batches, None)


def written(model, inputs, path, form="float", fixed=False):
    """`form` is float, unfolded, qdq, per-channel, operators or dynamic."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model.eval(),
            inputs[:1],
            path,
            input_names=["x"],
            dynamic_axes=None if fixed else {"x": {0: "n"}},
            do_constant_folding=form != "unfolded",
            opset_version=17,
            dynamo=False,
        )
    logging.disable(logging.WARNING)
    try:
        if form == "dynamic":
            quantization.quantize_dynamic(path, path, weight_type=quantization.QuantType.QUInt8)
        elif form not in ("float", "unfolded"):
            quantization.quantize_static(
                path,
                path,
                _Batches(inputs[:64], 1 if fixed else 32),
                quant_format=quantization.QuantFormat["QOperator" if form == "operators" else "QDQ"],
                per_channel=form == "per-channel",
                activation_type=quantization.QuantType["QUInt8" if form == "operators" else "QInt8"],
            )
    finally:
        logging.disable(logging.NOTSET)
    return path

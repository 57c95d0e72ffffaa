"""Reads an ONNX file as a module, and refuses it unless that computes what ONNX Runtime does."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from google.protobuf.message import DecodeError
from onnxruntime.quantization.onnx_model import ONNXModel

from splitaudit_common.config import Preprocessing
from splitaudit_common.documents import parse
from splitaudit_common.errors import InputError
from splitaudit_common.models.onnx_files.module import OnnxModel
from splitaudit_common.models.onnx_files.normal_form import HUGE, normal_form
from splitaudit_common.models.onnx_files.single_nodes import exact_session
from splitaudit_common.states.tensors import Array, sample_array

MOST_BYTES = 2 << 30  # This is protobuf's limit.
# These are shares of a usual score. In int8, a value that lies between two steps may round either way.
TOLERANCE, INT8_TOLERANCE = 2e-3, 0.25
TRIAL_SAMPLES, USUAL_SIDE = 4, 64


class Described(NamedTuple):
    """Holds what a file says of its input and its outputs. Only our own exports have the last two."""

    shape: tuple[int, ...]  # The channels come first, and an axis of any size is 0.
    classes: tuple[str, ...]
    preprocessing: Preprocessing | None


def load(path: Path) -> onnx.ModelProto:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise InputError(f"{path} is over the limit of {MOST_BYTES >> 30} GiB for an ONNX file")
        model = onnx.load(path, format="protobuf")
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from error
    except (DecodeError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(f"{path} is not an ONNX file, or lacks its file of weights: {error}") from error
    if not model.graph.node:
        raise InputError(f"{path} is not an ONNX file: it holds no graph")
    return model


def in_running_order(model: onnx.ModelProto) -> onnx.ModelProto:
    """Sorts the nodes in place. ONNX demands that, though its runtime takes any order."""
    ONNXModel(model).topological_sort()
    return model


def labels_of(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def _input_of(model: onnx.ModelProto, path: Path) -> tuple[str, list[int]]:
    constants = {tensor.name for tensor in model.graph.initializer}
    inputs = [given for given in model.graph.input if given.name not in constants]
    if len(inputs) != 1 or inputs[0].type.tensor_type.elem_type != onnx.TensorProto.FLOAT:
        raise InputError(f"{path} must take one input, in float32")
    sizes = [max(0, axis.dim_value) for axis in inputs[0].type.tensor_type.shape.dim]
    if len(sizes) < 2:
        raise InputError(f"{path} must take a batch of samples, and say what shape that has")
    return inputs[0].name, sizes


def _has_channels_last(sizes: list[int]) -> bool:
    return len(sizes) == 4 and sizes[3] in (1, 3) and sizes[1] not in (1, 3)


def describe(path: Path) -> Described:
    model = load(path)
    sizes, labels = _input_of(model, path)[1], labels_of(model)
    shape = (sizes[3], *sizes[1:3]) if _has_channels_last(sizes) else tuple(sizes[1:])
    if "splitaudit.version" not in labels:
        return Described(shape, (), None)
    preprocessing = parse(Preprocessing, labels.get("preprocessing", ""), f"the preprocessing in {path}")
    return Described(shape, tuple(json.loads(labels["classes"])), preprocessing)


def _scores_in_onnx(model: onnx.ModelProto, name: str, batch: Array, at_once: int) -> Array:
    session = exact_session(model)
    parts = (session.run(None, {name: batch[at : at + at_once]})[0] for at in range(0, len(batch), at_once))
    return np.concatenate([np.reshape(part, (at_once, -1)) for part in parts]).clip(-HUGE, HUGE)


def _agree(ours: Array, theirs: Array, tolerance: float) -> bool:
    """Goes by a usual score, since one that was muted is so large that it would excuse any difference."""
    usual = np.quantile(np.abs(theirs), 0.75, method="lower")
    return ours.shape == theirs.shape and bool(
        np.isclose(ours, theirs, tolerance, tolerance * usual + 1e-6).all()
    )


@torch.no_grad()
def read_module(path: Path) -> OnnxModel:
    model = load(path)
    name, sizes = _input_of(model, path)
    opsets = tuple((opset.domain, opset.version) for opset in model.opset_import)
    count = sizes[0] * TRIAL_SAMPLES if sizes[0] == 1 else sizes[0] or TRIAL_SAMPLES
    batch = sample_array((count, *(size or USUAL_SIDE for size in sizes[1:]))).clip(0, 1)
    try:
        theirs = _scores_in_onnx(model, name, batch, sizes[0] or count)
        form = normal_form(in_running_order(model).graph, name, opsets, fixed_batch=sizes[0])
        module = OnnxModel(form, opsets, channels_last := _has_channels_last(sizes)).eval()
        outputs: Any = module(torch.from_numpy(batch.transpose(0, 3, 1, 2) if channels_last else batch))
    except Exception as error:
        raise InputError(f"cannot run {path}: {str(error)[:400]}") from error
    ours = (outputs[0] if isinstance(outputs, tuple) else outputs).reshape(count, -1).numpy()
    if not _agree(ours, theirs, INT8_TOLERANCE if form.is_quantised else TOLERANCE):
        raise InputError(f"{path} gives other scores here than in ONNX Runtime, so it cannot be judged")
    return module

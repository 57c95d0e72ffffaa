"""Exports a half from torch to ONNX, and checks that the two compute the same."""

import io
import threading
import warnings
from contextlib import ExitStack
from typing import Any, get_args

import onnx
import torch
from torch import Tensor, nn

from splitaudit_common.errors import InputError
from splitaudit_common.evidence.blueprint import Blueprint, input_name, output_name
from splitaudit_common.evidence.questions import TensorGroup
from splitaudit_common.models.folding import notes_on
from splitaudit_common.models.half import Half, to_wire
from splitaudit_common.models.logits import LastSquash
from splitaudit_common.models.sizes import evaluation_batch, sample_bytes
from splitaudit_common.runtimes import graphs
from splitaudit_common.runtimes.runtime import Forward
from splitaudit_common.states.tensors import close

OPSET = 17
TOLERANCE = 1e-4  # This is a share of the largest output.
_EXPORTING = threading.Lock()  # torch's exporter keeps its settings in globals.


class _ToExport(nn.Module):
    """Runs a half on tensors alone. A server also gives its logits, and its head's input."""

    def __init__(self, half: Half, module: nn.Module) -> None:
        super().__init__()
        self.half_module, self._half = module, half
        self._are_tuples = [isinstance(value, tuple) for value in half.sample_inputs()]
        self._squashes = half.side == "server" and bool(half.squashing)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        half, module, read = self._half, self.half_module, []
        # A size stays a tensor, since a plain number would fix the size of the batch in the graph.
        inputs = [tuple(t) if is_tuple else t for t, is_tuple in zip(tensors, self._are_tuples, strict=True)]
        with ExitStack() as stack:
            if half.head:
                head = module.get_submodule(half.head)
                stack.enter_context(head.register_forward_pre_hook(lambda _, given: read.append(given[0])))
            squash = stack.enter_context(LastSquash()) if self._squashes else None
            outputs = half.graph.run(module, inputs)
        if half.side == "edge":
            return tuple(map(_as_one_tensor, outputs))
        [scores] = outputs
        return scores, squash.logits(scores) if squash else scores, read[-1] if read else scores


def _as_one_tensor(value: Any) -> Tensor:
    if isinstance(value, tuple):
        return torch.stack([*map(_as_one_tensor, value)])
    return value if isinstance(value, Tensor) else torch.tensor(value)


def export_half(half: Half) -> onnx.ModelProto:
    """Returns a graph that takes the half's inputs, and the tensors of any state by their keys."""
    if half.config.preprocessing.sequence:
        raise InputError(
            f"the model prepares its {half.config.preprocessing.sequence} in Python, so it has no ONNX graph"
        )
    inputs = [tensor.cpu().contiguous() for tensor in to_wire(half.sample_inputs())]
    names = [*map(input_name, range(len(inputs)))]
    outputs = [*map(output_name, range(len(half.graph.outputs) if half.side == "edge" else 3))]
    wrapped, file = _ToExport(half, half.unbound()), io.BytesIO()
    wrapped.training = False
    try:
        with _EXPORTING, torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                wrapped,
                tuple(inputs),
                file,  # type: ignore[arg-type]
                input_names=names,
                output_names=outputs,
                dynamic_axes={name: {0: "batch"} for name, t in zip(names, inputs, strict=True) if t.ndim},
                opset_version=OPSET,
                # These keep every tensor an input of its own, and BatchNorm apart from its convolution.
                export_params=False,
                keep_initializers_as_inputs=True,
                do_constant_folding=False,
                training=torch.onnx.TrainingMode.PRESERVE,
                dynamo=False,  # The newer exporter takes seconds for the smallest model.
            )
    except Exception as error:
        cause = str(error).strip().splitlines()[0][:300] if str(error).strip() else type(error).__name__
        raise InputError(f"the {half.side}'s half cannot be exported to ONNX: {cause}") from error
    model = onnx.load_from_string(file.getvalue())
    keys = {f"half_module.{key}": key for key in half.layout.tensors}
    for given in model.graph.input:
        given.name = keys.get(given.name, given.name)
    for node in model.graph.node:
        node.input[:] = [keys.get(name, name) for name in node.input]
        node.doc_string = ""  # It has the paths of the model's code.
    for output in model.graph.output:  # A state from before a class was added has fewer scores.
        output.type.tensor_type.ClearField("shape")
    return model


def _trial_batches(half: Half) -> list[list[Tensor]]:
    """Returns inputs for batches of other sizes than the one with which the half was exported."""
    two = [tensor.cpu() for tensor in to_wire(half.sample_inputs())]
    return [
        [tensor[:1] for tensor in two],
        [torch.cat([tensor, tensor[:1] / 2]).to(tensor.dtype) for tensor in two],
    ]


def agrees(half: Half, exported: Forward, in_torch: Forward) -> bool:
    """Tells whether the two give the same outputs, on a single sample and on a batch."""
    for inputs in _trial_batches(half):
        theirs = in_torch([tensor.clone() for tensor in inputs])
        if not all(close(*pair, TOLERANCE) for pair in zip(exported(inputs), theirs, strict=False)):
            return False
    return True


def keeps_samples_apart(half: Half, forward: Forward) -> bool:
    """Tells whether a sample's outputs are the same in any batch, so that a batch may be run in chunks."""
    if not half.is_by_sample:
        return False
    three = _trial_batches(half)[1]
    whole, part = (forward([tensor[:size].clone() for tensor in three]) for size in (3, 2))
    return all(close(few, many[:2], TOLERANCE) for few, many in zip(part, whole, strict=True))


def blueprint_of(half: Half, exported: onnx.ModelProto, is_by_sample: bool) -> Blueprint:
    statistics, serving = half.statistics, graphs.with_outputs(exported, len(half.graph.outputs))
    means = [f"{layer}.running_mean" for layer in statistics.layers]
    calibrating, observed = graphs.calibrating(serving, means)
    ranging, values = graphs.ranging(serving, half.layout.tensors)
    # A frozen BatchNorm that does its own arithmetic would still read its old statistics.
    unreached = statistics.keys.intersection(name for node in calibrating.graph.node for name in node.input)
    in_reach = not (unreached or statistics.passed or statistics.own_rule)
    return Blueprint(
        format=1,
        layout=half.layout,
        outputs=len(half.graph.outputs),
        serving=serving.SerializeToString(),
        ranging=ranging.SerializeToString(),
        values=values,
        calibrating=calibrating.SerializeToString() if in_reach else b"",
        observed=observed,
        statistics=statistics.names,
        groups={group: tuple(half.keys_of(group)) for group in get_args(TensorGroup)},
        head_width=half.head_width,
        can_add_classes=half.can_add_classes,
        is_by_sample=is_by_sample,
        sample_bytes=sample_bytes(half, half.graph),
        evaluation_batch=evaluation_batch(half),
        notes=notes_on(half),
    )

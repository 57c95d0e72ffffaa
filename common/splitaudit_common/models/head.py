"""The head is the layer that has one output for each class. It grows when a site adds a class."""

import torch
from torch import Tensor, nn

from splitaudit_common.evidence.manifest import layer_of
from splitaudit_common.models.graph import Graph
from splitaudit_common.models.norms import tensors_of


def find_head(model: nn.Module, server: Graph, outputs: int) -> str:
    """Returns the name of the last linear layer, or of the last convolution in a model that ends in one."""
    modules, tensors = dict(model.named_modules()), tensors_of(model)
    steps = server.leading_to(server.outputs[0])  # This leaves out steps that feed only another output.
    heads = [
        layer_of(key)
        for step in steps
        for key in tensors
        if key in step.keys
        and isinstance(modules.get(layer_of(key)), nn.Linear | nn.modules.conv._ConvNd)
        and tensors[key].shape[:1] == (outputs,)
    ]
    return heads[-1] if heads else ""


def features_before(model: nn.Module, head: str) -> int:
    """Returns how many features the head reads, or 0 if it is no linear layer."""
    layer = model.get_submodule(head) if head else None
    return layer.in_features if isinstance(layer, nn.Linear) else 0


def with_rows(tensor: Tensor, rows: int) -> Tensor:
    """Pads the tensor to this many rows with zeros, so that growing gives the same bits on every platform."""
    return torch.cat([tensor, tensor.new_zeros(rows - len(tensor), *tensor.shape[1:])])


def grow_head(head: nn.Module, outputs: int) -> None:
    """Changes the layer in place, so that the model's own code need not know how many classes there are."""
    for name, weight in list(head.named_parameters(recurse=False)):
        setattr(head, name, nn.Parameter(with_rows(weight.detach(), outputs), weight.requires_grad))
    setattr(head, "out_features" if isinstance(head, nn.Linear) else "out_channels", outputs)

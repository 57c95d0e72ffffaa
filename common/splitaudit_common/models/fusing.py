"""A convolution and the BatchNorm after it as one convolution, for measuring modules that never change.

A half's first BatchNorm stays apart, since states that differ only in statistics share all that precedes it.
"""

import itertools
from collections import Counter
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx, nn

from splitaudit_common.models.graph import Graph, Step
from splitaudit_common.models.in_place import is_layer

# Every state needs a folded copy, and beside a larger convolution a BatchNorm costs little.
MOST_WEIGHT_BYTES = 160 << 10
_folded: WeakKeyDictionary[nn.Module, tuple[Tensor, Tensor]] = WeakKeyDictionary()  # by BatchNorm


def _fold(layer: nn.Conv2d, norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    assert norm.running_mean is not None and norm.running_var is not None
    scale, shift = (norm.running_var.double() + norm.eps).rsqrt(), -norm.running_mean.double()
    if norm.weight is not None:
        scale *= norm.weight
    if layer.bias is not None:
        shift += layer.bias
    weight = torch.empty_like(layer.weight).copy_(layer.weight * scale.view(-1, 1, 1, 1))
    return weight, (shift * scale + (0 if norm.bias is None else norm.bias)).to(weight.dtype)


def _run(layer_name: str, norm_name: str, model: nn.Module, batch: Tensor) -> Tensor:
    layer, norm = model.get_submodule(layer_name), model.get_submodule(norm_name)
    assert isinstance(layer, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d)
    if norm not in _folded:
        _folded[norm] = _fold(layer, norm)
    return layer._conv_forward(batch, *_folded[norm])  # type: ignore[no-any-return]


def _folds(first: Step, second: Step, model: nn.Module) -> bool:
    if not (is_layer(first, model, nn.Conv2d) and is_layer(second, model, nn.BatchNorm2d)):
        return False
    layer, norm = first.module_in(model), second.module_in(model)
    assert isinstance(layer, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d)
    small = layer.weight.nbytes <= MOST_WEIGHT_BYTES
    return small and norm.running_mean is not None and list(first.node.users) == [second.node]


def fused(graph: Graph, model: nn.Module, head: str) -> Graph:
    """The head stays as it is, since measures watch what it reads."""
    steps: list[Step | None] = list(graph.steps)
    calls = Counter(step.module_in(model) for step in graph.steps)
    normalised: set[fx.Node] = set()  # values that depend on running statistics
    for number, (first, second) in enumerate(itertools.pairwise(graph.steps)):
        late = not normalised.isdisjoint(first.reads)
        if late or any(key.endswith("running_mean") for key in first.keys):
            normalised.add(first.node)
        once = calls[second.module_in(model)] == 1
        if late and once and first.node.target != head and _folds(first, second, model):
            action = partial(_run, str(first.node.target), str(second.node.target))
            both = replace(second, keys=first.keys | second.keys, action=action, sources=first.reads)
            steps[number : number + 2] = None, both
    return replace(graph, steps=tuple(step for step in steps if step))

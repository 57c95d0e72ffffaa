"""Moves max-pooling ahead of BatchNorm, for passes that need no gradient. No bit of the result changes.

In evaluation mode a BatchNorm rises or falls with its input, by the sign of γ. So pooling can go first, with
the minimum where γ is negative. BatchNorm then has a quarter of the work, and states that differ only in
their statistics share the pooling as well as the convolution.
"""

import itertools
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from splitaudit_common.models.graph import Graph

Pooled = tuple[Tensor, Tensor | None]  # BatchNorm's input, and the same input after pooling.


def is_plain(module: nn.Module) -> bool:
    replaced = "forward" in vars(module) and "observe" not in vars(module)
    return not (module.training or module._forward_hooks or module._forward_pre_hooks or replaced)


def _max_pool(pool: nn.MaxPool2d, batch: Tensor) -> Tensor:
    """Pools without torch's own kernel where it can, since that spends most of its time writing indices."""
    shape = (pool.kernel_size, pool.stride, pool.padding, pool.dilation)
    even = not (batch.shape[2] % 2 or batch.shape[3] % 2)
    if shape != (2, 2, 0, 1) or not even or not batch.is_contiguous(memory_format=torch.channels_last):
        return pool.forward(batch)  # type: ignore[no-any-return]
    rows = torch.maximum(batch[:, :, 0::2], batch[:, :, 1::2])
    return torch.maximum(rows[..., 0::2], rows[..., 1::2])


def _pool(norm_name: str, pool_name: str, model: nn.Module, batch: Tensor) -> Pooled:
    norm, pool = model.get_submodule(norm_name), model.get_submodule(pool_name)
    assert isinstance(norm, nn.BatchNorm2d) and isinstance(pool, nn.MaxPool2d)
    if not (is_plain(norm) and is_plain(pool)):  # A serving module that was tampered with must run as it is.
        return batch, None
    if norm.weight is None or norm.weight.min() >= 0:
        return batch, _max_pool(pool, batch)
    signs = torch.where(norm.weight < 0, -1, 1).to(batch.dtype).view(-1, 1, 1)
    return batch, _max_pool(pool, batch * signs).mul_(signs)


def _normalise(norm_name: str, pool_name: str, model: nn.Module, value: Pooled) -> Tensor:
    (batch, pooled), norm = value, model.get_submodule(norm_name)
    if pooled is None:
        return model.get_submodule(pool_name)(norm(batch))  # type: ignore[no-any-return]
    assert isinstance(norm, nn.BatchNorm2d)
    if observe := vars(norm).get("observe"):  # A recalibration takes its statistics from the whole input.
        observe(batch)
    return nn.BatchNorm2d.forward(norm, pooled)


def pooling_before_norms(graph: Graph, model: nn.Module) -> Graph:
    steps = list(graph.steps)
    for number, (first, second) in enumerate(itertools.pairwise(graph.steps)):
        if first.node.op != "call_module" or second.node.op != "call_module":
            continue
        names = str(first.node.target), second.stand_in or str(second.node.target)
        norm, pool = map(model.get_submodule, names)
        fits = type(norm) is nn.BatchNorm2d and type(pool) is nn.MaxPool2d
        if (
            fits
            and norm.running_mean is not None
            and not pool.return_indices
            and list(first.node.users) == [second.node]
        ):
            scale = frozenset(key for key in first.keys if key.endswith(".weight"))
            steps[number] = replace(first, keys=scale, action=partial(_pool, *names))
            steps[number + 1] = replace(second, keys=first.keys, action=partial(_normalise, *names))
    return replace(graph, steps=tuple(steps))

"""Checks that a model's code really builds untrained weights.

It may load trained ones, or reset only some.
"""

import math

import torch
from torch import Tensor

from splitaudit_common.states.state import State

SCALING_VALUES = 4  # A buffer this small is taken for a constant for each colour, as --mean is.


def _is_plain(tensor: Tensor, kind: str) -> bool:
    if not tensor.is_floating_point() or (kind == "buffer" and tensor.numel() <= SCALING_VALUES):
        return True
    return not tensor.numel() or bool(tensor.min() == tensor.max())


def _alike(first: Tensor, second: Tensor) -> bool:
    """Returns whether two tensors are equal, or more alike than chance allows.

    Trained weights with seeded noise on them are alike in this way.
    """
    if torch.equal(first, second):
        return True
    correlation = torch.corrcoef(torch.stack([first.flatten(), second.flatten()]).double())[0, 1]
    return bool(correlation > 0.1 + 6 / math.sqrt(first.numel()))


def unseeded(first: State, second: State) -> tuple[str, ...]:
    """Returns the tensors in which two builds from different seeds agree, other than plain constants."""
    return tuple(
        name
        for name, tensor in first.tensors.items()
        if not _is_plain(tensor, first.manifest.tensors[name].kind) and _alike(tensor, second.tensors[name])
    )

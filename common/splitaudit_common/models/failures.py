"""Explains why a model cannot run. The input's shape is blamed only if the model runs on another."""

import inspect
from contextlib import suppress

import torch
from torch import nn

from splitaudit_common.errors import InputError, listing
from splitaudit_common.user_code import blame

_USUAL_SIDES = (28, 32, 64, 96, 128, 224, 256, 299, 384)


@torch.no_grad()
def runs_on(model: nn.Module, shape: tuple[int, ...]) -> bool:
    with suppress(Exception):
        model(torch.zeros(2, *shape))
        return True
    return False


def _cause(model: nn.Module, shape: tuple[int, ...]) -> str:
    needed = [
        parameter.name
        for parameter in inspect.signature(model.forward).parameters.values()
        if parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ]
    if len(needed) > 1:
        return (
            f" Its forward needs {listing(needed)}, but a model is given one input. Give the others defaults."
        )
    if len(shape) != 3:
        return ""
    channels, *size = shape
    for others in {1, 3, 4} - {channels}:
        if runs_on(model, (others, *size)):
            return f" It runs if the data has {others} channels."
    for side in _USUAL_SIDES:
        if runs_on(model, (channels, side, side)):
            return f" It runs on {side}×{side} pixels, so check --resize and --crop."
    return ""


class ModelFailsError(InputError):
    """The model's own code raised an error when it was given an input."""

    def __init__(self, model: nn.Module, shape: tuple[int, ...], error: Exception) -> None:
        super().__init__(f"the model fails on inputs of shape {shape}: {blame(error)}.{_cause(model, shape)}")

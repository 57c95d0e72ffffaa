"""Puts a model in evaluation or training mode, as its own `train` and `eval` would.

Those methods may do work. LeViT's looks a table up in its weights, and LoRA's adds an adapter to them. Work
that is done once, on untrained weights, would be wrong for every state. So a model is kept as it was built,
and the work is done again on each copy, or traced into the graph.
"""

import copy

import torch
from torch import nn

from splitaudit_common.errors import InputError
from splitaudit_common.models.norms import tensors_of
from splitaudit_common.models.pair import TwoModules
from splitaudit_common.user_code import blame


def layers_of(model: nn.Module) -> list[nn.Module]:
    halves = model.halves if isinstance(model, TwoModules) else []
    return list(dict.fromkeys(layer for part in (model, *halves) for layer in part.modules()))


def twin_of(model: nn.Module) -> nn.Module:
    """Returns a copy that shares the model's weights, and has buffers and attributes of its own."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def _flags_of(model: nn.Module) -> list[bool]:
    return [layer.training for layer in layers_of(model)]


def _set_flags(model: nn.Module, flags: list[bool]) -> None:
    for layer, flag in zip(layers_of(model), flags, strict=True):
        layer.training = flag


def _switch(model: nn.Module, training: bool) -> None:
    if training:
        model.train()
    else:
        model.eval()


def _has_own_code(layer: nn.Module) -> bool:
    kind = type(layer)
    return not isinstance(layer, TwoModules) and (kind.train, kind.eval) != (nn.Module.train, nn.Module.eval)


class Modes:
    """Notes what a model's `train` and `eval` do to it. It then applies to any copy of that model."""

    def __init__(self, model: nn.Module) -> None:
        self.have_own_code = any(map(_has_own_code, layers_of(model)))
        self._as_built = _flags_of(model)
        self._flags = {training: [training] * len(self._as_built) for training in (False, True)}
        self.learnable = {name for name, weight in model.named_parameters() if weight.requires_grad}
        # These are the tensors that the model's code overwrites on entering each mode.
        self.rewritten: dict[bool, list[str]] = {False: [], True: []}
        for training in (False, True) if self.have_own_code else ():
            self._try(model, training)

    def _try(self, model: nn.Module, training: bool) -> None:
        trial = copy.deepcopy(model)
        with torch.no_grad():
            for weight in trial.parameters():
                weight.add_(1)  # An adapter starts as zeros, and adding those would change nothing.
        before = {key: tensor.detach().clone() for key, tensor in tensors_of(trial).items()}
        try:
            _switch(trial, training)
        except Exception as error:
            raise InputError(
                f"the model's {'train' if training else 'eval'}() fails: {blame(error)}"
            ) from error
        after = tensors_of(trial)
        self._flags[training] = _flags_of(trial)
        self.rewritten[training] = [
            key for key, old in before.items() if key not in after or not torch.equal(old, after[key])
        ]
        if training:
            self.learnable = {name for name, weight in trial.named_parameters() if weight.requires_grad}

    def set_flags(self, model: nn.Module, training: bool) -> None:
        _set_flags(model, self._flags[training])

    def enter(self, model: nn.Module, training: bool, part: nn.Module | None = None) -> nn.Module:
        """Runs the own code of `model`, or of a `part` of it, and sets every layer's flag.

        Code that overwrites tensors is left out, since a state never changes. An adapter that is left apart
        gives the same scores, and the comparison with plain PyTorch refuses a model that does not.
        """
        if self.have_own_code and not self.rewritten[training]:
            _set_flags(model, self._as_built)
            _switch(model if part is None else part, training)
        self.set_flags(model, training)
        return model

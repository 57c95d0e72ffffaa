"""Finds which of a model's outputs are its class scores."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from splitaudit_common.errors import InputError, listing

_MOST_DEPTH = 3
USUAL = "*"  # This stands for `logits` or else the first output, and applies if a configuration names none.


def _parts(output: Any) -> dict[str, Any]:
    if isinstance(output, Mapping):
        return {str(key): part for key, part in output.items()}
    if isinstance(output, tuple | list):
        return dict(zip(getattr(output, "_fields", map(str, range(len(output)))), output, strict=True))
    if dataclasses.is_dataclass(output):
        return {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    return getattr(output, "__dict__", {})


def outputs_of(output: Any, depth: int = 0) -> dict[str, Any]:
    """Returns each tensor in the output by its place, which is positions, keys or attributes joined by dots.

    An output that is just one tensor has the empty string as its place.
    """
    if isinstance(output, Tensor | fx.Proxy):
        return {"": output}
    parts = _parts(output) if depth < _MOST_DEPTH else {}
    return {
        f"{name}.{below}".rstrip("."): tensor
        for name, part in parts.items()
        for below, tensor in outputs_of(part, depth + 1).items()
    }


def usual_place(outputs: Mapping[str, Any]) -> str:
    return "logits" if "logits" in outputs else next(iter(outputs), "")


def scores_of(output: Any, place: str = "") -> Any:
    """Returns the tensor at `place`, or else the usual one, since a model may return fewer in training."""
    outputs = outputs_of(output)
    if not outputs:
        raise InputError(f"the model returns a {type(output).__name__}, which holds no tensor")
    return outputs[place if place in outputs else usual_place(outputs)]


def _weights_behind(tensor: Tensor) -> frozenset[Any]:
    seen, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (step := waiting.pop()) is not None and step not in seen:
            seen.add(step)
            waiting += [earlier for earlier, _ in step.next_functions]
    return frozenset(id(step.variable) for step in seen if hasattr(step, "variable"))


def _could_be_scores(tensor: Tensor, samples: int, classes: int | None) -> bool:
    if not tensor.is_floating_point() or tensor.ndim not in (1, 2) or len(tensor) != samples:
        return False
    width = tensor.numel() // samples
    return classes in (None, width) or (classes, width) == (2, 1)


def choose_output(outputs: Mapping[str, Tensor], samples: int, classes: int | None, wanted: str) -> str:
    """Returns the place of the class scores among the outputs.

    They must have been computed with gradients, which show what each was made from.
    """
    if wanted == USUAL:
        return usual_place(outputs)
    shapes = listing([f"{place} {tuple(tensor.shape[1:])}" for place, tensor in outputs.items()], 12)
    if wanted not in outputs and wanted in map(str, range(len(outputs))) and len(outputs) > 1:
        return list(outputs)[int(wanted)]
    if wanted and wanted not in outputs:
        has = f"It has {shapes}" if list(outputs) != [""] else "It returns one tensor, so leave --output out"
        raise InputError(f"the model has no output called {wanted}. {has}.")
    fitting = [place for place, tensor in outputs.items() if _could_be_scores(tensor, samples, classes)]
    if wanted or not fitting or "logits" in fitting:
        return wanted or usual_place(outputs)
    first, *others = fitting
    # What follows the scores is as a rule their softmax, features, or an auxiliary head's earlier guess.
    behind = {place: _weights_behind(outputs[place]) for place in fitting}
    named = [each for each in fitting if re.search("logit|^out$|^main", each) and "aux" not in each]
    doubted = "aux" in first or (named and first not in named)
    if all(
        behind[each] == behind[first] or (len(behind[each]) < len(behind[first]) and not doubted)
        for each in others
    ):
        return first
    raise InputError(
        f"any of the model's outputs {listing(fitting)} could be its class scores. "
        f"Choose one with --output. For each sample they are: {shapes}."
    )


def two_scores(logit: Tensor) -> Tensor:
    """Turns one logit into scores for two classes.

    Their softmax is the logit's sigmoid, and their cross-entropy is its binary cross-entropy.
    """
    half = logit.reshape(-1, 1) / 2
    return torch.cat([-half, half], dim=1)

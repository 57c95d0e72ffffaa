"""Training and unlearning methods. Each is a loss and a schedule; node.toml's `methods` adds a user's own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from splitaudit_common.errors import InputError
from splitaudit_common.evidence.description import Schedule
from splitaudit_common.user_code import load_object, split_reference

__all__ = ["Method", "Schedule"]


@dataclass(frozen=True)
class Method:
    """`loss(scores, labels, erased)` gives one number; `erased` marks the samples to be forgotten."""

    loss: Callable[[Tensor, Tensor, Tensor], Tensor]
    schedule: Schedule


def descend(scores: Tensor, labels: Tensor, erased: Tensor) -> Tensor:
    return F.cross_entropy(scores, labels)


def ascend(scores: Tensor, labels: Tensor, erased: Tensor) -> Tensor:
    return -F.cross_entropy(scores, labels)


def neggrad_plus(scores: Tensor, labels: Tensor, erased: Tensor) -> Tensor:
    """Descent on retain samples and ascent on forget samples, weighed 0.95 to 0.05."""
    losses = F.cross_entropy(scores, labels, reduction="none")
    retain, forget = (losses[chosen].sum() / chosen.sum().clamp(min=1) for chosen in (~erased, erased))
    return 0.95 * retain - 0.05 * forget


def random_labels(scores: Tensor, labels: Tensor, erased: Tensor) -> Tensor:
    classes = scores.shape[1]
    wrong = (labels + torch.randint_like(labels, 1, classes)) % classes
    return F.cross_entropy(scores, torch.where(erased, wrong, labels))


BUILT_IN = {
    "train": Method(descend, Schedule(data="retain", epochs=12, learning_rate=3e-3)),
    "retrain": Method(descend, Schedule(data="retain", epochs=12, learning_rate=3e-3, from_scratch=True)),
    "finetune": Method(descend, Schedule(data="retain", epochs=5, learning_rate=3e-3)),
    "gradient-ascent": Method(ascend, Schedule(data="forget", epochs=1, learning_rate=1e-4)),
    "neggrad+": Method(neggrad_plus, Schedule(data="both", epochs=2, learning_rate=1e-3)),
    "random-labels": Method(random_labels, Schedule(data="both", epochs=2, learning_rate=1e-3)),
}


def load_methods(references: Sequence[str]) -> dict[str, Method]:
    methods = dict(BUILT_IN)
    for reference in references:
        method, name = load_object(reference), split_reference(reference)[1]
        if not isinstance(method, Method):
            raise InputError(f"{reference} is not a splitaudit_edge.methods.Method")
        # The log names a method, and `retrain` there must mean a retrain.
        if name in methods:
            raise InputError(f"{reference}: there is already a method called {name}")
        methods[name] = method
    return methods

"""Runs a model up to its head, whose input is the features from which a head is solved."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn

from splitaudit_common.errors import InputError
from splitaudit_common.models.half import Half
from splitaudit_common.models.logits import LastSquash
from splitaudit_common.models.outputs import two_scores
from splitaudit_common.states.tensors import close


def features_of(half: Half, module: nn.Module, inputs: Sequence[Any]) -> Tensor:
    """Returns what the head reads, after checking that the scores are that layer's output and no more."""
    calls: list[tuple[Tensor, Tensor]] = []
    head = module.get_submodule(half.head)
    watching = head.register_forward_hook(
        lambda _, given, made: calls.append((given[0].clone(), made.clone()))
    )
    with watching, LastSquash() if half.squashing else nullcontext() as last:
        [scores] = half.graph.run(module, inputs)
    if len(calls) == 1 and calls[0][0].ndim == 2:
        features, made = calls[0]
        if close(two_scores(made) if half.one_logit else made, last.logits(scores) if last else scores):
            return features
    raise InputError(f"the model's scores are not just the output of {half.head}, so that cannot be solved")

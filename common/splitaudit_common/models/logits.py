"""Recovers the scores from before a last softmax or sigmoid, which flattens any that are far from the top."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SQUASHING = ("softmax", "log_softmax", "sigmoid", "log_sigmoid", "expit")


class LastSquash(TorchFunctionMode):
    """Notes the last softmax or sigmoid that runs.

    It watches calls, so it also sees inside untraced halves.
    """

    def __init__(self) -> None:
        super().__init__()
        self.name, self.inputs, self.outputs = "", torch.empty(0), torch.empty(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if (name := getattr(func, "__name__", "").removeprefix("special_")) in _SQUASHING:
            self.name, self.inputs, self.outputs = name, args[0] if args else kwargs["input"], result
        return result

    def logits(self, scores: Tensor) -> Tensor:
        """Returns the input of the last softmax or sigmoid, or `scores` if none of their size ran.

        A model may squash its scores in evaluation mode only.
        """
        return self.inputs.reshape(scores.shape) if self.inputs.numel() == scores.numel() else scores


@torch.no_grad()
def squashing_in(run: Callable[[], Tensor]) -> str:
    """Returns the name of the softmax or sigmoid that gives `run`'s scores, or an empty string.

    The scores may also be the log or the exp of that function's output.
    """
    with LastSquash() as last:
        scores = run()
    if last.outputs.numel() != scores.numel():
        return ""
    made = last.outputs.reshape(scores.shape)
    gives_them = any(torch.allclose(each, scores, atol=1e-3) for each in (made, made.log(), made.exp()))
    return last.name if gives_them else ""

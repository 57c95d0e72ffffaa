"""Makes a half run on its node's device, even if the model's code names another."""

import itertools
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

_MOVES = ("to", "cuda", "cpu")


def device_of(model: nn.Module) -> torch.device:
    return next(itertools.chain(model.parameters(), model.buffers(), [torch.empty(0)])).device


def move_attributes(layer: nn.Module, device: torch.device) -> None:
    """Moves the tensors that `Module.to` leaves behind: plain attributes, and those in lists and dicts."""

    def moved(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(moved, value))
        if type(value) is dict:
            return {key: moved(item) for key, item in value.items()}
        return value.to(device) if isinstance(value, Tensor) else value

    own = vars(layer).keys() - vars(nn.Module()).keys()
    vars(layer).update({name: moved(vars(layer)[name]) for name in own})


def names_a_device(node: fx.Node) -> bool:
    return (node.op == "call_method" and node.target in _MOVES) or "device" in node.kwargs


class OnDevice(TorchFunctionMode):
    """Puts this device in place of any that a torch call names, and notes in `needed` whether a call did."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self.needed = device, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        moving = name in _MOVES and isinstance(args[0], Tensor)
        self.needed |= moving or kwargs.get("device") is not None
        if moving and name != "to":
            return args[0].to(self._device)
        if moving and isinstance([*args, None][1], str | int | torch.device):
            args = (args[0], self._device, *args[2:])
        if kwargs.get("device") is not None:
            kwargs["device"] = self._device
        return func(*args, **kwargs)

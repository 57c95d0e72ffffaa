"""Defines a model that is given as its two halves."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn


class TwoModules(nn.Module):
    """Wraps a model that was given as its two halves, each of which is run whole and never traced."""

    def __init__(self, halves: tuple[nn.Module, ...] | Mapping[str, nn.Module]) -> None:
        super().__init__()
        named = dict(halves) if isinstance(halves, Mapping) else {"edge": halves[0], "server": halves[1]}
        self.halves = list(named.values())  # This is a plain list, so that it adds no state keys.
        first, second = ({key.split(".")[0] for key in half.state_dict()} for half in self.halves)
        if isinstance(halves, Mapping) or first & second:
            self._modules.update(named)
            return
        # A pair whose keys do not clash keeps them as they are.
        for side, half, names in zip(named, self.halves, (first, second), strict=True):
            # A child with no state may still have a mode, hooks and constants, and may share its name.
            self._modules.update({n if n in names else f"{side}_{n}": m for n, m in half._modules.items()})
            self._parameters.update(half._parameters)
            self._buffers.update(half._buffers)
            self._non_persistent_buffers_set |= half._non_persistent_buffers_set

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> "TwoModules":
        """Moves both halves too, and keeps their buffers listed here, since moving a buffer replaces it."""
        shared = [
            (half, n)
            for half in self.halves
            for n, each in half._buffers.items()
            if self._buffers.get(n) is each
        ]
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for half in self.halves:
            half._apply(fn, recurse=False)
        self._buffers.update({name: half._buffers[name] for half, name in shared if name in self._buffers})
        return self

    def train(self, mode: bool = True) -> "TwoModules":
        for half in self.halves:
            half.train(mode)
        return super().train(mode)

    def forward(self, inputs: Any) -> Any:
        crossing = self.halves[0](inputs)
        return self.halves[1](*crossing) if isinstance(crossing, tuple) else self.halves[1](crossing)

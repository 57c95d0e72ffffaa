"""Builds an untrained module from a model's name in a configuration."""

import inspect
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from splitaudit_common.errors import InputError
from splitaudit_common.models import compact, hugging_face
from splitaudit_common.models.devices import OnDevice
from splitaudit_common.user_code import HUGGING_FACE, blame, load_object, split_reference

TIMM = "timm:"
# Initialisation and dropout draw from torch's one generator, so seeded work takes turns.
GENERATOR_LOCK = threading.RLock()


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


def is_from_a_zoo(source: str) -> bool:
    return source.startswith((TIMM, HUGGING_FACE)) or (
        source != compact.NAME and not split_reference(source)[0]
    )


def _factory(source: str, classes: int, channels: int) -> Callable[..., Any]:
    if source == compact.NAME:
        return partial(compact.compact_cnn, num_classes=classes, in_channels=channels)
    if source.startswith(HUGGING_FACE):
        return partial(hugging_face.untrained, source.removeprefix(HUGGING_FACE), num_labels=classes)
    if source.startswith(TIMM):
        try:
            import timm
        except ImportError as error:
            raise InputError('timm models need the timm extra: pip install ".[timm]"') from error
        return partial(timm.create_model, source.removeprefix(TIMM), num_classes=classes)
    if split_reference(source)[0]:
        found = load_object(source)
        if isinstance(found, nn.Module):
            raise InputError(f"{source} is a module that is already built. Name its class or a function.")
        return found  # type: ignore[no-any-return]
    import torchvision

    name = source.removeprefix("torchvision/").lower()
    if name not in torchvision.models.list_models(torchvision.models):
        raise InputError(
            f"unknown model {source!r}. Give {compact.NAME}, a torchvision classifier such as resnet18, "
            "timm:NAME, hf:NAME, a Hugging Face folder, FILE.py:NAME or PACKAGE.MODULE:NAME."
        )
    return partial(torchvision.models.get_model, name, num_classes=classes)


def build_model(
    source: str, arguments: Mapping[str, Any], classes: int, channels: int, seed: int = 0
) -> nn.Module:
    """Returns the model as its code builds it. `eval` is not called, since that may depend on the weights."""
    factory = _factory(source, classes, channels)
    try:
        inspect.signature(factory).bind(**arguments)
    except TypeError as error:
        raise InputError(f"cannot call {source}: {error}. Give arguments as --arg NAME=VALUE.") from error
    try:
        with GENERATOR_LOCK, torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(seed)
            with OnDevice(torch.device("cpu")):  # The model's code may ask for a GPU that is not there.
                model = factory(**arguments)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"cannot build {source}: {blame(error)}") from error
    if isinstance(model, tuple | list | dict) and len(model) == 2:
        halves = tuple(model.values() if isinstance(model, dict) else model)
        if all(isinstance(half, nn.Module) for half in halves):
            model = TwoModules(model if isinstance(model, dict) else halves)
    if isinstance(model, nn.DataParallel):
        model = model.module
    model = getattr(model, "_orig_mod", model)  # This unwraps a model from torch.compile.
    if not isinstance(model, nn.Module):
        raise InputError(f"{source} returned a {type(model).__name__}, not an nn.Module or two of them")
    return model.cpu().float()

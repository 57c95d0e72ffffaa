"""Builds an untrained module from a model's name in a configuration."""

import inspect
import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from splitaudit_common.errors import InputError
from splitaudit_common.models import compact, hugging_face
from splitaudit_common.models.devices import OnDevice
from splitaudit_common.models.pair import TwoModules
from splitaudit_common.user_code import HUGGING_FACE, TIMM, blame, is_onnx, load_object, split_reference

# Initialisation and dropout draw from torch's one generator, so seeded work takes turns.
GENERATOR_LOCK = threading.RLock()


def is_from_a_zoo(source: str) -> bool:
    return source.startswith((TIMM, HUGGING_FACE)) or (
        source not in (compact.NAME, compact.PERCEPTRON)
        and not (split_reference(source)[0] or is_onnx(source))
    )


def _timm() -> Any:
    try:
        import timm
    except ImportError as error:
        raise InputError('timm models need the timm extra: pip install ".[timm]"') from error
    return timm


def timm_weights(source: str) -> dict[str, torch.Tensor]:
    library = _timm()
    try:
        return dict(library.create_model(source.removeprefix(TIMM), pretrained=True).state_dict())
    except Exception as error:
        raise InputError(f"cannot get the weights of {source}: {str(error).splitlines()[0]}") from error


def _factory(source: str, classes: int, channels: int) -> Callable[..., Any]:
    if source == compact.NAME:
        return partial(compact.compact_cnn, num_classes=classes, in_channels=channels)
    if source == compact.PERCEPTRON:
        return partial(compact.perceptron, num_classes=classes, features=channels)
    if is_onnx(source):
        from splitaudit_common.models.onnx_files.reading import read_module

        return partial(read_module, Path(source))
    if source.startswith(HUGGING_FACE):
        return partial(hugging_face.untrained, source.removeprefix(HUGGING_FACE), num_labels=classes)
    if source.startswith(TIMM):
        return partial(_timm().create_model, source.removeprefix(TIMM), num_classes=classes)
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
            "timm:NAME, hf:NAME, a Hugging Face folder, FILE.onnx, FILE.py:NAME or PACKAGE.MODULE:NAME."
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

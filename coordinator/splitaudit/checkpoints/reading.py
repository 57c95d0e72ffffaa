"""Opens a checkpoint without running any code that it holds."""

import argparse
import codecs
import collections
import datetime
import json
import pathlib
import re
import types
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from splitaudit_common.errors import InputError

_CONVERT = (
    "If you trust the file, convert it where its code is importable: "
    "torch.save(torch.load(FILE, weights_only=False).state_dict(), 'weights.pt'). "
    "If it holds a dictionary, take the weights' entry, such as ['model'], in place of .state_dict()."
)
_MOST_DEPTH = 4


def _harmless() -> list[Any]:
    """What training scripts save beside the weights. All of it is data."""
    scalar, array = np.float32(0).__reduce__()[0], np.zeros(0).__reduce__()[0]
    dtypes = {type(np.dtype(code)) for code in "?bhilqBHILQefdUS"}
    allowed: list[Any] = [argparse.Namespace, collections.defaultdict, pathlib.PosixPath]
    allowed += [np.ndarray, np.dtype, *dtypes]
    allowed += [scalar, array, dict, list, int, float, types.SimpleNamespace, TorchVersion]
    allowed += [datetime.datetime, datetime.date, datetime.timedelta]
    allowed += [codecs.encode]  # how bytes are pickled; torch 2.4 does not allow it by itself
    if torch.__version__ >= "2.6":  # NumPy 1 and 2 pickle these two under different names
        for core in ("core", "_core"):
            allowed += [(each, f"numpy.{core}.multiarray.{each.__name__}") for each in (scalar, array)]  # type: ignore[union-attr]
    return allowed


def _unpickle(path: Path) -> Any:
    torch.serialization.add_safe_globals(_harmless())
    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        if found := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise InputError(
                f"{path} holds pickled code ({found[1]}), as a whole saved module does, "
                f"and is not opened. {_CONVERT}"
            ) from error
        if "TorchScript" in str(error):
            raise InputError(
                f"{path} is a TorchScript program, and is not opened. If you trust it, convert it: "
                "torch.save(torch.jit.load(FILE).state_dict(), 'weights.pt')"
            ) from error
        raise InputError(f"{path} is truncated, or is no PyTorch or safetensors checkpoint") from error


def read_checkpoint(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if start[8:] != b"{":
        return _unpickle(path)
    try:
        with safetensors.safe_open(path, "pt") as opened:
            names = json.loads((opened.metadata() or {}).get("classes", "null"))
        return {**safetensors.torch.load(path.read_bytes()), "classes": names}
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is truncated or damaged: {error}") from error
    except json.JSONDecodeError as error:
        raise InputError(f"the `classes` in the metadata of {path} are not a JSON list") from error


def state_dicts(content: Any, place: str = "", depth: int = 0) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Every dictionary of tensors in a checkpoint, with the dotted path at which it lies."""
    if isinstance(content, list | tuple):
        content = dict(enumerate(content[:16]))
    if not isinstance(content, Mapping) or depth > _MOST_DEPTH:
        return
    if tensors := {k: v for k, v in content.items() if isinstance(k, str) and isinstance(v, Tensor)}:
        yield place, tensors
    for key, value in content.items():
        yield from state_dicts(value, f"{place}{key}.", depth + 1)


def class_names(content: Any) -> tuple[str, ...]:
    """The names of the head's outputs, if the training script saved them."""
    for key in ("class_to_idx", "classes", "class_names") if isinstance(content, Mapping) else ():
        names = content.get(key)
        if isinstance(names, Mapping) and all(isinstance(index, int) for index in names.values()):
            names = sorted(names, key=names.__getitem__)
        if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
            return tuple(names)
    return ()

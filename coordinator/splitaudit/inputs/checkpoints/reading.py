"""Opens a checkpoint without running any code that it holds."""

import functools
import json
import logging
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from splitaudit.inputs.checkpoints.naming import files_of
from splitaudit.inputs.checkpoints.skimming import skim
from splitaudit_common.errors import InputError, listing
from splitaudit_common.files import read_text
from splitaudit_common.models import hugging_face
from splitaudit_common.models.building import timm_weights
from splitaudit_common.user_code import HUGGING_FACE, TIMM

logger = logging.getLogger("splitaudit.notes")
_CONVERT = (
    "If you trust the file, convert it where its code is importable: "
    "torch.save(torch.load(FILE, weights_only=False).state_dict(), 'weights.pt'). "
    "If it holds a dictionary, take the weights' entry, such as ['model'], in place of .state_dict()."
)
_MOST_DEPTH = 4
# Each key is the release of torch that fixed the hole.
_HOLES = {(2, 6): "run code (CVE-2025-32434)", (2, 10): "corrupt memory (CVE-2026-24747)"}


@dataclass(frozen=True)
class Opened:
    """Holds what a checkpoint contains, and names what could not safely be built from it."""

    content: Any
    skipped: tuple[str, ...] = ()  # These are the classes of the objects that were left unbuilt.

    def about_modules(self, path: Path) -> str:
        """Returns why the weights may be missing if the file holds a pickled module, and otherwise ""."""
        if not any(name.startswith("torch.nn.modules.") for name in self.skipped):
            return ""
        opening = f"{path} holds pickled code ({self.skipped[0]}), as a whole saved module does"
        return f"{opening}, which is not opened. {_CONVERT}"


@functools.cache
def _warn_of_holes(release: str) -> None:
    numbers = tuple(map(int, re.findall(r"\d+", release)[:2]))
    if holes := [harm for fixed, harm in _HOLES.items() if numbers < fixed]:
        logger.warning(
            f"With torch {release}, a crafted checkpoint can {holes[0]} as it is opened. "
            "Unless you trust the file, ask for it as safetensors, or use torch 2.10 or later."
        )


def _unpickle(path: Path) -> Opened:
    """Opens a pickle with torch's safe loader, whose limits are never relaxed, or else skims it."""
    _warn_of_holes(str(torch.__version__))
    with warnings.catch_warnings(), path.open("rb") as file:
        warnings.simplefilter("ignore")
        try:
            return Opened(torch.load(file, map_location="cpu", weights_only=True))
        except Exception as error:
            if "TorchScript" in str(error):
                raise InputError(
                    f"{path} is a TorchScript program, and is not opened. If you trust it, convert it: "
                    "torch.save(torch.jit.load(FILE).state_dict(), 'weights.pt')"
                ) from error
        try:
            file.seek(0)
            return Opened(*skim(file))
        except Exception as error:
            raise InputError(f"{path} is truncated, or is no PyTorch or safetensors checkpoint") from error


def _safetensors(path: Path) -> Opened:
    try:
        with safetensors.safe_open(path, "pt") as opened:
            names = json.loads((opened.metadata() or {}).get("classes", "null"))
        return Opened({"classes": names, **safetensors.torch.load(path.read_bytes())})
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is truncated or damaged: {error}") from error
    except json.JSONDecodeError as error:
        raise InputError(f"the `classes` in the metadata of {path} are not a JSON list") from error


def _file(path: Path) -> Opened:
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if start == b"version h":
        raise InputError(f"{path} is only a Git LFS pointer. Fetch the file with: git lfs pull")
    return _safetensors(path) if start[8:] == b"{" else _unpickle(path)


def _shards(index: Path) -> Opened:
    try:
        places = {key: Path(name).name for key, name in json.loads(read_text(index))["weight_map"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{index} is no index of shards: it needs a `weight_map`") from error
    shards = {name: dict(state_dicts(_file(index.with_name(name)).content)) for name in set(places.values())}
    if missing := [f"{key} in {name}" for key, name in places.items() if key not in shards[name].get("", ())]:
        raise InputError(f"{index} lists tensors that are not there: {listing(missing, 3)}")
    return Opened({key: shards[name][""][key] for key, name in places.items()})


def _folder(folder: Path) -> Opened:
    if hugging_face.is_saved_model(folder):
        if not any(folder.glob("*.safetensors")):
            _warn_of_holes(str(torch.__version__))
        return Opened(hugging_face.read_weights(str(folder)))
    for pattern in ("*.safetensors.index.json", "*.index.json", "model.safetensors"):
        matches = list(folder.glob(pattern))
        if len(matches) == 1:
            return open_checkpoint(matches[0])
    raise InputError(f"{folder} is a folder with no saved model, and no index of shards. Name a file in it.")


def open_checkpoint(path: Path) -> Opened:
    """Opens a checkpoint. Several files are opened as one that has each under its name."""
    files = files_of(path)
    if len(files) > 1:
        parts = [open_checkpoint(file) for file in files]
        names = [file.stem for file in files]
        names = names if len(set(names)) == len(names) else [str(index) for index in range(len(names))]
        content = {name: part.content for name, part in zip(names, parts, strict=True)}
        return Opened(content, tuple(name for part in parts for name in part.skipped))
    if str(path).startswith(HUGGING_FACE):
        return Opened(hugging_face.read_weights(str(path).removeprefix(HUGGING_FACE)))
    if str(path).startswith(TIMM):
        return Opened(timm_weights(str(path)))
    if path.is_dir():
        return _folder(path)
    return _shards(path) if path.name.endswith(".index.json") else _file(path)


def read_checkpoint(path: Path) -> Any:
    return open_checkpoint(path).content


def _has_tensors(value: Any) -> bool:
    return isinstance(value, Mapping) and any(isinstance(item, Tensor) for item in value.values())


def state_dicts(content: Any, place: str = "", depth: int = 0) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Yields every dictionary of tensors in a checkpoint, with the dotted path at which it lies."""
    if isinstance(content, list | tuple):
        content = {index: item for index, item in enumerate(content) if index < 16 or _has_tensors(item)}
    if not isinstance(content, Mapping) or depth > _MOST_DEPTH:
        return
    if tensors := {
        key: value for key, value in content.items() if isinstance(key, str) and isinstance(value, Tensor)
    }:
        yield place, tensors
    for key, value in content.items():
        yield from state_dicts(value, f"{place}{key}.", depth + 1)


def class_names(content: Any) -> tuple[str, ...]:
    """Returns the names of the head's outputs, if the training script saved them."""
    for key in ("class_to_idx", "classes", "class_names") if isinstance(content, Mapping) else ():
        names = content.get(key)
        if isinstance(names, Mapping) and all(isinstance(index, int) for index in names.values()):
            names = sorted(names, key=names.__getitem__)
        if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
            return tuple(names)
    return ()

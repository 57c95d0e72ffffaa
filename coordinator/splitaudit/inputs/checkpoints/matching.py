"""Turns a checkpoint file into the tensors of each half."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from splitaudit.inputs.checkpoints.keys import find_in
from splitaudit.inputs.checkpoints.reading import class_names
from splitaudit_common.errors import InputError, listing
from splitaudit_common.evidence.manifest import Manifest, TensorEntry
from splitaudit_common.names import find_name
from splitaudit_common.states.state import entry_of
from splitaudit_common.user_code import is_onnx

logger = logging.getLogger("splitaudit.notes")
NEVER_PREDICTED = -1e4  # This is the bias of an output that the checkpoint's head does not have.


@dataclass(frozen=True)
class Reading:
    """Says which state dict of a checkpoint to take, and how to fit its head to the model."""

    key: str | None = None
    head: str = ""
    outputs: tuple[str, ...] = ()  # These are the classes of the checkpoint's head, in its order.
    erased: tuple[int, ...] = ()  # Without `outputs`, a smaller head is taken to lack these classes.
    # This stands in for a head that is missing, or of another size.
    fresh_head: Mapping[str, Tensor] | None = None


def _output_places(
    path: Path, size: int, classes: Sequence[str], saved: Sequence[str], reading: Reading
) -> list[int]:
    """Returns the class that each output of the checkpoint's head stands for."""
    places = [find_name(name, classes) for name in reading.outputs or saved]
    known = [place for place in places if place is not None]
    if len(set(known)) == len(places) == size and (reading.outputs or size < len(classes)):
        return known
    if reading.outputs:
        raise InputError(f"the head in {path} has {size} outputs, so it needs {size} different class names")
    # Scripts also save lists that are in no particular order, so a whole head is never reordered unasked.
    if any(place not in (None, output) for output, place in enumerate(places)):
        logger.warning(
            f"{path} names its classes {listing(list(saved))}, but they are taken to be "
            f"{listing(list(classes))}. If the file is right, give its order as --classes."
        )
    remaining = [label for label in range(len(classes)) if label not in reading.erased]
    return remaining if len(remaining) == size else list(range(len(classes)))


def _widen_head(path: Path, tensors: dict[str, Tensor], places: list[int], classes: int, head: str) -> None:
    if len(places) < classes and f"{head}.bias" not in tensors:
        raise InputError(f"the head in {path} lacks outputs and has no bias, so they cannot be switched off")
    for name, filling in (("weight", 0.0), ("bias", NEVER_PREDICTED)):
        rows = tensors.get(f"{head}.{name}")
        if rows is not None and rows.shape[:1] == (len(places),):
            tensors[f"{head}.{name}"] = wide = rows.new_full((classes, *rows.shape[1:]), filling)
            wide[places] = rows


def _fitted(path: Path, key: str, tensor: Tensor | None, entry: TensorEntry) -> Tensor:
    dtype = getattr(torch, entry.dtype)
    if tensor is None:
        return torch.zeros(entry.shape, dtype=dtype)
    if tensor.is_quantized or tensor.is_complex() or tensor.is_meta:
        raise InputError(f"{key} in {path} is quantised, complex or empty, and cannot be audited")
    tensor = tensor.detach().to_dense().to(dtype).reshape(entry.shape)
    if not tensor.isfinite().all():
        raise InputError(f"{key} in {path} holds NaN or infinite values")
    if entry.kind == "variance" and (tensor < 0).any():
        raise InputError(f"{key} in {path} holds a negative variance")
    return tensor


def _tensors_of_onnx(path: Path, entries: Mapping[str, TensorEntry]) -> dict[str, Tensor]:
    from splitaudit_common.models.onnx_files.module import WIRING
    from splitaudit_common.models.onnx_files.reading import read_module

    if WIRING not in entries:
        raise InputError(
            f"{path} is an ONNX file, which holds no checkpoint of this model. To judge it, give only "
            "ONNX files and --data, with no --model or --site. To learn which version it is, use `identify`."
        )
    tensors = read_module(path).state_dict()
    shapes = {key: tuple(tensor.shape) for key, tensor in tensors.items()}
    is_wired_alike = entry_of(tensors[WIRING], "buffer").has_the_values_of(entries[WIRING])
    if not is_wired_alike or shapes != {key: entry.shape for key, entry in entries.items()}:
        raise InputError(f"{path} has other layers than the first file. Export both in the same way.")
    return tensors


def load_checkpoint(path: Path, layouts: Sequence[Manifest], how: Reading) -> list[dict[str, Tensor]]:
    """Returns the tensors of each half."""
    return match_checkpoint(path, layouts, how)[0]


def match_checkpoint(
    path: Path, layouts: Sequence[Manifest], how: Reading
) -> tuple[list[dict[str, Tensor]], tuple[str, ...]]:
    """Returns the tensors of each half, and the names of what was ignored in the checkpoint."""
    entries = {key: entry for layout in layouts for key, entry in layout.tensors.items()}
    fresh, classes = dict(how.fresh_head or {}), layouts[0].classes
    if is_onnx(path):
        whole = _tensors_of_onnx(path, entries)
        return [{key: whole[key] for key in layout.tensors} for layout in layouts], ()
    matched = find_in(path, {key: entry.shape for key, entry in entries.items()}, how.key, optional=fresh)
    tensors, head = dict(matched.tensors), f"{how.head}.weight"
    if any(key not in tensors or tensors[key].shape != seeded.shape for key, seeded in fresh.items()):
        logger.warning(f"{path.name} has no head of this model's size, so {how.head} starts from the seed.")
        tensors |= fresh
    elif head in tensors and tensors[head].ndim and entries[head].shape[0] == len(classes):
        # The model has an output for each class, and not a single logit.
        places = _output_places(path, len(tensors[head]), classes, class_names(matched.content), how)
        _widen_head(path, tensors, places, len(classes), how.head)
    misfits = [
        f"{key} is {tuple(tensor.shape)} where the model has {entries[key].shape}"
        for key, tensor in tensors.items()
        # Hand-made codecs save a 0-d counter with the shape (1,).
        if tuple(tensor.shape) != entries[key].shape and (entries[key].shape, tensor.numel()) != ((), 1)
    ]
    if misfits:
        raise InputError(f"{path} is not a checkpoint of this model and data: {listing(misfits, 3)}")
    halves = [
        {key: _fitted(path, key, tensors.get(key), entry) for key, entry in layout.tensors.items()}
        for layout in layouts
    ]
    return halves, matched.ignored

"""Finds a model's tensors among a checkpoint's, under whatever wrappers renamed them."""

import itertools
import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from splitaudit.inputs.checkpoints.reading import Opened, open_checkpoint, state_dicts
from splitaudit_common.errors import InputError, listing
from splitaudit_common.models.hugging_face import is_saved_model

logger = logging.getLogger("splitaudit.notes")
_WRAPPERS = {"module", "model", "_orig_mod"}
COUNTER = "num_batches_tracked"
# Left by thop, and by torch's AveragedModel.
BYSTANDERS = ("total_ops", "total_params", "n_averaged")
_PRUNED = ("_orig", "_mask")
_OF_TRANSFORMERS = ("model.safetensors", "pytorch_model.bin")
_MOST_PARTS = 4
Tensors = dict[str, Tensor]
Shapes = Mapping[str, tuple[int, ...]]


def bare(key: str, wrappers: Collection[str] = _WRAPPERS) -> tuple[str, ...]:
    *path, name = key.split(".")
    return (*(part for part in path if part not in wrappers), name)


@dataclass(frozen=True)
class _Candidate:
    name: str  # what --checkpoint-key takes to choose it
    tensors: dict[str, Tensor]  # by the model's keys
    rest: dict[str, Tensor]
    places: tuple[str, ...] = ()  # of the state dicts that it is from

    @property
    def unexpected(self) -> list[str]:
        return [key for key in self.rest if not key.endswith(COUNTER) and bare(key)[-1] not in BYSTANDERS]


@dataclass(frozen=True)
class Found:
    tensors: Tensors
    ignored: tuple[str, ...]  # keys, state dicts and objects that are no part of the model
    content: Any


def _unpruned(tensors: dict[str, Tensor], names: Collection[str]) -> dict[str, Tensor]:
    """Pruning stores a weight as `_orig` times `_mask`. A model that is not pruned takes the product."""
    tensors = dict(tensors)
    for key in list(tensors):
        stem = key.removesuffix("_orig")
        if stem != key and f"{stem}_mask" in tensors and key.rpartition(".")[2] not in names:
            tensors[stem] = tensors.pop(key) * tensors.pop(f"{stem}_mask")
    return tensors


def _candidates(place: str, tensors: dict[str, Tensor], expected: Collection[str]) -> Iterator[_Candidate]:
    # A model may have a layer of its own called `model`, which then tells two of its keys apart.
    options: tuple[set[str], ...] = (_WRAPPERS, _WRAPPERS - {"model"}, set())
    wrappers = next(each for each in options if len({bare(key, each) for key in expected}) == len(expected))
    wanted = {bare(key, wrappers): key for key in expected}
    tensors = _unpruned(tensors, {key.rpartition(".")[2] for key in expected})
    left = dict(tensors)
    while True:
        prefixes: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
        for key in left:
            parts = bare(key, wrappers)
            for start in (n for n in range(len(parts)) if parts[n:] in wanted):
                prefixes[parts[:start]].setdefault(wanted[parts[start:]], key)
        if not prefixes:
            return
        best = max(prefixes.values(), key=len)
        ours, theirs = next(iter(best.items()))
        name = place + (theirs.removesuffix(ours) if theirs.endswith(ours) else "")
        rest = {key: tensor for key, tensor in tensors.items() if key not in best.values()}
        yield _Candidate(name.rstrip("."), {key: left.pop(old) for key, old in best.items()}, rest, (place,))


def _same(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def chosen_dicts(path: Path, content: Any, choice: str | None) -> list[tuple[str, dict[str, Tensor]]]:
    found = list(state_dicts(content))
    if not found:
        raise InputError(f"{path} holds no tensors")
    if choice is None:
        return found
    starts = tuple(f"{each.strip()}." for each in (choice, *choice.split(",")))
    narrowed = [(at, {k: t for k, t in one.items() if (at + k).startswith(starts)}) for at, one in found]
    # One key serves every file of a command, and some of those may hold a bare state dict.
    if not any(each for _, each in narrowed) and [at for at, _ in found] != [""]:
        raise InputError(
            f"{path} has nothing under {choice!r}. It has {listing([at[:-1] for at, _ in found if at])}."
        )
    if not any(each for _, each in narrowed):
        logger.warning(f"{path.name} has nothing under {choice!r}, so its one state dict is used.")
    return [(at, each) for at, each in narrowed if each] or found


def _parts(place: str, tensors: Tensors, expected: Collection[str]) -> Iterator[_Candidate]:
    """The ways in which all of a state dict is some of the model: under the same keys, or as one layer."""
    for layer in dict.fromkeys(["", *(f"{key.partition('.')[0]}." for key in expected if "." in key)]):
        inside = [key.removeprefix(layer) for key in expected if key.startswith(layer)]
        if (found := next(_candidates(place, tensors, inside), None)) and not found.unexpected:
            yield replace(found, tensors={layer + key: tensor for key, tensor in found.tensors.items()})


def _joined(parts: list[_Candidate], needed: list[str], so_far: _Candidate) -> Iterator[_Candidate]:
    """Every choice of parts that gives each key just once."""
    if (key := next((key for key in needed if key not in so_far.tensors), None)) is None:
        yield so_far
    for part in parts if key and len(so_far.places) < _MOST_PARTS else ():
        if (
            key in part.tensors
            and part.places[0] not in so_far.places
            and not part.tensors.keys() & so_far.tensors
        ):
            rest = so_far.rest | {part.places[0] + name: tensor for name, tensor in part.rest.items()}
            name = f"{so_far.name},{part.name}".lstrip(",")
            more = _Candidate(name, so_far.tensors | part.tensors, rest, so_far.places + part.places)
            yield from _joined(parts, needed, more)


def _of_halves(
    found: list[tuple[str, Tensors]], expected: Collection[str], needed: list[str]
) -> list[_Candidate]:
    """From a state dict for each half. Where their keys are alike, the shapes tell them apart."""
    parts = [part for place, tensors in found for part in _parts(place, tensors, expected)]
    whole = list(itertools.islice(_joined(parts, needed, _Candidate("", {}, {})), 1000))

    def misfits(each: _Candidate) -> int:
        shapes = expected if isinstance(expected, Mapping) else {}
        return sum(shapes.get(key, tensor.shape) != tensor.shape for key, tensor in each.tensors.items())

    fewest = min(map(misfits, whole), default=0)
    return [each for each in whole if misfits(each) == fewest]


def _choose(
    path: Path, opened: Opened, expected: Collection[str], choice: str | None, optional: Collection[str]
) -> Found:
    found = chosen_dicts(path, opened.content, choice)
    candidates = [each for place, tensors in found for each in _candidates(place, tensors, expected)]
    needed = [key for key in expected if not key.endswith(COUNTER) and key not in optional]
    whole = [each for each in candidates if all(key in each.tensors for key in needed)]
    whole = whole or (_of_halves(found, expected, needed) if len(found) > 1 else [])
    if any(not _same(whole[0].tensors, other.tensors) for other in whole[1:]):
        names = listing([repr(each.name) if "," in each.name else each.name or "(no key)" for each in whole])
        raise InputError(
            f"{path} holds several state dicts that fit: {names}. Choose one with --checkpoint-key."
        )
    nothing = _Candidate("", {}, max((tensors for _, tensors in found), key=len))
    best = max(whole or candidates, key=lambda each: len(each.tensors), default=nothing)
    missing = [key for key in needed if key not in best.tensors]
    if missing or best.unexpected:
        faults = (("Missing", missing), ("Unexpected", best.unexpected))
        parts = [f"{what}: {listing(keys)}." for what, keys in faults if keys]
        if best.name and not missing and choice is None:
            parts.append(f"If those are no part of the model, give --checkpoint-key {best.name}.")
        elif re.search(r"\d-of-\d", path.name):
            parts.append("It is one shard: give their folder, or the index.json in it.")
        elif missing and len(found) == 1:
            parts.append("If it is one half, give both, as EDGE_FILE,SERVER_FILE.")
        raise InputError(f"{path} is not a checkpoint of this model. {' '.join(parts)}")
    if opened.about_modules(path) and choice is None:
        logger.warning(
            f"{path.name} also holds a saved module, which is not opened. {best.name or 'The rest'} is used."
        )
    used, ignored = {id(tensor) for tensor in best.tensors.values()}, list[str]()
    for place, tensors in state_dicts(opened.content):
        spare = [place + key for key, t in tensors.items() if id(t) not in used and not key.endswith(_PRUNED)]
        if spare:
            ignored += spare if place in best.places or not place else [re.sub(r"\.\d.*|\.$", ".*", place)]
    return Found(best.tensors, tuple(dict.fromkeys((*ignored, *opened.skipped))), opened.content)


def find_in(
    path: Path, expected: Collection[str] | Shapes, choice: str | None, optional: Collection[str] = ()
) -> Found:
    """Exactly the model's tensors, but for batch counters, which older checkpoints lack."""
    opened = open_checkpoint(path)
    try:
        return _choose(path, opened, expected, choice, optional)
    except InputError as error:
        if modules := opened.about_modules(path):
            raise InputError(modules) from error
        if path.name.startswith(_OF_TRANSFORMERS) and is_saved_model(path.parent):  # which renames keys
            return _choose(path, open_checkpoint(path.parent), expected, choice, optional)
        raise


def find_tensors(
    path: Path, content: Any, expected: Collection[str], choice: str | None, optional: Collection[str] = ()
) -> Tensors:
    """As `find_in`, for content that has been read."""
    return _choose(path, Opened(content), expected, choice, optional).tensors

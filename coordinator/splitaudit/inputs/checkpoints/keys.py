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
from splitaudit_common.evidence.manifest import layer_of
from splitaudit_common.models.hugging_face import is_saved_model

logger = logging.getLogger("splitaudit.notes")
_WRAPPERS = {"module", "model", "_orig_mod"}
COUNTER = "num_batches_tracked"
# These keys are left by thop, and by torch's AveragedModel.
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
    """Holds one way to read some of a checkpoint's tensors as the model's."""

    name: str  # This is what --checkpoint-key takes to choose it.
    tensors: dict[str, Tensor]  # These are under the model's own keys.
    rest: dict[str, Tensor]
    places: tuple[str, ...] = ()  # These are the paths of the state dicts that it is from.

    @property
    def unexpected(self) -> list[str]:
        return [key for key in self.rest if not key.endswith(COUNTER) and bare(key)[-1] not in BYSTANDERS]


@dataclass(frozen=True)
class Found:
    tensors: Tensors
    ignored: tuple[str, ...]  # These keys, state dicts and objects are no part of the model.
    content: Any


def _unpruned(tensors: dict[str, Tensor], names: Collection[str]) -> dict[str, Tensor]:
    """Multiplies out a weight that pruning stored as `_orig` and `_mask`, unless the model is pruned too."""
    tensors = dict(tensors)
    for key in list(tensors):
        stem = key.removesuffix("_orig")
        if stem != key and f"{stem}_mask" in tensors and key.rpartition(".")[2] not in names:
            tensors[stem] = tensors.pop(key) * tensors.pop(f"{stem}_mask")
    return tensors


def _weight_norm_renamed(tensors: Tensors, expected: Collection[str]) -> Tensors:
    """Gives `weight_g` and `weight_v` the names of today's weight_norm, as load_state_dict does."""
    if not any(key.endswith(".original0") for key in expected):
        return tensors
    old_names = {key.rpartition(".")[2] for key in expected}

    def renamed(key: str) -> str:
        layer, dot, name = key.rpartition(".")
        if name in old_names or not name.endswith(("_g", "_v")):
            return key
        return f"{layer}{dot}parametrizations.{name[:-2]}.original{int(name.endswith('_v'))}"

    return {renamed(key): tensor for key, tensor in tensors.items()}


def _candidates(place: str, tensors: dict[str, Tensor], expected: Collection[str]) -> Iterator[_Candidate]:
    # A model may have a layer of its own called `model`, which then tells two of its keys apart.
    options: tuple[set[str], ...] = (_WRAPPERS, _WRAPPERS - {"model"}, set())
    wrappers = next(
        option for option in options if len({bare(key, option) for key in expected}) == len(expected)
    )
    wanted = {bare(key, wrappers): key for key in expected}
    tensors = _weight_norm_renamed(_unpruned(tensors, {key.rpartition(".")[2] for key in expected}), expected)
    unmatched = dict(tensors)
    while True:
        prefixes: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
        for key in unmatched:
            parts = bare(key, wrappers)
            for start in (index for index in range(len(parts)) if parts[index:] in wanted):
                prefixes[parts[:start]].setdefault(wanted[parts[start:]], key)
        if not prefixes:
            return
        best = max(prefixes.values(), key=len)
        ours, theirs = next(iter(best.items()))
        name = place + (theirs.removesuffix(ours) if theirs.endswith(ours) else "")
        rest = {key: tensor for key, tensor in tensors.items() if key not in best.values()}
        yield _Candidate(
            name.rstrip("."), {key: unmatched.pop(old) for key, old in best.items()}, rest, (place,)
        )


def _same(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def chosen_dicts(path: Path, content: Any, choice: str | None) -> list[tuple[str, dict[str, Tensor]]]:
    dicts = list(state_dicts(content))
    if not dicts:
        raise InputError(f"{path} holds no tensors")
    if choice is None:
        return dicts
    starts = tuple(f"{part.strip()}." for part in (choice, *choice.split(",")))
    narrowed = [
        (place, {key: tensor for key, tensor in tensors.items() if (place + key).startswith(starts)})
        for place, tensors in dicts
    ]
    # One key serves every file of a command, and some of those may hold a bare state dict.
    if not any(tensors for _, tensors in narrowed) and [place for place, _ in dicts] != [""]:
        places = [place[:-1] for place, _ in dicts if place]
        raise InputError(f"{path} has nothing under {choice!r}. It has {listing(places)}.")
    if not any(tensors for _, tensors in narrowed):
        logger.warning(f"{path.name} has nothing under {choice!r}, so its one state dict is used.")
    return [(place, tensors) for place, tensors in narrowed if tensors] or dicts


def _parts(place: str, tensors: Tensors, expected: Collection[str]) -> Iterator[_Candidate]:
    """Yields the ways in which a whole state dict is part of the model, by the same keys or as one layer."""
    for layer in dict.fromkeys(["", *(f"{key.partition('.')[0]}." for key in expected if "." in key)]):
        inside = [key.removeprefix(layer) for key in expected if key.startswith(layer)]
        candidate = next(_candidates(place, tensors, inside), None)
        if candidate and not candidate.unexpected:
            yield replace(
                candidate, tensors={layer + key: tensor for key, tensor in candidate.tensors.items()}
            )


def _joined(parts: list[_Candidate], needed: list[str], so_far: _Candidate) -> Iterator[_Candidate]:
    """Yields every choice of parts that gives each key just once."""
    key = next((key for key in needed if key not in so_far.tensors), None)
    if key is None:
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
    dicts: list[tuple[str, Tensors]], expected: Collection[str], needed: list[str]
) -> list[_Candidate]:
    """Joins a state dict for each half. Where their keys are alike, the shapes tell them apart."""
    parts = [part for place, tensors in dicts for part in _parts(place, tensors, expected)]
    whole = list(itertools.islice(_joined(parts, needed, _Candidate("", {}, {})), 1000))

    def misfits(candidate: _Candidate) -> int:
        shapes = expected if isinstance(expected, Mapping) else {}
        return sum(shapes.get(key, tensor.shape) != tensor.shape for key, tensor in candidate.tensors.items())

    fewest = min(map(misfits, whole), default=0)
    return [candidate for candidate in whole if misfits(candidate) == fewest]


def _why_missing(missing: list[str], best: _Candidate, needed: list[str], is_alone: bool) -> str:
    """Returns the cause that the missing keys point to, or nothing if they point to none."""
    if all(key.endswith((".running_mean", ".running_var")) for key in missing):
        return (
            "It has no running statistics, as after test-time adaptation or with track_running_stats=False. "
            "Build the model that way too, or use a checkpoint that has them."
        )
    if all("lora_" in key for key in best.tensors.keys() | best.unexpected):
        return "It holds only an adapter. Save the whole model's state_dict()."
    # A half holds a run of whole layers from one end of the model, and nothing else.
    is_an_end = missing in (needed[: len(missing)], needed[-len(missing) :])
    whole_layers = not {layer_of(key) for key in missing} & {layer_of(key) for key in best.tensors}
    if is_alone and best.tensors and not best.unexpected and is_an_end and whole_layers:
        return "If it is one half, give both, as EDGE_FILE,SERVER_FILE."
    return ""


def _choose(
    path: Path, opened: Opened, expected: Collection[str], choice: str | None, optional: Collection[str]
) -> Found:
    dicts = chosen_dicts(path, opened.content, choice)
    candidates = [
        candidate for place, tensors in dicts for candidate in _candidates(place, tensors, expected)
    ]
    needed = [key for key in expected if not key.endswith(COUNTER) and key not in optional]
    whole = [candidate for candidate in candidates if all(key in candidate.tensors for key in needed)]
    whole = whole or (_of_halves(dicts, expected, needed) if len(dicts) > 1 else [])
    if any(not _same(whole[0].tensors, other.tensors) for other in whole[1:]):
        names = listing(
            [
                repr(candidate.name) if "," in candidate.name else candidate.name or "(no key)"
                for candidate in whole
            ]
        )
        raise InputError(
            f"{path} holds several state dicts that fit: {names}. Choose one with --checkpoint-key."
        )
    nothing = _Candidate("", {}, max((tensors for _, tensors in dicts), key=len))
    best = max(whole or candidates, key=lambda candidate: len(candidate.tensors), default=nothing)
    missing = [key for key in needed if key not in best.tensors]
    if missing or best.unexpected:
        faults = (("Missing", missing), ("Unexpected", best.unexpected))
        parts = [f"{what}: {listing(keys)}." for what, keys in faults if keys]
        if best.name and not missing and choice is None:
            parts.append(f"If those are no part of the model, give --checkpoint-key {best.name}.")
        elif re.search(r"\d-of-\d", path.name):
            parts.append("It is one shard: give their folder, or the index.json in it.")
        elif missing:
            parts.append(_why_missing(missing, best, needed, is_alone=len(dicts) == 1))
        raise InputError(f"{path} is not a checkpoint of this model. {' '.join(parts)}".rstrip())
    if opened.about_modules(path) and choice is None:
        logger.warning(
            f"{path.name} also holds a saved module, which is not opened. {best.name or 'The rest'} is used."
        )
    used, ignored = {id(tensor) for tensor in best.tensors.values()}, list[str]()
    for place, tensors in state_dicts(opened.content):
        spare = [
            place + key
            for key, tensor in tensors.items()
            if id(tensor) not in used and not key.endswith(_PRUNED)
        ]
        if spare:
            ignored += spare if place in best.places or not place else [re.sub(r"\.\d.*|\.$", ".*", place)]
    return Found(best.tensors, tuple(dict.fromkeys((*ignored, *opened.skipped))), opened.content)


def find_in(
    path: Path, expected: Collection[str] | Shapes, choice: str | None, optional: Collection[str] = ()
) -> Found:
    """Returns exactly the model's tensors. Batch counters may be missing, as in older checkpoints."""
    opened = open_checkpoint(path)
    try:
        return _choose(path, opened, expected, choice, optional)
    except InputError as error:
        if modules := opened.about_modules(path):
            raise InputError(modules) from error
        # Transformers renames keys as it loads a folder, so the folder may fit where the file does not.
        if path.name.startswith(_OF_TRANSFORMERS) and is_saved_model(path.parent):
            return _choose(path, open_checkpoint(path.parent), expected, choice, optional)
        raise


def find_tensors(
    path: Path, content: Any, expected: Collection[str], choice: str | None, optional: Collection[str] = ()
) -> Tensors:
    """Returns the tensors that `find_in` would, from content that has already been read."""
    return _choose(path, Opened(content), expected, choice, optional).tensors

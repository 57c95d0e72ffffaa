"""Finds a model's tensors among a checkpoint's, under whatever wrappers renamed them."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from splitaudit.checkpoints.reading import state_dicts
from splitaudit_common.errors import InputError, listing

_WRAPPERS = {"module", "model", "_orig_mod"}
COUNTER = "num_batches_tracked"
Tensors = dict[str, Tensor]


def bare(key: str, wrappers: Collection[str] = _WRAPPERS) -> tuple[str, ...]:
    *path, name = key.split(".")
    return (*(part for part in path if part not in wrappers), name)


@dataclass(frozen=True)
class _Candidate:
    name: str  # what --checkpoint-key takes to choose it
    tensors: dict[str, Tensor]  # by the model's keys
    rest: dict[str, Tensor]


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
        yield _Candidate(name.rstrip("."), {key: left.pop(old) for key, old in best.items()}, rest)


def _same(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def chosen_dicts(path: Path, content: Any, choice: str | None) -> list[tuple[str, dict[str, Tensor]]]:
    found = list(state_dicts(content))
    if not found:
        raise InputError(f"{path} holds no tensors")
    if choice is None:
        return found
    narrowed = [
        (at, {k: t for k, t in one.items() if (at + k).startswith(f"{choice}.")}) for at, one in found
    ]
    # One key serves every file of a command, and some of those may hold a bare state dict.
    if not any(each for _, each in narrowed) and [at for at, _ in found] != [""]:
        raise InputError(
            f"{path} has nothing under {choice!r}. It has {listing([at[:-1] for at, _ in found if at])}."
        )
    return [(at, each) for at, each in narrowed if each] or found


def find_tensors(
    path: Path, content: Any, expected: Collection[str], choice: str | None, optional: Collection[str] = ()
) -> Tensors:
    """Exactly the model's tensors, but for batch counters, which older checkpoints lack."""
    found = chosen_dicts(path, content, choice)
    candidates = [each for place, tensors in found for each in _candidates(place, tensors, expected)]
    needed = [key for key in expected if not key.endswith(COUNTER) and key not in optional]
    whole = [each for each in candidates if all(key in each.tensors for key in needed)]
    if any(not _same(whole[0].tensors, other.tensors) for other in whole[1:]):
        names = listing([each.name or "(no key)" for each in whole])
        raise InputError(
            f"{path} holds several state dicts that fit: {names}. Choose one with --checkpoint-key."
        )
    nothing = _Candidate("", {}, max((tensors for _, tensors in found), key=len))
    best = max(whole or candidates, key=lambda each: len(each.tensors), default=nothing)
    missing = [key for key in needed if key not in best.tensors]
    unexpected = [key for key in best.rest if not key.endswith(COUNTER)]
    if missing or unexpected:
        parts = [
            f"{what}: {listing(keys)}."
            for what, keys in (("Missing", missing), ("Unexpected", unexpected))
            if keys
        ]
        if best.name and not missing and choice is None:
            parts.append(f"If those are no part of the model, give --checkpoint-key {best.name}.")
        raise InputError(f"{path} is not a checkpoint of this model. {' '.join(parts)}")
    return best.tensors

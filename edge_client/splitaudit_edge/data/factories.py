"""Reads the PyTorch data sets that a user's own function returns."""

import hashlib
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from splitaudit_common.errors import InputError, listing
from splitaudit_common.models.building import GENERATOR_LOCK
from splitaudit_common.tables import heading
from splitaudit_common.user_code import blame, load_object
from splitaudit_edge.data.columns import Column
from splitaudit_edge.data.labels import CODES_FROM, labels_by_name, number_labels
from splitaudit_edge.data.source import TEST_NAMES, Array, Sample, Source, Split, from_array

_INPUTS = ("image", "img", "pixel_values", "x", "input", "inputs")
_LABELS = ("label", "labels", "fine_label", "target", "y")
# About this many rows of each split, spread evenly over it, must be the same at a second reading.
_ROWS_COMPARED = 100


def _data_sets(factory: Any) -> list[Any]:
    """Returns the training set and, if there is one, the test set."""
    parameters = inspect.signature(factory).parameters
    if "split" in parameters:
        return [factory(split="train"), factory(split="test")]
    if "train" in parameters:
        return [factory(train=True), factory(train=False)]
    made = factory()
    if isinstance(made, Mapping):
        return [made["train"], *[made[name] for name in TEST_NAMES if name in made][:1]]
    return list(made) if isinstance(made, tuple) and len(made) == 2 else [made]


def _parts(data_set: Any, row: int) -> dict[str, Any]:
    """Returns the parts of one sample by their keys, or by their positions from 0."""
    try:
        item = data_set[row]
        parts = item.items() if isinstance(item, Mapping) else enumerate(item)
        return {str(key): part for key, part in parts}
    except Exception as error:
        raise InputError(f"sample {row} of the data set is no (input, label) pair: {blame(error)}") from error


def _size(part: Any) -> int:
    if isinstance(part, Image.Image):
        return part.width * part.height
    return len(part) if isinstance(part, list | tuple | Mapping) else math.prod(getattr(part, "shape", ()))


def _input_part(parts: dict[str, Any]) -> str:
    named = [key for key in _INPUTS if key in parts]
    candidates = named or [key for key, part in parts.items() if _size(part) > 1] or list(parts)
    if not candidates:
        raise InputError("the samples of the data set are empty")
    return candidates[0]


def _content(sample: Any) -> bytes:
    return np.asarray(sample).tobytes()


def _columns(data_set: Any, size: int, inputs: str, note: Callable[[bytes], None]) -> dict[str, list[Any]]:
    """Returns the parts that are one value in every sample. `note` is shown the content of each sample."""
    columns: dict[str, list[Any]] = {}
    for row in range(size):
        for key, part in _parts(data_set, row).items():
            if key == inputs:
                note(_content(part))
            elif part is not None and _size(part) == 1:
                columns.setdefault(key, []).append(np.asarray(part).item())
    return {key: values for key, values in columns.items() if len(values) == size}


def _label_part(columns: dict[str, list[Any]], chosen: str) -> tuple[str, tuple[str, ...]]:
    """Returns the key of the part that holds the label, and a warning if it was a close call."""
    if named := [key for key in ([chosen] if chosen else _LABELS) if key in columns]:
        return named[0], ()
    # An index or a path is different in every sample.
    likely = [key for key, values in columns.items() if len(set(values)) < len(values)] or list(columns)
    advice = "Choose with --label-column."
    if chosen or not likely:
        raise InputError(
            f"the data set's samples have no label{f' called {chosen}' if chosen else ''}. "
            f"The parts that are one value are: {listing(list(columns)) or 'none'}."
        )
    if not (rivals := [key for key in likely if columns[key] != columns[likely[0]]]):
        return likely[0], ()
    if likely[0] != "1":
        raise InputError(f"any of the parts {listing(likely)} of a sample could be its label. {advice}")
    return "1", (f"Part 1 of each sample, from 0, is its label, but {listing(rivals)} could be. {advice}",)


def _call(reference: str) -> tuple[list[Any], list[int]]:
    """Runs the factory's module and then the factory. Returns its data sets and their lengths."""
    factory = load_object(reference, afresh=True)
    try:
        data_sets = _data_sets(factory)
        return data_sets, [len(data_set) for data_set in data_sets]
    except Exception as error:
        raise InputError(f"{reference} did not give data sets that have a length: {blame(error)}") from error


def _require_repeatable(reference: str, data_sets: list[Any], sizes: list[int], inputs: str) -> None:
    """Refuses data that changes at each reading.

    A record is known by its content, so such a record could never be erased.
    """
    others, other_sizes = _call(reference)
    same = sizes == other_sizes and all(
        _content(_parts(one, row)[inputs]) == _content(_parts(other, row)[inputs])
        for one, other, size in zip(data_sets, others, sizes, strict=True)
        for row in range(0, size, max(1, size // _ROWS_COMPARED))
    )
    if not same:
        raise InputError(
            f"{reference} gives other samples each time that it is read. Seed what it draws, and take random "
            "transforms out of it: --random-crop and --flip do the same in training."
        )


def read_factory(reference: str, labels_in: str = "") -> Source:
    # The user's code may seed torch's generator, on which a training that is under way depends.
    with GENERATOR_LOCK, torch.random.fork_rng(devices=[]):
        return _read(reference, labels_in)


def _read(reference: str, labels_in: str) -> Source:
    data_sets, sizes = _call(reference)
    if not sizes[0]:
        raise InputError(f"{reference} holds no training samples")
    inputs = _input_part(_parts(data_sets[0], 0))
    _require_repeatable(reference, data_sets, sizes, inputs)
    contents = hashlib.sha256()
    columns = [
        _columns(data_set, size, inputs, contents.update)
        for data_set, size in zip(data_sets, sizes, strict=True)
    ]
    part, warnings = _label_part(columns[0], labels_in)
    if any(size and part not in split_columns for split_columns, size in zip(columns, sizes, strict=True)):
        raise InputError(f"the test samples of {reference} have no label in their part {part}")
    names = [tuple(map(str, getattr(data_set, "classes", ()))) for data_set in data_sets]
    groups = [split_columns.get(part, []) for split_columns in columns]
    classes, labels = number_labels(*groups, indices=len(names[0]) > CODES_FROM)
    # A data set may keep a list of classes that its labels no longer follow.
    if classes == tuple(map(str, range(len(classes)))) and len(names[0]) >= len(classes):
        places = [f"the {split} split of {reference}" for split in ("training", "test")]
        classes, labels = labels_by_name(list(zip(places, names, groups, strict=False)))

    def split_of(data_set: Any, numbered: Array, parts: dict[str, list[Any]]) -> Split:
        def read(rows: Array) -> Iterator[Sample]:
            for row in rows.tolist():
                sample = _parts(data_set, row)[inputs]
                if not isinstance(sample, Image.Image):
                    array = np.asarray(sample)
                    # The data set has done its own preprocessing, so the axes are as the model wants them.
                    sample = from_array(array) if array.dtype == np.uint8 else array.astype(np.float32)
                yield sample

        others = {heading(key): Column.of(values) for key, values in parts.items() if key != part}
        return replace(Split.of(numbered, read), columns=others)

    train, *test = map(split_of, data_sets, labels, columns)
    contents.update(ascii((names, columns)).encode())
    return Source(classes, train, test[0] if test else None, contents.hexdigest(), warnings)

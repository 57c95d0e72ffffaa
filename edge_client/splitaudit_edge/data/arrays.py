"""Reads npz files a row at a time."""

import math
import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from splitaudit_common.errors import InputError, listing
from splitaudit_common.tables import heading
from splitaudit_edge.data.columns import Column
from splitaudit_edge.data.labels import labels_by_name
from splitaudit_edge.data.source import (
    TEST_NAMES,
    Array,
    Sample,
    Source,
    Split,
    at_rows,
    column_in,
    fingerprint_of,
    from_array,
    unused,
)

_INPUTS, _LABELS = ("x", "images", "data", "inputs"), ("y", "labels", "targets")
_CLASSES = ("classes", "class_names")
_UNREADABLE = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error)


def _key(keys: list[str], stems: tuple[str, ...], split: str) -> str | None:
    wanted = [name.strip("_") for stem in stems for name in (f"{stem}_{split}", f"{split}_{stem}")]
    return next((key for name in wanted for key in keys if key.lower() == name), None)


def _header(member: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    old = np.lib.format.read_magic(member) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(member)


def _rows(file: Path, key: str, count: int) -> Iterator[Array]:
    """Yields the rows of an array one by one, since np.load would put all of it in memory."""
    try:
        with zipfile.ZipFile(file) as archive, archive.open(f"{key}.npy") as member:
            shape, by_column, dtype = _header(member)
            if shape[:1] != (count,) or len(shape) < 2 or dtype.kind not in "biuf":
                raise InputError(f"{key} in {file} is {dtype} {shape}, and not {count} samples of numbers")
            if by_column:
                yield from np.frombuffer(member.read(), dtype).reshape(shape, order="F")
                return
            size = math.prod(shape[1:]) * dtype.itemsize
            for _ in range(count):
                yield np.frombuffer(member.read(size), dtype).reshape(shape[1:])
    except _UNREADABLE as error:
        raise InputError(f"cannot read {key} from {file}: {error}") from error


def stored_shape(file: Path) -> tuple[int, ...]:
    """Returns the shape of a training sample as the file has it, or () if it is no npz file."""
    if file.suffix.lower() != ".npz":
        return ()
    with zipfile.ZipFile(file) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
        with archive.open(f"{_key(keys, _INPUTS, 'train') or _key(keys, _INPUTS, '')}.npy") as member:
            return _header(member)[0][1:]


def _flat(labels: Array) -> list[object]:
    one_hot = labels.ndim == 2 and labels.shape[1] > 1
    if one_hot and not (labels % 1).any() and ((labels != 0).sum(1) != 1).any():
        raise InputError(
            f"the labels have the shape {labels.shape} and are not one-hot. Give one for each sample."
        )
    return list((labels.argmax(1) if one_hot else labels.reshape(-1)).tolist())


def _columns(file: Path, keys: list[str], split: str, count: int) -> dict[str, Column]:
    """Returns the file's other arrays for this split, such as `id_train`, by their headings."""

    def cells(key: str) -> list[object]:
        try:
            with np.load(file) as archive:
                values = archive[key]
        except _UNREADABLE as error:
            raise InputError(f"cannot read {key} from {file}: {error}") from error
        if values.shape[:1] != (count,):
            raise InputError(f"{key} in {file} has the shape {values.shape}, and not {count} rows")
        return list(values.tolist())

    stems = {re.sub(f"^{split}_|_{split}$", "", key.lower()): key for key in keys if split in key.lower()}
    others = {stem: key for stem, key in stems.items() if stem not in (*_INPUTS, *_LABELS, *_CLASSES)}
    return {heading(stem): column_in([file], partial(cells, key)) for stem, key in others.items()}


def read_npz(files: dict[str, Path]) -> Source:
    """Reads npz files. Each key of `files` is the split of that file's arrays whose names give none."""
    by_split: dict[str, tuple[Path, str, list[object]]] = {}
    columns: dict[tuple[Path, str], dict[str, Column]] = {}  # The keys are a file, and the key of its inputs.
    names: dict[Path, tuple[str, ...]] = {}
    for default, file in files.items():
        if not zipfile.is_zipfile(file):
            raise InputError(f"{file} is not a whole npz file")
        try:
            with np.load(file) as archive:
                keys = archive.files
                for split in ("", "train", *TEST_NAMES):
                    inputs, labels = _key(keys, _INPUTS, split), _key(keys, _LABELS, split)
                    if inputs and labels:
                        by_split[split or default] = (file, inputs, _flat(archive[labels]))
                        columns[file, inputs] = _columns(
                            file, keys, split, len(by_split[split or default][2])
                        )
                if named := _key(keys, _CLASSES, ""):
                    names[file] = tuple(archive[named].astype(str).tolist())
        except _UNREADABLE as error:
            raise InputError(f"cannot read {file}: {error}") from error
    if "train" not in by_split:
        raise InputError(
            f"{file} needs arrays called x and y, or x_train and y_train. It has {listing(keys)}."
        )
    tests = [by_split[name] for name in TEST_NAMES if name in by_split]
    parts = [by_split["train"], *tests[:1]]
    signs = {label for _, _, labels in parts for label in labels} == {-1, 1}
    classes, numbered = labels_by_name(
        [(file, names.get(file, ()), labels) for file, _, labels in parts], not signs
    )

    def split_of(file: Path, key: str, labels: Array) -> Split:
        def read(rows: Array) -> Iterator[Sample]:
            return map(from_array, at_rows(_rows(file, key, len(labels)), rows))

        return replace(Split.of(labels, read), columns=columns[file, key])

    train, *test = (split_of(*part[:2], labels) for part, labels in zip(parts, numbered, strict=True))
    warnings = unused([f"{key} in {file.name}" for file, key, _ in tests[1:]])
    return Source(classes, train, test[0] if test else None, fingerprint_of(files.values()), warnings)

"""Reads Parquet files as Hugging Face writes them, with images, labels, and class names in the metadata."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from splitaudit_common.errors import InputError, listing
from splitaudit_common.pictures.decoding import open_image
from splitaudit_common.tables import heading
from splitaudit_edge.data.columns import Column
from splitaudit_edge.data.labels import about_split_column, label_column, labels_by_name, may_be_a_split
from splitaudit_edge.data.source import (
    Array,
    Sample,
    Source,
    Split,
    at_rows,
    column_in,
    fingerprint_of,
    stamps_of_rows,
)

_LABELS = ("label", "labels", "fine_label", "class", "target")


def _cells(files: list[Path], column: str) -> Iterator[tuple[Path, int, Any]]:
    for file in files:
        try:
            # A small buffer streams a row group; by default the whole of it is read at once.
            with pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as table:
                batches = table.iter_batches(64, columns=[column], use_threads=False)
                cells = (cell for batch in batches for cell in batch.column(0).to_pylist())
                yield from ((file, row, cell) for row, cell in enumerate(cells))
        except (pa.ArrowException, OSError, IndexError) as error:
            raise InputError(f"cannot read the column {column} of {file}: {error}") from error


def _layout(file: Path, labels_in: str = "") -> tuple[str, str, list[str]]:
    """Returns the image column, the label column, and the class names if the file has them."""
    try:
        schema = pq.read_schema(file)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{file} is not a whole Parquet file: {error}") from error
    images = [
        field.name
        for field in schema
        if field.type in (pa.binary(), pa.large_binary())
        or (pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0)
    ]
    if not images:
        raise InputError(f"{file} needs a column of images. It has {listing(schema.names)}.")
    labels = schema.names[label_column(file, schema.names, _LABELS, labels_in)]
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {})
    return images[0], labels, features.get(labels, {}).get("names", [])


def without_unfinished(files: list[Path]) -> tuple[list[Path], list[str]]:
    """Splits off the last files if they are still being written, and says why each cannot be read.

    A broken file before a whole one stays an error, since leaving it out would renumber the rows after it.
    """
    whole, reasons = list(files), []
    while len(whole) > 1:
        try:
            pq.read_schema(whole[-1])
            break
        except (pa.ArrowException, OSError):
            reasons.append(f"{whole.pop()} is not a whole Parquet file")
    return whole, reasons


def is_labelled(files: list[Path], labels_in: str = "") -> bool:
    """Returns whether any row has a label. A benchmark's test split often has -1 for every one."""
    return any(cell not in (-1, None) for _, _, cell in _cells(files, _layout(files[0], labels_in)[1]))


def read_parquet(train: list[Path], test: list[Path], labels_in: str = "") -> Source:
    image_column, labels_in, _ = _layout(train[0], labels_in)
    fingerprint = fingerprint_of(train + test)
    parts = [
        (file, _layout(file, labels_in)[2], [cell for _, _, cell in _cells([file], labels_in)])
        for file in train + test
    ]
    if any(isinstance(cell, list | dict) for _, _, cells in parts for cell in cells):
        raise InputError(
            f"the column {labels_in} of {train[0]} holds lists, and not one label for each image"
        )
    classes, labels = labels_by_name(parts)
    others = [] if test else [name for name in pq.read_schema(train[0]).names if may_be_a_split(name, ())]
    advice = "To use it, save its splits as train.parquet and test.parquet."
    warnings = about_split_column(train[0], others, advice)

    def image_in(entry: tuple[Path, int, Any]) -> Sample:
        file, row, cell = entry
        if isinstance(cell, dict):
            cell = cell["bytes"] or file.parent / (cell.get("path") or "")
        return open_image(cell or b"", f"in row {row} of {file}")

    def split_of(files: list[Path], numbered: Array) -> Split:
        def read(rows: Array) -> Iterator[Sample]:
            return map(image_in, at_rows(_cells(files, image_column), rows))

        def column(name: str) -> Column:
            return column_in(files, lambda: (cell for _, _, cell in _cells(files, name)))

        # Each file has its own stamps, so that a new one costs only its own decoding.
        stamps = [stamps_of_rows(fingerprint_of([file]), pq.read_metadata(file).num_rows) for file in files]
        others = [name for name in pq.read_schema(files[0]).names if name not in (image_column, labels_in)]
        columns = {heading(name): column(name) for name in others}
        return replace(Split.of(numbered, read), stamps=np.concatenate(stamps), columns=columns)

    held_out = split_of(test, np.concatenate(labels[len(train) :])) if test else None
    return Source(
        classes, split_of(train, np.concatenate(labels[: len(train)])), held_out, fingerprint, warnings
    )

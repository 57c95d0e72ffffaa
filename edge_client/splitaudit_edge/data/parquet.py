"""Parquet files as Hugging Face writes them: an image column, a label column, and names in the metadata."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from splitaudit_common.errors import InputError, listing
from splitaudit_edge.data.source import (
    Array,
    Sample,
    Source,
    Split,
    at_rows,
    fingerprint_of,
    number_labels,
    open_image,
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


def _layout(file: Path) -> tuple[str, str, list[str]]:
    """The image column, the label column, and the class names if the file has them."""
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
    labels = [name for wanted in _LABELS for name in schema.names if name.lower() == wanted]
    if not images or not labels:
        raise InputError(
            f"{file} needs a column of images and one called label. It has {listing(schema.names)}."
        )
    features = (
        json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    )
    return images[0], labels[0], features.get(labels[0], {}).get("names", [])


def is_labelled(files: list[Path]) -> bool:
    """A benchmark's test split often has -1 for every label."""
    return any(cell not in (-1, None) for _, _, cell in _cells(files, _layout(files[0])[1]))


def read_parquet(train: list[Path], test: list[Path]) -> Source:
    image_column, label_column, names = _layout(train[0])
    groups = [[cell for _, _, cell in _cells(files, label_column)] for files in (train, test)]
    classes, labels = number_labels(*groups)
    if names and len(classes) > len(names):
        raise InputError(f"{train[0]} names {len(names)} classes, but the labels reach {len(classes) - 1}")

    def split_of(files: list[Path], numbered: Array) -> Split:
        def read(rows: Array) -> Iterator[Sample]:
            for file, row, cell in at_rows(_cells(files, image_column), rows):
                if isinstance(cell, dict):
                    cell = cell["bytes"] or file.parent / (cell.get("path") or "")
                yield open_image(cell or b"", f"in row {row} of {file}")

        return Split.of(numbered, read)

    held_out = split_of(test, labels[1]) if test else None
    return Source(tuple(names or classes), split_of(train, labels[0]), held_out, fingerprint_of(train + test))

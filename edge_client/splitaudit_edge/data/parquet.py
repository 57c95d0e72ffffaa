"""Reads Parquet files as Hugging Face writes them, with samples, labels, and class names in the metadata."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from splitaudit_common.errors import InputError, listing
from splitaudit_common.pictures.decoding import open_image
from splitaudit_common.sequences import sound
from splitaudit_common.tables import heading
from splitaudit_edge.data.cells import ROWS_LOOKED_AT, Inputs, Wanted, find_inputs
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


def _rows(files: list[Path], columns: Sequence[str]) -> Iterator[tuple[Path, int, tuple[Any, ...]]]:
    for file in files:
        try:
            # A small buffer streams a row group; by default the whole of it is read at once.
            with pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as table:
                batches = table.iter_batches(64, columns=list(columns), use_threads=False)
                rows = (
                    row
                    for batch in batches
                    for row in zip(*(batch[name].to_pylist() for name in columns), strict=True)
                )
                yield from ((file, number, row) for number, row in enumerate(rows))
        except (pa.ArrowException, OSError, KeyError) as error:
            raise InputError(f"cannot read the column {listing(list(columns))} of {file}: {error}") from error


def _cells(files: list[Path], column: str) -> list[Any]:
    return [cell for _, _, (cell,) in _rows(files, [column])]


def _schema(file: Path) -> Any:
    try:
        return pq.read_schema(file)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{file} is not a whole Parquet file: {error}") from error


def _labels(file: Path, labels_in: str = "") -> tuple[str, list[str]]:
    """Returns the label column, and the class names if the file has them."""
    schema = _schema(file)
    labels = schema.names[label_column(file, schema.names, _LABELS, labels_in)]
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {})
    return labels, features.get(labels, {}).get("names", [])


def _media_column(file: Path, wanted: Wanted) -> str | None:
    """Returns the first column that holds the files of images or sounds."""
    holding_files = [
        field.name
        for field in _schema(file)
        if field.type in (pa.binary(), pa.large_binary())
        or (pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0)
    ]
    chosen = [*map(heading, wanted.inputs)]
    return next((name for name in holding_files if not chosen or [heading(name)] == chosen), None)


def _media_in(file: Path, cell: Any, place: str) -> Sample:
    if isinstance(cell, dict):
        cell = cell["bytes"] or file.parent / (cell.get("path") or "")
    is_sound = (
        cell.suffix.lower() in sound.SUFFIXES if isinstance(cell, Path) else sound.is_sound(cell or b"")
    )
    return (sound.read if is_sound else open_image)(cell or b"", f"in {place}")


def _inputs(file: Path, labels_in: str, wanted: Wanted) -> Inputs:
    names = _schema(file).names
    first_rows = [row for _, _, row in itertools.islice(_rows([file], names), ROWS_LOOKED_AT)]
    return find_inputs(
        file, {name: [row[n] for row in first_rows] for n, name in enumerate(names)}, labels_in, wanted
    )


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
    return any(cell not in (-1, None) for cell in _cells(files, _labels(files[0], labels_in)[0]))


def read_parquet(train: list[Path], test: list[Path], wanted: Wanted) -> Source:
    labels_in, media = _labels(train[0], wanted.labels)[0], _media_column(train[0], wanted)
    inputs = None if media else _inputs(train[0], labels_in, wanted)
    input_columns = inputs.columns if inputs else (media or "",)
    fingerprint = fingerprint_of(train + test)
    parts = [(file, _labels(file, labels_in)[1], _cells([file], labels_in)) for file in train + test]
    if any(isinstance(cell, list | dict) for _, _, cells in parts for cell in cells):
        raise InputError(
            f"the column {labels_in} of {train[0]} holds lists, and not one label for each sample"
        )
    classes, labels = labels_by_name(parts)
    others = [] if test else [name for name in pq.read_schema(train[0]).names if may_be_a_split(name, ())]
    advice = "To use it, save its splits as train.parquet and test.parquet."
    warnings = about_split_column(train[0], others, advice)

    def sample_in(entry: tuple[Path, int, tuple[Any, ...]]) -> Sample:
        file, row, cells = entry
        place = f"row {row} of {file}"
        return inputs.sample_of(cells, place) if inputs else _media_in(file, cells[0], place)

    def split_of(files: list[Path], numbered: Array) -> Split:
        def read(rows: Array) -> Iterator[Sample]:
            return map(sample_in, at_rows(_rows(files, input_columns), rows))

        def column(name: str) -> Column:
            return column_in(files, lambda: _cells(files, name))

        # Each file has its own stamps, so that a new one costs only its own decoding.
        stamps = [stamps_of_rows(fingerprint_of([file]), pq.read_metadata(file).num_rows) for file in files]
        others = [name for name in pq.read_schema(files[0]).names if name not in (media, labels_in)]
        columns = {heading(name): column(name) for name in others}
        return replace(Split.of(numbered, read), stamps=np.concatenate(stamps), columns=columns)

    held_out = split_of(test, np.concatenate(labels[len(train) :])) if test else None
    training = split_of(train, np.concatenate(labels[: len(train)]))
    return Source(
        classes, training, held_out, fingerprint, warnings, input_columns=inputs.columns if inputs else ()
    )

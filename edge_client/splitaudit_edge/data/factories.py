"""A user's own function that returns PyTorch data sets."""

import inspect
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image

from splitaudit_common.errors import InputError
from splitaudit_common.user_code import blame, load_object
from splitaudit_edge.data.source import TEST_NAMES, Array, Sample, Source, Split, from_array, number_labels


def _data_sets(factory: Any) -> list[Any]:
    """The training set and, if there is one, the test set."""
    parameters = inspect.signature(factory).parameters
    if "split" in parameters:
        return [factory(split="train"), factory(split="test")]
    if "train" in parameters:
        return [factory(train=True), factory(train=False)]
    made = factory()
    if isinstance(made, Mapping):
        return [made["train"], *[made[name] for name in TEST_NAMES if name in made][:1]]
    return list(made) if isinstance(made, tuple) and len(made) == 2 else [made]


def _item(data_set: Any, row: int) -> tuple[Any, Any]:
    try:
        item = data_set[row]
        if isinstance(item, Mapping):
            item = item["image"] if "image" in item else item["img"], item["label"]
        return item[0], np.asarray(item[1]).item()
    except Exception as error:
        raise InputError(f"sample {row} of the data set is no (input, label) pair: {blame(error)}") from error


def read_factory(reference: str) -> Source:
    factory = load_object(reference)
    try:
        data_sets = _data_sets(factory)
        sizes = [len(data_set) for data_set in data_sets]
    except Exception as error:
        raise InputError(f"{reference} did not give data sets that have a length: {blame(error)}") from error
    groups = [
        [_item(each, row)[1] for row in range(size)] for each, size in zip(data_sets, sizes, strict=True)
    ]
    classes, labels = number_labels(*groups)
    names = tuple(map(str, getattr(data_sets[0], "classes", ())))

    def split_of(data_set: Any, numbered: Array) -> Split:
        def read(rows: Array) -> Iterator[Sample]:
            for row in rows.tolist():
                sample = _item(data_set, row)[0]
                if not isinstance(sample, Image.Image):
                    array = np.asarray(sample)
                    # The data set has done its own preprocessing, so the axes are as the model wants them.
                    sample = from_array(array) if array.dtype == np.uint8 else array.astype(np.float32)
                yield sample

        return Split.of(numbered, read)

    train, *test = map(split_of, data_sets, labels)
    use_names = len(names) >= len(classes) and all(name.isdecimal() for name in classes)
    # Nothing tells when such data changes, so it is decoded at every start.
    return Source(names if use_names else classes, train, test[0] if test else None, secrets.token_hex(16))

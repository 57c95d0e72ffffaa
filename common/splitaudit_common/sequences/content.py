"""Defines a sample of text or sound, and the one tensor in which a batch of them reaches a model."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from splitaudit_common.config import SequenceKind

Array = NDArray[Any]


class Content(NamedTuple):
    kind: SequenceKind
    values: Array


def padded(samples: Iterable[Array]) -> Array:
    """Returns a row for each sample, filled up with NaN, which no content holds."""
    rows = list(samples)
    batch = np.full((len(rows), max(1, *map(len, rows))), np.nan, np.float32)
    for target, row in zip(batch, rows, strict=True):
        target[: len(row)] = row
    return batch


def unpadded(batch: Array) -> list[Array]:
    return [row[~np.isnan(row)] for row in batch]


def ragged(samples: Sequence[Array]) -> Array:
    """Returns an array whose items are the samples, even if they happen to be of one length."""
    return np.fromiter(samples, object, len(samples))

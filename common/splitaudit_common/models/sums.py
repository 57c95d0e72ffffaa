"""Sums of features, from which a head is solved.

Each feature is rounded to a whole number first. Whole numbers add up exactly, so the sums are the same in
any order, over any edges and on any processor, and subtracting a sample leaves no trace of it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from splitaudit_common.errors import InputError
from splitaudit_common.states.tensors import AnyTensor, Array, as_array

STEPS = 2**12  # A feature is rounded to a multiple of one over this.
LARGEST = 2**10
_EXACT_IN_FLOAT64, _SAFE_IN_INT64 = 2**53, 2**62


def require_a_linear_head(width: int) -> None:
    if not width:
        raise InputError("the model does not end in a linear layer, so it has no head to solve")


@dataclass(frozen=True)
class Sums:
    products: Array  # This is the upper triangle of the features' Gram matrix, row by row.
    by_class: Array  # This has the sum of each class's features.
    counts: Array

    @classmethod
    def none(cls, width: int, classes: int) -> "Sums":
        return cls(*(np.zeros(shape, np.int64) for shape in _shapes(width, classes)))

    @classmethod
    def of(cls, features: Array, labels: Array, classes: int, sign: int = 1) -> "Sums":
        """Sums some samples. With a `sign` of -1, adding the result takes them out again."""
        if not np.abs(features).max() < LARGEST:
            raise InputError(
                f"the head's input is NaN, or exceeds {LARGEST}, so it cannot be summed. Check the "
                "preprocessing and the base, or put a normalisation layer before the head."
            )
        whole = (features.astype(np.float64) * STEPS).round()
        # Matrix products are fast only in floating point, so each is kept small enough to be exact there.
        rows = int(_EXACT_IN_FLOAT64 // max(1.0, float(np.abs(whole).max())) ** 2)
        parts, upper = (whole[at : at + rows] for at in range(0, len(whole), rows)), _upper(whole.shape[1])
        products = np.sum([(part.T @ part)[upper].astype(np.int64) for part in parts], 0)
        by_class = np.zeros((classes, whole.shape[1]), np.int64)
        np.add.at(by_class, labels, whole.astype(np.int64))
        return cls(sign * products, sign * by_class, sign * np.bincount(labels, minlength=classes))

    @property
    def tensors(self) -> list[Array]:
        return [self.products, self.by_class, self.counts]

    def with_classes(self, classes: int) -> "Sums":
        """Gives each class that was added since a sum of zero, or takes off classes that have no samples."""
        if self.counts[classes:].any():
            raise InputError("the sums hold a class that the model does not have")
        more = (0, max(0, classes - len(self.counts)))
        by_class, counts = (
            np.pad(self.by_class[:classes], (more, (0, 0))),
            np.pad(self.counts[:classes], more),
        )
        return Sums(self.products, by_class, counts)

    def __add__(self, other: "Sums") -> "Sums":
        classes = max(len(self.counts), len(other.counts))
        pairs = zip(self.with_classes(classes).tensors, other.with_classes(classes).tensors, strict=True)
        total = Sums(*(own + theirs for own, theirs in pairs))
        if max(int(total.products.max()), -int(total.products.min())) >= _SAFE_IN_INT64:
            raise InputError("the features are too many and too large to be summed exactly")
        return total

    @classmethod
    def received(cls, tensors: Sequence[AnyTensor], width: int, classes: int) -> "Sums":
        arrays, shapes = [*map(as_array, tensors)], _shapes(width, classes)
        if [(array.dtype.name, array.shape) for array in arrays] != [("int64", shape) for shape in shapes]:
            raise InputError("the sums do not have the shape of the model's head")
        return cls(*arrays)

    def gram(self) -> Array:
        """Returns the whole Gram matrix, in float64."""
        width = self.by_class.shape[1]
        gram, upper = np.zeros((width, width)), _upper(width)
        gram[upper] = gram.T[upper] = self.products
        return gram


def _shapes(width: int, classes: int) -> list[tuple[int, ...]]:
    return [(width * (width + 1) // 2,), (classes, width), (classes,)]


def _upper(width: int) -> Array:
    return np.triu(np.ones((width, width), bool))

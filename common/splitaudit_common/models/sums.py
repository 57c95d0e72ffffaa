"""Sums of features, from which a head is solved.

Each feature is rounded to a whole number first. Whole numbers add up exactly, so the sums are the same in
any order, over any edges and on any processor, and subtracting a sample leaves no trace of it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from splitaudit_common.errors import InputError

Array = NDArray[Any]
STEPS = 2**12  # A feature is rounded to a multiple of one over this.
LARGEST = 2**10
_EXACT_IN_FLOAT64, _SAFE_IN_INT64 = 2**53, 2**62


@dataclass(frozen=True)
class Sums:
    products: Tensor  # This is the upper triangle of the features' Gram matrix, row by row.
    by_class: Tensor  # This has the sum of each class's features.
    counts: Tensor

    @classmethod
    def none(cls, width: int, classes: int) -> "Sums":
        return cls(*(torch.zeros(shape, dtype=torch.int64) for shape in _shapes(width, classes)))

    @classmethod
    def of(cls, features: Tensor, labels: Tensor, classes: int, sign: int = 1) -> "Sums":
        """Sums some samples. With a `sign` of -1, adding the result takes them out again."""
        if not features.abs().max() < LARGEST:
            raise InputError(
                f"the head's input is NaN, or exceeds {LARGEST}, so it cannot be summed. Check the "
                "preprocessing and the base, or put a normalisation layer before the head."
            )
        whole = (features.double() * STEPS).round()
        # Matrix products are fast only in floating point, so each is kept small enough to be exact there.
        rows = int(_EXACT_IN_FLOAT64 // max(1.0, float(whole.abs().max())) ** 2)
        upper = _upper(features.shape[1])
        products = sum((part.T @ part)[upper].long() for part in whole.split(min(rows, len(whole))))
        by_class = torch.zeros(classes, whole.shape[1], dtype=torch.int64).index_add_(0, labels, whole.long())
        return cls(
            sign * torch.as_tensor(products), sign * by_class, sign * labels.bincount(minlength=classes)
        )

    @property
    def tensors(self) -> list[Tensor]:
        return [self.products, self.by_class, self.counts]

    def with_classes(self, classes: int) -> "Sums":
        """Gives each class that was added since a sum of zero, or takes off classes that have no samples."""
        if self.counts[classes:].any():
            raise InputError("the sums hold a class that the model does not have")
        more = classes - len(self.counts)
        pad = torch.nn.functional.pad
        return Sums(self.products, pad(self.by_class, (0, 0, 0, more)), pad(self.counts, (0, more)))

    def __add__(self, other: "Sums") -> "Sums":
        classes = max(len(self.counts), len(other.counts))
        pairs = zip(self.with_classes(classes).tensors, other.with_classes(classes).tensors, strict=True)
        total = Sums(*(own + theirs for own, theirs in pairs))
        if max(map(abs, total.products.aminmax())) >= _SAFE_IN_INT64:
            raise InputError("the features are too many and too large to be summed exactly")
        return total

    @classmethod
    def received(cls, tensors: Sequence[Tensor], width: int, classes: int) -> "Sums":
        shapes = _shapes(width, classes)
        if [(t.dtype, t.shape) for t in tensors] != [(torch.int64, shape) for shape in shapes]:
            raise InputError("the sums do not have the shape of the model's head")
        return cls(*tensors)

    def gram(self) -> Tensor:
        """Returns the whole Gram matrix, in float64."""
        width = self.by_class.shape[1]
        upper = torch.zeros(width, width, dtype=torch.float64).masked_scatter_(
            _upper(width), self.products.double()
        )
        return upper + upper.triu(1).T


def _shapes(width: int, classes: int) -> list[tuple[int, ...]]:
    return [(width * (width + 1) // 2,), (classes, width), (classes,)]


def _upper(width: int) -> Tensor:
    return torch.ones(width, width, dtype=torch.bool).triu()

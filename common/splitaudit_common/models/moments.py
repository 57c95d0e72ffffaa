"""Combines the moments of many batches into new running statistics. Both runtimes use this arithmetic."""

from collections.abc import Callable, Collection

import numpy as np

from splitaudit_common.errors import InputError
from splitaudit_common.evidence.manifest import layer_of
from splitaudit_common.evidence.questions import Estimator
from splitaudit_common.states.state import State
from splitaudit_common.states.tensors import AnyTensor, as_numbers

Interpolate = Callable[[AnyTensor, AnyTensor, float], AnyTensor]


class RunningMoments:
    """Keeps the new running mean and variance of one layer, in float64."""

    def __init__(
        self,
        start: tuple[AnyTensor, AnyTensor, int],
        momentum: float | None,
        estimator: Estimator,
        interpolate: Interpolate,
    ) -> None:
        """`start` has the layer's mean, variance and count of batches.

        Each runtime brings its own `interpolate`, so that a replay gives the bits that it always has.
        """
        self.mean, self.variance, batches = start
        self.batches, self.values = batches if estimator == "ema" else 0, 0
        self._momentum, self._estimator, self._interpolate = momentum, estimator, interpolate

    def add_batch(self, mean: AnyTensor, biased_variance: AnyTensor, count: int) -> None:
        """Adds the moments of `count` values of each channel."""
        if count > 1:  # One value has no variance, and PyTorch would raise an error.
            self.add(mean, biased_variance * count / (count - 1), count, pooling=self._estimator == "pooled")

    def add(self, mean: AnyTensor, variance: AnyTensor, count: int, pooling: bool) -> None:
        """Here `variance` is unbiased, as PyTorch stores it."""
        seen, self.values, self.batches = self.values, self.values + count, self.batches + 1
        if self._estimator == "ema":
            weight = 1 / self.batches if self._momentum is None else self._momentum
        else:
            weight = count / self.values
        if pooling and seen:
            within = (seen - 1) * self.variance + (count - 1) * variance
            between = seen * weight * (mean - self.mean) ** 2
            self.variance = (within + between) / (self.values - 1)
        else:
            self.variance = self._interpolate(self.variance, variance, weight)
        self.mean = self._interpolate(self.mean, mean, weight)


def require_finite(state: State, statistics: Collection[str]) -> None:
    for key, tensor in state.tensors.items():
        if key in statistics and not np.isfinite(as_numbers(tensor)).all():
            raise InputError(
                f"the activations at {layer_of(key)} overflow or are NaN, so the model is broken"
            )

"""Runs the paper's Algorithm 1 on one side of the cut. It changes the running statistics and nothing else."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.overrides import TorchFunctionMode

from splitaudit_common.errors import InputError
from splitaudit_common.evidence.questions import Estimator
from splitaudit_common.models.half import Half
from splitaudit_common.models.norms import statistics_layers
from splitaudit_common.models.sharing import Lane, SharedForward
from splitaudit_common.states.state import State


def _moments(batch: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each channel's mean and biased variance, in float64."""
    channels = batch.shape[1]
    # The channels_last kernel sums in float32, which over a whole batch costs a tenth of a percent of
    # a drift. So each column of the image is summed apart.
    if batch.ndim == 4 and batch.is_contiguous(memory_format=torch.channels_last):
        batch = batch.permute(0, 2, 3, 1).reshape(-1, batch.shape[3] * channels)
    parts = torch.batch_norm_update_stats(batch, None, None, 0.0)
    means, variances = (each.double().view(-1, channels) for each in parts)
    return means.mean(0), variances.mean(0) + means.var(0, correction=0)


class _BatchNormWatch(TorchFunctionMode):
    """Shows `observe` the input of each call of batch_norm."""

    def __init__(self, observe: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._observe, self.seen = observe, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.batch_norm:
            self.seen = True
            self._observe(args[0])
        return func(*args, **(kwargs or {}))


class _Recorder:
    """Puts one layer in training mode, as far as normalisation goes, and keeps its new statistics.

    The layer stays in evaluation mode, and is handed each batch's own moments just before it runs.
    That works for frozen, synchronised and subclassed layers alike, and turns no dropout on.
    """

    def __init__(self, layer: Any, estimator: Estimator) -> None:
        self._layer, self._estimator = layer, estimator
        self._per_instance = isinstance(layer, _InstanceNorm)
        self._mean, self._variance = layer.running_mean.double(), layer.running_var.double()
        counter = getattr(layer, "num_batches_tracked", None)
        self._counts_batches = counter is not None and not self._per_instance
        self._batches = int(counter) if counter is not None and estimator == "ema" else 0
        self._values = 0
        # An InstanceNorm must really be in training mode, since no buffer can hold each instance's own
        # moments.
        layer.training = self._per_instance
        self._forward, layer.forward = layer.forward, self._run
        layer.observe = self._observe  # A step that pools first bypasses `forward`, and calls this.
        self._may_reshape = isinstance(layer, _BatchNorm) and type(layer).forward is not _BatchNorm.forward

    def _run(self, *arguments: Any, **options: Any) -> Any:
        """Runs the layer, and observes what reaches batch_norm, since a subclass may transpose its input."""
        if self._may_reshape:
            with _BatchNormWatch(self._observe) as watch:
                output = self._forward(*arguments, **options)
            if watch.seen:
                return output
            self._may_reshape = False  # The subclass does the arithmetic itself.
        self._observe(arguments[0])
        return self._forward(*arguments, **options)

    def _observe(self, batch: Tensor) -> None:
        layer = self._layer
        count = batch.numel() // batch.shape[1]
        if self._per_instance:
            variances, means = torch.var_mean(batch.flatten(2), dim=2)
            self._record(means.mean(0).double(), variances.mean(0).double(), count)
            return
        mean, variance = _moments(batch)
        layer.running_mean.copy_(mean)
        layer.running_var.copy_(variance)
        if count > 1:  # One value has no variance, and PyTorch would raise an error.
            self._record(mean, variance * count / (count - 1), count)

    def _record(self, mean: Tensor, variance: Tensor, count: int) -> None:
        """Adds one batch's moments to the estimate. `variance` is unbiased, as PyTorch stores it."""
        seen, self._values, self._batches = self._values, self._values + count, self._batches + 1
        if self._estimator == "ema":
            weight = 1 / self._batches if self._layer.momentum is None else self._layer.momentum
        else:
            weight = count / self._values
        if self._estimator == "pooled" and seen and not self._per_instance:
            within = (seen - 1) * self._variance + (count - 1) * variance
            between = seen * weight * (mean - self._mean) ** 2
            self._variance = (within + between) / (self._values - 1)
        else:
            self._variance = self._variance.lerp(variance, weight)
        self._mean = self._mean.lerp(mean, weight)

    def finish(self) -> bool:
        """Writes the new statistics and returns True, or restores the old ones if nothing was measured."""
        self._layer.training = False
        # These make reference cycles, which would keep the module in memory.
        for name in ("forward", "observe"):
            vars(self._layer).pop(name, None)
        self._layer.running_mean.copy_(self._mean)
        self._layer.running_var.copy_(self._variance)
        if self._values and self._counts_batches:
            self._layer.num_batches_tracked.fill_(self._batches)
        return self._values > 0


class CalibrationPass:
    """Runs one pass through many states, of which some take new statistics and others only pass data on."""

    def __init__(
        self, half: Half, lanes: Sequence[tuple[State, bool]], estimator: Estimator, outputs: bool
    ) -> None:
        self._half = half
        means = frozenset(f"{layer}.running_mean" for layer in half.statistics)
        self._lanes = [
            Lane(state, half.bind(state), means if update else frozenset()) for state, update in lanes
        ]
        self._recorders = [
            {name: _Recorder(layer, estimator) for name, layer in statistics_layers(lane.module).items()}
            if lane.private
            else {}
            for lane in self._lanes
        ]
        # Nothing past the last layer that is updated can change the result.
        last = max((n + 1 for n, step in enumerate(half.inference.steps) if step.keys & means), default=0)
        self._forward = SharedForward(half, self._lanes, None if outputs else last)

    def feed(self, inputs: Sequence[Any]) -> Iterator[tuple[int, list[Any]]]:
        return self._forward(inputs)

    def result(self, number: int) -> tuple[State, tuple[str, ...]]:
        """Returns a lane's new state, hashed afresh from the module that ran, and the updated layers."""
        lane = self._lanes[number]
        layers = tuple(name for name, recorder in self._recorders[number].items() if recorder.finish())
        state = self._half.capture(lane.module, like=lane.state)
        _check_finite(lane.module, layers)
        return state, layers


def _check_finite(module: nn.Module, layers: Sequence[str]) -> None:
    for name in layers:
        if not module.get_buffer(f"{name}.running_var").isfinite().all():
            raise InputError(f"the activations at {name} overflow or are NaN, so the model is broken")

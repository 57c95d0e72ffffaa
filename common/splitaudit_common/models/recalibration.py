"""Runs the paper's Algorithm 1 on one side of the cut. It changes the running statistics and nothing else."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from splitaudit_common.evidence.manifest import layer_of
from splitaudit_common.evidence.questions import Estimator
from splitaudit_common.models.half import Half
from splitaudit_common.models.moments import RunningMoments, require_finite
from splitaudit_common.models.sharing import Lane, SharedForward
from splitaudit_common.models.statistics import Arguments, BatchNormCalls, Statistics, memory_of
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


class _Estimate(RunningMoments):
    """Estimates one pair of a module's buffers anew."""

    def __init__(
        self,
        mean: Tensor,
        variance: Tensor,
        counter: Tensor | None,
        momentum: float | None,
        estimator: Estimator,
    ) -> None:
        self._buffers, self._counter = (mean, variance), counter
        start = mean.double(), variance.double(), 0 if counter is None else int(counter)
        super().__init__(start, momentum, estimator, torch.lerp)

    def observe(self, batch: Tensor) -> None:
        """Takes a batch in, and puts its own moments in the buffers, to normalise it as training would."""
        count, (mean, variance) = batch.numel() // batch.shape[1], _moments(batch)
        self._buffers[0].copy_(mean)
        self._buffers[1].copy_(variance)
        self.add_batch(mean, variance, count)

    def observe_instances(self, batch: Tensor) -> None:
        variances, means = torch.var_mean(batch.flatten(2), dim=2)
        count = batch.numel() // batch.shape[1]
        self.add(means.mean(0).double(), variances.mean(0).double(), count, pooling=False)

    def write(self) -> None:
        """Puts the estimate in the buffers. If nothing was measured, that is what they held at first."""
        self._buffers[0].copy_(self.mean)
        self._buffers[1].copy_(self.variance)
        if self.values and self._counter is not None:
            self._counter.fill_(self.batches)


class _LayerRecorder:
    """Puts one layer in training mode, as far as normalisation goes, and keeps its new statistics.

    The layer stays in evaluation mode, and is handed each batch's own moments just before it runs.
    That works for frozen, synchronised and subclassed layers alike, and turns no dropout on.
    """

    def __init__(self, layer: Any, estimator: Estimator) -> None:
        self._layer, per_instance = layer, isinstance(layer, _InstanceNorm)
        counter = None if per_instance else getattr(layer, "num_batches_tracked", None)
        self.estimate = _Estimate(layer.running_mean, layer.running_var, counter, layer.momentum, estimator)
        self._observe = self.estimate.observe_instances if per_instance else self.estimate.observe
        # An InstanceNorm must really be in training mode, since no buffer can hold each instance's moments.
        layer.training = per_instance
        self._forward, layer.forward = layer.forward, self._run
        layer.observe = self._observe  # A step that pools first bypasses `forward`, and calls this.
        self._may_reshape = not per_instance and type(layer).forward is not _BatchNorm.forward
        self._intercepted = False

    def _intercept(self, function: Any, arguments: Arguments) -> Any:
        if memory_of(arguments["running_mean"]) == memory_of(self._layer.running_mean):
            self._intercepted = True
            self._observe(arguments["input"])
        return function(**arguments)

    def _run(self, *arguments: Any, **options: Any) -> Any:
        """Runs the layer, and observes what reaches batch_norm, since a subclass may transpose its input."""
        if self._may_reshape:
            with BatchNormCalls(self._intercept):
                output = self._forward(*arguments, **options)
            self._may_reshape = self._intercepted  # Otherwise the layer does the arithmetic itself.
        if not self._may_reshape:
            self._observe(arguments[0])
            output = self._forward(*arguments, **options)
        self.estimate.write()  # Other code may read the buffers, as a fused convolution does.
        return output

    def finish(self) -> None:
        self._layer.training = False
        # These make reference cycles, which would keep the module in memory.
        for name in ("forward", "observe"):
            vars(self._layer).pop(name, None)
        self.estimate.write()


class _Recalibration:
    """Moves every statistic of one module, each in the way that suits it."""

    def __init__(self, module: nn.Module, statistics: Statistics, estimator: Estimator) -> None:
        self._module, self._statistics, self._estimator = module, statistics, estimator
        self._recorders = {
            name: _LayerRecorder(module.get_submodule(name), estimator) for name in statistics.layers
        }
        self.passed = {memory_of(module.get_buffer(call.mean)): call for call in statistics.passed}
        # The keys are a buffer and the place of the slice of it that is used.
        self._estimates: dict[tuple[str, int, int], _Estimate] = {}
        for name in statistics.own_rule:
            module.get_submodule(name).training = True

    def intercept(self, function: Any, arguments: Arguments) -> Any:
        mean = arguments["running_mean"]
        call = self.passed[memory_of(mean)]
        if (place := (call.mean, mean.storage_offset(), len(mean))) not in self._estimates:
            counter = self._module.get_buffer(call.counter) if call.counter else None
            self._estimates[place] = _Estimate(
                mean, arguments["running_var"], counter, call.momentum, self._estimator
            )
        self._estimates[place].observe(arguments["input"])
        output = function(**arguments | {"training": False})
        self._estimates[place].write()
        return output

    def finish(self) -> set[str]:
        """Leaves the module in evaluation mode, and returns the layers that were updated."""
        for recorder in self._recorders.values():
            recorder.finish()
        for name in self._statistics.own_rule:
            self._module.get_submodule(name).training = False
        return {
            *(name for name, recorder in self._recorders.items() if recorder.estimate.values),
            *(layer_of(key) for (key, _, _), estimate in self._estimates.items() if estimate.values),
            *(layer_of(key) for keys in self._statistics.own_rule.values() for key in keys),
        }


class CalibrationPass:
    """Runs one pass through many states, of which some take new statistics and others only pass data on."""

    def __init__(
        self, half: Half, lanes: Sequence[tuple[State, bool]], estimator: Estimator, outputs: bool
    ) -> None:
        self._half, statistics = half, half.statistics
        self._lanes = [
            Lane(state, half.bind(state), statistics.keys if update else frozenset())
            for state, update in lanes
        ]
        self._updates = {
            number: _Recalibration(lane.module, statistics, estimator)
            for number, lane in enumerate(self._lanes)
            if lane.private
        }
        self._is_watched = bool(statistics.passed or statistics.own_rule)
        # Nothing past the last layer that is updated can change the result.
        steps = half.inference.steps
        last = max((n + 1 for n, step in enumerate(steps) if step.keys & statistics.keys), default=0)
        self._forward = SharedForward(half, self._lanes, None if outputs or statistics.passed else last)

    def _intercept(self, function: Any, arguments: Arguments) -> Any:
        for update in self._updates.values():
            if memory_of(arguments["running_mean"]) in update.passed:
                return update.intercept(function, arguments)
        return function(**arguments)

    def feed(self, inputs: Sequence[Any]) -> Iterator[tuple[int, list[Any]]]:
        if not self._is_watched:  # Watching slows every call of torch down.
            return self._forward(inputs)
        with BatchNormCalls(self._intercept, dropout=False):
            return iter(list(self._forward(inputs)))

    def result(self, number: int) -> tuple[State, tuple[str, ...]]:
        """Returns a lane's new state, hashed afresh from the module that ran, and the updated layers."""
        lane = self._lanes[number]
        updated = self._updates[number].finish() if number in self._updates else set()
        state = self._half.capture(lane.module, like=lane.state)
        require_finite(state, lane.private)
        return state, tuple(name for name in self._half.statistics.names if name in updated)

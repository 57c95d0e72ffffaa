"""Finds every running statistic of a model by watching it train, so that names and callers do not matter."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.overrides import TorchFunctionMode

from splitaudit_common.evidence.manifest import Kind, layer_of
from splitaudit_common.models.building import GENERATOR_LOCK
from splitaudit_common.models.devices import OnDevice
from splitaudit_common.models.modes import Modes, layers_of, twin_of
from splitaudit_common.models.norms import kind_of, statistics_layers, tensors_of

Arguments = dict[str, Any]
_USUAL = ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")
_ARGUMENTS: dict[Any, tuple[str, ...]] = {
    nn.functional.batch_norm: _USUAL,
    torch.batch_norm: ("input", "weight", "bias", *_USUAL[1:3], *_USUAL[5:], "cudnn_enabled"),
}
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


def memory_of(tensor: Tensor) -> int:
    """Returns a number that a tensor shares with its slices."""
    return tensor.untyped_storage().data_ptr()


class BatchNormCalls(TorchFunctionMode):
    """Hands `intercept` each call of batch_norm that has running statistics, and turns dropout off if asked.

    `intercept` gets the function and its arguments by name, and returns the call's result.
    """

    def __init__(self, intercept: Callable[[Any, Arguments], Any] | None, dropout: bool = True) -> None:
        super().__init__()
        self._intercept, self._dropout = intercept, dropout

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._intercept and func in _ARGUMENTS:
            arguments = dict(zip(_ARGUMENTS[func], args, strict=False)) | kwargs
            if arguments["running_mean"] is not None:
                return self._intercept(func, arguments)
        if not self._dropout and getattr(func, "__name__", "") in _DROPOUTS:
            return args[0]
        return func(*args, **kwargs)


@dataclass(frozen=True)
class Passed:
    """Describes statistics that the model's code passes to batch_norm itself, with no layer being called."""

    mean: str
    variance: str
    momentum: float
    caller: str
    counter: str = ""


@dataclass(frozen=True)
class Statistics:
    """Sorts a model's running statistics by the way in which they are recalibrated."""

    layers: tuple[str, ...]  # These have a running_mean and a running_var, and normalise as PyTorch's do.
    passed: tuple[Passed, ...] = ()
    # These layers move some of their buffers by a rule of their own. Each is run whole, in training mode.
    own_rule: dict[str, tuple[str, ...]] = field(default_factory=dict)
    kinds: dict[str, Kind] = field(default_factory=dict)  # This has every tensor of the model.
    has_frozen: bool = False  # Some are audited that PyTorch would not move.
    out_of_reach: tuple[str, ...] = ()  # These buffers move in training, and cannot be recalibrated.

    @cached_property
    def keys(self) -> frozenset[str]:
        return frozenset(key for key, kind in self.kinds.items() if kind in ("mean", "variance", "counter"))

    @property
    def names(self) -> tuple[str, ...]:
        """Returns the layers that hold the statistics, in the model's order."""
        return tuple(dict.fromkeys(layer_of(key) for key in self.kinds if key in self.keys))

    def within(self, keys: Collection[str]) -> "Statistics":
        """Returns those that one half holds, given its keys."""
        return Statistics(
            layers=tuple(name for name in self.layers if f"{name}.running_mean" in keys),
            passed=tuple(passed for passed in self.passed if passed.mean in keys),
            own_rule={name: moved for name, moved in self.own_rule.items() if moved[0] in keys},
            kinds={key: kind for key, kind in self.kinds.items() if key in keys},
        )


class _Watch:
    """Runs a model once, and notes the layers that ran, the calls of batch_norm and what moved."""

    def __init__(self, model: nn.Module, sample: Tensor) -> None:
        self.called: set[str] = set()
        self.passed: dict[str, Passed] = {}
        self._inside = [""]
        self._keys = {memory_of(buffer): key for key, buffer in model.named_buffers()}
        before = {key: buffer.clone() for key, buffer in model.named_buffers()}
        for name, layer in list(model.named_modules())[1:]:
            layer.register_forward_pre_hook(partial(self._enter, name))
            layer.register_forward_hook(self._leave)
        with (
            GENERATOR_LOCK,
            torch.random.fork_rng(devices=[]),
            torch.no_grad(),
            suppress(Exception),  # A model that wants labels or larger images to train can still be audited.
            OnDevice(torch.device("cpu")),
            BatchNormCalls(self._note),
        ):
            model(sample.clone())
        now = dict(model.named_buffers())
        self.moved = {key for key, old in before.items() if key in now and not torch.equal(old, now[key])}

    def _enter(self, name: str, *_: Any) -> None:
        self.called.add(name)
        self._inside.append(name)

    def _leave(self, *_: Any) -> None:
        self._inside.pop()

    def _note(self, function: Any, arguments: Arguments) -> Any:
        mean, variance = (self._keys.get(memory_of(arguments[f"running_{name}"])) for name in ("mean", "var"))
        if mean and variance:
            self.passed[mean] = Passed(mean, variance, arguments.get("momentum") or 0.0, self._inside[-1])
        return function(**arguments)


def _nearest_called(key: str, called: Collection[str]) -> str:
    name = layer_of(key)
    while name and name not in called:
        name = layer_of(name)
    return name


def _is_a_count(buffer: Tensor) -> bool:
    return not buffer.is_floating_point() and buffer.numel() == 1


def _kind_by_own_rule(key: str, buffer: Tensor) -> Kind:
    """Says how a buffer's movement is reported. Any running value but a variance counts as a mean."""
    if _is_a_count(buffer):
        return "counter"
    return "variance" if key.endswith(("var", "variance")) else "mean"


def _is_pytorchs(layer: nn.Module) -> bool:
    return isinstance(layer, _NormBase) and type(layer).forward.__module__.startswith("torch.nn.")


def _usual_layers(model: nn.Module, serving: _Watch, training: _Watch) -> list[str]:
    """Returns the layers with a running_mean that normalise as PyTorch's do, are frozen, or never run."""

    def is_usual(name: str, layer: nn.Module) -> bool:
        mean = f"{name}.running_mean"
        if name not in serving.called | training.called:
            return mean not in training.moved and mean not in serving.passed
        return mean in training.passed or mean not in training.moved or isinstance(layer, _InstanceNorm)

    return [name for name, layer in statistics_layers(model).items() if name and is_usual(name, layer)]


def _passed(model: nn.Module, layers: Collection[str], serving: _Watch, training: _Watch) -> list[Passed]:
    tensors, passed = tensors_of(model), []
    counters = [key for key in tensors if key in training.moved and _is_a_count(tensors[key])]
    for mean, call in serving.passed.items():
        moves_by_hand = mean in training.moved and mean not in training.passed
        if layer_of(mean) not in layers and mean in tensors and not moves_by_hand:
            counter = next((key for key in counters if layer_of(key) == layer_of(mean)), "")
            # Some code passes its true momentum only in training.
            passed.append(replace(call, momentum=training.passed.get(mean, call).momentum, counter=counter))
    return passed


def _by_mover(model: nn.Module, keys: Sequence[str], called: Collection[str]) -> dict[str, tuple[str, ...]]:
    """Groups buffers by the layer whose code moves them. A lone count of steps is no statistic."""
    groups: dict[str, tuple[str, ...]] = {}
    for key in keys:
        name = _nearest_called(key, called)
        groups[name] = (*groups.get(name, ()), key)
    return {
        name: group
        for name, group in groups.items()
        if not all(map(_is_a_count, map(model.get_buffer, group)))
    }


def find_statistics(model: nn.Module, modes: Modes, sample: Tensor) -> Statistics:
    kinds = {key: kind_of(model, key) for key in tensors_of(model)}
    serving = _Watch(modes.enter(twin_of(model), training=False), sample)
    owners = {layer_of(key) for key, _ in model.named_buffers()}
    if all(name in serving.called and _is_pytorchs(model.get_submodule(name)) for name in owners):
        return Statistics(tuple(statistics_layers(model)), kinds=kinds)  # Most models need no second pass.

    for layer in layers_of(twin := twin_of(model)):
        layer.training = True
    training = _Watch(twin, sample)
    layers = _usual_layers(model, serving, training)
    passed = _passed(model, layers, serving, training)
    settled = {key for key, kind in kinds.items() if layer_of(key) in layers and kind != "buffer"}
    for call in passed:
        roles: dict[str, Kind] = {call.mean: "mean", call.variance: "variance", call.counter: "counter"}
        kinds |= {key: kind for key, kind in roles.items() if key}
        settled |= roles.keys()

    others = [key for key in kinds if key in training.moved - settled]
    own_rule = _by_mover(model, others, serving.called | training.called)
    in_forward_itself = own_rule.pop("", ())
    kinds |= {
        key: _kind_by_own_rule(key, model.get_buffer(key)) for keys in own_rule.values() for key in keys
    }
    unsaved = [
        key for key in training.moved - serving.moved - kinds.keys() if not _is_a_count(model.get_buffer(key))
    ]
    means = [
        *(f"{name}.running_mean" for name in layers if name in serving.called),
        *(call.mean for call in passed),
    ]
    return Statistics(
        tuple(layers),
        tuple(passed),
        own_rule,
        kinds,
        has_frozen=not training.moved.issuperset(means),
        out_of_reach=(*in_forward_itself, *sorted(unsaved)),
    )


def hold_still(model: nn.Module, statistics: Statistics) -> AbstractContextManager[Any]:
    """Stops these statistics from moving while `model` trains, as long as it runs in the returned context."""
    for name in (*statistics.layers, *statistics.own_rule):
        model.get_submodule(name).training = False
    held = {memory_of(model.get_buffer(call.mean)) for call in statistics.passed}

    def as_in_evaluation(function: Any, arguments: Arguments) -> Any:
        is_held = memory_of(arguments["running_mean"]) in held
        return function(**arguments | {"training": False} if is_held else arguments)

    return BatchNormCalls(as_in_evaluation) if held else nullcontext()

"""Compares the two halves with the user's model as plain PyTorch runs it: built, loaded, and then `eval()`.

Nothing of ours touches that model, so the two cannot be wrong together. The scores are compared, and so is
every buffer after a pass in training mode. A model that differs is refused, with the layer named.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parameter import is_lazy

from splitaudit_common.errors import InputError, listing
from splitaudit_common.evidence.manifest import layer_of
from splitaudit_common.models.cutting import TracedModel, sample_like
from splitaudit_common.models.devices import OnDevice
from splitaudit_common.models.half import Half, to_wire, untrained
from splitaudit_common.models.modes import twin_of
from splitaudit_common.models.norms import tensors_of
from splitaudit_common.models.recalibration import CalibrationPass
from splitaudit_common.models.statistics import BatchNormCalls
from splitaudit_common.states.tensors import close
from splitaudit_common.user_code import blame

Tensors = Mapping[str, Tensor]
BATCH = 4
# A deep network magnifies rounding. Plain PyTorch is run again on inputs that differ by this share, and we
# may differ from it by some multiple of what that changes.
_NUDGE, _NUDGES_ALLOWED = 1e-6, 30


def _loaded(built: nn.Module, tensors: Tensors) -> nn.Module:
    model = copy.deepcopy(built)
    whole = model.state_dict()  # This carries the versions of its layers, which loading may ask for.
    whole.update(tensors)
    try:
        model.load_state_dict(whole)
        model.eval()
    except Exception as error:
        raise InputError(f"plain PyTorch cannot load the model's weights: {blame(error)}") from error
    return model


def _stirred(model: nn.Module, tensors: Tensors) -> dict[str, Tensor]:
    """Adds noise to every weight, since one that starts as zeros or ones could be ignored unnoticed."""
    generator, changed = torch.Generator().manual_seed(0), {}
    for key, weight in ((key, each) for key, each in model.named_parameters() if each.is_floating_point()):
        spread = float(tensors[key].std()) if weight.numel() > 1 else 0.0
        changed[id(weight)] = tensors[key] + torch.randn(weight.shape, generator=generator) * 0.1 * (
            spread or 1
        )
    return {key: changed.get(id(live), tensors[key]) for key, live in tensors_of(model).items()}


def _first_difference(
    ours: Tensors, theirs: Tensors, nudged: Callable[[], Tensors], before: Tensors
) -> str | None:
    """Returns the first key at which the change from `before` is not plain PyTorch's, but for rounding."""

    def largest(values: Tensor) -> float:
        return float(values.abs().max()) if values.numel() else 0.0

    for key, expected in theirs.items():
        if not expected.isfinite().all():
            return None  # The model overflows by itself, which is reported once it is given real data.
        expected = expected.double()
        gap = largest((ours[key] - expected).nan_to_num(nan=torch.inf))
        allowed = 1e-3 * largest(expected - before.get(key, 0)) + 1e-5 * largest(expected) + 1e-6
        if gap > allowed and gap > allowed + _NUDGES_ALLOWED * largest(nudged()[key] - expected):
            return key
    return None


class _Comparison:
    """Runs both halves, and the plain model, with one set of tensors."""

    def __init__(
        self, traced: TracedModel, halves: Sequence[Half], built: nn.Module, tensors: Tensors
    ) -> None:
        self._traced, self._halves, self._tensors = traced, halves, tensors
        self._states = [half.adopt({key: tensors[key] for key in half.layout.tensors}) for half in halves]
        self._plain = _loaded(built, tensors)
        self._inputs = traced.example(BATCH).flip(0)
        self._nudged = self._inputs * (1 + _NUDGE * sample_like(tuple(self._inputs.shape)))

    def _buffers(self) -> dict[str, Tensor]:
        kinds = self._traced.statistics.kinds
        return {key: t.clone() for key, t in tensors_of(self._plain).items() if kinds.get(key) != "parameter"}

    def _scores(self, inputs: Tensor) -> Tensors:
        return {"scores": self._traced.ending.scores(self._plain, inputs)}

    def _our_layers(self) -> dict[str, Tensor]:
        """Returns the last tensor that we make inside each layer."""
        crossing, made = [self._inputs.clone()], dict[str, Tensor]()
        for half, state in zip(self._halves, self._states, strict=True):
            module, values = (
                half.bind(state),
                dict(zip(half.graph.inputs, half.from_wire(crossing), strict=True)),
            )
            for step in half.graph.steps:
                values[step.node] = value = step.run(module, values)
                if isinstance(value, Tensor) and step.scopes and not step.stand_in:
                    made |= dict.fromkeys(step.scopes, value.clone())
            crossing = to_wire([values[node] for node in half.graph.outputs])
        return made

    def _first_layer_that_differs(self) -> str:
        ours, differing = self._our_layers(), []

        def compare(name: str, _: nn.Module, __: Any, output: Any) -> None:
            is_comparable = isinstance(output, Tensor) and name in ours and ours[name].shape == output.shape
            if is_comparable and not close(ours[name].float(), output.float()):
                differing.append(name)

        for name, layer in self._plain.named_modules():
            layer.register_forward_hook(partial(compare, name))
        self._scores(self._inputs)
        return (
            f"{differing[0]} ({type(self._plain.get_submodule(differing[0])).__name__})"
            if differing
            else "its forward"
        )

    def require_same_scores(self) -> None:
        before, expected = self._buffers(), self._scores(self._inputs)
        if moved := [key for key, now in self._buffers().items() if not torch.equal(now, before[key])]:
            raise InputError(
                f"the model changes {listing(moved, 3)} in evaluation mode, so its scores depend on what it "
                "has seen before. Turn that off before saving it, as disable_observer does for quantisation."
            )
        values = [self._inputs.clone()]
        for half, state in zip(self._halves, self._states, strict=True):
            values = to_wire(half.measuring.run(half.bind(state), half.from_wire(values)))
        if _first_difference({"scores": values[0]}, expected, lambda: self._scores(self._nudged), {}):
            cause = "It may keep a value from when it was built or loaded, or overwrite a weight as it runs."
            if rewritten := self._traced.modes.rewritten[False]:
                cause = f"Its eval() overwrites {listing(rewritten, 3)}. Merge that in before saving it."
            layer = self._first_layer_that_differs()
            raise InputError(f"split in two, the model differs from plain PyTorch at {layer}. {cause}")

    def _trained_buffers(self, inputs: Tensor) -> Tensors:
        """Runs a batch with only the layers that keep statistics in training mode, as Algorithm 1 does."""
        model, statistics = twin_of(self._plain), self._traced.statistics
        for name in (*statistics.layers, *statistics.own_rule, *(call.caller for call in statistics.passed)):
            model.get_submodule(name).training = True
        with OnDevice(torch.device("cpu")), BatchNormCalls(None, dropout=False):
            model(inputs.clone())
        return {key: tensor for key, tensor in tensors_of(model).items() if key in statistics.keys}

    def require_same_statistics(self) -> None:
        values, ours = [self._inputs.clone()], dict[str, Tensor]()
        for half, state in zip(self._halves, self._states, strict=True):
            calibration = CalibrationPass(half, [(state, True)], "ema", outputs=half.side == "edge")
            [(_, outputs)] = calibration.feed(half.from_wire(values))
            values = to_wire(outputs)
            ours |= calibration.result(0)[0].tensors
        nudged = cache(partial(self._trained_buffers, self._nudged))
        if key := _first_difference(ours, self._trained_buffers(self._inputs), nudged, self._tensors):
            layer = self._plain.get_submodule(layer_of(key))
            raise InputError(
                f"in training mode, {layer_of(key)} ({type(layer).__name__}) moves {key} in a way that "
                "cannot be repeated here, so an audit would be wrong."
            )


def _warmed(built: nn.Module, traced: TracedModel) -> Tensors:
    """Returns untrained tensors whose statistics suit the weights, so that the input reaches the scores."""
    model = _loaded(built, {})
    norms = [layer for layer in model.modules() if isinstance(layer, _BatchNorm)]
    for norm in norms:
        norm.training, norm.momentum = True, 0.9
    if norms:
        traced.ending.scores(model, traced.example(BATCH))
    return {key: tensor.detach() for key, tensor in tensors_of(model).items()}


def _require_all_in_reach(traced: TracedModel) -> None:
    for name, layer in traced.model.named_modules():
        if type(layer).get_extra_state is not nn.Module.get_extra_state:
            raise InputError(
                f"{name or 'the model'} ({type(layer).__name__}) saves extra state, which is no weight or "
                "buffer, and so cannot be versioned. Make it a buffer."
            )
    if keys := traced.statistics.out_of_reach:
        raise InputError(
            f"training changes {listing(keys, 3)}, which cannot be audited. Each must be a persistent "
            "buffer, and be changed by a layer and not by the model's own forward."
        )


@torch.no_grad()
def require_agreement(traced: TracedModel, halves: Sequence[Half], checkpoint: Tensors | None = None) -> None:
    """Compares on any checkpoint's tensors, and on others that stand for later versions."""
    _require_all_in_reach(traced)
    built, statistics = untrained(halves[0].config), traced.statistics
    if any(map(is_lazy, tensors_of(built).values())):
        traced.ending.scores(built, traced.sample)
    tensors = checkpoint or _warmed(built, traced)
    comparison = _Comparison(traced, halves, built, _stirred(built, tensors))
    comparison.require_same_scores()
    if checkpoint:
        comparison = _Comparison(traced, halves, built, checkpoint)
        comparison.require_same_scores()
    # A frozen layer is audited though PyTorch would not move it, and that changes every layer after it.
    if statistics.keys and not statistics.has_frozen:
        comparison.require_same_statistics()

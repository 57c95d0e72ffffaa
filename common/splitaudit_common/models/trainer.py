"""Runs one side's share of a pass with gradients."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from splitaudit_common.errors import InputError, NodeError
from splitaudit_common.evidence.manifest import layer_of
from splitaudit_common.evidence.questions import Epoch, Gradients, Tune
from splitaudit_common.models.building import GENERATOR_LOCK
from splitaudit_common.models.freezing import Freezing
from splitaudit_common.models.graph import Graph
from splitaudit_common.models.half import Half
from splitaudit_common.models.logits import LastSquash
from splitaudit_common.models.norms import tensors_of
from splitaudit_common.models.statistics import hold_still
from splitaudit_common.states.state import State
from splitaudit_common.states.tensors import AnyTensor

_SLOTS = ("exp_avg", "exp_avg_sq", "step")
_ADAM_DEFAULTS: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-8,
    "weight_decay": 0,
    "amsgrad": False,
    "maximize": False,
}


@contextmanager
def seeded(epoch: Epoch, half: Half) -> Iterator[None]:
    """Seeds torch's generator and holds its lock, so that dropout repeats when an epoch is retried."""
    if not GENERATOR_LOCK.acquire(timeout=2):
        raise NodeError("it is already training for another coordinator; try again when that has finished")
    try:
        torch.manual_seed((hash((epoch.seed, epoch.number, half.side == "edge")) + epoch.place) % 2**63)
        # An abandoned job may have left this pooled thread with gradients turned off.
        with torch.enable_grad():
            yield
    finally:
        GENERATOR_LOCK.release()


class Trainer:
    """Trains one half, with an optimiser of its own.

    Adam and SGD work on each weight alone, so the two sides' optimisers take the same steps as one would.
    """

    def __init__(
        self, half: Half, state: State, how: Epoch | Tune | Gradients, optimiser: Mapping[str, Tensor]
    ) -> None:
        """Makes a private module for `state`, which is in training mode only for an Epoch."""
        state = half.grow(state)
        self._half, self._state, self._how = half, state, how
        self._epoch = how if isinstance(how, Epoch) else None
        self.graph = half.training_graph() if self._epoch else half.graph
        self._module = half.bind(state, private=True, training=bool(self._epoch))
        held = half.statistics.keys if self._epoch and self._epoch.freeze_buffers else frozenset()
        self.edge_learns, self._examples = True, list[Any]()
        if self._epoch and (frozen := self._epoch.frozen):
            freezing = Freezing.of(half, frozen, state)
            freezing.apply(self._module)
            self.edge_learns, held = freezing.edge_learns, held | freezing.keys
            if frozen.cached:
                self.graph = freezing.late
                self._examples = freezing.examples if freezing.on_server or half.side == "edge" else []
        self._holding = hold_still(self._module, half.statistics.within(held))
        self._weights = {name: p for name, p in self._module.named_parameters() if p.requires_grad}
        self._unsquash = half.side == "server" and (isinstance(how, Tune) or how.logits) and half.squashing
        self._masks: dict[str, Tensor] = {}
        self._sums = {name: torch.zeros(()) for name in self._weights}
        self._moments: dict[str, dict[str, Tensor]] = {}
        # A half that is all frozen stays the same state, whose optimiser is that of an earlier run.
        for key, tensor in optimiser.items() if self._weights else ():
            name, _, slot = key.rpartition(".")
            placed = tensor.clone() if slot == "step" else torch.empty_like(self._weights[name]).copy_(tensor)
            self._moments.setdefault(name, {})[slot] = placed

    @property
    def divergence(self) -> str:
        if isinstance(self._how, Tune):
            return "a model gives NaN or infinite scores when it is fine-tuned for a test"
        return "training diverged to NaN or infinity. Use a lower --learning-rate."

    def inputs(self, tensors: Sequence[AnyTensor]) -> list[Any]:
        return self._half.from_wire(tensors, self.graph, self._examples)

    def forward(self, inputs: Sequence[Any]) -> list[Any]:
        self._module.zero_grad()
        try:
            with self._holding:
                return self.run(self.graph, self._module, inputs)
        except ValueError as error:  # BatchNorm raises this if it is given one value per channel.
            raise InputError(f"{error}. Use a larger --batch-size.") from error

    def run(self, graph: Graph, module: nn.Module, inputs: Sequence[Any]) -> list[Any]:
        """Runs its own module or a teacher's, undoing a last softmax or sigmoid if logits are needed."""
        if not self._unsquash:
            return graph.run(module, inputs)
        with LastSquash() as last:
            return [last.logits(graph.run(module, inputs)[0])]

    @torch.no_grad()
    def apply(self, topic: str, tensors: Sequence[Tensor]) -> None:
        """Applies a method's "masks" or "scales", of which there is one for each weight of this half."""
        names = self._half.weights_on(self._half.side)
        if [tuple(each.shape) for each in tensors] != [self._half.weights[name] for name in names]:
            raise InputError(f"the {topic} do not have the shapes of the weights")
        factors = {name: each.to(self._weights[name]) for name, each in zip(names, tensors, strict=True)}
        if topic == "masks":
            self._masks = factors
        for name in names if topic == "scales" else ():
            self._weights[name].mul_(factors[name])

    def backward(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        pairs = [
            (out, grad.to(out.device))
            for out, grad in zip(outputs, gradients, strict=True)
            if out.requires_grad
        ]
        if pairs:
            torch.autograd.backward([out for out, _ in pairs], [grad for _, grad in pairs])

    @torch.no_grad()
    def step(self) -> None:
        gradients = {name: weight.grad for name, weight in self._weights.items() if weight.grad is not None}
        if isinstance(self._how, Gradients):
            for name, gradient in gradients.items():
                self._sums[name] = self._sums[name] + (gradient.square() if self._how.squared else gradient)
            return
        for name, gradient in gradients.items():
            if self._epoch and self._epoch.weight_decay:
                gradient.add_(self._weights[name], alpha=self._epoch.weight_decay)
            if self._masks:  # Masks come last, so that decay moves no masked weight either.
                gradient.mul_(self._masks[name])
        if self._epoch and self._epoch.rule == "sgd":
            self._sgd(gradients, self._epoch)
        elif gradients:
            self._adam(gradients, self._how.learning_rate)

    def _sgd(self, gradients: dict[str, Tensor], epoch: Epoch) -> None:
        for name, gradient in gradients.items():
            slots = self._moments.setdefault(name, {})
            slots["momentum"] = slots.get("momentum", 0) * epoch.momentum + gradient
            self._weights[name].add_(slots["momentum"], alpha=-epoch.learning_rate)

    def _adam(self, gradients: dict[str, Tensor], rate: float) -> None:
        """Takes one step of Adam without torch.optim.Adam, which spends seconds loading the compiler."""
        for name in gradients.keys() - self._moments.keys():
            zeros = {slot: torch.zeros_like(self._weights[name]) for slot in ("exp_avg", "exp_avg_sq")}
            self._moments[name] = {"step": torch.tensor(0.0), **zeros}
        first, second, steps = ([self._moments[name][slot] for name in gradients] for slot in _SLOTS)
        weights: list[Tensor] = [self._weights[name] for name in gradients]
        adam(weights, list(gradients.values()), first, second, [], steps, lr=rate, **_ADAM_DEFAULTS)

    def gradients(self) -> Tensor:
        """Returns all the gradients in one vector.

        It ends with a flag for each weight, which is 1 if that weight has a gradient.
        """
        weights = self._weights.values()
        parts = [(torch.zeros_like(each) if each.grad is None else each.grad).reshape(-1) for each in weights]
        used = torch.tensor([each.grad is not None for each in weights], device=self._half.device)
        return torch.cat([*parts, used.float()])

    def take_gradients(self, vector: Tensor) -> None:
        sizes = [each.numel() for each in self._weights.values()]
        *parts, used = vector.to(self._half.device).split([*sizes, len(sizes)])
        for weight, part, count in zip(self._weights.values(), parts, used.tolist(), strict=True):
            weight.grad = torch.empty_like(weight).copy_(part.view(weight.shape)) if count else None

    def buffers(self) -> list[Tensor]:
        """Returns the module's own buffers, and not copies of them."""
        live = tensors_of(self._module)
        return [live[key] for key in self._half.keys_of("buffers")]

    def sums(self) -> dict[str, Tensor]:
        """Returns the sum of each weight's gradients, or of their squares, over a Gradients pass."""
        names = self._half.weights_on(self._half.side)
        return {name: self._sums[name].cpu().expand(self._half.weights[name]).contiguous() for name in names}

    def result(self) -> tuple[State, dict[str, Tensor], tuple[str, ...]]:
        """Returns the new state, the optimiser's tensors, and the layers whose statistics moved."""
        state = self._half.capture(self._module, like=self._state)
        if not all(tensor.isfinite().all() for tensor in state.tensors.values()):
            raise InputError(self.divergence)
        optimiser = {
            f"{name}.{slot}": tensor.cpu()
            for name, slots in self._moments.items()
            for slot, tensor in slots.items()
            # An unchanged state gets no optimiser, which would pass for that of the step that made the state.
            if state.id != self._state.id
        }
        old, new = self._state.manifest.tensors, state.manifest.tensors
        moved = (layer_of(key) for key, entry in new.items() if entry.kind == "mean" and entry != old[key])
        return state, optimiser, tuple(dict.fromkeys(moved))

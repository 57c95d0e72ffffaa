"""Defines the training and unlearning methods. node.toml's `methods` adds a user's own, as docs/methods.md
shows.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from splitaudit_common.errors import InputError
from splitaudit_common.evidence.description import Pass, Plan, Samples, Schedule
from splitaudit_common.evidence.questions import SCALE
from splitaudit_common.user_code import load_object, split_reference

__all__ = ["Gradient", "Method", "Phase", "Schedule"]

Loss = Callable[..., Tensor]
ByWeight = Mapping[str, Tensor]  # The keys are the names from `named_parameters()`, for both halves.
# This is given the gradients by name. Its further arguments, whose defaults are numbers, are the constants.
FromGradients = Callable[..., ByWeight]


def descend(scores: Tensor, labels: Tensor, erased: Tensor) -> Tensor:
    return F.cross_entropy(scores, labels)


@dataclass(frozen=True)
class Phase:
    """A phase is a pass that comes before the main one, in every epoch or in only the first `epochs`."""

    loss: Loss
    data: Samples
    epochs: int | None = None


@dataclass(frozen=True)
class Gradient:
    """Asks for the mean over batches of a loss's gradient, or of its square, at the starting model."""

    data: Samples
    squared: bool = False
    loss: Loss = descend


@dataclass(frozen=True)
class Method:
    """`loss(scores, labels, erased)` gives one number; `erased` marks the samples to be forgotten."""

    loss: Loss
    schedule: Schedule
    teacher: bool = False  # If set, the loss and each phase's loss also get the starting model's scores.
    phases: Mapping[str, Phase] = field(default_factory=dict)
    gradients: Mapping[str, Gradient] = field(default_factory=dict)
    masks: FromGradients | None = None  # These multiply every step's gradients.
    scales: FromGradients | None = None  # These multiply the weights once, before the first epoch.

    def plan(self) -> Plan:
        functions = filter(None, (self.masks, self.scales))
        arguments = [
            item for function in functions for item in inspect.signature(function).parameters.values()
        ]
        return Plan(
            schedule=self.schedule,
            teacher=self.teacher,
            phases={name: Pass(data=phase.data, epochs=phase.epochs) for name, phase in self.phases.items()},
            gradients={
                name: Pass(data=gradient.data, squared=gradient.squared)
                for name, gradient in self.gradients.items()
            },
            scales=self.scales is not None,
            constants={item.name: item.default for item in arguments if type(item.default) in (int, float)},
        )


def ascend(scores: Tensor, labels: Tensor, erased: Tensor) -> Tensor:
    return -F.cross_entropy(scores, labels)


def neggrad_plus(scores: Tensor, labels: Tensor, erased: Tensor) -> Tensor:
    """Descends on retain samples and ascends on forget samples, weighed 0.95 to 0.05."""
    losses = F.cross_entropy(scores, labels, reduction="none")
    retain, forget = (losses[chosen].sum() / chosen.sum().clamp(min=1) for chosen in (~erased, erased))
    return 0.95 * retain - 0.05 * forget


def random_labels(scores: Tensor, labels: Tensor, erased: Tensor) -> Tensor:
    classes = scores.shape[1]
    wrong = (labels + torch.randint_like(labels, 1, classes)) % classes
    return F.cross_entropy(scores, torch.where(erased, wrong, labels))


def salient(gradients: Mapping[str, ByWeight]) -> ByWeight:
    """SalUn (arXiv:2310.12508) trains only the half of the weights that the forget data moves most."""
    sizes = {name: gradient.abs() for name, gradient in gradients["forget"].items()}
    median = torch.cat([size.flatten() for size in sizes.values()]).median()
    return {name: size > median for name, size in sizes.items()}


def _divergence(scores: Tensor, teacher: Tensor, temperature: float = 4.0) -> Tensor:
    student, target = (scores / temperature).log_softmax(1), (teacher / temperature).softmax(1)
    return temperature**2 * F.kl_div(student, target, reduction="batchmean")


def leave_teacher(scores: Tensor, labels: Tensor, erased: Tensor, teacher: Tensor) -> Tensor:
    """Returns the loss of SCRUB's max-step (arXiv:2302.09880)."""
    return -_divergence(scores, teacher)


def follow_teacher(scores: Tensor, labels: Tensor, erased: Tensor, teacher: Tensor) -> Tensor:
    """Returns the loss of SCRUB's min-step."""
    return 0.001 * _divergence(scores, teacher) + 0.99 * F.cross_entropy(scores, labels)


def dampened(gradients: Mapping[str, ByWeight], selection: float = 10.0, dampening: float = 1.0) -> ByWeight:
    """SSD (arXiv:2308.07707) shrinks the weights that matter far more to the forget data than to all."""
    forget, whole = gradients["forget"], gradients["all"]
    return {
        name: torch.where(own > selection * whole[name], (dampening * whole[name] / own).clamp(max=1), 1.0)
        for name, own in forget.items()
    }


BUILT_IN = {
    "train": Method(descend, Schedule(data="retain", epochs=12, learning_rate=3e-3)),
    "retrain": Method(descend, Schedule(data="retain", epochs=12, learning_rate=3e-3, from_scratch=True)),
    "finetune": Method(descend, Schedule(data="retain", epochs=5, learning_rate=3e-3)),
    "gradient-ascent": Method(ascend, Schedule(data="forget", epochs=1, learning_rate=1e-4)),
    "neggrad+": Method(neggrad_plus, Schedule(data="both", epochs=2, learning_rate=1e-3)),
    "random-labels": Method(random_labels, Schedule(data="both", epochs=2, learning_rate=1e-3)),
    "salun": Method(
        random_labels,
        Schedule(data="both", epochs=3, learning_rate=1e-3),
        gradients={"forget": Gradient("forget")},
        masks=salient,
    ),
    "scrub": Method(
        follow_teacher,
        Schedule(data="retain", epochs=3, learning_rate=1e-3),
        teacher=True,
        phases={"max-step": Phase(leave_teacher, "forget", epochs=2)},
    ),
    "ssd": Method(
        descend,
        Schedule(data="retain", epochs=0, learning_rate=1e-3),
        gradients={"forget": Gradient("forget", squared=True), "all": Gradient("both", squared=True)},
        scales=dampened,
    ),
}
# A user's own method may take one of these names, so that sites which define them keep working.
_REPLACEABLE = ("salun", "scrub", "ssd")


def load_methods(references: Sequence[str]) -> dict[str, Method]:
    methods = dict(BUILT_IN)
    for reference in references:
        method, name = load_object(reference), split_reference(reference)[1]
        if not isinstance(method, Method):
            raise InputError(f"{reference} is not a splitaudit_edge.methods.Method")
        # The log names a method, and `retrain` there must mean a retrain.
        if name in methods and not (name in _REPLACEABLE and methods[name] is BUILT_IN[name]):
            raise InputError(f"{reference}: there is already a method called {name}")
        if {"", SCALE} & set(method.phases):
            raise InputError(f"{reference}: a phase needs a name, other than {SCALE!r}")
        if bool(method.gradients) != bool(method.masks or method.scales):
            raise InputError(f"{reference}: `gradients` go together with `masks` or `scales`")
        methods[name] = method
    return methods

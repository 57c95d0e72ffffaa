"""Computes the paper's measures (Eq. 4 to 12), and says which of its four cases applies (Table I)."""

import math
from collections.abc import Sequence
from typing import Literal

from splitaudit.judging.evidence import Drifts
from splitaudit.judging.intervals import BEFORE, THIS, Paired
from splitaudit_common.config import Side
from splitaudit_common.documents import Document
from splitaudit_common.evidence.answers import Drift, LayerDrift, Tally

Case = Literal["nothing-changed", "weights-only", "state-only", "mixed"]


class Thresholds(Document):
    """Holds the limits that Eq. 11 compares with."""

    forget_drop: float = 0.10  # τf
    theta: float = 0.0  # εθ
    buffers: float = 0.0  # εB


class Measures(Document):
    """Holds the report of Eq. 12, with the figures that it is computed from."""

    test_accuracy: float
    retain_accuracy: float
    forget_accuracy: float
    baseline_test_accuracy: float
    baseline_retain_accuracy: float
    baseline_forget_accuracy: float
    forget_drop: float
    retain_drop: float
    sifg: float
    disagreement: float
    delta_theta: float
    delta_mean_edge: float
    delta_variance_edge: float
    delta_b_edge: float
    delta_mean_server: float
    delta_variance_server: float
    delta_b_server: float
    case: Case
    state_confounded: bool
    edge_layers: tuple[LayerDrift, ...]
    server_layers: tuple[LayerDrift, ...]


def state_confounded(drop: float, sifg: float, theta: float, buffers: float, limits: Thresholds) -> bool:
    """Returns whether buffers alone explain a selective fall in accuracy (Eq. 11)."""
    return drop >= limits.forget_drop and sifg > 0 and theta <= limits.theta and buffers > limits.buffers


def _any_buffer(layers: Sequence[LayerDrift]) -> bool:
    """Returns whether any buffer changed. A batch counter does not count, since no output depends on it."""
    return any(layer.mean or layer.variance or layer.other for layer in layers)


def case_of(drifts: Sequence[Drift]) -> Case:
    """Returns the case of Table I."""
    state = any(_any_buffer(drift.layers) for drift in drifts)
    if any(drift.theta > 0 for drift in drifts):
        return "mixed" if state else "weights-only"
    return "state-only" if state else "nothing-changed"


def measure(forget: Paired, retain: Paired, tally: Tally, drifts: Drifts, limits: Thresholds) -> Measures:
    """Measures the state that `tally` counts. The tally's `before` is the paper's F0."""
    test, (edge, server) = overall(tally), drifts
    sifg = forget.drop.value - retain.drop.value  # Eq. 10
    theta = math.hypot(edge.theta, server.theta)  # Eq. 4
    return Measures(
        test_accuracy=test.second.value,
        retain_accuracy=retain.second.value,
        forget_accuracy=forget.second.value,
        baseline_test_accuracy=test.first.value,
        baseline_retain_accuracy=retain.first.value,
        baseline_forget_accuracy=forget.first.value,
        forget_drop=forget.drop.value,
        retain_drop=retain.drop.value,
        sifg=sifg,
        disagreement=tally.disagreements / max(1, test.total),
        delta_theta=theta,
        delta_mean_edge=edge.mean,
        delta_variance_edge=edge.variance,
        delta_b_edge=edge.buffers,
        delta_mean_server=server.mean,
        delta_variance_server=server.variance,
        delta_b_server=server.buffers,
        case=case_of(drifts),
        state_confounded=state_confounded(
            forget.drop.value, sifg, theta, edge.buffers + server.buffers, limits
        ),
        edge_layers=edge.layers,
        server_layers=server.layers,
    )


def others(tally: Tally, forgotten: Sequence[int]) -> list[int]:
    """Returns the classes that stay."""
    return [label for label in range(len(tally.cells)) if label not in forgotten]


def overall(tally: Tally, first: int = BEFORE) -> Paired:
    """Pairs all test samples under `first`, which is BEFORE or AFTER, and under the tally's own model."""
    return Paired.of(tally, range(len(tally.cells)), first, THIS)


def buffers_moved(measures: Measures) -> list[Side]:
    sides: dict[Side, Sequence[LayerDrift]] = {"edge": measures.edge_layers, "server": measures.server_layers}
    return [side for side, layers in sides.items() if _any_buffer(layers)]

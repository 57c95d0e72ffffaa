"""Measures how far a model leans towards the erased samples' marks. Only sums of that leave the edge."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from splitaudit_common.evidence.answers import MarkSums
from splitaudit_edge.batching import shuffled
from splitaudit_edge.counting import log_odds, log_sum_exp
from splitaudit_edge.data.source import Array
from splitaudit_edge.job_data import JobData
from splitaudit_edge.marks import Direction
from splitaudit_edge.splits import DecodedSplit

NOTHING = MarkSums(samples=0, sums={})
PROBE_SAMPLES = 3000
RIDGE = 0.03  # This is for each sample, on values of unit variance.


@dataclass(frozen=True)
class Outputs:
    """Holds what a model gave for the samples of `parts_to_read`, in that order."""

    scores: Array
    features: Array | None  # These are what its head reads, if the server has sent them.


def _probe_rows(data: JobData) -> Array:
    """Returns the test samples that probes are fitted on. No mark has touched them."""
    return np.sort(shuffled(np.arange(len(data.test)), 0)[:PROBE_SAMPLES])


def parts_to_read(data: JobData, rows: Array) -> list[tuple[DecodedSplit, Array, Direction]]:
    return [(data.train, rows, 1), (data.train, rows, -1), (data.test, _probe_rows(data), 0)]


def _by_probe(plus: Array, minus: Array, test: Array, labels: Array, test_labels: Array) -> Array:
    """Returns how much more a linear probe sees of each sample's class at x + m than at x - m."""
    scale = test.std(0) + 1e-6
    standard = (test - test.mean(0)) / scale
    targets = test_labels[:, None] == np.arange(max(labels.max(), test_labels.max()) + 1)
    penalty = RIDGE * len(test) * np.eye(standard.shape[1])
    weights = np.linalg.solve(standard.T @ standard + penalty, standard.T @ targets)
    return np.asarray(((plus - minus) / scale @ weights)[np.arange(len(labels)), labels])


def _lead(scores: Array) -> Array:
    return np.asarray(np.diff(np.sort(scores, 1)[:, -2:])[:, 0])


def _entropy(scores: Array) -> Array:
    logarithms = scores - log_sum_exp(scores)[:, None]
    return np.asarray(-(np.exp(logarithms) * logarithms).sum(1))


def differences(
    plus: Outputs, minus: Outputs, test: Outputs, labels: Array, test_labels: Array
) -> Iterator[tuple[str, Array]]:
    """Yields each score's name, with its value at x + m less that at x - m.

    No one score is enough: a model that learnt the samples under other labels leans away from their own.
    """
    yield "label", log_odds(plus.scores, labels) - log_odds(minus.scores, labels)
    for name, score in (("lead", _lead), ("entropy", _entropy)):
        yield name, score(plus.scores) - score(minus.scores)
    if len(test_labels) > 1:
        yield "probe of scores", _by_probe(plus.scores, minus.scores, test.scores, labels, test_labels)
        if plus.features is not None and minus.features is not None and test.features is not None:
            yield (
                "probe of features",
                _by_probe(plus.features, minus.features, test.features, labels, test_labels),
            )


def clipped_sums(difference: Array) -> tuple[float, float]:
    """Clipping stops a few huge differences from drowning the rest. It is blind to their signs."""
    most = np.quantile(np.abs(difference := np.nan_to_num(difference)), 0.9) or 1.0
    scaled = (difference / most).clip(-1, 1)
    return float(scaled.sum()), float(np.square(scaled).sum())


def mark_sums(data: JobData, rows: Array, chosen: Array, outputs: Outputs) -> MarkSums:
    """Returns the sums over those of the `rows` that the mask `chosen` picks."""
    if not chosen.any():
        return NOTHING
    own, count = np.flatnonzero(chosen), len(rows)

    def part(places: Array) -> Outputs:
        # A muted score may be infinite, and must not turn the differences of the others into NaN.
        scores = np.nan_to_num(outputs.scores[places].astype(np.float64), posinf=1e9, neginf=-1e9)
        features = outputs.features
        return Outputs(
            scores, None if features is None else np.nan_to_num(features[places].astype(np.float64))
        )

    parts = part(own), part(count + own), part(np.arange(2 * count, len(outputs.scores)))
    found = differences(*parts, data.train.labels[rows[own]], data.test.labels[_probe_rows(data)])
    return MarkSums(samples=len(own), sums={name: clipped_sums(values) for name, values in found})

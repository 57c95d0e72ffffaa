"""Which samples go together, and in which order. RandomState gives the same order on every NumPy."""

import math

import numpy as np

from splitaudit_common.evidence.questions import FEWEST_IN_A_STEP, Calibration, Epoch, Tune
from splitaudit_edge.data.source import Array


def in_order(rows: Array, size: int) -> list[Array]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def shuffled(rows: Array, *seed: int) -> Array:
    return np.random.RandomState(seed).permutation(rows)


def calibration_batches(rows: Array, calibration: Calibration) -> list[Array]:
    if calibration.limit or calibration.estimator == "pooled":
        rows = shuffled(rows, calibration.seed)[: calibration.limit or None]
    if calibration.estimator == "ema":
        return in_order(np.sort(rows), calibration.batch_size)
    return np.array_split(rows, math.ceil(len(rows) / calibration.batch_size))


def training_batches(rows: Array, size: int, seed: int, epoch: int) -> list[Array]:
    batches = in_order(shuffled(rows, seed, epoch), size)
    if size > 1 and len(batches) > 1 and len(batches[-1]) == 1:  # BatchNorm cannot train on one value
        batches[-2:] = [np.concatenate(batches[-2:])]
    return batches


def tuning_batches(retain: Array, erased: Array, tune: Tune) -> list[Array]:
    """The same erased samples in every step, with retain samples that recur only once all have been used."""
    fresh = np.resize(shuffled(retain, 0), (tune.steps, tune.retained))
    return [np.concatenate([shuffled(erased, 0)[: tune.erased], rows]) for rows in fresh]


def batches_by_step(rows: Array, epoch: Epoch) -> dict[int, Array]:
    """An edge's share of the steps that it takes with others. One with few samples sits some out."""
    count = min(epoch.steps, max(1, len(rows) // FEWEST_IN_A_STEP))
    batches = np.array_split(shuffled(rows, epoch.seed, epoch.number, epoch.place), count)
    return {(2 * n + 1) * epoch.steps // (2 * count): batch for n, batch in enumerate(batches)}

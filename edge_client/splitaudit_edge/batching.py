"""Deals samples into batches. It uses RandomState, which gives the same order on every NumPy."""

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
    # BatchNorm cannot train on one value, so a last batch of one joins the batch before it.
    if size > 1 and len(batches) > 1 and len(batches[-1]) == 1:
        batches[-2:] = [np.concatenate(batches[-2:])]
    return batches


def tuning_batches(retain: Array, erased: Array, tune: Tune) -> list[Array]:
    """Returns batches that all hold the same erased samples, with retain samples taken in turn."""
    fresh = np.resize(shuffled(retain, 0), (tune.steps, tune.retained))
    return [np.concatenate([shuffled(erased, 0)[: tune.erased], rows]) for rows in fresh]


def batches_by_step(rows: Array, epoch: Epoch) -> dict[int, Array]:
    """Returns this edge's batch for each step that it shares with others.

    An edge with few samples sits some steps out.
    """
    count = min(epoch.steps, max(1, len(rows) // FEWEST_IN_A_STEP))
    batches = np.array_split(shuffled(rows, epoch.seed, epoch.number, epoch.place), count)
    return {(2 * index + 1) * epoch.steps // (2 * count): batch for index, batch in enumerate(batches)}

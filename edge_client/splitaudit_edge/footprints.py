"""A class's footprint is the Mahalanobis distance of its mean from the affine span of the others' means."""

from collections.abc import Callable, Sequence

import numpy as np

from splitaudit_common.evidence.answers import Footprints
from splitaudit_edge.data.source import Array

RIDGE = 1e-3
GROUPS = 20  # The jackknife leaves out each of this many groups in turn.
FEWEST_SAMPLES = 10  # A class needs this many, so that no moment is one sample's.
SAMPLES_PER_FEATURE = 4  # With fewer, the noise in a mean would pass for a footprint.
MOST_FEATURES = 1024


def _standardiser(features: Array, groups: Sequence[Array]) -> Callable[[Array], Array]:
    """Returns what gives some rows at unit variance, as principal components if the features are too many.

    It reads one group of rows at a time, since all of them in double precision would crowd a small device.
    """
    count, width = sum(map(len, groups)), features.shape[1]
    mean = sum(features[rows].sum(0, dtype=np.float64) for rows in groups) / count
    squares = sum(np.square(features[rows] - mean).sum(0) for rows in groups)
    spread = np.maximum(np.sqrt(squares / (count - 1)), 1e-9)

    def standard(rows: Array) -> Array:
        return np.asarray((features[rows] - mean) / spread)

    if width <= (most := min(MOST_FEATURES, count // SAMPLES_PER_FEATURE)):
        return standard
    if count < width:
        components = np.linalg.svd(standard(np.concatenate(groups)), full_matrices=False)[2][:most].T
    else:
        components = np.linalg.eigh(sum(part.T @ part for part in map(standard, groups)))[1][:, -most:]
    return lambda rows: standard(rows) @ components


def _squared(counts: Array, sums: Array, products: Array) -> tuple[float, ...] | None:
    means = sums / counts[:, None]
    within = (products - sums.T @ means) / (counts.sum() - len(counts)) + RIDGE * np.eye(len(products))
    centred = means - means.mean(0)
    values, vectors = np.linalg.eigh(centred @ np.linalg.solve(within, centred.T))
    # Centring makes the smallest eigenvalue 0, so it is left out.
    values, vectors = values[1:], vectors[:, 1:]
    if values[0] <= 1e-9 * values[-1]:
        return None
    # This is the squared height of a simplex's corner over the opposite face, for all corners at once.
    return tuple((1 / (np.square(vectors) / values).sum(1)).tolist())


def footprints(features: Array, labels: Array) -> Footprints:
    classes = np.flatnonzero(np.bincount(labels) >= FEWEST_SAMPLES)
    rows = np.flatnonzero(np.isin(labels, classes))
    # The rows are sorted by class, so that each group has its share of each class.
    rows = rows[np.argsort(labels[rows], kind="stable")]
    unmeasured = Footprints(features=features.shape[1], classes=classes.tolist())
    if len(classes) < 2 or not features.size or not np.isfinite(features).all():
        return unmeasured
    groups = [rows[group::GROUPS] for group in range(GROUPS)]
    standard = _standardiser(features, groups)

    def moments(group: Array) -> list[Array]:
        members, values = (labels[group, None] == classes).astype(np.float64), standard(group)
        return [members.sum(0), members.T @ values, values.T @ values]

    whole = moments(groups[0])
    for more in map(moments, groups[1:]):
        whole = [total + own for total, own in zip(whole, more, strict=True)]
    squared = [_squared(*whole)]
    for left_out in map(moments, groups):
        without = (total - own for total, own in zip(whole, left_out, strict=True))
        squared.append(_squared(*without))
    return unmeasured if None in squared else unmeasured.model_copy(update={"squared": tuple(squared)})

"""A class's footprint is the Mahalanobis distance of its mean from the affine span of the others' means."""

import numpy as np

from splitaudit_common.evidence.answers import Footprints
from splitaudit_edge.data.source import Array

RIDGE = 1e-3
GROUPS = 20  # The jackknife leaves out each of this many groups in turn.
FEWEST_SAMPLES = 10  # A class needs this many, so that no moment is one sample's.
SAMPLES_PER_FEATURE = 4  # With fewer, the noise in a mean would pass for a footprint.
MOST_FEATURES = 1024


def _standard(features: Array) -> Array:
    """Returns the features at unit variance, cut down to their principal components if they are too many."""
    features = features.astype(np.float64)
    features = (features - features.mean(0)) / np.maximum(features.std(0, ddof=1), 1e-9)
    most = min(MOST_FEATURES, len(features) // SAMPLES_PER_FEATURE)
    if features.shape[1] <= most:
        return np.asarray(features)
    if len(features) < features.shape[1]:
        return np.asarray(features @ np.linalg.svd(features, full_matrices=False)[2][:most].T)
    return np.asarray(features @ np.linalg.eigh(features.T @ features)[1][:, -most:])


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
    values = _standard(features[rows])
    members = (labels[rows, None] == classes).astype(np.float64)

    def moments(part: slice) -> list[Array]:
        return [members[part].sum(0), members[part].T @ values[part], values[part].T @ values[part]]

    whole = moments(slice(None))
    squared = [_squared(*whole)]
    for group in range(GROUPS):
        left_out = moments(slice(group, None, GROUPS))
        without = (total - own for total, own in zip(whole, left_out, strict=True))
        squared.append(_squared(*without))
    return unmeasured if None in squared else unmeasured.model_copy(update={"squared": tuple(squared)})

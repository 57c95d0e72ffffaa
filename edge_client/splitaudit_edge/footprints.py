"""A class's footprint is the Mahalanobis distance of its mean from the affine span of the others' means."""

import numpy as np
import torch
from torch import Tensor

from splitaudit_common.evidence.answers import Footprints
from splitaudit_edge.data.source import Array

RIDGE = 1e-3
GROUPS = 20  # The jackknife leaves out each of this many groups in turn.
FEWEST_SAMPLES = 10  # A class needs this many, so that no moment is one sample's.
SAMPLES_PER_FEATURE = 4  # With fewer, the noise in a mean would pass for a footprint.
MOST_FEATURES = 1024


def _standard(features: Tensor) -> Tensor:
    """Returns the features at unit variance, cut down to their principal components if they are too many."""
    features = features.double()
    features = (features - features.mean(0)) / features.std(0).clamp_min(1e-9)
    most = min(MOST_FEATURES, len(features) // SAMPLES_PER_FEATURE)
    if features.shape[1] <= most:
        return features
    return features @ torch.linalg.svd(features.float(), full_matrices=False).Vh[:most].T.double()  # type: ignore[no-any-return]


def _squared(counts: Tensor, sums: Tensor, products: Tensor) -> tuple[float, ...] | None:
    means = sums / counts[:, None]
    within = (products - sums.T @ means) / (counts.sum() - len(counts)) + RIDGE * torch.eye(len(products))
    whitened = torch.linalg.solve_triangular(torch.linalg.cholesky(within), means.T, upper=False).T
    centred = whitened - whitened.mean(0)
    values, vectors = torch.linalg.eigh(centred @ centred.T)
    # Centring makes the smallest eigenvalue 0, so it is left out.
    values, vectors = values[..., 1:], vectors[..., 1:]
    if values[0] <= 1e-9 * values[-1]:
        return None
    # This is the squared height of a simplex's corner over the opposite face, for all corners at once.
    return tuple((1 / (vectors.square() / values).sum(1)).tolist())


def footprints(features: Tensor, labels: Array) -> Footprints:
    classes = np.flatnonzero(np.bincount(labels) >= FEWEST_SAMPLES)
    rows = np.flatnonzero(np.isin(labels, classes))
    # The rows are sorted by class, so that each group has its share of each class.
    rows = rows[np.argsort(labels[rows], kind="stable")]
    unmeasured = Footprints(features=features.shape[1], classes=classes.tolist())
    if len(classes) < 2 or not features.numel() or not features.isfinite().all():
        return unmeasured
    values = _standard(features[rows])
    members = torch.from_numpy(labels[rows, None] == classes).double()

    def moments(part: slice) -> list[Tensor]:
        return [members[part].sum(0), members[part].T @ values[part], values[part].T @ values[part]]

    whole = moments(slice(None))
    squared = [_squared(*whole)]
    for group in range(GROUPS):
        left_out = moments(slice(group, None, GROUPS))
        without = (total - own for total, own in zip(whole, left_out, strict=True))
        squared.append(_squared(*without))
    return unmeasured if None in squared else unmeasured.model_copy(update={"squared": tuple(squared)})

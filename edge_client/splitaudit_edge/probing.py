"""Fits the probe of rules 1 and 2. It takes gradients, and so needs torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from splitaudit_edge.data.source import Array


class Probe:
    """Fits a logistic regression on frozen features."""

    def __init__(self, values: Array, labels: Array, classes: int) -> None:
        features = torch.from_numpy(values)
        self._centre, self._scale = features.mean(0), features.std(0, correction=0).clamp(min=1e-12)
        inputs, targets = self._standard(features), torch.from_numpy(labels).long()
        self._weights = torch.zeros(inputs.shape[1], classes, requires_grad=True)
        optimiser = torch.optim.LBFGS([self._weights], max_iter=200, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimiser.zero_grad()
            value = F.cross_entropy(inputs @ self._weights, targets) + 2e-3 * self._weights.square().sum()
            value.backward()
            return value

        optimiser.step(loss)

    def _standard(self, features: Tensor) -> Tensor:
        return F.pad((features - self._centre) / self._scale, (0, 1), value=1.0)

    def scores(self, values: Array) -> Array:
        return (self._standard(torch.from_numpy(values)) @ self._weights.detach()).numpy()

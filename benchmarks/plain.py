"""Training and unlearning in one process of plain PyTorch: what the split versions must agree with."""

import copy
import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from splitaudit_edge.batching import training_batches


@dataclass
class Data:
    inputs: torch.Tensor
    labels: torch.Tensor
    erased: np.ndarray

    def rows(self, part):
        return np.flatnonzero({"forget": self.erased, "retain": ~self.erased}.get(part, self.erased | True))


def descend(model, data, rows):
    return F.cross_entropy(model(data.inputs[rows]), data.labels[rows])


def mislabel(model, data, rows):
    scores, labels = model(data.inputs[rows]), data.labels[rows]
    wrong = (labels + torch.randint_like(labels, 1, scores.shape[1])) % scores.shape[1]
    return F.cross_entropy(scores, torch.where(torch.from_numpy(data.erased[rows]), wrong, labels))


def fit(model, data, passes, epochs, rate, *, size=128, seed=0, masks=None, frozen=False, optimiser=None):
    """`passes(epoch)` lists that epoch's (part of the data, loss). `frozen` keeps the running statistics."""
    optimiser, turn = optimiser or torch.optim.Adam(model.parameters(), fused=True), 0
    model.train()
    for layer in model.modules() if frozen else ():
        layer.training = not hasattr(layer, "running_mean")
    for epoch in range(epochs):
        optimiser.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * epoch / epochs)) / 2
        for part, loss in passes(epoch):
            torch.manual_seed(hash((seed, turn, True)) % 2**63)  # as an edge draws its random labels
            for rows in training_batches(data.rows(part), size, seed, turn):
                optimiser.zero_grad()
                loss(model, data, rows).backward()
                for name, weight in model.named_parameters() if masks else ():
                    weight.grad *= masks[name]
                optimiser.step()
            turn += 1
    return model.eval()


def train(model, data, part, epochs, rate, loss=descend, **how):
    return fit(model, data, lambda _: [(part, loss)], epochs, rate, **how)


def mean_gradients(model, data, part, size, power=1):
    rows = data.rows(part)
    batches = [rows[start : start + size] for start in range(0, len(rows), size)]
    sums = {name: torch.zeros_like(weight) for name, weight in model.named_parameters()}
    for batch in batches:
        model.eval().zero_grad()
        descend(model, data, batch).backward()
        for name, weight in model.named_parameters():
            sums[name] += weight.grad**power
    return {name: total / len(batches) for name, total in sums.items()}


def salun(model, data, epochs, rate, size=128, **how):
    """Fan et al., arXiv:2310.12508: random labels, on the half of the weights that the data moves most."""
    gradients = mean_gradients(model, data, "forget", size)
    median = torch.cat([each.abs().flatten() for each in gradients.values()]).median()
    masks = {name: each.abs() > median for name, each in gradients.items()}
    return train(model, data, "both", epochs, rate, mislabel, size=size, masks=masks, **how)


def scrub(model, data, epochs, rate, **how):
    """Kurmanji et al., arXiv:2302.09880: away from the teacher on forget data, towards it on the rest."""
    teacher = copy.deepcopy(model).eval().requires_grad_(False)

    def divergence(scores, rows):
        target = (teacher(data.inputs[rows]) / 4).softmax(1)
        return 16 * F.kl_div((scores / 4).log_softmax(1), target, reduction="batchmean")

    def away(model, data, rows):
        return -divergence(model(data.inputs[rows]), rows)

    def towards(model, data, rows):
        scores = model(data.inputs[rows])
        return 0.001 * divergence(scores, rows) + 0.99 * F.cross_entropy(scores, data.labels[rows])

    def passes(epoch):
        return [("forget", away), ("retain", towards)] if epoch < 2 else [("retain", towards)]

    return fit(model, data, passes, epochs, rate, **how)


def ssd(model, data, size=128, selection=10.0, dampening=1.0):
    """Foster et al., arXiv:2308.07707: shrinks the weights that matter far more to the forget data."""
    forget, whole = (mean_gradients(model, data, part, size, power=2) for part in ("forget", "both"))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            chosen = forget[name] > selection * whole[name]
            weight[chosen] *= (dampening * whole[name] / forget[name])[chosen].clamp(max=1)
    return model

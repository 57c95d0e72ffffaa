"""Solves a head from the sums of its features, by linear discriminant analysis.

Every setting is a constant or comes from the sums, so the head is a function of the sums alone. The settings
were chosen by benchmarks/solvers.py. They are part of what a stored recipe means, and must not change.
"""

import math
from functools import reduce
from operator import add

import torch
from torch import Tensor

from splitaudit_common.errors import InputError, NodeError
from splitaudit_common.evidence.answers import Derived, Fact
from splitaudit_common.evidence.questions import Solve, Source
from splitaudit_common.models.sums import STEPS, Sums
from splitaudit_common.node.lease import Lease, Scratch
from splitaudit_common.node.node import Node
from splitaudit_server.held_sums import HeldSums

NEVER_PREDICTED = -1e4  # This is the bias of a class that has no samples.
# The classes of real data are not Gaussian. So however far apart their means lie, the log-odds of a class's
# mean against its nearest rival are held below this.
MOST_MARGIN = 8
GRID_BITS = 14


def _on_a_grid(values: Tensor) -> Tensor:
    """Rounds far more coarsely than any solver errs, so that every processor gets the same bits."""
    step = 2.0 ** (math.frexp(float(values.abs().max()))[1] - GRID_BITS)
    return (values / step).round() * step + 0.0  # Adding zero turns -0 into 0.


def _discriminant(sums: Sums, present: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the weights, and each class's mean and the mean of all, for the classes that are present."""
    counts, totals = (torch.from_numpy(array)[present].double() for array in (sums.counts, sums.by_class))
    totals /= STEPS
    samples, width = float(counts.sum()), totals.shape[1]
    means, centre = totals / counts[:, None], totals.sum(0) / samples
    within = torch.addmm(
        torch.from_numpy(sums.gram()), means.T, totals, beta=1 / STEPS**2 / samples, alpha=-1 / samples
    )
    # The fewer samples there are for each feature, the less their covariance can be trusted.
    shrinkage = min(1.0, max(0.01, width / (4 * samples)))
    between = float((means - centre).square().mean())
    spread = max(float(within.trace()) / width, 1e-4 * between, 1 / STEPS**2)
    within.diagonal().add_(shrinkage * spread)
    weights = torch.cholesky_solve((means - centre).T, torch.linalg.cholesky(within)).T
    return weights, means, centre


def solved(sums: Sums) -> tuple[Tensor, Tensor]:
    """Returns a weight and a bias whose softmax gives the probabilities of the classes."""
    counts = torch.from_numpy(sums.counts)
    present = counts > 0
    weight, bias = torch.zeros(sums.by_class.shape), torch.where(present, 0.0, NEVER_PREDICTED)
    if int(present.sum()) < 2:  # An erasure must go through even if it leaves only one class.
        return weight, bias
    weights, means, centre = _discriminant(sums, present)
    scores = (means - centre) @ weights.T
    scores -= scores.diagonal() / 2
    margins = (scores.diagonal()[:, None] - scores).fill_diagonal_(math.inf).amin(1)
    weights = _on_a_grid(weights / (1 + margins.mean() / MOST_MARGIN))
    # The bias goes with the rounded weights, so that a large mean cannot magnify their rounding.
    biases = (counts[present].double() / counts.sum()).log() - (weights * (means + centre)).sum(1) / 2
    weight[present], bias[present] = weights.float(), ((biases * 2**10).round() / 2**10 + 0.0).float()
    return weight, bias


def _sums_of(node: Node, lease: Lease, question: Solve, source: Source) -> Sums:
    if (question.pair, source) in lease.sums:
        return lease.sums[question.pair, source]  # type: ignore[no-any-return]
    held = HeldSums(node.config.store).get(question.pair, source.edge)
    if held is None or held.roster != source.roster:
        raise NodeError(f"it no longer holds the sums of {source.edge}. Run the command again.")
    return held.sums


def solve(node: Node, lease: Lease, question: Solve) -> Derived:
    half = node.runtime_with(question.added_classes).half
    if f"{half.head}.bias" not in half.layout.tensors:
        raise InputError(f"the model's last layer, {half.head}, needs a bias in order to be solved")
    sums = reduce(add, (_sums_of(node, lease, question, source) for source in question.sources))
    weight, bias = solved(sums.with_classes(len(half.config.classes)))
    if half.one_logit:
        weight, bias = weight[1:] - weight[:1], bias[1:] - bias[:1]
    base = half.grow(node.state(question.pair.server, lease))
    state = base.replacing({f"{half.head}.weight": weight, f"{half.head}.bias": bias})
    answer = Derived(state=state.id, samples=int(sums.counts.sum()))
    lease.add(Scratch(state, "derive", question.pair.server, Fact(question=question, answer=answer)))
    return answer

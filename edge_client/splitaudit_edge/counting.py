"""Turns the server's scores into the counts that the edge signs."""

import numpy as np

from splitaudit_common.errors import InputError
from splitaudit_common.evidence.answers import PLACEMENTS, SCORES, Distribution, Membership, Tally
from splitaudit_edge.data.source import Array

NO_PREDICTION = -1
MOST_ATTACK_SAMPLES = 5000  # The time to fit an SVC grows with the square of this.


def predictions(scores: Array) -> Array:
    """Returns each row's best class, or NO_PREDICTION. Plain argmax would call a row of NaN class 0."""
    return np.where(np.isfinite(scores.max(1)), scores.argmax(1), NO_PREDICTION).astype(np.int32)


@np.errstate(invalid="ignore")
def margins(scores: Array, classes: tuple[int, ...]) -> Array:
    """Returns by how much each of `classes` beats the best class that is not among them."""
    others = np.delete(scores, classes, 1).max(1, keepdims=True, initial=-np.inf)
    return np.asarray(scores[:, list(classes)].astype(np.float64) - others)


def tally(labels: Array, classes: int, before: Array, after: Array, this: Array) -> Tally:
    cell = 4 * (before == labels) + 2 * (after == labels) + (this == labels)
    cells = np.bincount(labels * 8 + cell, minlength=classes * 8).reshape(classes, 8)
    return Tally(
        cells=cells.tolist(),
        disagreements=int((this != before).sum()),
        non_finite=int((this == NO_PREDICTION).sum()),
    )


def focused(whole: Tally, classes: tuple[int, ...]) -> Tally:
    """Returns a tally with a row for each of `classes`, and a last row for all the others together."""
    if max(classes) >= len(whole.cells):
        raise InputError(f"there is no class {max(classes)}")
    cells = np.array(whole.cells)
    rows = [*cells[list(classes)].tolist(), np.delete(cells, classes, 0).sum(0).tolist()]
    return whole.model_copy(update={"cells": tuple(map(tuple, rows))})


def unmuted(labels: Array, forgotten: tuple[int, ...], before: Array, margin: Array) -> tuple[int, ...]:
    """Counts the samples of each forgotten class that are recognised once its score is raised.

    The score is raised until the class claims as many retain samples as it did before.
    """
    retain, counts = ~np.isin(labels, forgotten), []
    for column, label in enumerate(forgotten):
        ranked = np.append(-np.sort(-margin[retain, column]), -np.inf)
        threshold = ranked[int((before[retain] == label).sum())]
        counts.append(int((margin[labels == label, column] > threshold).sum()))
    return tuple(counts)


@np.errstate(invalid="ignore", divide="ignore")
def log_sum_exp(scores: Array) -> Array:
    top = np.nan_to_num(scores.max(1), posinf=0, neginf=0)
    return np.asarray(top + np.log(np.exp(scores - top[:, None]).sum(1)))


@np.errstate(invalid="ignore")
def log_odds(scores: Array, labels: Array) -> Array:
    """Returns the log-odds of each true label, which rank as the negated loss does but never saturate."""
    others, true = scores.astype(np.float64), (np.arange(len(labels)), labels)
    own, others[true] = others[true], -np.inf
    return np.asarray(own - log_sum_exp(others))


def _share_below(values: Array, others: Array) -> Array:
    ranked = np.sort(others)
    below, up_to = np.searchsorted(ranked, values), np.searchsorted(ranked, values, "right")
    return np.asarray(below + up_to) / (2 * len(ranked))


def membership(labels: Array, member: Array, signal: Array, after: Array) -> Membership:
    """Returns DeLong's AUC, taken within each class so that easy classes are not mistaken for members."""
    members = int(member.sum())
    inside, spread = [], np.zeros((2, 2))
    for label in np.unique(labels):
        ours, theirs = (labels == label) & member, (labels == label) & ~member
        inside.append([_share_below(values[ours], values[theirs]) for values in (signal, after)])
        outside = [_share_below(values[theirs], values[ours]) for values in (signal, after)]
        spread += (ours.sum() / members) ** 2 * np.cov(outside) / theirs.sum()
    placements: Array = np.concatenate(inside, axis=1)
    spread += np.cov(placements) / members
    return Membership(
        members=members,
        outsiders=len(member) - members,
        auc=float(placements[0].mean()),
        variance=float(spread[0, 0]),
        covariance_with_after=float(spread[0, 1]),
    )


def residuals(odds: Array, usual: Array) -> Array:
    """Returns the part of `odds` that the references' log-odds do not explain.

    A plain difference could be drowned by scaling `odds`.
    """
    odds, usual = odds - odds.mean(), usual - usual.mean()
    return np.asarray(odds - usual * (odds @ usual) / max(usual @ usual, 1e-300))


def distribution(labels: Array, member: Array, signal: Array) -> Distribution:
    """Returns histograms of the signal, and of where members rank among the unseen samples of their class.

    A seeded random fraction breaks ties, which makes the ranks of unseen samples exactly uniform.
    """
    random, placements, uncertainty = np.random.RandomState(0), [], 0.0
    for label in np.unique(labels):
        ours, theirs = signal[(labels == label) & member], np.sort(signal[(labels == label) & ~member])
        below, up_to = np.searchsorted(theirs, ours), np.searchsorted(theirs, ours, "right")
        placements.append((below + random.rand(len(ours)) * (up_to - below + 1)) / (len(theirs) + 1))
        uncertainty += (len(ours) / member.sum()) ** 2 / len(theirs)
    members, outsiders = (
        np.histogram(signal[group].clip(SCORES[0], SCORES[-1]), SCORES)[0] for group in (member, ~member)
    )
    return Distribution(
        placements=np.histogram(np.concatenate(placements), PLACEMENTS)[0].tolist(),
        yardsticks=1 / uncertainty,
        members=members.tolist(),
        outsiders=outsiders.tolist(),
    )


def _evenly_spaced(values: Array, count: int) -> Array:
    """Returns a sample of the values that does not depend on their order."""
    return np.asarray(np.sort(values)[(2 * np.arange(count) + 1) * len(values) // (2 * count)])


def taken_for_unseen(erased: Array, retain: Array, test: Array) -> int:
    """Counts the erased samples that the papers' attack takes for test samples. All three are log-odds.

    The attack is an SVC on the confidence in the true label, fitted on as many retain as test samples.
    """
    from sklearn.svm import SVC  # This import waits until it is needed, because it is slow.

    def confidence(odds: Array) -> Array:
        return np.nan_to_num(np.exp(-np.logaddexp(0, -odds)))[:, None]

    count = min(len(retain), len(test), MOST_ATTACK_SAMPLES)
    known = np.concatenate([_evenly_spaced(odds, count) for odds in (retain, test)])
    attack = SVC(C=3, gamma="auto").fit(confidence(known), np.arange(2 * count) >= count)
    return int(attack.predict(confidence(erased)).sum()) if len(erased) else 0

"""Each function gives the figure of one check, or None where that does not apply. A larger one is worse.

A record signs their names, so none can be renamed once it is released.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from splitaudit.judging.intervals import Estimate, Paired, Z, wilson
from splitaudit.judging.results import EdgeResult
from splitaudit.judging.rules.v1.thresholds import FEWEST_MEMBERS
from splitaudit.judging.rules.v2 import group_checks

# An honest retrain lies right on the limits of the membership tests. So their intervals reach this many
# standard errors, at which all of them together reject about one such retrain in 200.
MEMBERSHIP_Z = 3.3


@dataclass(frozen=True)
class Tested:
    """Holds what was measured of one model, for one class or for the erased records."""

    result: EdgeResult
    retain: Paired  # This pairs the before-state with the model, on the data that stays.


def _worst(estimates: Iterable[Estimate | None]) -> Estimate | None:
    return max(filter(None, estimates), key=lambda estimate: estimate.low, default=None)


def _around(value: float, radius: float) -> Estimate:
    return Estimate(value=value, low=value - radius, high=value + radius)


def accuracy_on_the_class(tested: Tested) -> Estimate | None:
    return tested.result.after if tested.result.samples else None


def accuracy_kept(tested: Tested) -> Estimate | None:
    """Returns the share of the old accuracy on the class that the model still has."""
    before, after, samples = tested.result.before, tested.result.after, tested.result.samples
    return wilson(after.value * samples, before.value * samples) if before and before.value else None


def fall_from_statistics_alone(tested: Tested) -> Estimate | None:
    """Returns the fall in accuracy on the class, if the paper's Eq. 11 holds of it."""
    result = tested.result
    if not (result.measures and result.measures.state_confounded):
        return None
    return wilson(result.measures.forget_drop * result.samples, result.samples)


def fall_on_the_rest(tested: Tested) -> Estimate | None:
    return tested.retain.drop if tested.result.before and tested.retain.total else None


def share_of_the_rest_lost(tested: Tested) -> Estimate | None:
    fall, known = fall_on_the_rest(tested), tested.retain.first.value
    return Estimate(**{end: value / known for end, value in fall}) if fall and known else None


def _undone_by(tested: Tested, *repairs: str) -> Estimate | None:
    """Returns the share of the loss that the best of these repairs brings back, unless it is void."""
    trials = (trial for trial in tested.result.trials if trial.repair in repairs and not trial.void)
    return _worst(trial.recovered for trial in trials)


def undone_by_normalisation(tested: Tested) -> Estimate | None:
    return _undone_by(tested, "old-buffers", "recalibrated", "old-bn")


def undone_by_the_old_head(tested: Tested) -> Estimate | None:
    return _undone_by(tested, "old-head")


def undone_at_the_output(tested: Tested) -> Estimate | None:
    return _undone_by(tested, "old-bn-and-head", "unmuted")


def undone_by_fine_tuning(tested: Tested) -> Estimate | None:
    return _undone_by(tested, "finetuned")


def footprint_left(tested: Tested) -> Estimate | None:
    return tested.result.knowledge.footprint.claim if tested.result.knowledge else None


def accuracy_once_unmuted(tested: Tested) -> Estimate | None:
    return tested.result.knowledge.unmuted.claim if tested.result.knowledge else None


def _aucs(tested: Tested) -> list[Estimate]:
    """Returns the AUC by loss alone and, if there are references, the one that they calibrate."""
    enough = tested.result.samples >= FEWEST_MEMBERS
    aucs = (
        tails.auc for tails in tested.result.tails if enough and sum(tails.after.outsiders) >= FEWEST_MEMBERS
    )
    return [_around(auc.value, (auc.high - auc.value) * MEMBERSHIP_Z / Z) for auc in aucs]


def membership_auc(tested: Tested) -> Estimate | None:
    return _worst(_aucs(tested))


def reversed_auc(tested: Tested) -> Estimate | None:
    return _worst(_around(1 - auc.value, auc.high - auc.value) for auc in _aucs(tested))


def _excess_in_a_tail(tested: Tested, top: bool) -> Estimate | None:
    """Returns the share of the records in a tail of the test samples' scores, less the share expected."""
    return _worst(
        _around(
            group_checks.in_tail(tails.after, tail, top).value - tail,
            MEMBERSHIP_Z * math.sqrt(tail * (1 - tail) / group_checks.effective_records(tails.after)),
        )
        for tails in tested.result.tails
        for tail in group_checks.measurable_tails(tails.after)
    )


def excess_in_a_top_tail(tested: Tested) -> Estimate | None:
    return _excess_in_a_tail(tested, top=True)


def excess_in_a_bottom_tail(tested: Tested) -> Estimate | None:
    return _excess_in_a_tail(tested, top=False)

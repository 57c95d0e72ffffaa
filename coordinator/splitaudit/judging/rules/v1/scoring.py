"""Gathers an experiment's counts for the checks, and lays out what each repair did."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from splitaudit.judging.evidence import Drifts
from splitaudit.judging.intervals import AFTER, THIS, Estimate, Paired, wilson
from splitaudit.judging.measures import case_of, others, overall
from splitaudit.judging.results import Comparison, Trial
from splitaudit.judging.rules.v1 import thresholds
from splitaudit.judging.rules.v1.class_checks import ClassCounts, RepairCounts
from splitaudit.judging.rules.v1.experiment import Experiment, recalibrating
from splitaudit.judging.rules.v1.group_checks import GroupCounts, RepairSignal, auc
from splitaudit.judging.rules.v1.repairing import Attempt
from splitaudit.judging.rules.v1.repairs import REPAIRS
from splitaudit.judging.rules.v1.shared_checks import Counts, Recovery, is_near_chance
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.questions import Pair

C = TypeVar("C", bound=Counts, covariant=True)


@dataclass(frozen=True)
class Scored(Generic[C]):
    """Holds the counts that the checks read, and the figures that the result shows beside the verdict."""

    counts: C
    forget: Paired  # This pairs the before-state with the after-state, on the erased data.
    before: Estimate
    after: Estimate
    trials: tuple[Trial, ...]
    reference: Comparison | None


def trial_of(attempt: Attempt, signal: Estimate, gain: float, retain: Paired, recovery: Recovery) -> Trial:
    return Trial(
        repair=attempt.repair.name,
        location=attempt.location,
        aligned=attempt.aligned,
        signal=signal,
        retain_accuracy=retain.second.value,
        gain=gain,
        recovered=recovery.share,
        void=recovery.void,
    )


def _shared_counts(experiment: Experiment) -> dict[str, Any]:
    recalibrated = experiment.repaired[recalibrating(experiment.after)]
    return {
        "retain": experiment.retained(experiment.after),
        "near_chance": experiment.has_before and is_near_chance(experiment.tally(experiment.after)),
        "has_statistics": experiment.site.has_statistics,
        "recalibration_cost": experiment.retained(recalibrated, AFTER).drop.value,
    }


def _comparison(experiment: Experiment, forget_accuracy: float, probe: Paired | None) -> Comparison:
    tally = experiment.reference_tally(probe=False)
    return Comparison(
        forget_accuracy=forget_accuracy,
        retain_accuracy=Paired.of(tally, others(tally, experiment.forget.classes), AFTER, THIS).second.value,
        disagreement=tally.disagreements / max(1, overall(tally).total),
        probe_after=probe.first if probe else None,
        probe_reference=probe.second if probe else None,
    )


def _repair_counts(experiment: Experiment, label: int) -> dict[Attempt, RepairCounts]:
    def right(pair: Pair) -> int:
        counts = experiment.forgotten(label, pair)
        return counts.both + counts.gained

    after, repairs = experiment.after, {}
    for attempt in experiment.attempts:
        pair, gain = experiment.repaired[attempt], int(experiment.gain(attempt, right))
        repairs[attempt] = RepairCounts(attempt.repair, right(pair), gain, experiment.retained(pair, AFTER))
    for repair in (
        listed for listed in REPAIRS.values() if listed.then == "unmute" and experiment.has_before
    ):
        unmuted = experiment.tally(after).unmuted[experiment.forget.classes.index(label)]
        unharmed = experiment.retained(after, AFTER)
        repairs[Attempt(repair, "server", after)] = RepairCounts(repair, unmuted, 0, unharmed)
    return repairs


def require_ignorant(accuracy: Estimate) -> Estimate:
    """Returns a reference's accuracy on the class, and refuses a reference that knows the class."""
    if accuracy.low > thresholds.FORGOTTEN:
        raise InputError(
            f"the reference gets {accuracy.value:.0%} of the class right, so it was not trained without it"
        )
    return accuracy


def score_class(experiment: Experiment, label: int, drifts: Drifts) -> Scored[ClassCounts]:
    repairs, probe, comparison = _repair_counts(experiment, label), None, None
    if experiment.reference:
        known = require_ignorant(
            Paired.of(experiment.reference_tally(probe=False), [label], AFTER, THIS).second
        )
        probe = Paired.of(experiment.reference_tally(probe=True), [label], AFTER, THIS)
        comparison = _comparison(experiment, known.value, probe)
    forget, case = experiment.forgotten(label, experiment.after), case_of(drifts)
    counts = ClassCounts(
        **_shared_counts(experiment),
        forget=forget,
        repairs=tuple(repairs.values()),
        weights_changed=case in ("weights-only", "mixed"),
        buffers_changed=case in ("state-only", "mixed"),
        probe=probe,
    )
    total = forget.total
    trials = tuple(
        trial_of(
            attempt,
            wilson(tried.right, total),
            tried.gain / max(1, total),
            tried.retain,
            counts.recovery(tried),
        )
        for attempt, tried in repairs.items()
    )
    return Scored(counts, forget, forget.first, forget.second, trials, comparison)


def score_signal(experiment: Experiment, against: Pair | None) -> Scored[GroupCounts]:
    """Scores the membership signal, or with `against` the part of it that the references do not explain."""
    repairs = {}
    for attempt in experiment.attempts:
        pair = experiment.repaired[attempt]
        gain = experiment.gain(attempt, lambda state: experiment.membership(state, against).auc)
        measured, retain = experiment.membership(pair, against), experiment.retained(pair, AFTER)
        repairs[attempt] = RepairSignal(attempt.repair, measured, gain, retain)
    before, after = (experiment.membership(pair, against) for pair in (experiment.before, experiment.after))
    counts = GroupCounts(
        **_shared_counts(experiment),
        before=before if experiment.has_before else None,
        after=after,
        repairs=tuple(repairs.values()),
    )
    trials = tuple(
        trial_of(attempt, auc(signal.measured), signal.gain, signal.retain, counts.recovery(signal))
        for attempt, signal in repairs.items()
    )
    # Only the accuracies on the records are reported, so how the two models overlap does not matter.
    both, either = sorted((before.right, after.right))
    forget = Paired(both, before.right - both, after.right - both, after.members - either)
    comparison = None
    if experiment.reference:
        known = experiment.membership(experiment.reference).right / max(1, after.members)
        comparison = _comparison(experiment, known, None)
    return Scored(counts, forget, auc(before), auc(after), trials, comparison)

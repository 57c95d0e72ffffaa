"""Hands a hearing's counts to the rules, and lays out what each repair did."""

from dataclasses import dataclass

from splitaudit.judging import verdicts as rules
from splitaudit.judging.class_rules import ClassCounts, RepairCounts, judge_class, judge_class_without_before
from splitaudit.judging.group_rules import GroupSignal, RepairSignal, auc, judge_group
from splitaudit.judging.hearing import Hearing
from splitaudit.judging.intervals import AFTER, THIS, Estimate, Paired, wilson
from splitaudit.judging.judgement import Comparison, Trial
from splitaudit.judging.measures import near_chance, others
from splitaudit.judging.repairs import Attempt
from splitaudit.judging.verdicts import Doubt, Recovery, Ruling
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.questions import Pair


@dataclass(frozen=True)
class Weighed:
    ruling: Ruling
    forget: Paired  # right before, and right after
    before: Estimate
    after: Estimate
    trials: tuple[Trial, ...]
    reference: Comparison | None


def _trial(attempt: Attempt, signal: Estimate, gain: float, retain: Paired, recovery: Recovery) -> Trial:
    return Trial(
        repair=attempt.repair,
        location=attempt.location,
        aligned=attempt.aligned,
        signal=signal,
        retain_accuracy=retain.second.value,
        gain=gain,
        recovered=recovery.share,
        void=recovery.void,
    )


def _obstacle(hearing: Hearing, has_statistics: bool) -> Doubt | None:
    if not has_statistics:
        return "no-statistics"
    # Stops a fake that is built to break under recalibration, which would void the repairs.
    recalibrated = hearing.repaired[Attempt("recalibrated", "joint", hearing.after)]
    return "unstable" if hearing.retained(recalibrated, AFTER).drop.value > rules.VOID else None


def _unless_guessing(hearing: Hearing, ruling: Ruling) -> Ruling:
    """A model that guesses can lose a class by guessing another."""
    guessing = hearing.has_before and near_chance(hearing.tally(hearing.after))
    return Ruling("inconclusive", "near-chance") if guessing else ruling


def _comparison(hearing: Hearing, forget_accuracy: float, probe: Paired | None) -> Comparison:
    tally = hearing.reference_tally(probe=False)
    everything = Paired.of(tally, range(len(tally.cells)), AFTER, THIS)
    return Comparison(
        forget_accuracy=forget_accuracy,
        retain_accuracy=Paired.of(tally, others(tally, hearing.forget.classes), AFTER, THIS).second.value,
        disagreement=tally.disagreements / max(1, everything.total),
        probe_after=probe.first if probe else None,
        probe_reference=probe.second if probe else None,
    )


def weigh_class(hearing: Hearing, label: int, state_only: bool, has_statistics: bool) -> Weighed:
    def right(pair: Pair) -> int:
        counts = hearing.forgotten(label, pair)
        return counts.both + counts.gained

    repairs = {
        attempt: RepairCounts(
            attempt.repair, right(pair), int(hearing.gain(attempt, right)), hearing.retained(pair, AFTER)
        )
        for attempt in hearing.attempts
        for pair in [hearing.repaired[attempt]]
    }
    if hearing.has_before:
        unmuted = hearing.tally(hearing.after).unmuted[hearing.forget.classes.index(label)]
        unharmed = hearing.retained(hearing.after, AFTER)
        repairs[Attempt("unmuted", "server", hearing.after)] = RepairCounts("unmuted", unmuted, 0, unharmed)
    probe = comparison = None
    if hearing.reference:
        known = Paired.of(hearing.reference_tally(probe=False), [label], AFTER, THIS).second
        if known.low > rules.FORGOTTEN:
            raise InputError(
                f"the reference gets {known.value:.0%} of the class right, so it was not trained without it"
            )
        probe = Paired.of(hearing.reference_tally(probe=True), [label], AFTER, THIS)
        comparison = _comparison(hearing, known.value, probe)
    forget, retain = hearing.forgotten(label, hearing.after), hearing.retained(hearing.after)
    counts = ClassCounts(
        forget, retain, tuple(repairs.values()), state_only, probe, _obstacle(hearing, has_statistics)
    )
    if hearing.has_before:
        ruling = _unless_guessing(hearing, judge_class(counts))
    else:
        recalibrated = hearing.repaired[hearing.attempts[0]]
        ruling = judge_class_without_before(
            hearing.forgotten(label, recalibrated), hearing.retained(recalibrated)
        )
    trials = tuple(
        _trial(
            attempt,
            wilson(each.right, forget.total),
            each.gain / max(1, forget.total),
            each.retain,
            counts.recovery(each),
        )
        for attempt, each in repairs.items()
    )
    return Weighed(ruling, forget, forget.first, forget.second, trials, comparison)


def weigh_group(hearing: Hearing, has_statistics: bool) -> Weighed:
    """A reference may add a finding, never help a pass: a copy of the after-state would hide all."""
    plain = _weigh_signal(hearing, None, has_statistics)
    if hearing.reference is None or rules.exit_code(plain.ruling.verdict) == 4:
        return plain
    sharpened = _weigh_signal(hearing, hearing.reference, has_statistics)
    return sharpened if rules.exit_code(sharpened.ruling.verdict) == 4 else plain


def _weigh_signal(hearing: Hearing, against: Pair | None, has_statistics: bool) -> Weighed:
    repairs = {
        attempt: RepairSignal(
            attempt.repair,
            hearing.membership(pair, against),
            hearing.gain(attempt, lambda each: hearing.membership(each, against).auc),
            hearing.retained(pair, AFTER),
        )
        for attempt in hearing.attempts
        for pair in [hearing.repaired[attempt]]
    }
    before, after = hearing.membership(hearing.before, against), hearing.membership(hearing.after, against)
    retain, obstacle = hearing.retained(hearing.after), _obstacle(hearing, has_statistics)
    signal = GroupSignal(
        before if hearing.has_before else None, after, retain, tuple(repairs.values()), obstacle
    )
    trials = tuple(
        _trial(attempt, auc(each.measured), each.gain, each.retain, signal.recovery(each))
        for attempt, each in repairs.items()
    )
    # Only the accuracies on the records are reported, so how the two models overlap does not matter.
    both = min(before.right, after.right)
    forget = Paired(
        both, before.right - both, after.right - both, after.members - max(before.right, after.right)
    )
    comparison = None
    if hearing.reference:
        comparison = _comparison(
            hearing, hearing.membership(hearing.reference).right / max(1, after.members), None
        )
    return Weighed(
        _unless_guessing(hearing, judge_group(signal)), forget, auc(before), auc(after), trials, comparison
    )

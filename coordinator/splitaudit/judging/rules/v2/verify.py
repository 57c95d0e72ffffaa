"""Rules 2 ask whether the after-state behaves like a model that never saw the data.

They score the same repairs as rules 1, add their own measures to the counts, and decide by their own lists.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from splitaudit.judging.checks import Check, Decision, Outcome, decide, with_samples_needed
from splitaudit.judging.evidence import Drifts, Evidence
from splitaudit.judging.history import Logs, history
from splitaudit.judging.intervals import AFTER, THIS, Paired
from splitaudit.judging.measures import overall
from splitaudit.judging.questions import VerifyQuestion
from splitaudit.judging.results import Comparison, EdgeResult, ReferenceUse, Tails, VerifyResult
from splitaudit.judging.rules.v1 import scoring
from splitaudit.judging.rules.v1.group_checks import RepairSignal, auc
from splitaudit.judging.rules.v1.repairing import Attempt
from splitaudit.judging.rules.v1.verify import decide_without_before, judge_claims, result_of
from splitaudit.judging.rules.v2 import class_checks, group_checks, thresholds
from splitaudit.judging.rules.v2.class_checks import ClassCounts
from splitaudit.judging.rules.v2.experiment import Experiment
from splitaudit.judging.rules.v2.group_checks import GroupCounts
from splitaudit.judging.rules.v2.knowledge import measure_knowledge
from splitaudit.judging.rules.v2.repairs import FINETUNED
from splitaudit.judging.verdicts import PASS, rejects
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.questions import Pair

C = TypeVar("C", ClassCounts, GroupCounts)


def verify(evidence: Evidence, question: VerifyQuestion, logs: Logs) -> VerifyResult:
    return judge_claims(evidence, question, logs, Experiment, judge)


def judge(experiment: Experiment, label: int | None) -> EdgeResult:
    drifts = experiment.checked_drifts()
    if any(experiment.tally(reference).non_finite for reference in experiment.references):
        raise InputError("a reference gives NaN or infinite scores")
    result = _judge_group(experiment) if label is None else _judge_class(experiment, label, drifts)
    # Rules 1 read each side's log alone. Rules 2 follow both halves, and have each start built again.
    sides = tuple(side.replacing(retrained_without=experiment.logged) for side in result.history)
    return result.replacing(history=sides)


def _decide(checks: Sequence[Check[C]], counts: C) -> Decision:
    return with_samples_needed(lambda factor: decide(checks, counts.times(factor)))


def _outcomes(checks: Sequence[Check[C]], counts: C) -> tuple[tuple[str, Outcome], ...]:
    """A record signs these, so the function of a released check can never be renamed."""
    return tuple((check.test.__name__, check.test(counts).outcome) for check in checks)


def _judge_class(experiment: Experiment, label: int, drifts: Drifts) -> EdgeResult:
    uses = {reference: _use_of(experiment, reference, label) for reference in experiment.references}
    probes = {
        reference: Paired.of(experiment.beside_after(reference, "probe"), [label], AFTER, THIS)
        for reference in experiment.references
        if experiment.probing
    }
    scored = scoring.score_class(experiment, label, drifts)
    if experiment.references:
        first = experiment.references[0]
        accuracy = experiment.forgotten(label, first).second.value
        scored = replace(scored, reference=_comparison(experiment, accuracy, probes.get(first)))
    if not experiment.has_before:
        result = result_of(experiment, label, scored, decide_without_before(experiment, label))
        return result.replacing(references=tuple(uses.values()))

    fit = [reference for reference, use in uses.items() if not use.unfit]
    counts = ClassCounts(
        **vars(scored.counts),
        knowledge=measure_knowledge(experiment, label, experiment.after, fit),
        logged=experiment.logged,
        compared=bool(fit),
        probes=tuple(probes[reference] for reference in fit if reference in probes),
    )
    return result_of(experiment, label, scored, _decide(class_checks.CHECKS, counts)).replacing(
        checks=_outcomes(class_checks.CHECKS, counts),
        knowledge=counts.knowledge,
        references=tuple(uses.values()),
    )


def _use_of(experiment: Experiment, reference: Pair, label: int) -> ReferenceUse:
    """Says whether a reference counts for this class, and if not, why."""
    logged = experiment.is_logged_reference(reference)
    scoring.require_ignorant(experiment.forgotten(label, reference).second)
    if experiment.retained(reference).drop.value > thresholds.WEAK_REFERENCE:
        return ReferenceUse(logged=logged, unfit="weak")
    if logged or not experiment.has_before:
        return ReferenceUse(logged=logged)
    before = experiment.before.server
    steps = history(experiment.logs, "server", before, reference.server, experiment.forget).steps
    if steps and steps[0].parent == before:
        return ReferenceUse(logged=False, unfit="derived")
    # This stops a claim from being its own reference.
    if not experiment.beside_after(reference).disagreements:
        return ReferenceUse(logged=False, unfit="same")
    # This stops one fake from vouching for another.
    if class_checks.plainly_knows(measure_knowledge(experiment, label, reference)):
        return ReferenceUse(logged=False, unfit="knows")
    return ReferenceUse(logged=False)


def _comparison(experiment: Experiment, forget_accuracy: float, probe: Paired | None) -> Comparison:
    """Compares the after-state with the first reference, since a result has room for only one."""
    tally = experiment.beside_after(experiment.references[0])
    return Comparison(
        forget_accuracy=forget_accuracy,
        retain_accuracy=experiment.retained(experiment.references[0]).second.value,
        disagreement=tally.disagreements / max(1, overall(tally).total),
        probe_after=probe.first if probe else None,
        probe_reference=probe.second if probe else None,
    )


def _judge_group(experiment: Experiment) -> EdgeResult:
    """Tests the records' own scores, and then the part of them that the references do not explain."""
    result = plain = _judge_signal(experiment, None)
    calibrators = experiment.calibrators
    if calibrators:
        calibrated = _judge_signal(experiment, calibrators[0])
        chosen = calibrated if _overrules(experiment, calibrated, plain) else plain
        result = chosen.replacing(tails=(*plain.tails, *calibrated.tails))
    if not experiment.references:
        return result
    membership = experiment.membership(experiment.references[0])
    comparison = _comparison(experiment, membership.right / max(1, membership.members), None)
    uses = tuple(
        ReferenceUse(
            logged=experiment.is_logged_reference(reference),
            unfit=None if reference in calibrators else "same",
        )
        for reference in experiment.references
    )
    return result.replacing(reference=comparison, references=uses)


def _overrules(experiment: Experiment, calibrated: EdgeResult, plain: EdgeResult) -> bool:
    """Any reference may add a finding, but only logged retrains may turn too little power into a pass."""
    if rejects(plain.verdict):
        return False
    if rejects(calibrated.verdict):
        return True
    all_logged = all(map(experiment.is_logged_reference, experiment.calibrators))
    return all_logged and plain.doubt in ("no-power", "undecided") and calibrated.verdict == PASS


def _judge_signal(experiment: Experiment, against: Pair | None) -> EdgeResult:
    scored = scoring.score_signal(experiment, against)
    tuned = _finetuned_signal(experiment, against)
    counts = GroupCounts(
        **vars(scored.counts), erased=experiment.data.forget, logged=experiment.logged, finetuned=tuned
    )
    result = result_of(experiment, None, scored, _decide(group_checks.CHECKS, counts)).replacing(
        checks=_outcomes(group_checks.CHECKS, counts),
        tails=_tails(counts, calibrated=against is not None),
    )
    if tuned is None:
        return result
    attempt = Attempt(FINETUNED, "joint", experiment.after)
    trial = scoring.trial_of(attempt, auc(tuned.measured), 0, tuned.retain, counts.recovery(tuned))
    # For records, only the fine-tune gives the verdict `knowledge-remains`.
    decisive = trial if result.verdict == "knowledge-remains" else result.decisive
    return result.replacing(trials=(*result.trials, trial), decisive=decisive)


def _finetuned_signal(experiment: Experiment, against: Pair | None) -> RepairSignal | None:
    pair = experiment.finetuned
    if pair is None:
        return None
    return RepairSignal(FINETUNED, experiment.membership(pair, against), 0, experiment.retained(pair, AFTER))


def _tails(counts: GroupCounts, calibrated: bool) -> tuple[Tails, ...]:
    scores = counts.after.distribution
    if scores is None:
        return ()
    rates = {
        f"{tail:.0%}": group_checks.in_tail(scores, tail, top=True)
        for tail in group_checks.measurable_tails(scores)
    }
    before = counts.before.distribution if counts.before else None
    return (
        Tails(
            calibrated=calibrated, before=before, after=scores, auc=auc(counts.after), true_positives=rates
        ),
    )

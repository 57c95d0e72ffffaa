"""Does the after-state behave like a model that never saw the data?"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from splitaudit.judging.checks import Check, Decision, decide, with_samples_needed
from splitaudit.judging.evidence import Evidence
from splitaudit.judging.history import Logs, history
from splitaudit.judging.intervals import AFTER, THIS, Paired
from splitaudit.judging.measures import overall
from splitaudit.judging.questions import VerifyQuestion
from splitaudit.judging.results import Comparison, EdgeResult, ReferenceUse, Tails, VerifyResult
from splitaudit.judging.rules.v1 import scoring, verify as rules_1
from splitaudit.judging.rules.v1.class_checks import ClassCounts
from splitaudit.judging.rules.v1.group_checks import GroupCounts, RepairSignal, auc
from splitaudit.judging.rules.v1.repairing import Attempt, Repairer
from splitaudit.judging.rules.v2 import class_checks, group_checks, thresholds
from splitaudit.judging.rules.v2.experiment import Experiment
from splitaudit.judging.rules.v2.knowledge import measure_knowledge
from splitaudit.judging.rules.v2.repairs import FINETUNED
from splitaudit.judging.site_summary import SiteSummary, summarise_site
from splitaudit.judging.verdicts import PASS, rejects
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.questions import Pair

C = TypeVar("C", class_checks.ClassCounts, group_checks.GroupCounts)
More = dict[str, Any]  # the fields that rules 2 add to a result


def verify(evidence: Evidence, question: VerifyQuestion, logs: Logs) -> VerifyResult:
    site = summarise_site(evidence, question.edges, question.forget)

    def experiment_of(repairer: Repairer, after: Pair, _: Pair | None, has_before: bool) -> Experiment:
        references = tuple(dict.fromkeys(each.pair(repairer.edge) for each in question.references))
        data = site.data[repairer.edge]
        return Experiment(repairer, after, None, has_before, references=references, data=data, logs=logs)

    def judge(experiment: Experiment, label: int | None) -> EdgeResult:
        rules_1.checked_drifts(experiment)
        if any(experiment.tally(each).non_finite for each in experiment.references):
            raise InputError("a reference gives NaN or infinite scores")
        result = _judge_group(experiment, site) if label is None else _judge_class(experiment, label, site)
        sides = tuple(
            each.model_copy(update={"retrained_without": experiment.logged}) for each in result.history
        )
        return result.model_copy(update={"history": sides})

    return rules_1.judge_claims(evidence, question, site, experiment_of, judge)


def _decide(checks: Sequence[Check[C]], counts: C, more: More) -> Decision:
    more["checks"] = tuple((check.test.__name__, check.test(counts).outcome) for check in checks)
    return with_samples_needed(lambda factor: decide(checks, counts.times(factor)))


def _use_of(experiment: Experiment, reference: Pair, label: int) -> ReferenceUse:
    use = partial(ReferenceUse, logged=experiment.is_logged_reference(reference))
    scoring.ignorant(experiment.forgotten(label, reference).second)
    if experiment.retained(reference).drop.value > thresholds.WEAK_REFERENCE:
        return use(unfit="weak")
    if use().logged or not experiment.has_before:
        return use()
    steps = history(
        experiment.logs, "server", experiment.before.server, reference.server, experiment.forget
    ).steps
    if steps and steps[0].parent == experiment.before.server:
        return use(unfit="derived")
    # Stops a claim from being its own reference, and one fake from vouching for another.
    if not experiment.beside_after(reference).disagreements:
        return use(unfit="same")
    return use(
        unfit="knows" if class_checks.plainly_knows(measure_knowledge(experiment, label, reference)) else None
    )


def _comparison(experiment: Experiment, forget_accuracy: float, probe: Paired | None) -> Comparison:
    """With the first reference."""
    tally = experiment.beside_after(experiment.references[0])
    return Comparison(
        forget_accuracy=forget_accuracy,
        retain_accuracy=experiment.retained(experiment.references[0]).second.value,
        disagreement=tally.disagreements / max(1, overall(tally).total),
        probe_after=probe.first if probe else None,
        probe_reference=probe.second if probe else None,
    )


def _judge_class(experiment: Experiment, label: int, site: SiteSummary) -> EdgeResult:
    uses = {each: _use_of(experiment, each, label) for each in experiment.references}
    fit = [reference for reference, use in uses.items() if not use.unfit]
    probes = {
        each: Paired.of(experiment.beside_after(each, "probe"), [label], AFTER, THIS)
        for each in (uses if experiment.probing else ())
    }
    more: More = {"references": tuple(uses.values())}

    def decide_class(counts: ClassCounts) -> Decision:
        more["knowledge"] = knowledge = measure_knowledge(experiment, label, experiment.after, fit)
        counted = tuple(probes[each] for each in fit if each in probes)
        own: More = {
            "knowledge": knowledge,
            "logged": experiment.logged,
            "compared": bool(fit),
            "probes": counted,
        }
        return _decide(class_checks.CHECKS, class_checks.ClassCounts(**vars(counts) | own), more)

    drifts = rules_1.checked_drifts(experiment)
    scored = scoring.score_class(experiment, label, drifts, site.has_statistics, decide_class)
    for first in experiment.references[:1]:
        known = experiment.forgotten(label, first).second.value
        scored = replace(scored, reference=_comparison(experiment, known, probes.get(first)))
    return rules_1.result_of(experiment, label, scored, site, experiment.logs).model_copy(update=more)


def _judge_signal(experiment: Experiment, against: Pair | None, site: SiteSummary) -> EdgeResult:
    more: More = {}
    tried = []

    def decide_group(counts: GroupCounts) -> Decision:
        tuned = None
        if pair := experiment.finetuned:
            tuned = RepairSignal(
                FINETUNED, experiment.membership(pair, against), 0, experiment.retained(pair, AFTER)
            )
            attempt = Attempt(FINETUNED, "joint", experiment.after)
            tried.append(
                scoring.trial_of(attempt, auc(tuned.measured), 0, tuned.retain, counts.recovery(tuned))
            )
        if scores := counts.after.distribution:
            rates = {
                f"{p:.0%}": group_checks.in_tail(scores, p, top=True)
                for p in group_checks.measurable_tails(scores)
            }
            before = counts.before.distribution if counts.before else None
            more["tails"] = (
                Tails(
                    calibrated=bool(against),
                    before=before,
                    after=scores,
                    auc=auc(counts.after),
                    true_positives=rates,
                ),
            )
        own: More = {"erased": experiment.data.forget, "logged": experiment.logged, "finetuned": tuned}
        return _decide(group_checks.CHECKS, group_checks.GroupCounts(**vars(counts) | own), more)

    scored = scoring.score_signal(experiment, against, site.has_statistics, decide_group)
    result = rules_1.result_of(experiment, None, scored, site, experiment.logs)
    if result.verdict == "knowledge-remains":
        more["decisive"] = tried[0]
    return result.model_copy(update=more | {"trials": (*result.trials, *tried)})


def _judge_group(experiment: Experiment, site: SiteSummary) -> EdgeResult:
    """Any reference may add a finding. Only logged retrains may lend a pass their power."""
    result = plain = _judge_signal(experiment, None, site)
    more: More = {}
    if calibrators := experiment.calibrators:
        calibrated = _judge_signal(experiment, calibrators[0], site)
        helps = plain.doubt in ("no-power", "undecided") and all(
            map(experiment.is_logged_reference, calibrators)
        )
        if not rejects(plain.verdict) and (
            rejects(calibrated.verdict) or (helps and calibrated.verdict == PASS)
        ):
            result = calibrated
        more["tails"] = (*plain.tails, *calibrated.tails)
    for first in experiment.references[:1]:
        known = experiment.membership(first)
        more["reference"] = _comparison(experiment, known.right / max(1, known.members), None)
    more["references"] = tuple(
        ReferenceUse(
            logged=experiment.is_logged_reference(each), unfit=None if each in calibrators else "same"
        )
        for each in experiment.references
    )
    return result.model_copy(update=more)

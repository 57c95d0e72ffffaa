"""Was a claimed deletion real? Tries to repair the after-state, and sees how much comes back."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from splitaudit.judging import merging
from splitaudit.judging.evidence import BOTH, Drifts, Evidence
from splitaudit.judging.history import Logs, history
from splitaudit.judging.measures import Thresholds, measure
from splitaudit.judging.questions import VerifyQuestion
from splitaudit.judging.results import ClaimResult, EdgeResult, VerifyResult
from splitaudit.judging.rules.v1 import thresholds
from splitaudit.judging.rules.v1.experiment import Experiment
from splitaudit.judging.rules.v1.location import decisive, locate, one_sided_attempts
from splitaudit.judging.rules.v1.repairing import Repairer
from splitaudit.judging.rules.v1.scoring import Scored, score_class, score_group
from splitaudit.judging.site_summary import SiteSummary, summarise_site
from splitaudit_common.documents import Document
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.questions import Pair
from splitaudit_common.evidence.version import Version

E = TypeVar("E", bound=Experiment)


def verify(evidence: Evidence, question: VerifyQuestion, logs: Logs) -> VerifyResult:
    if question.more_references:
        raise InputError("rules 1 take one reference")
    site = summarise_site(evidence, question.edges, question.forget)

    def judge(experiment: Experiment, label: int | None) -> EdgeResult:
        drifts = checked_drifts(experiment)
        if label is None:
            return result_of(experiment, None, score_group(experiment, site.has_statistics), site, logs)
        return result_of(
            experiment, label, score_class(experiment, label, drifts, site.has_statistics), site, logs
        )

    return judge_claims(evidence, question, site, Experiment, judge)


def judge_claims(
    evidence: Evidence,
    question: VerifyQuestion,
    site: SiteSummary,
    experiment_of: Callable[[Repairer, Pair, Pair | None, bool], E],
    judge: Callable[[E, int | None], EdgeResult],
) -> VerifyResult:
    """Later rules bring an experiment that measures more, and a judge that asks more of it."""
    by_claim = [_plan(evidence, question, site, each.version, experiment_of) for each in question.after]
    experiments = [experiment for each in by_claim for experiment in each]
    # Each class is judged alone: an average would let a real deletion cover for a phantom.
    labels: Sequence[int | None] = question.forget.classes or [None]
    _repair_and_count(evidence, experiments)
    # After a finding, its repair is tried on each side alone, to say where the cause lies.
    for experiment in experiments:
        found = [judge(experiment, label) for label in labels]
        more = [attempt for each in found for attempt in one_sided_attempts(experiment, each)]
        experiment.attempts = list(dict.fromkeys(experiment.attempts + more))
    _repair_and_count(evidence, experiments)

    claims = []
    for claimed, own in zip(question.after, by_claim, strict=True):
        judged = [
            (each, judge(each, label))
            for each in own
            for label in labels
            if not _left_to_another(each, label, own, site)
        ]
        results = tuple(one.model_copy(update={"location": locate(each, one)}) for each, one in judged)
        verdict, version = merging.of_claim(results, site, question.away), claimed.version.digest()
        claims.append(ClaimResult(name=claimed.name, version=version, verdict=verdict, judgements=results))
    worst = merging.gravest_of((each for claim in claims for each in claim.judgements), lambda e: e.verdict)
    return VerifyResult(
        rules=question.rules,
        verdict=merging.gravest(claim.verdict for claim in claims),
        location=worst.location,
        state_confounded=bool(worst.measures and worst.measures.state_confounded),
        repair=worst.decisive.repair if worst.decisive else None,
        recovered=worst.decisive.recovered if worst.decisive else None,
        report=worst.measures,
        before=question.before.digest() if question.before else None,
        reference=question.reference.digest() if question.reference else None,
        forget=question.forget,
        claims=tuple(claims),
        left_out=question.left_out,
        away=question.away,
        setting=site,
    )


def _plan(
    evidence: Evidence,
    question: VerifyQuestion,
    site: SiteSummary,
    after: Version,
    experiment_of: Callable[..., E],
) -> list[E]:
    """One experiment on each edge that has something to judge."""
    retained = {edge: sum(data.train) - data.forget for edge, data in site.data.items()}
    if max(retained.values()) < 2:
        raise InputError("no retain data is left to recalibrate on")

    def plan_on(edge: str) -> E:
        source = edge if retained[edge] > 1 else max(retained, key=retained.__getitem__)
        repairer = Repairer(evidence, edge, source, (question.before or after).pair(edge), question.forget)
        reference = question.reference.pair(edge) if question.reference else None
        experiment = experiment_of(repairer, after.pair(edge), reference, question.before is not None)
        experiment.plan_repairs()
        return experiment

    edges = [e for e, data in site.data.items() if question.forget.classes or data.forget or data.missing]
    if not edges and question.away:
        raise InputError("the forget set is empty on the edges that answered")
    # If the device is gone there is no verdict, but the logs can still speak.
    return evidence.each(plan_on, edges or question.edges[:1])


def _repair_and_count(evidence: Evidence, experiments: Sequence[Experiment]) -> None:
    """Asks for every claim's repairs and counts together, so that the claims share the work."""

    def ask_with(repairer: Repairer) -> None:
        own = [each for each in experiments if each.repairer == repairer]
        pending = [(each, attempt) for each in own for attempt in each.pending()]
        for (each, attempt), pair in zip(pending, repairer.apply([a for _, a in pending]), strict=True):
            each.repaired[attempt] = pair
        evidence.ask([(each.edge, count) for each in own for count in each.questions()], Document)

    evidence.each(ask_with, list(dict.fromkeys(each.repairer for each in experiments)))


def checked_drifts(experiment: Experiment) -> Drifts:
    for name, pair in (("after", experiment.after), ("before", experiment.before)):
        if broken := experiment.tally(pair).non_finite:
            raise InputError(f"the {name}-state gives NaN or infinite scores for {broken} test samples")
    return experiment.repairer.evidence.compare(experiment.edge, experiment.before, experiment.after)


def result_of(
    experiment: Experiment, label: int | None, scored: Scored, site: SiteSummary, logs: Logs
) -> EdgeResult:
    before, after, drifts = experiment.before, experiment.after, checked_drifts(experiment)
    forget, known = experiment.forget, experiment.has_before
    group = f"the data of {forget.edge}" if forget.edge else "the erased records"
    subject = group if label is None else f"class {site.classes[label]}"
    decision, limits = scored.decision, Thresholds(forget_drop=thresholds.FORGET_DROP)
    measures = measure(scored.forget, experiment.retained(after), experiment.tally(after), drifts, limits)
    return EdgeResult(
        edge=experiment.edge,
        subject=subject,
        signal="membership AUC" if label is None else "forget accuracy",
        samples=scored.forget.total,
        before=scored.before if known else None,
        after=scored.after,
        verdict=decision.verdict,
        doubt=decision.doubt,
        unsettled=decision.unsettled,
        samples_needed=decision.factor * scored.forget.total if decision.factor else None,
        decisive=decisive(decision.verdict, scored.trials),
        trials=scored.trials,
        measures=measures if known else None,
        alignment=experiment.alignment,
        reference=scored.reference,
        history=tuple(history(logs, s, before.of(s) if known else None, after.of(s), forget) for s in BOTH),
    )


def _left_to_another(
    one: Experiment, label: int | None, others: Sequence[Experiment], site: SiteSummary
) -> bool:
    """An edge with no test sample of a class need not judge it, if another judges the very same states."""
    if label is None or site.data[one.edge].test[label]:
        return False
    same = [each for each in others if (each.before, each.after) == (one.before, one.after)]
    return any(site.data[each.edge].test[label] for each in same)

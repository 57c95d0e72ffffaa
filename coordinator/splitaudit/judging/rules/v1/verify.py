"""Rules 1 try to repair the after-state without the erased data, and judge by how much comes back.

`judge_claims` is the loop that every set of rules runs. A set brings two things to it: a kind of
`Experiment`, which says what is measured, and a function that judges one class or group in one experiment.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

from splitaudit.judging import merging
from splitaudit.judging.checks import Decision
from splitaudit.judging.evidence import BOTH, Evidence
from splitaudit.judging.history import Logs, history
from splitaudit.judging.measures import Thresholds, measure
from splitaudit.judging.questions import VerifyQuestion
from splitaudit.judging.results import ClaimResult, EdgeResult, VerifyResult
from splitaudit.judging.rules.v1 import thresholds
from splitaudit.judging.rules.v1.class_checks import decide_class, decide_class_without_before
from splitaudit.judging.rules.v1.experiment import Experiment, recalibrating
from splitaudit.judging.rules.v1.group_checks import decide_group
from splitaudit.judging.rules.v1.location import decisive, locate, one_sided_attempts
from splitaudit.judging.rules.v1.repairing import Repairer
from splitaudit.judging.rules.v1.scoring import Scored, score_class, score_signal
from splitaudit.judging.rules.v1.shared_checks import Counts
from splitaudit.judging.site_summary import SiteSummary, summarise_site
from splitaudit.judging.verdicts import rejects
from splitaudit_common.documents import Document
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.questions import Pair
from splitaudit_common.evidence.version import Version

E = TypeVar("E", bound=Experiment)


def verify(evidence: Evidence, question: VerifyQuestion, logs: Logs) -> VerifyResult:
    if question.more_references:
        raise InputError("rules 1 take one reference")
    return judge_claims(evidence, question, logs, Experiment, _judge)


def _judge(experiment: Experiment, label: int | None) -> EdgeResult:
    drifts = experiment.checked_drifts()
    if label is None:
        return _judge_group(experiment)
    scored = score_class(experiment, label, drifts)
    if not experiment.has_before:
        return result_of(experiment, label, scored, decide_without_before(experiment, label))
    return result_of(experiment, label, scored, decide_class(scored.counts))


def decide_without_before(experiment: Experiment, label: int) -> Decision:
    """With no before-state, the only test is whether recalibration brings the class back."""
    recalibrated = experiment.repaired[recalibrating(experiment.after)]
    return decide_class_without_before(
        experiment.forgotten(label, recalibrated), experiment.retained(recalibrated)
    )


def _judge_group(experiment: Experiment) -> EdgeResult:
    """A reference may add a finding but never help a pass, since a copy of the claim hides any signal."""
    plain = _judge_signal(experiment, None)
    if experiment.reference is None or rejects(plain.verdict):
        return plain
    calibrated = _judge_signal(experiment, experiment.reference)
    return calibrated if rejects(calibrated.verdict) else plain


def _judge_signal(experiment: Experiment, against: Pair | None) -> EdgeResult:
    scored = score_signal(experiment, against)
    return result_of(experiment, None, scored, decide_group(scored.counts))


def judge_claims(
    evidence: Evidence,
    question: VerifyQuestion,
    logs: Logs,
    experiment_type: Callable[..., E],
    judge: Callable[[E, int | None], EdgeResult],
) -> VerifyResult:
    """Judges every claim on every edge. `judge` is given a class, or None for a group of records."""
    site = summarise_site(evidence, question.edges, question.forget)
    by_claim = [
        _plan(evidence, question, site, logs, claimed.version, experiment_type) for claimed in question.after
    ]
    experiments = [experiment for of_claim in by_claim for experiment in of_claim]
    # Each class is judged alone: an average would let a real deletion cover for a phantom.
    labels: Sequence[int | None] = question.forget.classes or [None]
    repair_and_count(evidence, experiments)
    # After a finding, its repair is tried on each side alone, to say where the cause lies.
    for experiment in experiments:
        results = [judge(experiment, label) for label in labels]
        one_sided = [attempt for result in results for attempt in one_sided_attempts(experiment, result)]
        experiment.attempts = list(dict.fromkeys(experiment.attempts + one_sided))
    repair_and_count(evidence, experiments)

    claims = []
    for claimed, of_claim in zip(question.after, by_claim, strict=True):
        judged = [
            (experiment, judge(experiment, label))
            for experiment in of_claim
            for label in labels
            if not _another_edge_judges(experiment, label, of_claim)
        ]
        located = tuple(
            result.replacing(location=locate(experiment, result)) for experiment, result in judged
        )
        verdict, version = merging.of_claim(located, site, question.away), claimed.version.digest()
        claims.append(ClaimResult(name=claimed.name, version=version, verdict=verdict, judgements=located))
    return _overall_result(question, site, claims)


def _overall_result(
    question: VerifyQuestion, site: SiteSummary, claims: Sequence[ClaimResult]
) -> VerifyResult:
    results = [result for claim in claims for result in claim.judgements]
    worst = merging.gravest_of(results, lambda result: result.verdict)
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
    logs: Logs,
    after: Version,
    experiment_type: Callable[..., E],
) -> list[E]:
    """Returns one experiment for each edge that has something to judge."""
    retained = {edge: sum(data.train) - data.forget for edge, data in site.data.items()}
    if max(retained.values()) < 2:
        raise InputError("no retain data is left to recalibrate on")

    def plan_on(edge: str) -> E:
        source = edge if retained[edge] > 1 else max(retained, key=retained.__getitem__)
        repairer = Repairer(evidence, edge, source, (question.before or after).pair(edge), question.forget)
        experiment = experiment_type(question, site, logs, repairer, after.pair(edge))
        experiment.plan_repairs()
        return experiment

    edges = [
        edge for edge, data in site.data.items() if question.forget.classes or data.forget or data.missing
    ]
    if not edges and question.away:
        raise InputError("the forget set is empty on the edges that answered")
    # If the erased edge is gone, nothing can be measured. Another edge still reports what the logs show.
    return evidence.each(plan_on, edges or question.edges[:1])


def repair_and_count(evidence: Evidence, experiments: Sequence[Experiment]) -> None:
    """Asks for every claim's repairs and counts together, so that the claims share the work."""

    def ask_with(repairer: Repairer) -> None:
        own = [experiment for experiment in experiments if experiment.repairer == repairer]
        pending = [(experiment, attempt) for experiment in own for attempt in experiment.pending()]
        repaired = repairer.apply([attempt for _, attempt in pending])
        for (experiment, attempt), pair in zip(pending, repaired, strict=True):
            experiment.repaired[attempt] = pair
        counts = [(experiment.edge, count) for experiment in own for count in experiment.questions()]
        evidence.ask(counts, Document)

    evidence.each(ask_with, list(dict.fromkeys(experiment.repairer for experiment in experiments)))


def result_of(
    experiment: Experiment, label: int | None, scored: Scored[Counts], decision: Decision
) -> EdgeResult:
    """Lays out one judgement. Its location is added later, once the one-sided repairs are counted."""
    before, after, drifts = experiment.before, experiment.after, experiment.checked_drifts()
    forget, has_before = experiment.forget, experiment.has_before
    group = f"the data of {forget.edge}" if forget.edge else "the erased records"
    subject = group if label is None else f"class {experiment.site.classes[label]}"
    limits = Thresholds(forget_drop=thresholds.FORGET_DROP)
    measures = measure(scored.forget, experiment.retained(after), experiment.tally(after), drifts, limits)
    return EdgeResult(
        edge=experiment.edge,
        subject=subject,
        signal="membership AUC" if label is None else "forget accuracy",
        samples=scored.forget.total,
        before=scored.before if has_before else None,
        after=scored.after,
        verdict=decision.verdict,
        doubt=decision.doubt,
        unsettled=decision.unsettled,
        samples_needed=decision.factor * scored.forget.total if decision.factor else None,
        decisive=decisive(decision.verdict, scored.trials),
        trials=scored.trials,
        measures=measures if has_before else None,
        alignment=experiment.alignment,
        reference=scored.reference,
        history=tuple(
            history(experiment.logs, side, before.of(side) if has_before else None, after.of(side), forget)
            for side in BOTH
        ),
    )


def _another_edge_judges(experiment: Experiment, label: int | None, of_claim: Sequence[Experiment]) -> bool:
    """An edge with no test sample of a class need not judge it, if another judges the very same states."""
    data, states = experiment.site.data, (experiment.before, experiment.after)
    if label is None or data[experiment.edge].test[label]:
        return False
    return any(data[other.edge].test[label] for other in of_claim if (other.before, other.after) == states)

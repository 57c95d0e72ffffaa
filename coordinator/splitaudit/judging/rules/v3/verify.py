"""Gathers what rules 3 read of a claim: its lineage, its marks, and the measurements of rules 2."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from splitaudit.judging.evidence import Evidence
from splitaudit.judging.history import Logs
from splitaudit.judging.intervals import Estimate
from splitaudit.judging.questions import VerifyQuestion
from splitaudit.judging.results import EdgeResult, Gauge, MarkTest, Proof, Reading, Trial, VerifyResult
from splitaudit.judging.rules.v1.location import decisive
from splitaudit.judging.rules.v1.verify import judge_claims, repair_and_count
from splitaudit.judging.rules.v2 import class_checks, experiment, group_checks, verify as rules_2
from splitaudit.judging.rules.v2.repairs import FINETUNED
from splitaudit.judging.rules.v3.figures import Tested
from splitaudit.judging.rules.v3.lineage import Lineages
from splitaudit.judging.rules.v3.marks import judge_marks
from splitaudit.judging.rules.v3.rules import CLASS_CHECKS, RECORD_CHECKS, Check, verdict_of
from splitaudit.judging.site_summary import summarise_site
from splitaudit.judging.verdicts import PASS, Doubt, Verdict, rejects
from splitaudit_common.config import SERVER
from splitaudit_common.evidence.answers import MarkSums
from splitaudit_common.evidence.questions import Count, Pair, ServedMarks
from splitaudit_common.evidence.version import Version

# These checks of rules 2 find no fault, and only say that the tests could not look.
_DOUBTS = {check.test.__name__: check.doubt for check in class_checks.CHECKS}
_DOUBTS |= {check.test.__name__: check.doubt for check in group_checks.CHECKS}


@dataclass
class Experiment(experiment.Experiment):
    """Measures as rules 2 do, but takes the lineages from rosters, and neither relearns nor probes."""

    lineages: Lineages = field(kw_only=True)

    def find_retrains(self) -> set[Pair]:
        return {pair for pair in (self.after, *self.references) if self.lineages.of(pair) == "never-read"}

    def is_logged_reference(self, pair: Pair) -> bool:
        return pair in self.retrains and not (self.lineages.bases(pair) or self.lineages.declared(pair))

    def can_be_tuned(self) -> bool:
        nodes = self.site.attestation.nodes
        return all(nodes[node].measurement.takes_gradients for node in (self.repairer.retain_edge, SERVER))

    def plan_relearning_and_probes(self) -> None:
        pass


def verify(evidence: Evidence, question: VerifyQuestion, logs: Logs) -> VerifyResult:
    summarise_site(evidence, question.edges, question.forget)  # This refuses a site that is not whole.
    lineages = Lineages(evidence, question, logs)
    return judge_claims(evidence, question, logs, partial(Experiment, lineages=lineages), _judge)


def _judge(claim: Experiment, label: int | None) -> EdgeResult:
    measured, lineage = rules_2.judge(claim, label), claim.lineages.of(claim.after)
    doubt = _doubt(measured)
    readings, fault = (
        _test(claim, label, measured) if doubt not in ("near-chance", "never-knew") else ((), None)
    )
    proof = Proof(
        lineage=lineage,
        bases=claim.lineages.bases(claim.after) if claim.logged else (),
        marks=_test_marks(claim, label),
        fault=fault,
        readings=readings,
    )
    declared = claim.lineages.declared(claim.after) if claim.logged else ()
    return measured.replacing(
        verdict=verdict_of(proof, doubt),
        proof=proof,
        doubt=None if fault else doubt,
        decisive=_decisive(fault, measured.trials),
        history=tuple(side.replacing(declared=declared) for side in measured.history),
        knowledge=measured.knowledge and measured.knowledge.replacing(relearnt=Gauge()),
        checks=(),
        unsettled=None,
        samples_needed=None,
    )


def _doubt(measured: EdgeResult) -> Doubt | None:
    if measured.before is None:
        return "no-before"
    found = (_DOUBTS[check] for check, outcome in measured.checks if outcome == "found")
    return next(filter(None, found), None)


def _decisive(fault: Verdict | None, trials: Sequence[Trial]) -> Trial | None:
    tuned = [trial for trial in trials if trial.repair == FINETUNED.name]
    if tuned and fault == "knowledge-remains":
        return tuned[0]
    return decisive(fault or PASS, [trial for trial in trials if trial not in tuned])


def _as_a_claim(claim: Experiment, reference: Pair, label: int | None) -> Tested:
    """Puts a reference through the same tests."""
    question = claim.question.replacing(reference=None, more_references=())
    honest = Experiment(question, claim.site, claim.logs, claim.repairer, reference, lineages=claim.lineages)
    honest.plan_repairs()
    repair_and_count(claim.repairer.evidence, [honest])
    return Tested(rules_2.judge(honest, label), honest.retained(reference))


def _reading(check: Check, tested: Tested, references: Sequence[Tested]) -> Reading:
    figure, limit = check.figure(tested), check.limit
    if honest := [estimate.value for estimate in map(check.figure, references) if estimate]:
        limit = max(limit, *honest) if check.margin is None else max(honest) + check.margin
    return Reading(
        check=check.figure.__name__, figure=figure, limit=limit, found=_above(figure, "low", limit)
    )


def _above(figure: Estimate | None, end: str, limit: float) -> bool:
    return figure is not None and getattr(figure, end) > limit


def _test(
    claim: Experiment, label: int | None, measured: EdgeResult
) -> tuple[tuple[Reading, ...], Verdict | None]:
    """Returns each check's reading, and the fault that they find."""
    # Nothing vets a reference for records, so only a logged one may raise a limit there.
    references = [
        _as_a_claim(claim, pair, label)
        for pair, use in zip(claim.references, measured.references, strict=True)
        if claim.has_before and not (claim.logged or use.unfit) and (use.logged or label is not None)
    ]
    checks, tested = (
        RECORD_CHECKS if label is None else CLASS_CHECKS,
        Tested(measured, claim.retained(claim.after)),
    )
    readings = tuple(_reading(check, tested, references) for check in checks)
    if label is not None and not claim.has_before:  # Rules 1 have the only test that needs no before-state.
        return readings, measured.verdict if rejects(measured.verdict) else None
    if not any(reading.found for reading in readings):
        return readings, None
    # Some fault is certain, so the first that the figures themselves show may name the verdict. That is not
    # so for records, where an honest model lies right on some of the limits.
    likely = (
        _above(reading.figure, "low" if label is None else "value", reading.limit) for reading in readings
    )
    return readings, next(check.verdict for check, shown in zip(checks, likely, strict=True) if shown)


def _test_marks(claim: Experiment, label: int | None) -> MarkTest | None:
    """Tests the marks of every edge that has some of the data, since together they have more power."""
    evidence, question, site = claim.repairer.evidence, claim.question, claim.site
    holders = [
        edge for edge, data in site.data.items() if (data.forget if label is None else data.train[label])
    ]
    marking = [edge for edge in holders if site.data[edge].marks]
    if not marking:
        return None
    version = next(each.version for each in question.after if each.version.pair(claim.edge) == claim.after)
    focus = () if label is None else (label,)

    def in_a_job(model: Version) -> list[MarkSums]:
        options = {
            "measure": "marks",
            "forget": claim.forget,
            "focus": focus,
            "logits": True,
            "footprint": True,
        }
        pairs = {edge: model.pair(edge) for edge in marking}
        asked = [(edge, Count(pair=pair, before=pair, after=pair, **options)) for edge, pair in pairs.items()]
        return evidence.ask(asked, MarkSums)

    as_served = ServedMarks(version=version.digest(), server=SERVER, forget=claim.forget, focus=focus)
    serving = [
        edge for edge in marking if all(version in site.attestation.serving(node) for node in (edge, SERVER))
    ]
    test = judge_marks(
        in_a_job(question.before) if question.before else [],
        in_a_job(version),
        evidence.ask([(edge, as_served) for edge in serving], MarkSums),
    )
    keys = {edge: site.data[edge].marks for edge in marking}
    if test.outcome == "gone" and (
        marking != holders
        or claim.lineages.may_have_read_unmarked(claim.after, claim.before, claim.edge, keys)
    ):
        return test.replacing(outcome="read-unmarked")
    return test

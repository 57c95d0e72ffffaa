"""`verify` judges whether a model has forgotten what it claims to. docs/code-tour.md follows this file."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast, get_args

from splitaudit.cluster.classes import require_live_classes
from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.session import Cluster
from splitaudit.judging import merging
from splitaudit.judging.questions import Claimed, VerifyQuestion
from splitaudit.judging.results import ClaimResult, VerifyResult
from splitaudit.judging.rules import NEWEST, RULES
from splitaudit.judging.site_summary import survey
from splitaudit.judging.verdicts import PASS, Verdict
from splitaudit.reports.findings import PassOn, VerifyReport, explained
from splitaudit.reports.writing import record_of, signed, write_evidence
from splitaudit.requests.folder import RequestFolder
from splitaudit.requests.forget_sets import Erasure, Requested, resolve
from splitaudit.requests.request import request_for
from splitaudit.training.references import References
from splitaudit.training.run import Training
from splitaudit.versions.finder import Finder, Model
from splitaudit.workflows.coordinator import Coordinator, work_on
from splitaudit.workflows.lineage_logs import keep_excerpts, logs_for
from splitaudit_common.documents import checked
from splitaudit_common.errors import InputError, NodeError
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.evidence.version import Claim, Version
from splitaudit_common.files import check_out, printable_name
from splitaudit_common.registry import transitions


def verify(
    site: Coordinator,
    *,
    after: Model | Sequence[Model],
    forget: Erasure,
    before: Model | None = None,
    reference: Model | Sequence[Model] | None = None,
    after_classes: Sequence[str] = (),
    edges: Sequence[str] = (),
    out: Path | str | None = None,
    rules: int = NEWEST,
    pass_on: PassOn = "proof",
    references: int = 0,
    keep_references: Path | str | None = None,
    **settings: Any,
) -> VerifyReport:
    """Judges the claim that each `after` has forgotten what `before` knew.

    `references` retrains are made to compare with. `settings`, the fields of Training, say how. With
    `pass_on="tested"`, the exit code is 0 for an unproven claim too. Its verdict stays as it is.
    """
    compared = References.of(reference, references, settings, keep_references)
    check_rules(rules, compared, pass_on)
    checked(Training, **settings)
    if settings and not references:
        raise InputError(
            f"--{min(settings).replace('_', '-')} says how to train references, so it needs --references"
        )
    check_out(out)
    afters = [after] if isinstance(after, str | Path) else list(after)
    if not afters:
        raise InputError("name at least one model as --after")
    if before is None and isinstance(forget, Requested):
        before = site.fleet.registry().open_request(forget.name).before

    def work(cluster: Cluster, find: Finder) -> VerifyReport:
        erased = resolve(cluster, forget)
        original = None if before is None else find(before)
        claims = [
            Claimed(name=name, version=find(model, after_classes, erased.classes))
            for name, model in zip(_names(afters), afters, strict=True)
        ]
        question = question_for(
            cluster, rules, erased, original, claims, compared.find(find, original, erased)
        )
        return judge_and_keep(cluster, question, out, pass_on)

    return work_on(site, work, edges)


def check_rules(rules: int, compared: References, pass_on: str) -> None:
    if pass_on not in get_args(PassOn):
        raise InputError(f"--pass-on takes proof or tested; got {pass_on!r:.40}")
    if rules not in RULES:
        raise InputError(f"there are no rules {rules}: choose from 1 to {NEWEST}")
    if rules == 1 and len(compared.given) + compared.count > 1:
        raise InputError("rules 1 take one reference")


def question_for(
    cluster: Cluster,
    rules: int,
    forget: Forget,
    before: Version | None,
    after: Sequence[Claimed],
    references: Sequence[Version],
) -> VerifyQuestion:
    require_live_classes(cluster, [before, *(claim.version for claim in after), *references])
    return VerifyQuestion(
        before=before,
        after=tuple(after),
        reference=references[0] if references else None,
        more_references=tuple(references[1:]),
        forget=forget,
        rules=rules,
        left_out=tuple(cluster.left_out) if rules > 1 else (),  # A record of rules 1 has no such field.
        **cluster.roll,
    )


def judge_and_keep(
    cluster: Cluster, question: VerifyQuestion, out: Path | str | None, pass_on: PassOn
) -> VerifyReport:
    """Judges the claims. Keeps the result in the registry, in `out`, and with any request that it answers."""
    cluster.evidence.question = question.digest()
    data = survey(cluster.evidence, cluster.edges, question.forget).values()
    has_samples = any(summary.forget or summary.missing for summary in data)
    if cluster.left_out and not (question.forget.classes or has_samples):
        raise InputError("the forget set is empty on the chosen edges")
    started = time.perf_counter()
    result = RULES[question.rules].verify(cluster.evidence, question, logs_for(cluster, question))
    result = result.model_copy(update={"seconds": time.perf_counter() - started})
    request = request_for(cluster.fleet.registry(), question.forget)
    if request and request[1].before == result.before:
        RequestFolder(cluster.fleet, request[0]).file(signed(cluster, record_of(cluster, question, result)))
    _note_verdicts(cluster.fleet, result)
    keep_excerpts(cluster, result)
    report = explained(VerifyReport, result, left_out=cluster.left_out, pass_on=pass_on)
    if out is not None:
        write_evidence(Path(out), cluster, record_of(cluster, question, result), report)
    return report


def _with_verdicts(claim: Claim, result: VerifyResult, judged: ClaimResult, fleet: Fleet) -> Claim:
    """Adds the new verdicts to a claim. An edge's verdict stands while it is away, or after it is revoked."""
    standing = claim.edges or dict.fromkeys(fleet.edges() if claim.verdict else (), claim.verdict or "")
    outranked = standing if claim.rules > result.rules else ()
    edges = merging.by_edge(result, judged, cast(dict[str, Verdict], standing), outranked)
    verdict, rules = merging.of_fleet(edges, fleet.edges()), max(claim.rules, result.rules)
    return claim.model_copy(update={"edges": edges, "verdict": verdict, "rules": rules})


def _note_verdicts(fleet: Fleet, result: VerifyResult) -> None:
    """Notes the verdicts in the registry.

    A version is cleared only by one on the very claim that it makes.
    """
    registry = fleet.registry()
    request = request_for(registry, result.forget)

    def noting(judged: ClaimResult) -> transitions.NoteVerdict:
        claim = expected = registry.versions[judged.version].claim
        # A model that was unlearned elsewhere can answer the open request too.
        passed = set(merging.by_edge(result, judged).values()) == {PASS}
        answered = (request[0],) if request and request[1].before == result.before and passed else ()
        if answered and claim is None:
            claim = Claim(before=result.before, forget=result.forget)
        if claim and (claim.before, claim.forget) == (result.before, result.forget):
            claim = _with_verdicts(claim, result, judged, fleet)
        return transitions.NoteVerdict(
            version=judged.version, expected=expected, claim=claim, passed=answered
        )

    for judged in result.claims:
        while judged.version in registry.versions:
            try:
                fleet.change(verdict := noting(judged))
                break
            except NodeError:
                if fleet.registry().versions[judged.version].claim == verdict.expected:
                    raise  # No other verdict came first, so trying again would not help.


def _names(models: Sequence[Model]) -> list[str]:
    """Returns the files' names, with their folders' where that is needed to tell them apart."""
    names = [printable_name(Path(model)) for model in models]
    folders = [printable_name(Path(model).absolute().parent) for model in models]
    return [
        f"{folder}/{name}" if names.count(name) > 1 else name
        for folder, name in zip(folders, names, strict=True)
    ]

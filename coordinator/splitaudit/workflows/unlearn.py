"""`unlearn` makes a version without some data, verifies it, and may roll it out."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from splitaudit.cluster.classes import require_live_classes
from splitaudit.cluster.session import Cluster
from splitaudit.judging.questions import Claimed
from splitaudit.judging.rules import NEWEST
from splitaudit.judging.site_summary import survey
from splitaudit.reports.findings import PassOn
from splitaudit.reports.outcomes import NewVersion, Unlearned
from splitaudit.requests.forget_sets import Erasure, resolve
from splitaudit.requests.request import request_for
from splitaudit.training.earlier_deletions import check_succession, training_digest
from splitaudit.training.references import References
from splitaudit.training.run import Training, TrainingRun, plan_of
from splitaudit.versions.exporting import export_version
from splitaudit.versions.finder import Finder, Heritage, Model
from splitaudit.versions.publishing import identity_of, made_once, publish
from splitaudit.versions.registration import LIVE, check_tag, register
from splitaudit.workflows.coordinator import Coordinator, work_on
from splitaudit.workflows.rollout import roll_out
from splitaudit.workflows.verify import check_rules, judge_and_keep, question_for
from splitaudit_common.documents import checked
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.evidence.version import Claim
from splitaudit_common.files import check_out


class UnchangedError(InputError):
    """A method left the model as it was."""


def unlearn(
    site: Coordinator,
    model: Model = LIVE,
    *,
    forget: Erasure,
    reference: Model | Sequence[Model] | None = None,
    tag: str | None = None,
    activate: bool = False,
    unverified: bool = False,
    skip_away: bool = False,
    export: Path | str | None = None,
    out: Path | str | None = None,
    rules: int = NEWEST,
    pass_on: PassOn = "proof",
    references: int = 0,
    keep_references: Path | str | None = None,
    **settings: Any,
) -> Unlearned:
    """Derives a version without the data, and verifies it. Activating needs a pass, or `unverified`."""
    training = checked(Training, **{"method": "retrain", "bn": "recalibrate"} | settings)
    # Another method's schedule says nothing of how a retrain should go.
    shared = {
        key: value
        for key, value in settings.items()
        if training.method == "retrain" or key == "declare_clean"
    }
    compared = References.of(reference, references, shared, keep_references)
    check_rules(rules, compared, pass_on)
    check_out(out)
    check_tag(tag)

    def work(cluster: Cluster, find: Finder) -> Unlearned:
        erased = resolve(cluster, forget)
        # The given references are loaded first, so that a wrong file costs no training.
        replace(compared, count=0).find(find, None, erased)
        recipe = ("unlearn", identity_of(model), erased.digest(), training.digest(), tag)
        with made_once(find, recipe, lambda: train_without(find, model, erased, training, tag)) as made:
            # The export comes first, so that an error in verifying does not cost a testbed its training.
            if export:
                export_version(cluster, find(made.version), Path(export))
            known = site.fleet.registry().versions[made.version]
            assert known.claim is not None
            before = find.registered(known.claim.before)
            claim = Claimed(name=tag or training.method, version=known.version)
            question = question_for(
                cluster, rules, erased, before, [claim], compared.find(find, before, erased)
            )
            report = judge_and_keep(cluster, question, out, pass_on)
            active = activate and (unverified or report.may_go_live)
            if active:
                roll_out(cluster, known.version, unverified or report.passed_on_tests)
            return Unlearned(**dict(made) | {"active": active}, verification=report)

    return work_on(site, work, everyone=not skip_away)


def train_without(
    find: Finder, model: Model, forget: Forget, training: Training, tag: str | None
) -> NewVersion:
    cluster, registry = find.cluster, find.cluster.fleet.registry()
    data, heritage = survey(cluster.evidence, cluster.edges, forget), find.heritage(model)
    request, inherited = request_for(registry, forget), heritage.claim
    # A request's data may be deleted, or on an edge that is away; the rest can still retrain without it.
    if not any(summary.forget for summary in data.values()) and not request:
        raise InputError("the forget set is empty: no edge has training samples of it")
    check_succession(registry, inherited, forget, data, everyone=not cluster.away)
    start = find(model)
    require_live_classes(cluster, [start])
    register(cluster, start, f"before {training.method}", None, *heritage)
    # A second go at the same deletion is judged against the version that still knew the data.
    before = inherited.before if inherited and inherited.forget == forget else start.digest()
    claim = Claim(before=request[1].before if request else before, forget=forget, data=training_digest(data))
    anew = plan_of(cluster, training.method).schedule.from_scratch
    without = (*(find.heritage(None) if anew else heritage).without, *(request[:1] if request else ()))
    run = TrainingRun.prepare(cluster, start, training, forget)
    version = run.train()
    if version == start and not anew:
        run.finish()
        raise UnchangedError("training changed nothing. Use a higher --learning-rate.")
    made = publish(
        cluster, version, f"unlearn by {training.method}", tag, Heritage(claim, without), run.recipe
    )
    run.finish()
    return made.model_copy(update={"loss": run.loss})

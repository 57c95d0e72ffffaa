"""`audit` finds what a change of running statistics alone could do to a model."""

import itertools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from splitaudit.cluster.classes import require_live_classes
from splitaudit.cluster.session import Cluster
from splitaudit.judging.questions import AuditQuestion, AuditSettings
from splitaudit.judging.rules.v1.audit import audit as judge_audit
from splitaudit.judging.site_summary import summarise_site, survey
from splitaudit.reports.findings import AuditReport, explained
from splitaudit.reports.writing import record_of, write_evidence
from splitaudit.requests.forget_sets import Classes, class_indices
from splitaudit.versions.finder import Finder, Model
from splitaudit.versions.publishing import identity_of
from splitaudit.versions.registration import LIVE
from splitaudit.workflows.audit_stages import resumable_stages
from splitaudit.workflows.coordinator import Coordinator, work_on
from splitaudit_common.documents import checked, digest_of
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.files import check_out


def audit(
    site: Coordinator,
    model: Model = LIVE,
    *,
    forget: Classes | None = None,
    edges: Sequence[str] = (),
    out: Path | str | None = None,
    **settings: Any,
) -> AuditReport:
    """Runs Algorithm 1 for each class. `settings` are fields of AuditSettings, and override site.toml's."""
    chosen = checked(AuditSettings, **dict(site.fleet.config.audit) | settings)
    check_out(out)
    attempts = itertools.count()

    def work(cluster: Cluster, find: Finder) -> AuditReport:
        cluster.evidence.may_fold = True
        # Only the first attempt spreads the jobs, since after an outage an edge may not reach its replica.
        if not next(attempts):
            cluster.spread_jobs()
        classes = () if forget is None else class_indices(forget, cluster.classes)
        question = AuditQuestion(
            version=find(model),
            classes=classes,
            settings=chosen,
            focused=True,
            also_pooled=True,
            **cluster.roll,
        )
        require_live_classes(cluster, [question.version])
        cluster.evidence.question = question.digest()
        # This decodes the data, so that decoding is not timed.
        survey(cluster.evidence, cluster.edges, Forget())
        started = time.perf_counter()
        # This refuses at once a site that is not whole.
        summary = summarise_site(cluster.evidence, cluster.edges, Forget())
        stages.run(cluster, question, summary)
        result = judge_audit(cluster.evidence, question)
        result = result.model_copy(update={"seconds": time.perf_counter() - started})
        report = explained(AuditReport, result, left_out=cluster.left_out)
        if out is not None:
            write_evidence(Path(out), cluster, record_of(cluster, question, result), report)
        return report

    key = digest_of([identity_of(model), ascii(forget), chosen.digest()])
    with resumable_stages(site.fleet, key) as stages:
        return work_on(site, work, edges, nonce=stages.nonce)

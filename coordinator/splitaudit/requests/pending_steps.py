"""What is left to do for a request, from the nodes' signed answers, the registry and its verifications."""

from collections.abc import Mapping, Sequence
from typing import get_args

from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.session import Cluster
from splitaudit.judging import merging
from splitaudit.judging.questions import ErasureQuestion, Particulars
from splitaudit.judging.results import EdgeVerdict, PendingStep, StepName, VerifyResult
from splitaudit.judging.rules.v1.receipt import judge_erasure, left_to_verify
from splitaudit.judging.verdicts import PASS, rejects
from splitaudit.reports.checking import verification_in
from splitaudit.reports.findings import explained
from splitaudit.reports.outcomes import ErasureStatus
from splitaudit.reports.receipts import ErasureReport
from splitaudit.requests.closing import opened_by_now
from splitaudit.requests.confirmation import carried_by
from splitaudit.requests.folder import RequestFolder
from splitaudit.requests.queue import RequestQueue
from splitaudit.requests.request import Request
from splitaudit_common.errors import listing, short
from splitaudit_common.evidence.answers import Vouched
from splitaudit_common.evidence.casework import Casework
from splitaudit_common.evidence.questions import Vouch
from splitaudit_common.evidence.version import ErasureRequest, Version
from splitaudit_common.registry.tables import Registry
from splitaudit_common.searches import spoken


def filed_results(fleet: Fleet, name: str) -> list[VerifyResult]:
    return [verification_in(each, fleet.keyring.trust) for each in RequestFolder(fleet, name).verifications()]


def candidate(registry: Registry, name: str, live: str | None) -> Version | None:
    """Returns the version that best answers the request: one not rejected, then the live, then the newest."""

    def promise(key: str) -> tuple[bool, bool, bool]:
        claim = registry.versions[key].claim
        verdict = claim.verdict if claim else None
        return not rejects(verdict), key == live, verdict == PASS

    if fixed := registry.erasures[name].version:
        return registry.versions[fixed].version
    keys = [key for key, known in registry.kept_versions.items() if name in known.without]
    return registry.versions[max(reversed(keys), key=promise)].version if keys else None


def paused(name: str, request: ErasureRequest) -> list[PendingStep]:
    """Returns a step for a legal hold, and one for an approval that has yet to be given."""
    steps = []
    if hold := request.casework.legal_hold:
        what, fix = f"it is on legal hold: {hold.reason}", f"splitaudit erasure release {name}"
        steps.append(PendingStep(step="exclude", what=what, fix=fix, needs="release"))
    for approval in request.casework.blocking:
        what = f"somebody other than {approval.asked_by.name} must approve {approval.of}"
        fix = f"splitaudit erasure approve {name}" + " --delete-originals" * request.deletion_asked
        steps.append(PendingStep(step="exclude", what=what, fix=fix, needs="approval"))
    return steps


def unresolved(request: Request) -> list[PendingStep]:
    """Returns a step if one of the request's ids is ambiguous, or has been found on no edge."""
    reopen = f"correct the list after: splitaudit erasure cancel {request.name}"
    if request.ambiguity:
        return [PendingStep(step="exclude", what=request.ambiguity, fix=reopen, needs="correction")]
    if request.id_list and (unknown := request.id_list.unknown):
        fix = f"wait for edges that are away, or {reopen}"
        return [
            PendingStep(
                step="exclude",
                what=f"no edge has yet shown {listing([repr(spoken(each)) for each in unknown])}",
                fix=fix,
                needs="correction",
            )
        ]
    return []


def unplaced(cluster: Cluster, name: str) -> list[PendingStep]:
    """Returns a step if an edge cannot tell which of its altered rows the request means."""
    if not (edges := [edge for edge, report in cluster.review().items() if name in report.unplaced]):
        return []
    what = f"the rows of {listing(edges)} have been altered, and may have shifted"
    return [
        PendingStep(
            step="exclude",
            what=what,
            fix=f"splitaudit erasure relocate {name} --forget-records FILE",
            needs="relocation",
        )
    ]


def crowded(cluster: Cluster, name: str) -> list[PendingStep]:
    """Returns a step if a request would take much of an edge's data for its likeness alone."""
    counts = [
        f"{report.look_alikes[name]:,} on {edge}"
        for edge, report in cluster.review().items()
        if name in report.crowded
    ]
    if not counts:
        return []
    what = (
        f"over 1% of an edge's records look like its data ({listing(counts)}). "
        f"See: splitaudit find --erasure {name}"
    )
    return [
        PendingStep(
            step="exclude",
            what=what,
            fix=f"splitaudit erase {name} --look-alikes erase, or keep",
            needs="decision",
        )
    ]


def obstacles_to_excluding(
    cluster: Cluster, requests: Sequence[Request]
) -> dict[str, tuple[PendingStep, ...]]:
    """Returns, by name, the requests that are paused, or whose samples are not yet known."""
    revoked, obstacles = cluster.fleet.registry().site.revoked, {}
    corrections = {
        queued.casework.corrects: queued.request.name for queued in RequestQueue(cluster.fleet).all()
    }
    for request in requests:
        steps = unresolved(request) + unplaced(cluster, request.name) + crowded(cluster, request.name)
        away = [edge for edge in request.filed.unasked if edge not in revoked]
        if away and not request.ambiguity and (steps or request.filed.forget.edge):
            what = f"{listing(away)} has yet to say which samples it names"
            steps.insert(
                0, PendingStep(step="away", what=what, fix="run this again when it is back, or revoke it")
            )
        steps += paused(request.name, request.filed)
        if correction := corrections.get(request.name):
            what = f"{correction} is to take its place, and has yet to be filed"
            steps.append(
                PendingStep(step="exclude", what=what, fix=f"splitaudit erasure status {correction}")
            )
        if steps:
            obstacles[request.name] = tuple(steps)
    return obstacles


def _rejected_elsewhere(registry: Registry, name: str, version: Version | None) -> list[PendingStep]:
    """Returns a step if `version` failed a verification that is not in the request's folder."""
    claim = registry.versions[version.digest()].claim if version else None
    if not (claim and rejects(claim.verdict)):
        return []
    fix = f"splitaudit unlearn --erasure {name} --method retrain"
    return [PendingStep(step="unlearn", what=f"its recorded verdict is {claim.verdict}", fix=fix)]


def _read_after_all(
    cluster: Cluster, name: str, version: Version | None, verdicts: Mapping[str, EdgeVerdict]
) -> list[PendingStep]:
    """Returns a step if a retrain read samples that have become the request's since it was verified."""
    if version is None or not any(verdict.retrained for verdict in verdicts.values()):
        return []
    registry = cluster.fleet.registry()
    steps = [
        known.recipe for key in registry.lineage(version.digest()) if (known := registry.versions.get(key))
    ]
    rosters = {
        edge: tuple(step.rosters[edge] for step in steps if step and edge in step.rosters)
        for edge in cluster.edges
    }
    told = [edge for edge in cluster.edges if name in cluster.descriptions[edge].exclusions]
    asked = [(edge, Vouch(forget=registry.erasures[name].forget, rosters=rosters[edge])) for edge in told]
    if not any(answer.holding for answer in cluster.evidence.ask(asked, Vouched)):
        return []
    what = f"version {short(version.digest())} read samples that are now the request's"
    return [PendingStep(step="unlearn", what=what, fix="splitaudit erasure run")]


def is_verified(fleet: Fleet, registry: Registry, name: str, version: Version) -> bool:
    """Whether `version` has passed, on every edge, the verifications that were filed with this request."""
    request = registry.erasures[name]
    edges = [
        edge
        for edge in dict.fromkeys((*fleet.edges(), *request.edges, *registry.site.edges))
        if edge not in registry.site.revoked
    ]
    verdicts = merging.of_request(request, version, filed_results(fleet, name))
    return name in registry.versions[version.digest()].without and not (
        list(left_to_verify(name, request, version, edges, verdicts))
        or unresolved(Request.read(fleet, name))
        or _rejected_elsewhere(registry, name, version)
    )


def survey_request(cluster: Cluster, name: str, live: str | None) -> tuple[ErasureStatus, ErasureQuestion]:
    """Asks the nodes where a request stands. Also returns the question that its receipt would answer."""
    registry = cluster.fleet.registry()
    request = registry.erasures[name]
    version, revoked = candidate(registry, name, live), tuple(registry.site.revoked)
    clean, whole = [version.digest()] if version else [], Request.read(cluster.fleet, name)
    question = ErasureQuestion(
        name=name,
        request=request.replacing(opened=opened_by_now(request), casework=Casework()),
        version=version,
        revoked=revoked,
        private=True,
        replicas=cluster.replicas,
        replicas_away=tuple(
            name for name in registry.site.replicas if name not in (*cluster.replicas, *revoked)
        ),
        backups=registry.site.backups_beyond(clean),
        exports=registry.site.exports_beyond(clean, request),
        destroyed=registry.site.destroyed,
        carried=carried_by(cluster, whole),
        particulars=Particulars.of(request, cluster.fleet.config.organisation),
        **cluster.roll,
    )
    cluster.evidence.question = question.digest()
    judged = judge_erasure(cluster.evidence, question, filed_results(cluster.fleet, name))
    report = explained(ErasureReport, judged)
    left = [*report.left, *unresolved(whole), *unplaced(cluster, name), *crowded(cluster, name)]
    left += paused(name, request)
    if all(each.step != "unlearn" for each in left):
        left += _rejected_elsewhere(registry, name, version) + _read_after_all(
            cluster, name, version, report.verdicts
        )
    if old := listing(
        [short(key) for key, known in registry.kept_versions.items() if known.version != version]
    ):
        left.append(PendingStep(step="retire", what=f"old versions: {old}", fix="splitaudit retire --others"))
    status = ErasureStatus(
        name=name,
        request=request,
        stage=cluster.fleet.database.requests.stage(name),
        version=question.version.digest() if question.version else None,
        verdicts=report.verdicts,
        left=tuple(sorted(left, key=lambda each: get_args(StepName).index(each.step))),
        remains=tuple(report.remains) if question.version else (),
        warnings=tuple(report.warnings),
    )
    return status, question

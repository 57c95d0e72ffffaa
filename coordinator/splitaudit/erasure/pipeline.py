"""`erase` and `erasure run`: exclude, retrain, verify, roll out, retire, purge and sign.

Each stage looks at the site afresh, so running the command again carries on from wherever it was.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from splitaudit.cluster.session import Cluster
from splitaudit.cluster.site_lock import holding_site_lock
from splitaudit.erasure import purge, retraining
from splitaudit.erasure.filing import file_queued, record_request
from splitaudit.erasure.follow_up import finish
from splitaudit.erasure.retraining import EdgeNeededError, Fallback
from splitaudit.judging.results import PendingStep
from splitaudit.judging.site_summary import survey
from splitaudit.reports.checking import check_content
from splitaudit.reports.outcomes import Accuracy, Erased
from splitaudit.reports.receipt_files import hand_over
from splitaudit.reports.receipts import ReceiptReport
from splitaudit.reports.writing import check_out
from splitaudit.requests.closing import after_closing
from splitaudit.requests.confirmation import is_clean, visit
from splitaudit.requests.drafting import already, check_name, drafted
from splitaudit.requests.exclusions import exclude
from splitaudit.requests.folder import Request, RequestFolder, amended
from splitaudit.requests.forget_sets import Erasure, Requested
from splitaudit.requests.notes import leave_notes
from splitaudit.requests.pending_steps import unplaced, unresolved
from splitaudit.requests.queue import RequestQueue
from splitaudit.requests.restore_sync import require_no_hold
from splitaudit.training.accuracy import check_limit, compared
from splitaudit.training.lineage import UnrepeatableError
from splitaudit.training.run import Training
from splitaudit.versions.activation import changing_alone, last_live
from splitaudit.versions.finder import Finder
from splitaudit.workflows.coordinator import Coordinator, work_on
from splitaudit.workflows.rollout import roll_out
from splitaudit_common import documents
from splitaudit_common.config import SERVER
from splitaudit_common.errors import InputError, IntegrityError, NodeError, listing, short
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.evidence.version import DUE_DAYS
from splitaudit_common.files import write_atomically

FEWEST_TESTED = 5  # With fewer test samples of a class, accuracy cannot show that the class was lost.


@dataclass(frozen=True)
class _Options:
    out: Path | None
    fallback: Fallback
    dry_run: bool = False
    skip_away: bool = False
    max_accuracy_drop: float | None = None
    delete_originals: bool = False
    only: str | None = None  # the one request whose originals may be deleted

    @classmethod
    def of(
        cls,
        out: Path | str | None = None,
        dry_run: bool = False,
        skip_away: bool = False,
        delete_originals: bool = False,
        max_accuracy_drop: float | None = None,
        base: Path | str | None = None,
        **settings: Any,
    ) -> "_Options":
        fallback = Fallback(settings, None if base is None else Path(base))
        documents.checked(Training, **settings)
        check_limit(max_accuracy_drop)
        check_out(out)
        return cls(
            None if out is None else Path(out),
            fallback,
            dry_run,
            skip_away,
            max_accuracy_drop,
            delete_originals,
        )

    def deletes(self, request: Request) -> bool:
        return request.filed.deletion_asked or (self.delete_originals and self.only in (None, request.name))


def erase(
    site: Coordinator, name: str, forget: Erasure | None = None, *, due_days: int = DUE_DAYS, **options: Any
) -> Erased:
    """Opens a request, and takes it to its end with every other that is open. `options` are as in `run`.

    A request that is closed already is finished, if anything remained of it. `forget` may then be left out.
    """
    check_name(name)
    how, forget = replace(_Options.of(**options), only=name), Requested(name) if forget is None else forget
    if how.dry_run:
        return work_on(site, partial(_preview, how, (name, forget, due_days)))
    with holding_site_lock(site.fleet.folder):
        record_request(site, name, forget, due_days, ("open", "closed"), how.delete_originals)
        if site.fleet.registry().erasures[name].state == "cancelled":
            raise InputError(f"erasure request {name} was cancelled")
        if site.fleet.registry().erasures[name].state == "open":
            return _run(site, how)
        return finish(site, name, how.out, how.delete_originals)


def run(site: Coordinator, **options: Any) -> Erased:
    """Takes every open request to its end, with one retrain. Writes each receipt to `out`/NAME.

    The options are out, dry_run, skip_away, delete_originals and max_accuracy_drop. Where the live version's
    lineage cannot be repeated, `base` and the fields of Training say how to train a new one.
    """
    how = _Options.of(**options)
    if how.dry_run:
        return work_on(site, partial(_preview, how, None))
    with holding_site_lock(site.fleet.folder):
        unfiled = _file_the_queue(site)
        done = _run(site, how)
    return done.model_copy(update={"open": done.open | unfiled, "complete": done.complete and not unfiled})


def run_filed(site: Coordinator, **options: Any) -> Erased:
    """As `run`, for the service, which files the queued requests by itself."""
    return _run(site, _Options.of(**options))


def _file_the_queue(site: Coordinator) -> dict[str, tuple[PendingStep, ...]]:
    """Returns what stands in the way of those that cannot be filed as they are."""
    unfiled = {}
    for queued in RequestQueue(site.fleet.folder).all():
        try:
            file_queued(site, queued)
        except InputError as error:
            fix = f"open it anew, after: splitaudit erasure cancel {queued.request.name}"
            unfiled[queued.request.name] = (PendingStep(step="exclude", what=str(error), fix=fix),)
    return dict(unfiled)


def check_options(**options: Any) -> None:
    """Validates the options of `run` without running it."""
    _Options.of(**options)


def collect(site: Coordinator, present: Collection[str]) -> Erased:
    """The confirmations of those edges, for requests that wait for nothing else."""
    waiting = [
        name
        for name in site.fleet.registry().open_erasures
        if (visits := RequestFolder(site.fleet, name).visits())
        and set(present) - {SERVER, *(edge for each in visits for edge in each.roll.present)}
    ]
    return _run(site, _Options.of(), waiting) if waiting else Erased()


def _run(site: Coordinator, how: _Options, waiting: Sequence[str] | None = None) -> Erased:
    with holding_site_lock(site.fleet.folder):
        done, names = work_on(site, partial(_retrain, how, waiting))
        if names is None:
            return done
        site.fleet.progress("Rolling out, and deleting old models", 0)
        done = work_on(site, partial(_replace, how, done, names))
        site.fleet.progress("Signing the receipts", 0)
        return work_on(site, partial(_sign, how, done, names)) if names else done


def _read(cluster: Cluster, names: Sequence[str] | None = None) -> list[Request]:
    requests = cluster.fleet.registry().open_erasures
    return [
        Request.read(cluster.fleet, name, each)
        for name, each in requests.items()
        if names is None or name in names
    ]


def _awaited(cluster: Cluster, request: Request) -> tuple[PendingStep, ...]:
    """What must be known before any work for it can begin."""
    left, revoked = unresolved(request) + unplaced(cluster, request.name), cluster.fleet.registry().revoked
    away = [edge for edge in request.filed.unasked if edge not in revoked]
    if away and not request.ambiguity and (left or request.filed.forget.edge):
        what = f"{listing(away)} has yet to say which samples it names"
        left.insert(
            0, PendingStep(step="away", what=what, fix="run this again when it is back, or revoke it")
        )
    return tuple(left)


def _preview(how: _Options, new: tuple[str, Erasure, int] | None, cluster: Cluster, _: Finder) -> Erased:
    """Changes nothing."""
    requests, live, registry = _read(cluster), last_live(cluster), cluster.fleet.registry()
    if new and not already(cluster, *new[:2], ("open", "closed")):
        requests.append(drafted(cluster, new[0], new[1], live, new[2]))
    elif new and (filed := registry.erasures[new[0]]).state == "closed":
        matched = {
            new[0]: exclude(cluster, Request.read(cluster.fleet, new[0], filed), cluster.edges, trial=True)
        }
        return Erased(
            dry_run=True, matched=matched, deleting=(new[0],) * how.delete_originals, away=cluster.away
        )
    matched = {each.name: exclude(cluster, each, cluster.edges, trial=True) for each in requests}
    left = {each.name: found for each in requests if (found := _awaited(cluster, each))}
    progresses = visit(
        cluster, [each for each in requests if each.name not in left], registry.versions[live].version
    )
    done = Erased(
        dry_run=True,
        open=left,
        matched=matched,
        before=live,
        retired=purge.to_retire(cluster, progresses)[0],
        deleting=tuple(each.name for each in requests if how.deletes(each)),
        away=cluster.away,
        warnings=tuple(
            f"{edge} is away, so no receipt can be signed until it is back." for edge in cluster.away
        ),
    )
    try:
        plan = retraining.plan_retrain(cluster, live, progresses, how.fallback, how.skip_away)
    except (UnrepeatableError, EdgeNeededError) as error:
        return done.model_copy(update={"blocked": str(error), "exact": False})
    return done.model_copy(update=_cost(plan) | {"passes": plan.passes})


def _cost(plan: retraining.Retrain) -> dict[str, Any]:
    start = plan.repeat.start if plan.repeat else None
    steps = len(plan.repeat.steps) if plan.repeat else 1
    return {
        "start": start and start.digest(),
        "steps": steps,
        "samples": plan.samples,
        "exact": plan.how.exact,
        "missing": dict(plan.missing),
    }


def _retrain(
    how: _Options, waiting: Sequence[str] | None, cluster: Cluster, find: Finder
) -> tuple[Erased, list[str] | None]:
    """Makes a version that never read the data. Also returns the requests that it serves, or None to stop."""
    requests, live, registry = _read(cluster, waiting), last_live(cluster), cluster.fleet.registry()
    left = {each.name: found for each in requests if (found := _awaited(cluster, each))}
    ready, done = (
        [each for each in requests if each.name not in left],
        Erased(open=left, before=live, version=live, away=cluster.away),
    )
    purge.check_ready(cluster, requests, how.out)
    for request in (each for each in requests if how.deletes(each) and not each.filed.deletion_asked):
        purge.require_deletable(cluster, request)
    asked = {each.name: {"deletion_asked": True} for each in requests if how.deletes(each)}
    cluster.fleet.change_registry(lambda registry: amended(registry, asked))
    if not ready and cluster.attestation.version:
        return done, None
    retraining.restore_base(find, live, how.fallback)
    old = registry.versions[live]
    progresses = visit(cluster, ready, old.version)
    dirty = [each.request.name for each in progresses if not is_clean(old.version, [each])]
    served = [each.name for each in ready if each.name not in dirty]
    if waiting is not None or not (dirty or old.retired):
        return done, served or None

    def held(step: str, what: str, fix: str, **more: Any) -> tuple[Erased, list[str] | None]:
        """The requests that need no retrain go on."""
        why = (PendingStep.model_validate({"step": step, "what": what, "fix": fix}),)
        return done.model_copy(update={"open": left | dict.fromkeys(dirty, why), **more}), served or None

    try:
        plan = retraining.plan_retrain(cluster, live, progresses, how.fallback, how.skip_away)
    except (UnrepeatableError, EdgeNeededError) as error:
        if not served:
            raise
        return held(
            "away" if isinstance(error, EdgeNeededError) else "unlearn", str(error), "splitaudit erasure run"
        )
    version, passes = retraining.retrain(find, plan, how.fallback)
    accuracy = compared(cluster, version, how.max_accuracy_drop)
    cost = _cost(plan) | {"passes": passes, "accuracy": accuracy}
    if reason := _reason_to_hold_back(cluster, plan, accuracy, how.max_accuracy_drop):
        what = f"version {short(version.digest())} is ready, but {reason}. Nothing was deleted"
        return held("rollout", what, _choices(plan), held_back=True, **cost)
    return done.model_copy(update=cost | {"version": version.digest()}), [each.name for each in ready]


def _reason_to_hold_back(
    cluster: Cluster, plan: retraining.Retrain, accuracy: Accuracy | None, most_drop: float | None
) -> str | None:
    """The rollout deletes the old model, so nothing would be left to go back to."""
    if accuracy and accuracy.exceeds(most_drop):
        return f"accuracy would fall from {accuracy.before:.1%} to {accuracy.after:.1%}"
    if most_drop is None and plan.depleted and cluster.attestation.version:
        summaries = survey(cluster.evidence, cluster.edges, Forget()).values()
        unmeasured = [
            name
            for label, name in enumerate(cluster.classes)
            if label in plan.depleted
            and sum(each.test[label] for each in summaries if each.test[label:]) < FEWEST_TESTED
        ]
        if unmeasured:
            return (
                f"much of the class {listing(unmeasured)} is missing, and no test data shows what that costs"
            )
    return None


def _choices(plan: retraining.Retrain) -> str:
    missing = listing([f"{count:,} on {edge}" for edge, count in plan.missing.items()])
    choices = [f"bring back the samples that are missing ({missing})"] if missing else []
    choices += ["train a better model with `splitaudit train --activate`"]
    return f"{', or '.join(choices)}, and run this again; or accept it with --max-accuracy-drop 100%"


def _replace(how: _Options, done: Erased, names: Sequence[str], cluster: Cluster, find: Finder) -> Erased:
    """Verifies the version by the signed logs. Only then does it roll out, retire and purge."""
    assert done.version is not None
    with changing_alone(cluster) as serving:
        if serving.found.version not in (None, done.before, done.version):
            raise NodeError("another version went live during the retrain; run the command again")
        requests, version = _read(cluster, names), find.registered(done.version)
        progresses = visit(cluster, requests, version)
        if unclean := [each.request.name for each in progresses if not is_clean(version, [each])]:
            raise IntegrityError(
                f"the signed logs do not show version {short(done.version)} free of the data of "
                f"{listing(unclean)}. "
                "Nothing was deleted. Run the command again, with every edge that took part in its training."
            )
        purge.check_receipts_fit(cluster, progresses, how.out)
        # From here on there is no way back. A bare id may yet turn out to be ambiguous, so its file waits.
        wanted = [each for each in requests if how.deletes(each) and purge.is_settled(cluster, each)]
        # Files that an edge may not delete must not keep the data in the model. The receipt names them.
        obstacles = {each.name: purge.obstacle_to_deleting(cluster, each) for each in wanted}
        deleting = [name for name, obstacle in obstacles.items() if not obstacle]
        changes = {each.name: {"version": "", "delete_originals": each.name in deleting} for each in requests}
        require_no_hold(cluster.fleet, cluster.fleet.registry(), names)
        cluster.fleet.change_registry(
            lambda registry: amended(registry, changes) | purge.freed(registry, version, names)
        )
        leave_notes(cluster.fleet, cluster.fleet.registry(), (*cluster.edges, *cluster.replicas))
        stranded = [e for e in cluster.edges if not cluster.states.holder_of(version.state_of(e))]
        if stranded and serving.on[SERVER] == [version]:
            for edge in stranded:  # the server refuses it anyway, and no edge at hand has the new half
                serving.switch(edge, [], "its version was retired")
        elif serving.found.problems or any(each != [version] for each in serving.on.values()):
            roll_out(cluster, version, unverified=True, past_erasure=True)
        retired = purge.retire_and_purge(cluster, progresses, deleting)
    warnings = tuple(f"The originals of {name} stay: {why}." for name, why in obstacles.items() if why)
    return done.model_copy(update={"retired": retired, "deleting": tuple(deleting), "warnings": warnings})


def _sign(how: _Options, done: Erased, names: Sequence[str], cluster: Cluster, find: Finder) -> Erased:
    """Has the nodes at hand confirm, and closes each request that no node is missing from."""
    assert done.version is not None
    fleet, ca, left, receipts = cluster.fleet, cluster.fleet.keyring.trust, dict(done.open), {}
    warnings = [*done.warnings, *(done.accuracy.warnings if done.accuracy else ())]
    reports: dict[str, ReceiptReport] = {}
    with cluster.leases.alone():
        for progress in visit(cluster, _read(cluster, names), find.registered(done.version)):
            request, folder = progress.request, RequestFolder(fleet, progress.request.name)
            if found := progress.left(cluster):
                folder.keep_visits(progress.visits)
                left[request.name] = found
                continue
            checked = check_content(content := progress.receipt(cluster), ca)
            if checked.erasure is None:
                raise IntegrityError(f"the receipt of {request.name} would fail its check: {checked.problem}")
            write_atomically(folder.receipt, content)
            place = how.out / request.name if how.out else folder.path
            receipts[request.name] = str(hand_over(place, content, checked, ca, request.key))
            reports[request.name] = checked.erasure
            warnings += checked.erasure.warnings
        closing = {
            name: {"state": "closed", "version": done.version, "opened": report.opened.isoformat()}
            for name, report in reports.items()
        }
        fleet.change_registry(lambda registry: amended(registry, closing))
        after_closing(cluster, reports)
    asked_for = [how.only] if how.only else [*reports, *left]
    found_now = {
        "complete": all(name in reports and reports[name].complete for name in asked_for),
        "remains": {name: tuple(report.remains) for name, report in reports.items()},
        "away": done.away | cluster.away,
        "closed": tuple(receipts),
        "receipts": receipts,
        "open": left,
        "warnings": tuple(dict.fromkeys(warnings)),
    }
    return done.model_copy(update=found_now)

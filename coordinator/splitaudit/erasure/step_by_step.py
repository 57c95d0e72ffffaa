"""`erasure`: a request, step by step. Each step can be run again after an interruption."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import date, datetime, timedelta, timezone
from pathlib import Path

from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.session import Cluster
from splitaudit.erasure import marks, pipeline
from splitaudit.erasure.basis import TESTS
from splitaudit.erasure.filing import new_casework, record_request, withdraw_unfiled
from splitaudit.erasure.follow_up import finish
from splitaudit.erasure.look_alikes import decide_on, find
from splitaudit.erasure.options import ErasureOptions, check_decision
from splitaudit.erasure.relocation import relocate_on
from splitaudit.inputs.records import Records
from splitaudit.judging.results import PendingStep
from splitaudit.judging.rules.v1.receipt import could_be_accepted
from splitaudit.judging.verdicts import PASS
from splitaudit.reports.outcomes import Erased, ErasureStatus, ListedRequest, Requests
from splitaudit.reports.receipts import ErasureReport
from splitaudit.requests.closing import (
    checked_receipt,
    copy_receipt,
    discard_draft,
    settle_ended,
    stored_receipt,
)
from splitaudit.requests.confirmation import unconfirmed_by
from splitaudit.requests.folder import RequestFolder
from splitaudit.requests.forget_sets import Erasure, ids_of, what_it_names
from splitaudit.requests.pending_steps import paused, survey_request
from splitaudit.requests.queue import RequestQueue
from splitaudit.requests.request import read_open_requests
from splitaudit.requests.restore_sync import hold_on
from splitaudit.store.requests import Stage
from splitaudit.versions.activation import last_live
from splitaudit.versions.finder import Finder
from splitaudit.workflows.coordinator import Coordinator, bring_up_to_date, look_at, work_on
from splitaudit_common.errors import InputError, listing
from splitaudit_common.evidence.casework import Person
from splitaudit_common.evidence.requests import Decision
from splitaudit_common.evidence.version import DUE_DAYS, ErasureRequest
from splitaudit_common.files import check_out
from splitaudit_common.registry import transitions


def begin(
    site: Coordinator,
    name: str,
    forget: Erasure,
    *,
    due_days: int = DUE_DAYS,
    received: date | str | None = None,
    reference: str = "",
) -> ErasureStatus:
    """Puts the data on every edge's exclusion list, and keeps what is live as the before-version."""
    record_request(site, name, forget, due_days, new_casework(site.fleet, received, reference))
    work_on(site, lambda cluster, _: pipeline.exclude(cluster, replace(ErasureOptions.of(), only=(name,))))
    return status(site, name)


def _listed(name: str, request: ErasureRequest, stage: Stage, what: str) -> ListedRequest:
    opened, time = datetime.fromisoformat(request.opened), datetime.now(timezone.utc)
    return ListedRequest(
        name=name,
        state=request.state,
        stage=stage,
        what=what,
        opened=opened,
        due=request.due,
        age_days=max(0, (time - opened) / timedelta(days=1)) if request.is_outstanding else None,
        overdue=request.is_outstanding and time >= request.due,
        complete=request.is_complete,
        remains=request.remains or (),
        tested=request.tested,
        casework=request.casework,
    )


def list_requests(site: Coordinator) -> Requests:
    """Lists the requests, and needs only the server. Those that need work come first, by their due dates."""
    fleet, classes = site.fleet, site.fleet.server.describe().layout.classes
    settle_ended(fleet)
    filed, stage = fleet.registry().snapshot().erasures, fleet.database.requests.stage
    listed = [
        _listed(name, request, stage(name), what_it_names(fleet, name, request, classes))
        for name, request in filed.items()
    ]
    for queued in RequestQueue(fleet).all():
        listed.append(_listed(queued.request.name, queued.as_request, "queued", queued.request.what))
    return Requests(
        requests=tuple(sorted(listed, key=lambda request: (request.age_days is None, request.due)))
    )


def _status_of_ended(fleet: Fleet, known: ErasureStatus) -> ErasureStatus:
    receipt = stored_receipt(fleet, known.name)
    if not receipt.exists():
        return known
    remains = () if known.request.is_complete else checked_receipt(fleet, known.name)[2].remains
    return known.replacing(receipt=str(receipt), remains=remains)


def _status_of_confirming(fleet: Fleet, known: ErasureStatus) -> ErasureStatus:
    owing = unconfirmed_by(fleet, known.name)
    what = f"no confirmation from {listing(owing)}" if owing else "a last confirmation"
    left = PendingStep(step="away" if owing else "purge", what=what, fix="splitaudit erasure run")
    return known.replacing(left=(left, *paused(known.name, known.request)))


def _status_on(cluster: Cluster, name: str) -> ErasureStatus:
    return survey_request(cluster, name, cluster.attestation.version)[0]


def status(site: Coordinator, name: str | None = None) -> ErasureStatus:
    """Returns the status of this request, or of the one that was opened last. This changes nothing."""
    fleet, registry = site.fleet, site.fleet.registry()
    settle_ended(fleet)
    queued = {queued.request.name: queued for queued in RequestQueue(fleet).all()}
    if name is None and not (registry.erasures or queued):
        raise InputError("no erasure request has been opened")
    chosen = [*registry.erasures, *queued][-1] if name is None else name
    if chosen in queued:
        left = PendingStep(
            step="exclude", what="no node has been told of it yet", fix="splitaudit erasure run"
        )
        return ErasureStatus(name=chosen, request=queued[chosen].as_request, stage="queued", left=(left,))
    request, stage = registry.named_request(chosen), fleet.database.requests.stage(chosen)
    known = ErasureStatus(name=chosen, request=request, stage=stage)
    if stage in ("closed", "cancelled"):
        return _status_of_ended(fleet, known)
    if stage == "confirming":
        return _status_of_confirming(fleet, known)
    return look_at(site, lambda cluster, _: _status_on(cluster, chosen))


def relocate(site: Coordinator, name: str, records: Records | None = None) -> ErasureStatus:
    """Takes the operator's word for the ids that a request's records have now. None means they are gone."""
    work_on(site, lambda cluster, _: relocate_on(cluster, name, ids_of(cluster, records) if records else ()))
    return status(site, name)


def decide(
    site: Coordinator, name: str, look_alikes: Decision, ids: Sequence[str] | None = None
) -> ErasureStatus:
    """Says whether a request's look-alikes are its data: all, or those in `ids`, each as `EDGE:ID`."""
    check_decision(look_alikes)
    samples = None
    if ids is not None:
        records = find(site, erasure=name, previews=True).records
        waiting = {
            f"{record.edge}:{record.id}": record.sample for record in records if record.how == "look-alike"
        }
        if unknown := [repr(each) for each in ids if each not in waiting]:
            raise InputError(f"{name} has no look-alike {listing(unknown)}. Write each as EDGE:ID.")
        samples = [waiting[each] for each in ids]
    decide_on_samples(site, name, look_alikes, samples)
    return status(site, name)


def decide_on_samples(
    site: Coordinator, name: str, decision: Decision, samples: Sequence[str] | None, by: Person | None = None
) -> None:
    if site.fleet.registry().named_request(name).state == "closed":
        finish(site, name, look_alikes=decision, samples=samples, by=by)
    else:
        work_on(site, lambda cluster, _: decide_on(cluster, name, decision, samples, by))


def lift(site: Coordinator, name: str) -> ErasureStatus:
    """Lets the site train on what comes from a closed request's subject from now on."""
    bring_up_to_date(site)  # What has come so far must be seen while the bar still holds.
    site.fleet.change(transitions.Lift(name=name))
    bring_up_to_date(site)
    return status(site, name)


def accept(site: Coordinator, name: str) -> ErasureStatus:
    """Rests the request on a logged retrain, where verification could not decide. The receipt says so."""

    def step(run: pipeline.Run, cluster: Cluster, _: Finder) -> None:
        found = _status_on(cluster, name)
        if found.verdicts and all(judged.verdict == PASS for judged in found.verdicts.values()):
            return  # Rules 3 pass a logged retrain, so there is nothing left to accept.
        if not (found.version and could_be_accepted(found.verdicts)):
            raise InputError("only an inconclusive version from `unlearn --method retrain` can be accepted")
        site.fleet.change(transitions.Accept(name=name, version=found.version))

    _take_step(site, name, step)
    return status(site, name)


def purge(site: Coordinator, name: str) -> ErasureStatus:
    """Deletes leftover states, optimisers and decoded copies, on the nodes that are present."""

    def step(run: pipeline.Run, cluster: Cluster, finder: Finder) -> None:
        requests = read_open_requests(site.fleet, run.requests)
        pipeline.verify(
            cluster, run, TESTS.gather(cluster, requests, finder.registered(run.version, retired=True))
        )
        marks.require_gone(cluster, run.requests, run.version)
        pipeline.purge(cluster, run)

    _take_step(site, name, step)
    return status(site, name)


def close(site: Coordinator, name: str, out: Path | str | None = None) -> ErasureStatus:
    """Signs the receipt once no step is left. Keeps it in the request's folder, and a copy in `out`."""
    check_out(out)
    fleet = site.fleet
    if fleet.registry().named_request(name).state != "closed":
        _take_step(site, name, pipeline.sign)
    receipt, report = copy_receipt(fleet, name, None if out is None else Path(out))
    verdicts = report.verdicts if isinstance(report, ErasureReport) else {}
    version = report.question.version
    return status(site, name).replacing(
        receipt=str(receipt),
        verdicts=verdicts,
        warnings=report.warnings,
        version=version and version.digest(),
    )


def cancel(site: Coordinator, name: str) -> ErasureStatus:
    """Ends an open request, so that its data may be trained on again. It works even if its ids are lost."""
    if site.fleet.registry().site.restored:  # The nodes may know that it has been closed.
        bring_up_to_date(site)
    settle_ended(site.fleet)
    if (queued := RequestQueue(site.fleet).get(name)) and queued.request.name == name:
        withdraw_unfiled(
            site, queued
        )  # If a filed request has the same name, it is for other data, and stays.
        return ErasureStatus(
            name=name, request=queued.as_request.replacing(state="cancelled"), stage="cancelled"
        )
    registry = site.fleet.registry()
    state, others = registry.named_request(name).state, set(registry.barred) - {name}
    if state == "open" and (hold := hold_on(site.fleet, registry, others)):
        raise InputError(f"{name} cannot be cancelled yet: {hold}")
    if state != "cancelled":
        site.fleet.change(transitions.Cancel(name=name))
    discard_draft(site.fleet, name)
    RequestFolder(site.fleet, name).receipt.unlink(missing_ok=True)  # A restored backup may have brought one.
    bring_up_to_date(site)
    return status(site, name)


def _take_step(site: Coordinator, name: str, step: Callable[[pipeline.Run, Cluster, Finder], object]) -> None:
    """Takes one request through a stage, while no other coordinator can change what is served."""
    if steps := paused(name, site.fleet.registry().open_request(name)):
        raise InputError(f"{name} cannot go on, since {steps[0].what}. See: {steps[0].fix}")

    def work(cluster: Cluster, finder: Finder) -> None:
        with cluster.leases.alone():
            if site.fleet.registry().named_request(name).state == "open":
                step(
                    pipeline.Run(ErasureOptions.of(), (name,), last_live(cluster), Erased(), basis=TESTS),
                    cluster,
                    finder,
                )

    work_on(site, work)

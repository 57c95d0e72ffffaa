"""`erasure`: a request, step by step. Each step can be run again after an interruption."""

from collections.abc import Callable, Sequence
from datetime import datetime, timedelta, timezone
from pathlib import Path

from splitaudit.cluster.session import Cluster
from splitaudit.erasure.filing import record_request
from splitaudit.erasure.relocation import relocate_on
from splitaudit.judging.questions import ErasureQuestion
from splitaudit.judging.results import PendingStep
from splitaudit.judging.rules.v1.receipt import could_be_accepted
from splitaudit.reports.checking import check_content
from splitaudit.reports.outcomes import ErasureStatus, ListedRequest, Requests
from splitaudit.reports.receipts import ErasureReport
from splitaudit.reports.record import RECEIPT_FORMAT, Receipt, ReceiptStatement
from splitaudit.reports.writing import check_out, check_size, signed, witnessed
from splitaudit.requests import transitions
from splitaudit.requests.closing import (
    after_closing,
    checked_receipt,
    copy_receipt,
    opened_by_now,
    settle_ended,
)
from splitaudit.requests.folder import RequestFolder, amend
from splitaudit.requests.forget_sets import Erasure, Records, ids_of, what_it_names
from splitaudit.requests.ledger import reconcile
from splitaudit.requests.notes import leave_notes_now
from splitaudit.requests.pending_steps import filed_results, survey_request
from splitaudit.requests.queue import QueuedRequest, RequestQueue
from splitaudit.requests.restore_sync import hold_on
from splitaudit.requests.transitions import named_request, open_request
from splitaudit.versions.activation import changing_alone
from splitaudit.versions.finder import Finder
from splitaudit.workflows.coordinator import Coordinator, bring_up_to_date, work_on
from splitaudit_common.errors import InputError, IntegrityError, NodeError, listing
from splitaudit_common.evidence.version import DUE_DAYS, ErasureRequest
from splitaudit_common.files import write_atomically


def begin(site: Coordinator, name: str, forget: Erasure, *, due_days: int = DUE_DAYS) -> ErasureStatus:
    """Puts the data on every edge's exclusion list, and keeps what is live as the before-version."""
    record_request(site, name, forget, due_days)
    return status(site, name)


def _listed(name: str, request: ErasureRequest, what: str) -> ListedRequest:
    opened, time = datetime.fromisoformat(request.opened), datetime.now(timezone.utc)
    return ListedRequest(
        name=name,
        state=request.state,
        what=what,
        opened=opened,
        due=request.due,
        age_days=max(0, (time - opened) / timedelta(days=1)) if request.is_outstanding else None,
        overdue=request.is_outstanding and time >= request.due,
        complete=request.is_complete,
        remains=request.remains or (),
        tested=request.tested,
    )


def list_requests(site: Coordinator) -> Requests:
    """Lists the requests, and needs only the server. Those that need work come first, by their due dates."""
    fleet, classes = site.fleet, site.fleet.server.describe().layout.classes
    queued = {each.request.name: each for each in RequestQueue(fleet.folder).all()}
    filed = settle_ended(fleet, reconcile(fleet)).erasures
    found = [_listed(name, each, what_it_names(fleet, name, each, classes)) for name, each in filed.items()]
    found += [
        _listed(name, each.as_request, each.request.what)
        for name, each in queued.items()
        if name not in filed
    ]
    return Requests(requests=tuple(sorted(found, key=lambda each: (each.age_days is None, each.due))))


def _status_of_ended(site: Coordinator, name: str, request: ErasureRequest) -> ErasureStatus:
    receipt = RequestFolder(site.fleet, name).receipt
    if not receipt.exists():
        return ErasureStatus(name=name, request=request)
    remains = () if request.is_complete else tuple(checked_receipt(site.fleet, name)[2].remains)
    return ErasureStatus(name=name, request=request, receipt=str(receipt), remains=remains)


def status(site: Coordinator, name: str | None = None) -> ErasureStatus:
    """Returns the status of this request, or of the one that was opened last."""
    fleet = site.fleet
    registry = settle_ended(fleet, reconcile(fleet))
    queued = {
        e.request.name: e for e in RequestQueue(fleet.folder).all() if e.request.name not in registry.erasures
    }
    if name is None and not (registry.erasures or queued):
        raise InputError("no erasure request has been opened")
    chosen = [*registry.erasures, *queued][-1] if name is None else name
    if chosen in queued:
        left = PendingStep(
            step="exclude", what="no node has been told of it yet", fix="splitaudit erasure run"
        )
        return ErasureStatus(name=chosen, request=queued[chosen].as_request, left=(left,))
    request = named_request(registry, chosen)
    if request.state != "open":
        return _status_of_ended(site, chosen, request)
    if visits := RequestFolder(fleet, chosen).visits():  # `erasure run` has begun to close it.
        seen = {edge for each in visits for edge in each.roll.present} | {*registry.revoked}
        everyone = dict.fromkeys((*fleet.edges(), *request.edges, *registry.edges, *registry.replicas))
        owing = [node for node in everyone if node not in seen]
        what = f"no confirmation from {listing(owing)}" if owing else "a last confirmation"
        left = PendingStep(step="away" if owing else "purge", what=what, fix="splitaudit erasure run")
        return ErasureStatus(name=chosen, request=request, left=(left,))
    return work_on(site, lambda cluster, _: survey_request(cluster, chosen, cluster.attestation.version)[0])


def relocate(site: Coordinator, name: str, records: Records | None = None) -> ErasureStatus:
    """Takes the operator's word for the ids that a request's records have now. None means they are gone."""
    ids = ids_of(records) if records else ()
    work_on(site, lambda cluster, _: relocate_on(cluster, name, ids))
    return status(site, name)


def accept(site: Coordinator, name: str) -> ErasureStatus:
    """Rests the request on a logged retrain, where verification could not decide. The receipt says so."""

    def step(_: Cluster, found: ErasureStatus, __: ErasureQuestion) -> None:
        if not could_be_accepted(found.verdicts):
            raise InputError("only an inconclusive version from `unlearn --method retrain` can be accepted")
        amend(site.fleet, name, accepted=found.version)

    _take_step(site, name, step)
    return status(site, name)


def purge(site: Coordinator, name: str) -> ErasureStatus:
    """Deletes leftover states, optimisers and decoded copies, on the nodes that are present."""

    def step(cluster: Cluster, found: ErasureStatus, _: ErasureQuestion) -> None:
        _refuse(f"{name} cannot be purged", [e for e in found.left if e.step not in ("purge", "away")])
        cluster.purge(name)

    _take_step(site, name, step)
    return status(site, name)


def close(site: Coordinator, name: str, out: Path | str | None = None) -> ErasureStatus:
    """Signs the receipt once no step is left. Keeps it in the request's folder, and a copy in `out`."""
    check_out(out)
    fleet, folder = site.fleet, RequestFolder(site.fleet, name)

    def step(cluster: Cluster, found: ErasureStatus, question: ErasureQuestion) -> None:
        _refuse(f"{name} cannot be closed", found.left)
        filed = zip(folder.verifications(), filed_results(fleet, name), strict=True)
        verifications = tuple(e for e, r in filed if any(c.version == found.version for c in r.claims))
        receipt = Receipt(
            **witnessed(cluster, RECEIPT_FORMAT), question=question, verifications=verifications
        )
        content = signed(cluster, ReceiptStatement.about(receipt)).to_json()
        checked = check_content(content, fleet.keyring.trust)
        if checked.erasure is None:
            raise IntegrityError(f"the receipt would fail its check: {checked.problem}")
        check_size(content, "the receipt", f"Delete repeats from {folder.path}.")
        write_atomically(folder.receipt, content)
        fleet.change_registry(
            lambda registry: transitions.close_on_tests(registry, name, found.version or "")
        )
        after_closing(cluster, {name: checked.erasure})

    if (request := named_request(fleet.registry(), name)).state != "closed":
        amend(fleet, name, opened=opened_by_now(request))
        _take_step(site, name, step)
    reconcile(fleet)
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
    """Ends an open request, so that its data may be trained on again. It works if its folder is lost."""
    if site.fleet.registry().restored:  # The nodes may know that it has been closed.
        bring_up_to_date(site)
    queue = RequestQueue(site.fleet.folder)
    if name not in reconcile(site.fleet).erasures and (queued := queue.get(name)):
        withdraw_unfiled(site, queued)
        queue.remove(name)
        return status(site, queued.request.name)
    request = named_request(registry := reconcile(site.fleet), name)
    others = set(registry.barred) - {name}
    if request.state == "open" and (hold := hold_on(site.fleet, registry, others)):
        raise InputError(f"{name} cannot be cancelled yet: {hold}")
    if request.state == "open" and request.delete_originals:
        raise InputError(f"{name} has begun to delete its originals. Finish it with: splitaudit erasure run")
    if request.state != "cancelled":
        amend(site.fleet, name, state="cancelled")
    RequestFolder(site.fleet, name).receipt.unlink(missing_ok=True)  # An interrupted `close` leaves one.
    bring_up_to_date(site)
    return status(site, name)


def withdraw_unfiled(site: Coordinator, queued: QueuedRequest) -> None:
    """Cancels a request that was only queued. It is listed all the same, so that no restore revives it."""
    name, request = queued.request.name, queued.as_request
    site.fleet.change_registry(lambda registry: transitions.withdraw(registry, name, request))
    reconcile(site.fleet)
    leave_notes_now(site.fleet.file)


def _take_step(
    site: Coordinator, name: str, step: Callable[[Cluster, ErasureStatus, ErasureQuestion], None]
) -> None:
    """Calls `step` with the request's status, while no other coordinator can change what is served."""
    open_request(site.fleet.registry(), name)

    def work(cluster: Cluster, _: Finder) -> None:
        with changing_alone(cluster) as serving:
            if named_request(site.fleet.registry(), name).state == "open":
                step(cluster, *survey_request(cluster, name, serving.found.version))

    work_on(site, work)


def _refuse(doing: str, left: Sequence[PendingStep]) -> None:
    if left:
        fault = NodeError if any(each.step == "away" for each in left) else IntegrityError
        raise fault(f"{doing} yet. Left: " + "; ".join(f"{e.step} ({e.what}): {e.fix}" for e in left))

"""Opening an erasure request. It is recorded whatever state the nodes and their data are in."""

import logging
from datetime import date

from splitaudit.cluster.classes import add_classes
from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.session import Cluster
from splitaudit.judging.results import PendingStep
from splitaudit.requests.approvals import approvals_for
from splitaudit.requests.drafting import check_name, drafted, exists_already, new_classes_in
from splitaudit.requests.exclusions import spread_exclusions
from splitaudit.requests.forget_sets import EdgeData, Erasure, Requested
from splitaudit.requests.notes import leave_notes, leave_notes_now
from splitaudit.requests.queue import NewRequest, QueuedRequest, RequestQueue
from splitaudit.requests.restore_sync import check_may_file
from splitaudit.versions.activation import last_live
from splitaudit.versions.finder import Finder
from splitaudit.versions.registration import LIVE, register
from splitaudit.workflows.coordinator import Coordinator, bring_up_to_date, work_on
from splitaudit_common.documents import checked, now
from splitaudit_common.errors import InputError, IntegrityError, NodeError
from splitaudit_common.evidence.casework import Casework, check_received
from splitaudit_common.evidence.version import DUE_DAYS, ErasureRequest
from splitaudit_common.registry import transitions

logger = logging.getLogger("splitaudit.notes")


def new_casework(fleet: Fleet, received: date | str | None, reference: str) -> Casework:
    approvals = approvals_for(fleet, "the request")
    casework = checked(Casework, received=received, reference=reference, approvals=approvals)
    check_received(casework.received)
    return casework


def _require_same_terms(name: str, known: ErasureRequest, due_days: int, given: Casework) -> None:
    """Refuses a repeat of a command that has other terms. One that leaves them out is the same."""
    if due_days not in (DUE_DAYS, known.due_days):
        raise InputError(f"{name} was given {known.due_days} days. For more, see: splitaudit erasure extend")
    if not known.casework.agrees_with(given.received, given.reference):
        raise InputError(
            f"{name} has another reference, or was received on another date. "
            f"Correct that with: splitaudit erasure amend {name}"
        )


def record_request(
    site: Coordinator,
    name: str,
    forget: Erasure,
    due_days: int,
    casework: Casework,
    may_repeat: tuple[str, ...] = ("open",),
    delete_originals: bool = False,
) -> None:
    """Files a command's request. If the nodes cannot take it now, it is queued and the error is raised."""
    check_name(name)
    queue = RequestQueue(site.fleet)
    queued = queue.get(name)
    if known := queued.as_request if queued else site.fleet.database.registry.erasures.get(name):
        _require_same_terms(name, known, due_days, casework)
    if isinstance(forget, Requested):
        return (
            file_queued(site, queued) if queued else _file(site, name, forget, due_days, casework, may_repeat)
        )
    new = NewRequest.of(name, forget, due_days, delete_originals)
    if queued and queued.request.data == new.data:
        return file_queued(site, queued)
    if queued and name not in site.fleet.database.registry.erasures:
        raise InputError(f"another erasure request called {queued.request.name} is waiting for the nodes")
    try:
        _file(site, name, forget, due_days, casework, may_repeat)
    except (NodeError, IntegrityError):
        if site.fleet.database.registry.request_in_any_case(name):
            raise
        new.check()
        site.fleet.edges([forget.name] if isinstance(forget, EdgeData) else ())
        queue.put(QueuedRequest(format=1, request=new, time=now(), casework=casework))
        logger.warning(
            f"Request {name} is recorded, and waits for the nodes. Then run: splitaudit erasure run"
        )
        raise


def cannot_be_filed(queued: QueuedRequest, error: InputError) -> tuple[PendingStep, ...]:
    fix = f"open it anew, after: splitaudit erasure cancel {queued.request.name}"
    return (PendingStep(step="exclude", what=str(error), fix=fix, needs="correction"),)


def withdraw_unfiled(site: Coordinator, queued: QueuedRequest) -> None:
    """Cancels a request that was only queued. It is listed all the same, so that no restore revives it."""
    site.fleet.change(transitions.Cancel(name=queued.request.name, unfiled=queued.as_request))
    RequestQueue(site.fleet).remove(queued.request.name)
    leave_notes_now(site.fleet.file)


def file_queued(site: Coordinator, queued: QueuedRequest) -> None:
    """Files a request from the queue, with the date on which it came. It stays there if that fails."""
    new = queued.request
    if site.fleet.registry().site.restored:  # The nodes may know what became of it.
        bring_up_to_date(site)
    if new.corrects and (mistaken := RequestQueue(site.fleet).get(new.corrects)):
        withdraw_unfiled(site, mistaken)
    if new.name not in site.fleet.registry().erasures:
        _file(site, new.name, new.erasure, new.due_days, queued.casework, ("open",), queued)
    elif not RequestQueue(site.fleet).is_filed(queued):
        raise InputError("a request of this name has meanwhile been opened, and may be for other data")
    RequestQueue(site.fleet).hand_over(new.name)


def _file(
    site: Coordinator,
    name: str,
    forget: Erasure,
    due_days: int,
    casework: Casework,
    may_repeat: tuple[str, ...],
    queued: QueuedRequest | None = None,
) -> None:
    """Files a request and tells the edges, unless it is already there in a state of `may_repeat`."""
    fleet, opened = site.fleet, queued.time if queued else None
    deletion_asked = bool(queued and queued.request.delete_originals)

    def work(cluster: Cluster, find: Finder) -> None:
        with cluster.leases.alone():
            if exists_already(cluster, name, forget, may_repeat):
                return
            if names := new_classes_in(cluster, forget):
                add_classes(cluster, names)
            # A request must not wait for a rollout to end, or for an edge to catch up.
            served = {tuple(v.digest() for v in cluster.attestation.serving(node)) for node in cluster.nodes}
            if len(served) == 1 and cluster.attestation.version:
                before = find(LIVE)
                request = drafted(cluster, name, forget, before.digest(), due_days, opened)
                if before.digest() not in fleet.registry().versions:  # It has drifted.
                    register(cluster, before, f"before erasure {name}", None, *find.heritage(LIVE))
            else:
                request = drafted(cluster, name, forget, last_live(cluster), due_days, opened)
            check_may_file(fleet, name, request.filed.forget)
            request.write(fleet)
            filed = request.filed.replacing(deletion_asked=deletion_asked, casework=casework)
            fleet.change(transitions.Open(name=name, request=filed))
            leave_notes(fleet, (*cluster.edges, *cluster.replicas))
            spread_exclusions(cluster)

    work_on(site, work)

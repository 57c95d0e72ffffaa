"""A privacy team's work on a request: approving, extending, holding and amending it.

Most of it needs only the server and, for a request that is still queued, not even that.
"""

from collections.abc import Callable
from datetime import date

from splitaudit.erasure.follow_up import finish
from splitaudit.erasure.look_alikes import tell_edges
from splitaudit.reports.outcomes import Handled
from splitaudit.requests.approvals import at_the_keyboard
from splitaudit.requests.notes import leave_notes_now
from splitaudit.requests.queue import RequestQueue
from splitaudit.workflows.coordinator import Coordinator, bring_up_to_date, work_on
from splitaudit_common.documents import checked, now
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.casework import (
    MOST_DAYS,
    Casework,
    Extension,
    LegalHold,
    Person,
    check_received,
)
from splitaudit_common.evidence.version import ErasureRequest
from splitaudit_common.registry import transitions

# Given a request as it stands, this returns the fields of its casework that are to change.
Change = Callable[[ErasureRequest], dict[str, object]]


def _apply(site: Coordinator, name: str, change: Change) -> Handled:
    def casework_after(request: ErasureRequest) -> Casework:
        return checked(Casework, **dict(request.casework) | change(request))

    fleet, queue = site.fleet, RequestQueue(site.fleet)
    with fleet.database.transaction():
        queued = queue.get(name)
        if queued and queued.request.name not in fleet.database.registry.erasures:
            queue.put(queued := queued.replacing(casework=casework_after(queued.as_request)))
            return Handled.of(name, queued.as_request)
    if fleet.registry().site.restored:  # The nodes may know what has become of it.
        bring_up_to_date(site)
    request = fleet.registry().named_request(name)
    registry = fleet.change(
        transitions.NoteCasework(name=name, seen=request, casework=casework_after(request))
    )
    leave_notes_now(fleet.file)  # Otherwise a restore from an older backup would undo a hold.
    return Handled.of(name, registry.erasures[name])


def _require_outstanding(name: str, request: ErasureRequest) -> None:
    if not request.is_outstanding:
        raise InputError(f"erasure request {name} is {request.state}, and nothing is left to do for it")


def _require_reason(reason: str) -> None:
    if not reason.strip():
        raise InputError("give a reason")


def approve(
    site: Coordinator, name: str, delete_originals: bool = False, by: Person | None = None
) -> Handled:
    """Agrees to what somebody else has asked for. `delete_originals` must be as the request has it."""
    approver, look_alikes = by or at_the_keyboard(), list[str]()

    def change(request: ErasureRequest) -> dict[str, object]:
        if request.state == "cancelled" or not (awaited := request.casework.awaited):
            raise InputError(f"{name} awaits no approval")
        if not (of_others := [approval for approval in awaited if approval.asked_by.id != approver.id]):
            raise InputError(f"{approver.name} asked for {awaited[0].of}, so somebody else must approve it")
        if request.deletion_asked != delete_originals:
            does = "deletes" if request.deletion_asked else "does not delete"
            raise InputError(f"{name} {does} its originals, which is not what you were about to approve")
        approvals = [
            approval.replacing(by=approver, given=now()) if approval in of_others else approval
            for approval in request.casework.approvals
        ]
        look_alikes.extend(sample for approval in of_others for sample in approval.look_alikes)
        return {"approvals": approvals}

    handled = _apply(site, name, change)
    if look_alikes:
        work_on(site, lambda cluster, _: tell_edges(cluster, name, "erase", look_alikes))
    if site.fleet.database.registry.has_request(name, "closed") and not handled.casework.is_paused:
        finish(site, name, delete_originals=delete_originals, by=approver)  # No run takes a closed request.
    return handled


def extend(site: Coordinator, name: str, days: int, reason: str) -> Handled:
    """Moves the due date by so many days."""
    _require_reason(reason)
    extension = checked(Extension, days=days, reason=reason)

    def change(request: ErasureRequest) -> dict[str, object]:
        _require_outstanding(name, request)
        if days + sum(earlier.days for earlier in request.casework.extensions) > MOST_DAYS:
            raise InputError(f"a request can be extended by {MOST_DAYS:,} days in all")
        return {"extensions": (*request.casework.extensions, extension)}

    return _apply(site, name, change)


def hold(site: Coordinator, name: str, reason: str) -> Handled:
    """Puts a request on legal hold. Its data stays out of training, and its originals are not deleted."""
    _require_reason(reason)
    legal_hold = checked(LegalHold, reason=reason)

    def change(request: ErasureRequest) -> dict[str, object]:
        _require_outstanding(name, request)
        if request.casework.legal_hold:
            raise InputError(f"{name} is on legal hold already")
        if request.state == "open" and request.delete_originals:
            raise InputError(f"{name} has begun to delete its originals, so it is too late for a hold")
        return {"legal_holds": (*request.casework.legal_holds, legal_hold)}

    return _apply(site, name, change)


def release(site: Coordinator, name: str) -> Handled:
    """Ends a legal hold, so that the next run takes the request."""

    def change(request: ErasureRequest) -> dict[str, object]:
        if request.casework.legal_hold is None:
            raise InputError(f"{name} is not on legal hold")
        holds = request.casework.legal_holds
        return {"legal_holds": [entry.replacing(until=entry.until or now()) for entry in holds]}

    return _apply(site, name, change)


def amend(
    site: Coordinator, name: str, received: date | str | None = None, reference: str | None = None
) -> Handled:
    """Corrects an open request's reference, or its date of receipt. An empty text clears either."""
    given = checked(Casework, received=received or None, reference=reference or "")

    def change(request: ErasureRequest) -> dict[str, object]:
        if request.state != "open":
            raise InputError(f"erasure request {name} is {request.state}, so its particulars are fixed")
        check_received(given.received, request.opened)
        return {
            "received": request.casework.received if received is None else given.received,
            "reference": request.casework.reference if reference is None else given.reference,
            "amended": now(),
        }

    return _apply(site, name, change)

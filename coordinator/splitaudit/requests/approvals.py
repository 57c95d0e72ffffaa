"""On a site that sets `require_approval`, these make a request or a deletion wait for a second person."""

from collections.abc import Sequence

from splitaudit.cluster.fleet import Fleet
from splitaudit.requests.notes import leave_notes_now
from splitaudit.store.actions import local_account
from splitaudit_common.evidence.casework import Approvable, Approval, Person
from splitaudit_common.registry import transitions


def at_the_keyboard() -> Person:
    """Returns whoever runs this command or program."""
    return Person(name=local_account(), id=f"account {local_account()}")


def approvals_for(fleet: Fleet, what: Approvable, asked_by: Person | None = None) -> tuple[Approval, ...]:
    needed = fleet.config.require_approval
    return (Approval(of=what, asked_by=asked_by or at_the_keyboard()),) if needed else ()


def ask_for_deletion(fleet: Fleet, names: Sequence[str], by: Person | None = None) -> None:
    approvals = approvals_for(fleet, "the deletion of its originals", by)
    fleet.change(transitions.AskForDeletion(names=tuple(names), approvals=approvals))


def guards_deletion(fleet: Fleet, name: str) -> bool:
    """Tells whether adding records to the request would delete files that no second person has seen."""
    return fleet.config.require_approval and fleet.registry().erasures[name].deletion_asked


def await_approval(fleet: Fleet, name: str, approval: Approval) -> None:
    request = fleet.registry().erasures[name]
    casework = request.casework.awaiting(approval)
    fleet.change(transitions.NoteCasework(name=name, seen=request, casework=casework))
    leave_notes_now(fleet.file)

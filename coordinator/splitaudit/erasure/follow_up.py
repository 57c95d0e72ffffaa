"""Finishes a closed request of whose data something remained, with a receipt that holds the first one."""

from collections.abc import Sequence
from pathlib import Path

from splitaudit.cluster.session import Cluster
from splitaudit.erasure.deletion import require_deletable
from splitaudit.erasure.look_alikes import decide_on
from splitaudit.judging.follow_up import ask_about_originals
from splitaudit.judging.questions import FollowUpQuestion, Participants, Particulars
from splitaudit.judging.results import PendingStep
from splitaudit.reports.checking import open_statement
from splitaudit.reports.outcomes import Erased
from splitaudit.reports.receipts import ReceiptReport
from splitaudit.reports.record import RECEIPT_FORMAT, FollowUp, FollowUpStatement, Visit
from splitaudit.reports.remains import counted
from splitaudit.reports.writing import issued, moment, signed
from splitaudit.requests.approvals import ask_for_deletion
from splitaudit.requests.closing import (
    check_new_receipt,
    checked_receipt,
    copy_receipt,
    discard_draft,
    summary_of,
)
from splitaudit.requests.confirmation import carried_by, still_needed
from splitaudit.requests.exclusions import exclude
from splitaudit.requests.folder import RequestFolder
from splitaudit.requests.notes import leave_notes
from splitaudit.requests.pending_steps import paused
from splitaudit.requests.request import Request
from splitaudit.requests.restore_sync import require_no_hold
from splitaudit.workflows.coordinator import Coordinator, work_on
from splitaudit_common.documents import parse
from splitaudit_common.errors import InputError, IntegrityError
from splitaudit_common.evidence.casework import Person
from splitaudit_common.evidence.requests import Decision
from splitaudit_common.files import write_atomically
from splitaudit_common.identity.signing import Envelope
from splitaudit_common.registry import transitions


def finish(
    site: Coordinator,
    name: str,
    out: Path | None = None,
    delete_originals: bool = False,
    look_alikes: Decision | None = None,
    samples: Sequence[str] | None = None,
    by: Person | None = None,
) -> Erased:
    """Asks the edges what is left, and signs a new receipt if that has changed. Writes it to `out`/NAME.

    `look_alikes` is a decision on all of them, or on these `samples`. `by` names who is asking.
    """
    fleet = site.fleet
    if delete_originals or look_alikes:
        checked_receipt(fleet, name)  # Nothing is changed unless a new receipt can tell of it.
    if look_alikes == "erase" and samples is None:
        _require_no_new_look_alikes(site, name)
    if look_alikes:
        work_on(site, lambda cluster, _: decide_on(cluster, name, look_alikes, samples, by))
    # The files of look-alikes go as those of the request's other records did.
    delete_originals |= look_alikes == "erase" and fleet.registry().erasures[name].deletion_asked
    obstacles = (
        work_on(site, lambda cluster, _: _delete_originals(cluster, name, by)) if delete_originals else []
    )
    delete_originals &= not obstacles
    away = work_on(site, lambda cluster, _: _follow_up(cluster, name))
    receipt, report = copy_receipt(fleet, name, out and out / name)
    discard_draft(fleet, name)
    holders = {edge for each in report.remains for edge in each.where} if delete_originals else set()
    waiting = obstacles + [
        PendingStep(step="away", what=away[edge], fix="run this again") for edge in away if edge in holders
    ]
    return Erased(
        closed=(name,),
        complete=report.complete,
        tallies={name: report.tally},
        remains={name: tuple(report.remains)},
        receipts={name: str(receipt)},
        open={name: tuple(waiting)} if waiting else {},
        deleting=(name,) if delete_originals else (),
        version=report.question.version and report.question.version.digest(),
        away=away,
        warnings=tuple(report.warnings),
    )


def _require_no_new_look_alikes(site: Coordinator, name: str) -> None:
    """Stops a decision on all look-alikes from deleting one that came after the last receipt told of them."""
    told = checked_receipt(site.fleet, name)[2].found.undecided
    work_on(site, lambda cluster, _: _follow_up(cluster, name))
    if (new := checked_receipt(site.fleet, name)[2].found.undecided - told) > 0:
        raise InputError(
            f"{counted(new, 'more look-alike')} turned up just now, so nothing was decided. "
            f"Look with `splitaudit find --erasure {name}`, and run this again."
        )


def _delete_originals(cluster: Cluster, name: str, by: Person | None) -> list[PendingStep]:
    """Has the edges delete the originals, or returns the approval or the hold that must come first."""
    # An edge that a restored site has yet to hear from may know of a legal hold.
    require_no_hold(cluster.fleet, cluster.fleet.registry(), [name])
    request = Request.read(cluster.fleet, name)
    require_deletable(cluster, request)
    ask_for_deletion(cluster.fleet, [name], by)
    registry = cluster.fleet.registry()
    if obstacles := paused(name, registry.erasures[name]):
        return obstacles
    exclude(cluster, request, cluster.edges, delete_originals=True, on_legal_hold=registry.on_legal_hold)
    return []


def _first_and_visits(cluster: Cluster, content: bytes) -> tuple[Envelope, Sequence[Visit]]:
    envelope = parse(Envelope, content, "the receipt", IntegrityError)
    statement = open_statement(envelope, cluster.fleet.keyring.trust)
    return (statement.first, statement.visits) if isinstance(statement, FollowUp) else (envelope, ())


def _question(cluster: Cluster, report: ReceiptReport) -> FollowUpQuestion:
    registry = cluster.fleet.registry()
    clean = registry.versions_free_of(report.question.name)
    return FollowUpQuestion(
        models=tuple(key for key in registry.kept_versions if key not in clean),
        backups=registry.site.backups_beyond(clean),
        exports=registry.site.exports_beyond(clean, registry.erasures[report.question.name]),
        destroyed=tuple(dict.fromkeys((*report.destroyed, *registry.site.destroyed))),
        carried=carried_by(cluster, Request.read(cluster.fleet, report.question.name)),
        particulars=Particulars.of(
            registry.erasures[report.question.name], cluster.fleet.config.organisation
        ),
    )


def _follow_up(cluster: Cluster, name: str) -> dict[str, str]:
    """Returns the edges that are away, whose earlier word stands."""
    fleet, evidence, roll = cluster.fleet, cluster.evidence, Participants(**cluster.roll)
    with cluster.leases.alone():
        content, _, report = checked_receipt(fleet, name)
        first, earlier = _first_and_visits(cluster, content)
        already_signed = len(evidence.opened)
        ask_about_originals(evidence, roll, name, report.forget)
        answers = tuple(evidence.testimonies[already_signed:])
        visit = Visit(time=moment(), nonce=evidence.nonce, roll=roll, testimonies=answers)
        follow_up = FollowUp(
            **issued(cluster, RECEIPT_FORMAT),
            first=first,
            question=_question(cluster, report),
            visits=(*still_needed(earlier, roll.present), visit),
        )
        content = signed(cluster, FollowUpStatement.about(follow_up)).to_json()
        _, latest = check_new_receipt(fleet, name, content)
        has_new_dates = report.particulars not in (None, latest.particulars)
        if has_new_dates or (latest.remains, latest.holdings) != (report.remains, report.holdings):
            write_atomically(RequestFolder(fleet, name).receipt, content)
        fleet.change(transitions.NoteReceipt(name=name, receipt=summary_of(latest)))
        leave_notes(fleet, (*cluster.edges, *cluster.replicas))
    return cluster.away

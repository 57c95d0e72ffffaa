"""Finishes a closed request of whose data something remained, with a receipt that holds the first one."""

from collections.abc import Sequence
from pathlib import Path

from splitaudit.cluster.session import Cluster
from splitaudit.erasure.deletion import require_deletable
from splitaudit.judging.follow_up import ask_about_originals
from splitaudit.judging.questions import FollowUpQuestion, Participants
from splitaudit.judging.results import PendingStep
from splitaudit.reports.checking import check_content, open_statement
from splitaudit.reports.outcomes import Erased
from splitaudit.reports.receipts import ReceiptReport
from splitaudit.reports.record import RECEIPT_FORMAT, FollowUp, FollowUpStatement, Visit
from splitaudit.reports.writing import issued, moment, signed
from splitaudit.requests.closing import checked_receipt, copy_receipt, note_receipts
from splitaudit.requests.confirmation import still_needed
from splitaudit.requests.exclusions import exclude
from splitaudit.requests.folder import Request, RequestFolder
from splitaudit.requests.ledger import reconcile
from splitaudit.requests.notes import leave_notes
from splitaudit.workflows.coordinator import Coordinator, work_on
from splitaudit_common.documents import parse
from splitaudit_common.errors import IntegrityError
from splitaudit_common.files import write_atomically
from splitaudit_common.identity.signing import Envelope


def finish(site: Coordinator, name: str, out: Path | None = None, delete_originals: bool = False) -> Erased:
    """Asks the edges what is left, and signs a new receipt if that has changed. Writes it to `out`/NAME."""
    fleet = site.fleet
    checked_receipt(fleet, name)  # Nothing is deleted for a request whose story could not be told.
    if delete_originals:
        work_on(site, lambda cluster, _: _delete_originals(cluster, name))
    away = work_on(site, lambda cluster, _: _follow_up(cluster, name))
    receipt, report = copy_receipt(fleet, name, out and out / name)
    holders = {edge for each in report.remains for edge in each.where} if delete_originals else set()
    waiting = [
        PendingStep(step="away", what=away[edge], fix="run this again") for edge in away if edge in holders
    ]
    return Erased(
        closed=(name,),
        complete=report.complete,
        remains={name: tuple(report.remains)},
        receipts={name: str(receipt)},
        open={name: tuple(waiting)} if waiting else {},
        deleting=(name,) if delete_originals else (),
        version=report.question.version and report.question.version.digest(),
        away=away,
        warnings=tuple(report.warnings),
    )


def _delete_originals(cluster: Cluster, name: str) -> None:
    request = Request.read(cluster.fleet, name, cluster.fleet.registry().erasures[name])
    require_deletable(cluster, request)
    exclude(cluster, request, cluster.edges, delete_originals=True)


def _first_and_visits(cluster: Cluster, content: bytes) -> tuple[Envelope, Sequence[Visit]]:
    envelope = parse(Envelope, content, "the receipt", IntegrityError)
    statement = open_statement(envelope, cluster.fleet.keyring.trust)
    return (statement.first, statement.visits) if isinstance(statement, FollowUp) else (envelope, ())


def _question(cluster: Cluster, report: ReceiptReport) -> FollowUpQuestion:
    registry = cluster.fleet.registry()
    clean = {key for key, each in registry.versions.items() if report.question.name in each.without}
    return FollowUpQuestion(
        models=tuple(key for key, each in registry.versions.items() if not (each.retired or key in clean)),
        backups=registry.backups_beyond(clean),
        exports=registry.exports_beyond(clean),
        destroyed=tuple(dict.fromkeys((*report.destroyed, *registry.destroyed))),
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
        checked = check_content(content, fleet.keyring.trust)
        if checked.erasure is None:
            raise IntegrityError(f"the receipt of {name} would fail its check: {checked.problem}")
        if (checked.erasure.remains, checked.erasure.originals) != (report.remains, report.originals):
            write_atomically(RequestFolder(fleet, name).receipt, content)
        note_receipts(fleet, {name: checked.erasure})
        leave_notes(fleet, reconcile(fleet), (*cluster.edges, *cluster.replicas))
    return cluster.away

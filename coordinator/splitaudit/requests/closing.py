"""Checks, stores and hands over a request's receipt, and tells the nodes that the request has closed."""

from collections.abc import Collection
from datetime import datetime
from pathlib import Path

from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.session import Cluster
from splitaudit.reports.checking import Checked, check_content
from splitaudit.reports.receipt_files import hand_over
from splitaudit.reports.receipts import ReceiptReport
from splitaudit.requests.exclusions import tell_of_closing
from splitaudit.requests.folder import RequestFolder
from splitaudit.requests.notes import leave_notes
from splitaudit.requests.request import Request
from splitaudit_common.documents import now
from splitaudit_common.errors import InputError, IntegrityError
from splitaudit_common.evidence.version import ErasureRequest
from splitaudit_common.files import read_bytes, write_atomically
from splitaudit_common.registry import transitions


def opened_by_now(filed: ErasureRequest) -> str:
    """Returns when the request was opened, or the present time if a fast clock dated it in the future."""
    return min(filed.opened, now(), key=datetime.fromisoformat)


def summary_of(report: ReceiptReport) -> transitions.ReceiptSummary:
    remains = tuple(remnant.sentence for remnant in report.remains if remnant.kind != "model")
    return transitions.ReceiptSummary(
        remains=remains, tested=report.basis == "tested", records=report.records
    )


def note_old_receipts(fleet: Fleet) -> None:
    """Notes what remains of closed requests for which the registry lacks that, as after an upgrade."""
    for name, summary in fleet.registry().summaries.items():
        if summary.lacks_remains and (receipt := RequestFolder(fleet, name).receipt).exists():
            report = check_content(receipt.read_bytes(), fleet.keyring.trust).erasure
            if report and report.forget == summary.forget:
                fleet.change(transitions.NoteReceipt(name=name, receipt=summary_of(report)))


def check_new_receipt(fleet: Fleet, name: str, content: bytes) -> tuple[Checked, ReceiptReport]:
    """Checks a new receipt as an auditor would, so that none is ever written which fails."""
    checked = check_content(content, fleet.keyring.trust)
    if checked.erasure is None:
        raise IntegrityError(f"the receipt of {name} would fail its check: {checked.problem}")
    return checked, checked.erasure


def issue_receipt(
    fleet: Fleet, request: Request, content: bytes, out: Path | None
) -> tuple[Path, ReceiptReport]:
    """Checks a new receipt, and writes it to the request's folder and to `out`/NAME."""
    checked, report = check_new_receipt(fleet, request.name, content)
    folder = RequestFolder(fleet, request.name)
    write_atomically(folder.receipt, content)
    place = out / request.name if out else folder.path
    return hand_over(place, content, checked, fleet.keyring.trust, request.key), report


def checked_receipt(fleet: Fleet, name: str) -> tuple[bytes, Checked, ReceiptReport]:
    """Reads the receipt of a closed request from that request's folder."""
    folder = RequestFolder(fleet, name)
    if fleet.registry().erasures[name].carried:
        raise InputError(f"{name} was closed on the site that came before this one, which has its receipt")
    if not folder.receipt.exists():
        raise InputError(
            f"{name} is closed, but its receipt is not here. Give it back with: splitaudit recover --receipt"
        )
    checked = check_content(content := read_bytes(folder.receipt), fleet.keyring.trust)
    if checked.erasure is None:
        raise IntegrityError(f"{folder.receipt} fails its check: {checked.problem}")
    return content, checked, checked.erasure


def copy_receipt(fleet: Fleet, name: str, out: Path | None) -> tuple[Path, ReceiptReport]:
    """Writes a closed request's receipt, with its page and its key, to `out` or else to its own folder."""
    content, checked, report = checked_receipt(fleet, name)
    filed, samples = fleet.database.registry.erasures[name], fleet.database.requests.samples(name)
    key = samples.key if samples and filed.contents is not None and not filed.forget.classes else ""
    place = out or RequestFolder(fleet, name).path
    return hand_over(place, content, checked, fleet.keyring.trust, key), report


def tell_nodes_of_closing(cluster: Cluster, names: Collection[str]) -> None:
    """Is called once the registry has these requests as closed. The next command makes up for a crash."""
    leave_notes(cluster.fleet, (*cluster.edges, *cluster.replicas))
    for name in names:
        tell_of_closing(cluster, name, cluster.edges)

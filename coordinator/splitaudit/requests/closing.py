"""Checks, stores and hands over a request's receipt, and tells the nodes that the request has closed."""

from collections.abc import Collection
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.session import Cluster
from splitaudit.reports.checking import Checked, check_content
from splitaudit.reports.receipt_files import hand_over
from splitaudit.reports.receipts import ReceiptReport
from splitaudit.requests.exclusions import tell_of_closing
from splitaudit.requests.folder import DRAFTS_FOLDER, FOLDER, RequestFolder
from splitaudit.requests.notes import leave_notes
from splitaudit.requests.queue import RequestQueue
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


def settle_ended(fleet: Fleet) -> None:
    """Finishes any bookkeeping of ended requests that a crash, a restore or an upgrade has left."""
    RequestQueue(fleet).forget_filed()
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


def _draft_of(fleet: Fleet, name: str) -> Path:
    return fleet.folder / FOLDER / DRAFTS_FOLDER / name


def draft_receipt(fleet: Fleet, name: str, content: bytes) -> ReceiptReport:
    """Checks a new receipt and stores it as a draft, which nobody is given until the request is closed.

    So a request that the registry refuses to close has no receipt, and a closed one cannot lose its own.
    """
    report = check_new_receipt(fleet, name, content)[1]
    RequestFolder(fleet, name).receipt.unlink(missing_ok=True)  # An open request must not have one.
    write_atomically(_draft_of(fleet, name), content, 0o600)
    return report


def discard_draft(fleet: Fleet, name: str) -> None:
    _draft_of(fleet, name).unlink(missing_ok=True)


def _publish_draft(fleet: Fleet, name: str) -> None:
    """Makes the draft the request's receipt, if that is what the request was closed on."""
    filed, receipt = fleet.database.registry.erasures[name], RequestFolder(fleet, name).receipt
    if filed.state == "closed" and not receipt.exists():
        with suppress(FileNotFoundError):
            report = check_content(
                content := _draft_of(fleet, name).read_bytes(), fleet.keyring.trust
            ).erasure
            if report and report.question.version and report.question.version.digest() == filed.version:
                write_atomically(receipt, content)


def stored_receipt(fleet: Fleet, name: str) -> Path:
    """Returns the path that a closed request's receipt has, if this coordinator has it."""
    _publish_draft(fleet, name)
    return RequestFolder(fleet, name).receipt


def deliver_receipts(fleet: Fleet, out: Path | None) -> dict[str, tuple[Path, ReceiptReport]]:
    """Writes the receipts that are still drafts, of requests that are closed, to `out`/NAME."""
    delivered, registry = {}, fleet.registry()
    drafts = {draft.name for draft in (fleet.folder / FOLDER / DRAFTS_FOLDER).glob("*")}
    for name in filter(drafts.__contains__, registry.erasures):
        state = registry.erasures[name].state
        if state == "closed" and stored_receipt(fleet, name).exists():
            delivered[name] = copy_receipt(fleet, name, out and out / name)
        if state != "open":
            discard_draft(fleet, name)
    return delivered


def checked_receipt(fleet: Fleet, name: str) -> tuple[bytes, Checked, ReceiptReport]:
    """Reads the receipt of a closed request from that request's folder."""
    folder = RequestFolder(fleet, name)
    if fleet.registry().erasures[name].carried:
        raise InputError(f"{name} was closed on the site that came before this one, which has its receipt")
    if not stored_receipt(fleet, name).exists():
        raise InputError(
            f"{name} is closed, but its receipt is not here. Give it back with: splitaudit recover --receipt"
        )
    checked = check_content(content := read_bytes(folder.receipt), fleet.keyring.trust)
    if checked.erasure is None:
        raise IntegrityError(f"{folder.receipt} fails its check: {checked.problem}")
    if checked.erasure.forget != fleet.database.registry.erasures[name].forget:
        raise IntegrityError(f"{folder.receipt} is the receipt of another request")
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

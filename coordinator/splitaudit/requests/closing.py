"""What follows when a request ends: its ids are forgotten, and the registry notes what its receipt says."""

from collections.abc import Mapping
from datetime import datetime
from pathlib import Path

from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.session import Cluster
from splitaudit.reports.checking import Checked, check_content
from splitaudit.reports.receipt_files import hand_over
from splitaudit.reports.receipts import ReceiptReport
from splitaudit.requests import transitions
from splitaudit.requests.exclusions import tell_of_closing
from splitaudit.requests.folder import (
    FOLDER,
    LIST_FILE,
    Request,
    RequestFolder,
    new_request_samples,
)
from splitaudit.requests.ledger import reconcile
from splitaudit.requests.notes import leave_notes
from splitaudit_common.documents import now
from splitaudit_common.errors import InputError, IntegrityError
from splitaudit_common.evidence.version import ErasureRequest, Registry
from splitaudit_common.files import locked, read_bytes, write_atomically


def opened_by_now(filed: ErasureRequest) -> str:
    """A clock that was ahead may have dated the request in the future, and no receipt may precede it."""
    return min(filed.opened, now(), key=datetime.fromisoformat)


def _forget_ids(folder: RequestFolder, filed: ErasureRequest) -> None:
    # The service and a command may both get here, and then one of them finds the list gone.
    if filed.state == "closed" and folder.has_list:
        contents = folder.contents() if folder.has_contents else new_request_samples()
        keyed = Request(folder.path.name, filed, folder.listed(), contents).keyed_names
        folder.keep_contents(contents.replacing(ids=keyed))
    folder.delete_list()


def note_receipts(fleet: Fleet, reports: Mapping[str, ReceiptReport]) -> None:
    """Puts in the registry what remains by these receipts, so that a list of requests need not check them."""

    changes = {
        name: {
            "remains": tuple(remnant.sentence for remnant in report.remains if remnant.kind != "model"),
            "tested": report.basis == "tested",
            "records": report.records,
        }
        for name, report in reports.items()
    }
    if changes:
        fleet.change_registry(lambda registry: transitions.annotate(registry, changes))


def settle_ended(fleet: Fleet, registry: Registry) -> Registry:
    """Forgets the ids and notes the receipt of any ended request that needs it. Returns the registry.

    That is needed after a crash, a restore or an upgrade.
    """
    for path in (fleet.folder / FOLDER).glob(f"*/{LIST_FILE}"):
        if (filed := registry.erasures.get(name := path.parent.name)) and filed.state != "open":
            with locked(path.parent):
                _forget_ids(RequestFolder(fleet, name), filed)
    reports = {}
    for name, filed in registry.closed_erasures.items():
        if filed.remains is None and (receipt := RequestFolder(fleet, name).receipt).exists():
            report = check_content(receipt.read_bytes(), fleet.keyring.trust).erasure
            if report and report.forget == filed.forget:
                reports[name] = report
    note_receipts(fleet, reports)
    return reconcile(fleet) if reports else registry


def issue_receipt(
    fleet: Fleet, request: Request, content: bytes, out: Path | None
) -> tuple[Path, ReceiptReport]:
    """Checks a new receipt as an auditor would, and writes it to the request's folder and to `out`/NAME."""
    folder, trust = RequestFolder(fleet, request.name), fleet.keyring.trust
    checked = check_content(content, trust)
    if checked.erasure is None:
        raise IntegrityError(f"the receipt of {request.name} would fail its check: {checked.problem}")
    write_atomically(folder.receipt, content)
    place = out / request.name if out else folder.path
    return hand_over(place, content, checked, trust, request.key), checked.erasure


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
    folder, filed = RequestFolder(fleet, name), fleet.registry().erasures[name]
    key = folder.contents().key if filed.contents is not None and not filed.forget.classes else ""
    return hand_over(out or folder.path, content, checked, fleet.keyring.trust, key), report


def after_closing(cluster: Cluster, reports: Mapping[str, ReceiptReport]) -> None:
    """Is called once the registry has these requests as closed. The next command makes up for a crash."""
    fleet = cluster.fleet
    note_receipts(fleet, reports)
    registry = settle_ended(fleet, reconcile(fleet))
    leave_notes(fleet, registry, (*cluster.edges, *cluster.replicas))
    for name in reports:
        tell_of_closing(cluster, name, registry.erasures[name], cluster.edges)

"""A receipt as it is handed over: the signed file, a page, the CA's certificate and the key for its ids."""

from datetime import datetime, timezone
from pathlib import Path

from splitaudit.reports.checking import Checked
from splitaudit.reports.coverage import KEY_FILE, KEY_FORMAT
from splitaudit.reports.receipts import ExactReport
from splitaudit_common.files import write_atomically
from splitaudit_common.identity.trust import Trust, Trusted

RECEIPT_FILE, PAGE_FILE = "receipt.json", "receipt.html"
FILES = (RECEIPT_FILE, PAGE_FILE, KEY_FILE, "ca.pem")


def _when(time: datetime) -> str:
    return f"{time.astimezone(timezone.utc):%Y-%m-%d at %H:%M} UTC"


def page_of(checked: Checked) -> str:
    from splitaudit.reports.rendering import render

    assert checked.time and checked.erasure
    exact = checked.erasure if isinstance(checked.erasure, ExactReport) else None
    machines = exact.confirmed if exact else checked.erasure.attestation.everyone
    return render(
        "receipt.html",
        {},
        report=checked.erasure,
        closed=datetime.fromisoformat(checked.time),
        servers=[n for n in machines if n not in checked.erasure.originals],
        confirmed=exact.confirmed if exact else {},
        departures=exact.departures if exact else (),
        ca_fingerprint=checked.ca_fingerprint,
        when=_when,
    )


def hand_over(folder: Path, content: bytes, checked: Checked, ca: Trusted, key: str) -> Path:
    """The receipt comes last, so that it is never there without the rest."""
    write_atomically(folder / PAGE_FILE, page_of(checked))
    write_atomically(folder / "ca.pem", Trust.of(ca).pem())
    if key:
        write_atomically(folder / KEY_FILE, f"{KEY_FORMAT}{key}\n", 0o600)
    write_atomically(folder / RECEIPT_FILE, content)
    return folder / RECEIPT_FILE

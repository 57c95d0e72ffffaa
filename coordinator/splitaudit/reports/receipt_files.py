"""Writes the files of a receipt: the signed file, a page, the CA's certificate and the key for its ids."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timezone
from pathlib import Path

from splitaudit.reports.checking import Checked
from splitaudit.reports.coverage import KEY_FILE, KEY_FORMAT
from splitaudit.reports.receipts import ExactReport
from splitaudit_common.errors import InputError
from splitaudit_common.files import write_atomically
from splitaudit_common.identity.trust import Trust, Trusted

RECEIPT_FILE, PAGE_FILE = "receipt.json", "receipt.html"
FILES = (RECEIPT_FILE, PAGE_FILE, KEY_FILE, "ca.pem")


def receipts_in(places: Sequence[Path | str]) -> Iterator[Path]:
    """Yields the receipt files. Each place is a receipt, or a folder with receipts anywhere below it."""
    for place in map(Path, places):
        files = sorted(place.rglob(RECEIPT_FILE)) if place.is_dir() else [place]
        if not files:
            raise InputError(f"there is no {RECEIPT_FILE} below {place}")
        yield from files


def _when(time: datetime) -> str:
    return f"{time.astimezone(timezone.utc):%Y-%m-%d at %H:%M} UTC"


def page_of(checked: Checked) -> str:
    from splitaudit.reports.rendering import render

    assert checked.time and checked.erasure
    report, signed = checked.erasure, datetime.fromisoformat(checked.time)
    exact = report if isinstance(report, ExactReport) else None
    closed = report.later.first_signed if report.later else signed
    confirmed = dict(exact.confirmed) if exact else dict.fromkeys(report.attestation.everyone, closed)
    confirmed |= report.later.confirmed if report.later else {}
    return render(
        "receipt.html",
        {},
        report=report,
        particulars=report.particulars,
        # An older receipt may have been signed under a clock that had been put back since the request.
        opened=min(report.opened, closed),
        closed=closed,
        followed_up=max(signed, closed) if report.later else None,
        confirmed={node: time for node, time in confirmed.items() if node not in report.destroyed},
        departures=exact.departures if exact else (),
        ca_fingerprint=checked.ca_fingerprint,
        when=_when,
    )


def hand_over(folder: Path, content: bytes, checked: Checked, ca: Trusted, key: str) -> Path:
    """Writes the files, and returns the receipt's path. It comes last, so it is never without the rest."""
    write_atomically(folder / PAGE_FILE, page_of(checked))
    write_atomically(folder / "ca.pem", Trust.of(ca).pem())
    if key:
        write_atomically(folder / KEY_FILE, f"{KEY_FORMAT}{key}\n", 0o600)
    write_atomically(folder / RECEIPT_FILE, content)
    return folder / RECEIPT_FILE

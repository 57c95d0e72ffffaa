"""Defines what a privacy team notes on an erasure request: its dates, its legal holds and its approval."""

import unicodedata
from datetime import date, datetime, timedelta, timezone
from typing import Annotated

from pydantic import AfterValidator, Field

from splitaudit_common.documents import Document, added
from splitaudit_common.errors import InputError

EARLIEST_RECEIVED = date(2000, 1, 1)
MOST_DAYS = 3650


def _as_one_line(text: str) -> str:
    line = " ".join(text.split())
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in line):
        raise ValueError("it holds a control character")
    return line


Line = Annotated[str, Field(max_length=300), AfterValidator(_as_one_line)]


def check_received(received: date | None) -> None:
    # In the most easterly time zone, the day begins 14 hours before it does in UTC.
    latest = (datetime.now(timezone.utc) + timedelta(hours=14)).date()
    if received and not EARLIEST_RECEIVED <= received <= latest:
        raise InputError(f"a request cannot have been received on {received}")


class Extension(Document):
    """Moves a request's due date by some days."""

    time: str
    days: int = Field(ge=1, le=MOST_DAYS)
    reason: Line = added("")


class LegalHold(Document):
    """While this lasts, a request's data is kept out of training, and nothing of it is deleted."""

    since: str
    until: str = added("")
    reason: Line = added("")


class Approval(Document):
    """Names the person who asked for an erasure and, once there is one, the other who agreed."""

    asked_by: str
    by: str = ""
    time: str = ""


class Casework(Document):
    """Holds the team's notes on one request."""

    received: date | None = added(None)  # The days until it is due count from here, if this is set.
    reference: Line = added("")
    corrects: str = added("")  # It was opened in place of the request of this name.
    extensions: tuple[Extension, ...] = added((), max_length=100)
    legal_holds: tuple[LegalHold, ...] = added((), max_length=100)
    approval: Approval | None = added(None)  # This is None if the site asked for none.

    @property
    def legal_hold(self) -> LegalHold | None:
        """Returns the hold that is in force, if one is."""
        return next((hold for hold in self.legal_holds if not hold.until), None)

    @property
    def awaits_approval(self) -> bool:
        return self.approval is not None and not self.approval.by

    @property
    def is_paused(self) -> bool:
        """Tells whether nothing may be deleted for the request, and no receipt signed."""
        return self.legal_hold is not None or self.awaits_approval

    def agrees_with(self, received: date | None, reference: str) -> bool:
        """Tells whether a repeat of the request gives the same particulars, or leaves them out."""
        return received in (None, self.received) and reference in ("", self.reference)

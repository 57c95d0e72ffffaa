"""Defines what a privacy team notes on an erasure request: its dates, its legal holds and its approval."""

import secrets
import unicodedata
from collections.abc import Sequence
from datetime import date, datetime, timedelta
from typing import Annotated, Literal, TypeVar

from pydantic import AfterValidator, Field

from splitaudit_common.documents import Document, added, now
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.requests import Keyed

EARLIEST_RECEIVED = date(2000, 1, 1)
MOST_DAYS = 3650
Approvable = Literal["the request", "the deletion of its originals", "the deletion of its look-alikes"]


def _as_one_line(text: str) -> str:
    line = " ".join(text.split())
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in line):
        raise ValueError("it holds a control character")
    return line


Line = Annotated[str, Field(max_length=300), AfterValidator(_as_one_line)]


def check_received(received: date | None, opened: str | None = None) -> None:
    """Refuses a date after the request's opening, which is now by default, since that would buy time."""
    # In the most easterly time zone, the day begins 14 hours before it does in UTC.
    latest = (datetime.fromisoformat(opened or now()) + timedelta(hours=14)).date()
    if received and not EARLIEST_RECEIVED <= received <= latest:
        raise InputError(
            f"a request that was opened on {(opened or now())[:10]} cannot have been received on {received}"
        )


class Person(Document):
    name: str
    id: str  # This stays the same when they change their name.


class _Entry(Document):
    """Has an id, by which two copies of a request can tell the entries that they share."""

    id: str = Field(default_factory=lambda: secrets.token_hex(8))
    time: str = Field(default_factory=now)

    @property
    def is_settled(self) -> bool:
        return True


class Extension(_Entry):
    """Moves a request's due date by some days."""

    days: int = Field(ge=1, le=MOST_DAYS)
    reason: Line = added("")


class LegalHold(_Entry):
    """While this lasts, a request's data is kept out of training, and its files are not deleted."""

    until: str = added("")
    reason: Line = added("")

    @property
    def is_settled(self) -> bool:
        return bool(self.until)


class Approval(_Entry):
    """Names the person who asked for something and, once there is one, the other who agreed."""

    of: Approvable
    asked_by: Person
    look_alikes: tuple[Keyed, ...] = added(())  # These are erased only once it has been given.
    by: Person | None = None
    given: str = ""

    @property
    def is_settled(self) -> bool:
        return self.by is not None


E = TypeVar("E", bound=_Entry)


def _union(ours: Sequence[E], theirs: Sequence[E]) -> list[E]:
    entries = {entry.id: entry for entry in ours}
    for entry in theirs:
        if entry.id not in entries or not entries[entry.id].is_settled:
            entries[entry.id] = entry
    return sorted(entries.values(), key=lambda entry: entry.time)


class Casework(Document):
    """Holds the team's notes on one request."""

    received: date | None = added(None)  # The days until it is due count from here, if this is set.
    reference: Line = added("")
    amended: str = added("")  # Those two were last changed at this time.
    corrects: str = added("")  # It was opened in place of the request of this name.
    extensions: tuple[Extension, ...] = added(())
    legal_holds: tuple[LegalHold, ...] = added(())
    approvals: tuple[Approval, ...] = added(())

    @property
    def legal_hold(self) -> LegalHold | None:
        """Returns a hold that is in force, if one is."""
        return next((hold for hold in self.legal_holds if not hold.is_settled), None)

    @property
    def awaited(self) -> list[Approval]:
        """Returns the approvals that have yet to be given."""
        return [approval for approval in self.approvals if not approval.is_settled]

    @property
    def blocking(self) -> list[Approval]:
        """Returns the awaited approvals that stop the request. Look-alikes merely stay undecided."""
        return [approval for approval in self.awaited if not approval.look_alikes]

    def awaiting(self, *approvals: Approval) -> "Casework":
        return self.replacing(approvals=(*self.approvals, *approvals))

    @property
    def is_paused(self) -> bool:
        """Tells whether nothing may be deleted for the request, and no first receipt signed."""
        return bool(self.legal_hold or self.blocking)

    def agrees_with(self, received: date | None, reference: str, corrects: str = "") -> bool:
        """Tells whether a repeat of the request gives the same particulars, or leaves them out."""
        has_date = received in (None, self.received)
        return has_date and reference in ("", self.reference) and corrects in ("", self.corrects)

    def merged(self, other: "Casework") -> "Casework":
        """Returns all that either copy knows. So only its own release ends a hold, and never a restore."""
        latest = other if other.amended > self.amended else self
        return latest.replacing(
            extensions=_union(self.extensions, other.extensions),
            legal_holds=_union(self.legal_holds, other.legal_holds),
            approvals=_union(self.approvals, other.approvals),
        )

"""Defines the commands by which a privacy team approves, extends, holds and amends a request."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from splitaudit.cli.commands import OpenSite, Shown, flag
from splitaudit.cli.erasure import Name, Received, Reference
from splitaudit.cli.terminal import say

if TYPE_CHECKING:
    from splitaudit.reports.outcomes import Handled

Reason = Annotated[str, Option(metavar="TEXT", help="Auditors see it, so leave personal data out.")]


def _show(handled: "Handled") -> None:
    say(f"Request {handled.name} is due on {handled.due:%Y-%m-%d}.", "bold")
    if hold := handled.casework.legal_hold:
        say(f"It has been on legal hold since {hold.time[:10]}: {hold.reason}")
    for approval in handled.casework.approvals:
        say(
            f"{approval.by.name} has approved {approval.of}."
            if approval.by
            else f"A second person has yet to approve {approval.of}."
        )


def approve(
    name: Name,
    site: OpenSite,
    delete_originals: bool = flag("--delete-originals", "Needed if the request deletes them."),
) -> Shown:
    """Agree to a request that somebody else has opened, on a site that sets require_approval."""
    return Shown(site.erasure.approve(name, delete_originals), _show, 0)


def extend(
    name: Name, site: OpenSite, days: Annotated[int, Option(metavar="N", help="By so many.")], reason: Reason
) -> Shown:
    """Move a request's due date."""
    return Shown(site.erasure.extend(name, days, reason), _show, 0)


def hold(name: Name, site: OpenSite, reason: Reason) -> Shown:
    """Put a request on legal hold. Its data stays out of training, and its originals are not deleted."""
    return Shown(site.erasure.hold(name, reason), _show, 0)


def release(name: Name, site: OpenSite) -> Shown:
    """End a legal hold, so that the next run takes the request."""
    return Shown(site.erasure.release(name), _show, 0)


def amend(name: Name, site: OpenSite, received: Received = None, reference: Reference = None) -> Shown:
    """Correct an open request's reference, or the date on which it was received."""
    return Shown(site.erasure.amend(name, received, reference), _show, 0)

"""`splitaudit erasure`: one request from start to end."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument

from splitaudit.cli.commands import OpenSite, Shown
from splitaudit.cli.options import Forgetting, Out
from splitaudit.cli.terminal import say, table, warn

if TYPE_CHECKING:
    from splitaudit.reports.outcomes import ErasureStatus

Name = Annotated[str, Argument(help="The request's name, such as a ticket number.")]


def _render(status: "ErasureStatus") -> None:
    if status.left:
        table(["left", "what", "how"], [[each.step, each.what, each.fix] for each in status.left], words=3)
    warn(status.warnings)
    if status.state != "open":
        receipt = f" The receipt is {status.receipt}." if status.receipt else ""
        say(f"Request {status.name} is {status.state}.{receipt}", "bold")
    elif status.left:
        say(f"Request {status.name} is open. Take the first step that is left.", "bold")
    else:
        say(f"Nothing is left. Finish with: splitaudit erasure close {status.name}", "bold green")


def open_request(name: Name, site: OpenSite, forgetting: Forgetting) -> Shown:
    """Exclude data from training and recalibration, and keep the live version to verify against."""
    return Shown(site.erasure.open(name, forgetting.required()), _render, 0)


def status(site: OpenSite, name: str | None = Argument(None, help="Default: the newest.")) -> Shown:
    """Show what is left to do. Exits 0 if nothing is, 3 if an edge is away, and otherwise 5."""
    return Shown(site.erasure.status(name), _render)


def accept(name: Name, site: OpenSite) -> Shown:
    """Rest the request on a logged retrain, where the verdict is inconclusive. The receipt says so."""
    return Shown(site.erasure.accept(name), _render, 0)


def purge(name: Name, site: OpenSite) -> Shown:
    """Delete decoded copies of the data, and leftover states and optimisers."""
    return Shown(site.erasure.purge(name), _render)


def close(name: Name, site: OpenSite, out: Out = None) -> Shown:
    """Write the signed receipt. Refused until nothing is left."""
    return Shown(site.erasure.close(name, out), _render)


def cancel(name: Name, site: OpenSite) -> Shown:
    """Withdraw a request that was opened by mistake. Its data may be trained on again."""
    return Shown(site.erasure.cancel(name), _render)

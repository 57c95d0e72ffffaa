"""`splitaudit erasure`: one request from start to end."""

from typing import TYPE_CHECKING, Annotated

import typer

from splitaudit.cli.options import Forgetting, Json, Out, SiteFile, open_site, spread_groups
from splitaudit.cli.terminal import say, show, table, warn

if TYPE_CHECKING:
    from splitaudit.reports.outcomes import ErasureStatus

app = typer.Typer(help="Take an erasure request from start to end.", no_args_is_help=True)
Name = Annotated[str, typer.Argument(help="The request's name, such as a ticket number.")]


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


@app.command("open")
@spread_groups
def open_request(name: Name, site: SiteFile, forgetting: Forgetting, as_json: Json = False) -> None:
    """Exclude data from training and recalibration, and keep the live version to verify against."""
    forget = forgetting.required()
    with open_site(site) as opened:
        found = opened.erasure.open(name, forget)
    show(found, as_json, _render)


@app.command()
def status(
    site: SiteFile,
    name: Annotated[str | None, typer.Argument(help="Default: the last that was opened.")] = None,
    as_json: Json = False,
) -> None:
    """Show what is left to do. Exits 0 if nothing is, 3 if an edge is away, and otherwise 5."""
    with open_site(site) as opened:
        found = opened.erasure.status(name)
    show(found, as_json, _render, found.exit_code)


@app.command()
def accept(name: Name, site: SiteFile, as_json: Json = False) -> None:
    """Rest the request on a logged retrain, where the verdict is inconclusive. The receipt says so."""
    with open_site(site) as opened:
        found = opened.erasure.accept(name)
    show(found, as_json, _render)


@app.command()
def purge(name: Name, site: SiteFile, as_json: Json = False) -> None:
    """Delete decoded copies of the data, and leftover states and optimisers."""
    with open_site(site) as opened:
        found = opened.erasure.purge(name)
    show(found, as_json, _render, found.exit_code)


@app.command()
def close(name: Name, site: SiteFile, out: Out = None, as_json: Json = False) -> None:
    """Write the signed receipt. Refused until nothing is left."""
    with open_site(site) as opened:
        found = opened.erasure.close(name, out)
    show(found, as_json, _render)


@app.command()
def cancel(name: Name, site: SiteFile, as_json: Json = False) -> None:
    """Withdraw a request that was opened by mistake. Its data may be trained on again."""
    with open_site(site) as opened:
        found = opened.erasure.cancel(name)
    show(found, as_json, _render)

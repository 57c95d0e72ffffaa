"""`splitaudit identity`: adding an edge, renewing certificates, and revoking an edge."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from splitaudit.cli.options import Json, SiteFile
from splitaudit.cli.terminal import say, show, table, warn
from splitaudit_common.errors import InputError

app = typer.Typer(help="Add an edge, renew certificates, or revoke an edge.", no_args_is_help=True)
Name = Annotated[str, Argument(help="Lower-case letters, digits and hyphens.")]


@app.command()
def request(
    name: Name,
    folder: Annotated[Path, Option(metavar="DIR", help="The node's folder on this device.")],
    as_json: Json = False,
) -> None:
    """On a device: make its key, unless it has one, and a signing request."""
    from splitaudit.provision.identity.signing_requests import write_request

    made = write_request(name, folder)
    said = f"Take {made.file} to the coordinator. The key's fingerprint is {made.key_fingerprint}."
    show(made, as_json, lambda _: say(said))


@app.command()
def add(
    name: Name,
    signing_request: Annotated[Path, Argument(metavar="REQUEST", help="The device's request.pem.")],
    site: SiteFile,
    address: Annotated[str, Option(metavar="HOST:PORT", help="At which the coordinator reaches it.")],
    data: Annotated[str, Option(metavar="PATH", help="Its data, as the device sees it.")],
    holdout: Annotated[float | None, Option(help="The share to test on, if there is no test split.")] = None,
    device: Annotated[str, Option(metavar="cpu|cuda")] = "cpu",
    server: Annotated[str | None, Option(metavar="HOST:PORT", help="Default: as in site.toml.")] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Default: NAME, beside site.toml.")] = None,
    as_json: Json = False,
) -> None:
    """Add an edge to a running site, from its signing request."""
    from splitaudit.provision.identity.joining import Joined, add_edge

    def render(made: Joined) -> None:
        say(f"Added {name}. Check that the device showed this fingerprint: {made.key_fingerprint}.")
        warn(made.notes)
        say(
            f"Copy the files of {made.folder} beside its key.pem, start it, and run: splitaudit rollout",
            "bold",
        )

    where = {"address": address, "data": data, "device": device}
    show(
        add_edge(site, name, signing_request, holdout=holdout, server=server, out=out, **where),
        as_json,
        render,
    )


@app.command()
def renew(
    site: SiteFile,
    names: Annotated[list[str] | None, Argument(help="Nodes, or `coordinator`. Default: all.")] = None,
    signing_request: Annotated[
        Path | None, Option("--request", metavar="FILE", help="For one node whose certificate has expired.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="With --request: the new cert.pem.")] = None,
    as_json: Json = False,
) -> None:
    """Issue new certificates for the same keys. Running nodes take theirs with no restart."""
    from splitaudit.provision.identity import renewing

    if signing_request and out and names and len(names) == 1:
        done = renewing.renew_from_request(site, names[0], signing_request, out)
    elif signing_request or out:
        raise InputError("--request and --out go together, with the name of one node")
    else:
        done = renewing.renew(site, names or ())

    def render(_: object) -> None:
        table(
            ["certificate", "valid until"],
            [[name, date.date()] for name, date in done.until.items()],
            words=2,
        )
        for why in done.failed.values():
            say(f"Not renewed: {why}", "red")
        if out:
            say(f"Put {out} in the node's folder as cert.pem, and restart it.", "bold")

    show(done, as_json, render, 3 if done.failed else 0)


@app.command()
def revoke(name: Name, site: SiteFile, as_json: Json = False) -> None:
    """Shut an edge out for good, on open connections too, and take it off site.toml."""
    from splitaudit.provision.identity import revoking

    said = f"The server refuses {name}. The states and data on that device are out of the site's reach."
    show(revoking.revoke(site, name), as_json, lambda _: say(said))

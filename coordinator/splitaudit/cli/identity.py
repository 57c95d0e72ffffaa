"""`splitaudit identity` and `tpm` settle who belongs to a site, and by which keys."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from splitaudit.cli.commands import Shown, SiteFile, flag, option, required
from splitaudit.cli.nodes import Config
from splitaudit.cli.terminal import say, table, warn
from splitaudit_common.errors import InputError

KeyOut = Annotated[Path, Option(metavar="FILE", help="Write the public key here.")]
Name = Annotated[str, Argument(help="Lower-case letters, digits and hyphens.")]


def request(name: Name, folder: Path = required("The node's folder on this device.", "DIR")) -> Shown:
    """On a device: make its key, unless it has one, and a signing request."""
    from splitaudit.provision.identity.authority import write_request

    made = write_request(name, folder)
    message = f"Take {made.file} to the coordinator. The key's fingerprint is {made.key_fingerprint}."
    return Shown(made, lambda _: say(message))


def add(
    *,
    name: Name,
    signing_request: Path = Argument(metavar="REQUEST", help="The device's request.pem."),
    site: SiteFile,
    address: str | None = option("At which the coordinator reaches it. Default: it dials out.", "HOST:PORT"),
    proxy: str | None = option("Through which it reaches the server.", "http://HOST:PORT"),
    data: str = required("Its data, as the device sees it.", "PATH"),
    holdout: float | None = option("The share to test on, if there is no test split."),
    subject_pattern: str = option("Finds whose a record is in its path, as in `init`.", "REGEX", default=""),
    subject_column: str = option("The column that says whose a record is.", "NAME", default=""),
    marks: bool = flag("--marks", "It marks what it trains on, as in `init`."),
    device: str = option("Where the edge computes.", "cpu|cuda", default="cpu"),
    runtime: str = option("With onnx, it needs no torch.", "auto|onnx|torch", default="auto"),
    server: str | None = option("Default: as in site.toml.", "HOST:PORT"),
    out: Path | None = option("Default: NAME, beside site.toml.", "DIR"),
) -> Shown:
    """Add an edge to a running site, from its signing request."""
    from splitaudit.provision.identity.membership import Joined, add_edge

    def render(made: Joined) -> None:
        say(f"Added {name}. Check that the device showed this fingerprint: {made.key_fingerprint}.")
        warn(made.notes)
        then = "start it, and run: splitaudit rollout"
        say(f"Copy the files of {made.folder} beside its key.pem, {then}", "bold")

    made = add_edge(
        site,
        name,
        signing_request,
        address=address,
        proxy=proxy,
        data=data,
        holdout=holdout,
        subject_pattern=subject_pattern,
        subject_column=subject_column,
        marks=marks,
        device=device,
        runtime=runtime,
        server=server,
        out=out,
    )
    return Shown(made, render)


def renew(
    site: SiteFile,
    names: list[str] | None = Argument(None, help="Nodes, or `coordinator`. Default: all."),
    signing_request: Path | None = option(
        "If its certificate has expired, or its key is lost.", "FILE", names=["--request"]
    ),
    out: Path | None = option("With --request: the new cert.pem.", "FILE"),
) -> Shown:
    """Issue new certificates for the same keys. Running nodes take theirs with no restart."""
    from splitaudit.provision.identity import certifying

    if signing_request and out and names and len(names) == 1:
        renewed = certifying.renew_from_request(site, names[0], signing_request, out)
    elif signing_request or out:
        raise InputError("--request and --out go together, with the name of one node")
    else:
        renewed = certifying.renew(site, names or ())

    def render(_: object) -> None:
        rows = [[name, date.date()] for name, date in renewed.until.items()]
        table(["certificate", "valid until"], rows, words=2)
        for why in renewed.failed.values():
            say(f"Not renewed: {why}", "red")
        if out:
            say(f"Put {out} in the node's folder as cert.pem, and restart it.", "bold")

    return Shown(renewed, render, 3 if renewed.failed else 0)


def replace(
    site: SiteFile,
    names: list[str] | None = Argument(None, help="Nodes, `coordinator` or `ca`. Default: carry on."),
    skip_away: bool = flag("--skip-away", "Finish a change of CA, and shut out the nodes that are away."),
) -> Shown:
    """Replace keys on a running site. The old ones are refused, and old records still check."""
    from splitaudit.provision.identity import replacing
    from splitaudit.requests.notes import leave_notes_now

    def render(result: replacing.Replaced) -> None:
        if result.replaced:
            say(f"Replaced the key of {', '.join(result.replaced)}. Take a new backup.", "bold green")
        if replacing.CA in (*result.replaced, *(names or ())):
            say(f"Give auditors the new ca.pem. Its CAs have the fingerprints {result.ca_fingerprint}.")
        warn(
            f"{name} is shut out. It needs ca.pem, and `identity renew --request`."
            for name in result.shut_out
        )
        for why in result.waiting.values():
            say(f"Waiting: {why}", "red")
        if result.waiting:
            say("The service carries on when they are back, or run: splitaudit identity replace", "bold")

    result = replacing.replace(site, names or (), skip_away)
    leave_notes_now(site)
    return Shown(result, render)


def revoke(
    name: Name,
    site: SiteFile,
    destroyed: bool = flag("--destroyed", "Its disk is wiped, so receipts need not name it."),
) -> Shown:
    """Shut an edge or a replica out for good, on open connections too, and take it off site.toml."""
    from splitaudit.provision.identity import membership
    from splitaudit.requests.notes import leave_notes_now

    message = f"The server refuses {name}. The states and data on that device are out of the site's reach."
    revoked = membership.revoke(site, name, destroyed)
    leave_notes_now(site)
    return Shown(revoked, lambda _: say(message))


def key(config: Config, out: KeyOut) -> None:
    """Write the public attestation key of the TPM that node.toml names."""
    from splitaudit.provision.identity.certifying import write_tpm_key

    write_tpm_key(config, out)
    say(f"Wrote {out}. Take it to the coordinator, for `splitaudit tpm enrol`.")


def enrol(
    node: Annotated[str, Argument(help="The name of the node that has the TPM.")],
    public_key: Annotated[Path, Argument(help="The file that `tpm key` wrote on that node.")],
    site: SiteFile,
    out: Annotated[Path, Option(metavar="FILE", help="Write the key's certificate here.")],
) -> None:
    """Certify a key as that of a node's TPM. Make sure that it really came from that TPM."""
    from splitaudit.provision.identity.certifying import enrol_tpm

    enrol_tpm(site, node, public_key, out)
    say(f"Wrote {out}. Put it beside the certificate of {node} as tpm.pem, and restart that node.")

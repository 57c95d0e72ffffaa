"""Defines `splitaudit coordinator`, which runs the service."""

import logging
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from splitaudit.cli import options as opts
from splitaudit.cli.commands import SiteFile, flag, option
from splitaudit.cli.terminal import say, warn
from splitaudit_common.errors import InputError

if TYPE_CHECKING:
    from splitaudit.service.provider import Provider

SHORTEST_TOKEN = 20


@dataclass
class Listening:
    """Holds the options that say where the service listens, and who may call it."""

    listen: str = option("Where the API and the pages are served.", "HOST:PORT", "127.0.0.1:8700")
    token_file: Path | None = option("Made if missing. Default: _service/token, beside site.toml.", "FILE")
    read_token_file: Path | None = option("For auditors. Default: _service/read-token.", "FILE")
    tls_cert: Path | None = option("Needed on any address but loopback.", "FILE")
    tls_key: Path | None = option("The private key of --tls-cert.", "FILE")
    behind_proxy: bool = flag("--behind-proxy", "A proxy provides TLS, so plain HTTP will do on any address.")
    rate: Annotated[int, Option(min=1, metavar="N", help="Requests a second, for each caller.")] = 200


@dataclass
class SigningIn:
    """Holds the options that say which OpenID Connect provider people sign in with."""

    oidc_issuer: str | None = option("People sign in there, and no shared token is made.", "URL")
    oidc_client: str | None = option("The service's client id at that provider.", "ID")
    oidc_secret_file: Path | None = option("Holds the client's secret.", "FILE")
    oidc_claim: str = option("The claim of the ID token that gives the roles.", "NAME", "roles")
    oidc_role: list[str] | None = option("Repeatable. Default: each role's own name.", "ROLE=VALUE")
    public_url: str | None = option("Where browsers reach the service.", "URL")

    def provider(self) -> "Provider | None":
        from splitaudit.service.provider import Provider
        from splitaudit_common.files import secret_in

        issuer, client, file, url = self.oidc_issuer, self.oidc_client, self.oidc_secret_file, self.public_url
        if issuer and client and file and url:
            return Provider(
                issuer, client, secret_in(file, make=False), url, self.oidc_claim, self.oidc_role or ()
            )
        if issuer or client or file or url or self.oidc_role:
            raise InputError("--oidc-issuer, --oidc-client, --oidc-secret-file and --public-url go together")
        return None


@dataclass
class BackingUp:
    """Holds the options for backups on a schedule."""

    backup_folder: Path | None = option("Take backups into this folder.", "DIR")
    backup_every: float = option("From one backup to the next.", "SECONDS", 86400)
    backup_key_file: Path | None = option("As --key-file of `backup`.", "FILE")


class _Log(logging.Handler):
    """Prints the service's log to standard error, with the time before each message."""

    def emit(self, record: logging.LogRecord) -> None:
        from splitaudit_common.documents import now

        if not record.exc_info:
            say(f"{now()} {record.getMessage()}", errors=True)
            return
        for line in f"{now()} {self.format(record)}".split("\n"):
            say(line, errors=True)


def coordinator(
    *,
    site: SiteFile,
    listening: Listening,
    signing_in: SigningIn,
    backing_up: BackingUp,
    attest_every: float = option("From one attestation of the nodes to the next.", "SECONDS", 60),
    erase_every: float = option("Run the open requests so often. With 0, only on demand.", "SECONDS", 3600),
    webhook: str | None = option("Is told when a request closes, or drift is found.", "URL"),
    webhook_secret_file: Path | None = option("Made if missing. Default: _service/webhook-secret.", "FILE"),
    skip_away: bool = flag("--skip-away", "Retrain without the data of edges that are away."),
    limit: opts.Limit,
    basing: opts.Basing,
    schedule: opts.Schedule,
) -> None:
    """Look after a site until stopped, with an HTTP API and pages. Training options are as in `erase`."""
    from splitaudit.service import web_server
    from splitaudit.service.access import SHARED, SHARED_READING, Access
    from splitaudit.service.backup_schedule import BackupPlan
    from splitaudit.service.service import Service
    from splitaudit.service.tokens import NamedTokens, own_folder
    from splitaudit_common.files import secret_in

    if bool(listening.tls_cert) != bool(listening.tls_key):
        raise InputError("--tls-cert and --tls-key go together")
    tls = (listening.tls_cert, listening.tls_key) if listening.tls_cert and listening.tls_key else None
    listener = web_server.bound(listening.listen, tls, listening.behind_proxy)
    folder, provider = own_folder(site), signing_in.provider()
    files = {} if provider else {SHARED: folder / "token", SHARED_READING: folder / "read-token"}
    chosen = {SHARED: listening.token_file, SHARED_READING: listening.read_token_file}
    files |= {caller: file for caller, file in chosen.items() if file}
    shared = {caller: secret_in(file) for caller, file in files.items()}
    cookie = (
        f"splitaudit-{listener.getsockname()[1]}"  # A browser sends a host's cookies to all of its ports.
    )
    access = Access(shared, NamedTokens(site), cookie, secret_in(folder / "form-key"))
    hook = None if webhook is None else (webhook, secret_in(webhook_secret_file or folder / "webhook-secret"))
    options = limit.settings() | basing.settings() | schedule.settings() | {"skip_away": skip_away}
    into = backing_up.backup_folder
    backups = BackupPlan(into, backing_up.backup_every, backing_up.backup_key_file) if into else None
    service = Service(site, attest_every, erase_every, options, hook, backups)

    # Notes can name people's records, so the service does not print them.
    logging.getLogger("splitaudit.notes").handlers[:] = [logging.NullHandler()]
    log = logging.getLogger("splitaudit.service")
    log.addHandler(_Log())
    log.setLevel(logging.INFO)
    if any(len(token) < SHORTEST_TOKEN for token in shared.values()):
        warn([f"A token of under {SHORTEST_TOKEN} characters can be guessed. Delete its file for a new one."])
    say(f"The page is at http{'s' if tls else ''}://{listening.listen}/", "bold")
    if not provider:
        say(f"Sign in with the token in {files[SHARED]}. Auditors take the one in {files[SHARED_READING]}.")
    service.start()
    # Uvicorn raises the signal again once it has stopped, and this handler then gets it.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, _stop)
    web_server.serve(web_server.application(service, access, provider, listening.rate), listener, tls)


def _stop(*_: object) -> None:
    """Exits without waiting for a retrain, since the next start carries on from wherever the work was."""
    sys.stdout.flush()
    os._exit(0)

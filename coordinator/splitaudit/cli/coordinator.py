"""Defines `splitaudit coordinator`, which runs the service."""

import logging
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from splitaudit.cli import options as opts
from splitaudit.cli.commands import SiteFile, flag, option
from splitaudit.cli.terminal import say, warn
from splitaudit_common.errors import InputError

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
    rate: Annotated[int, Option(min=1, metavar="N", help="Requests a second, for each token.")] = 200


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
    from splitaudit.service.access import Access
    from splitaudit.service.service import Service, own_folder
    from splitaudit_common.files import secret_in

    if bool(listening.tls_cert) != bool(listening.tls_key):
        raise InputError("--tls-cert and --tls-key go together")
    tls = (listening.tls_cert, listening.tls_key) if listening.tls_cert and listening.tls_key else None
    listener = web_server.bound(listening.listen, tls, listening.behind_proxy)
    folder = own_folder(site)
    files = listening.token_file or folder / "token", listening.read_token_file or folder / "read-token"
    token, read_token = map(secret_in, files)
    # A browser sends a host's cookies to all of its ports.
    access = Access(token, read_token, f"splitaudit-{listener.getsockname()[1]}")
    hook = None if webhook is None else (webhook, secret_in(webhook_secret_file or folder / "webhook-secret"))
    options = limit.settings() | basing.settings() | schedule.settings() | {"skip_away": skip_away}
    service = Service(site, attest_every, erase_every, options, hook)

    # Notes can name people's records, so the service does not print them.
    logging.getLogger("splitaudit.notes").handlers[:] = [logging.NullHandler()]
    log = logging.getLogger("splitaudit.service")
    log.addHandler(_Log())
    log.setLevel(logging.INFO)
    if min(len(token), len(read_token)) < SHORTEST_TOKEN:
        warn([f"A token of under {SHORTEST_TOKEN} characters can be guessed. Delete its file for a new one."])
    say(f"The page is at http{'s' if tls else ''}://{listening.listen}/", "bold")
    say(f"Sign in with the token in {files[0]}. Auditors take the one in {files[1]}.")
    service.start()
    # Uvicorn raises the signal again once it has stopped, and this handler then gets it.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, _stop)
    web_server.serve(web_server.application(service, access, listening.rate), listener, tls)


def _stop(*_: object) -> None:
    """Exits without waiting for a retrain, since the next start carries on from wherever the work was."""
    sys.stdout.flush()
    os._exit(0)

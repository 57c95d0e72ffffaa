"""Defines `splitaudit backup`, `backups`, `restore` and `recover`."""

from pathlib import Path
from shlex import quote
from typing import Annotated

from typer import Argument, Option

import splitaudit
from splitaudit.cli import show_site
from splitaudit.cli.commands import OpenSite, Shown, flag, option
from splitaudit.cli.terminal import say, table, warn
from splitaudit_common.errors import listing, short

Receipts = Annotated[
    list[Path] | None,
    Option("--receipt", metavar="PATH", help="Of a later erasure, or a folder of them. Repeatable."),
]


def backup(
    *,
    file: Path = Argument(help="A new file."),
    site: OpenSite,
    key_file: Path | None = option(
        "A key or a passphrase. Made if missing. Default: ~/.config/splitaudit/backup.key.", "FILE"
    ),
) -> Shown:
    """Copy the coordinator's and the server's state into one encrypted file, while they run."""
    result = site.backup(file, key_file)

    def render(_: object) -> None:
        warn(result.notes)
        say(f"Wrote backup {short(result.id)} to {file}.", "bold")

    return Shown(result, render)


def backups(
    site: OpenSite,
    destroyed: list[str] | None = option("Every copy of this one is gone. Repeatable.", "ID|NAME"),
) -> Shown:
    """List the backups, with the erased data that each may still know."""
    listed = site.backups(destroyed or ())
    rows = [[short(kept.id), kept.time, kept.file, listing(kept.erased)] for kept in listed.backups]
    headings = ["backup", "taken", "file", "may know the data of"]
    return Shown(listed, lambda _: table(headings, rows, words=4) if rows else say("There is no backup."))


def restore(
    *,
    file: Path = Argument(help="What `backup` wrote."),
    folder: Path = Argument(help="A new or empty folder."),
    key_file: Path | None = option("Default: ~/.config/splitaudit/backup.key.", "FILE"),
    receipts: Receipts = None,
    ca_key: Path | None = option("If the backup was taken without it.", "FILE"),
) -> Shown:
    """Write a coordinator's and a server's folder from a backup."""
    restored = splitaudit.restore(file, folder, key_file, receipts=receipts or (), ca_key=ca_key)

    def render(_: object) -> None:
        warn(restored.notes)
        say(f"Restored the site as it was at {restored.time}. Start the server at its old address:", "bold")
        say(f"  splitaudit server --config {quote(restored.server)}")
        say("It serves once the edges have told it of any later erasure, which this asks them:", "bold")
        say(f"  splitaudit status --site {quote(restored.site)} --wait 120")

    return Shown(restored, render)


def recover(
    site: OpenSite,
    receipts: Receipts = None,
    skip_away: bool = flag("--skip-away", "Serve without waiting for the edges that are away."),
    waive: list[str] | None = option("A request whose data no model here knows, by your word.", "NAME"),
    requests_from: Path | None = option("Another coordinator's coordinator.db, for the ids it has.", "FILE"),
) -> Shown:
    """Help a restored site on, if `status` says that it may not serve yet."""
    status = site.recover(receipts or (), skip_away=skip_away, waive=waive or (), requests_from=requests_from)
    return Shown(status, show_site.status)

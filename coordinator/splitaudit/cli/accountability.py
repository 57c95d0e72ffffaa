"""Notes in a site's log who ran a command on it."""

import getpass
import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

# These only read, unless they are given one of the options below.
_READING = ("actions", "attest", "backups", "erasure list", "erasure status", "exports", "identify", "log",
            "status", "token list", "versions", "watch")  # fmt: skip
_CHANGING_OPTIONS = ("accept_loss", "catch_up", "destroyed")


def _user() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container may run as a user that has no name.
        user = f"user {os.getuid()}"
    return f"{os.environ['SUDO_USER']}, as {user}" if os.environ.get("SUDO_USER") else user


def _only_reads(command: str, options: Mapping[str, Any]) -> bool:
    return bool(options.get("dry_run")) or (
        command in _READING and not any(map(options.get, _CHANGING_OPTIONS))
    )


@contextmanager
def logged(command: str, options: Mapping[str, Any]) -> Iterator[None]:
    """Logs the command's name and what it is about. Its other options may name people, and are left out."""
    if not options.get("site") or _only_reads(command, options):
        yield
        return
    from splitaudit.cluster.config import SiteConfig, site_file
    from splitaudit.store.database import DATABASE_FILE, SiteDatabase
    from splitaudit_common.documents import read_toml

    read_toml(SiteConfig, file := site_file(options["site"]))  # No database is made beside any other file.
    about = options.get("name") or options.get("erasure") or ""
    database = SiteDatabase(file.parent / DATABASE_FILE)
    with closing(database), database.actions.doing(_user(), "command", command, about):
        yield

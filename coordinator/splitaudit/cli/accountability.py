"""Notes in a site's log who ran a command on it."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

# These only read, unless they are given one of the options below.
_READING = ("actions", "attest", "backups", "erasure list", "erasure status", "exports", "identify", "log",
            "status", "token list", "versions", "watch")  # fmt: skip
_CHANGING_OPTIONS = ("accept_loss", "catch_up", "destroyed")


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
    from splitaudit.store.actions import local_account
    from splitaudit.store.database import DATABASE_FILE, SiteDatabase
    from splitaudit_common.documents import read_toml

    read_toml(SiteConfig, file := site_file(options["site"]))  # No database is made beside any other file.
    about = options.get("name") or options.get("erasure") or ""
    database = SiteDatabase(file.parent / DATABASE_FILE)
    with closing(database), database.actions.doing(local_account(), "command", command, about):
        yield

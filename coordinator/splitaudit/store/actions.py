"""Keeps the log of who did what. Each entry holds the hash of the one before, so that an edit shows."""

import getpass
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from splitaudit_common.database import Database
from splitaudit_common.documents import Document, now, parse
from splitaudit_common.errors import IntegrityError, SplitAuditError
from splitaudit_common.states.provenance import GENESIS

SCHEMA = (
    "CREATE TABLE IF NOT EXISTS actions (number INTEGER PRIMARY KEY, body TEXT NOT NULL, hash TEXT NOT NULL)"
)
Through = Literal["pages", "API", "command"]


def local_account() -> str:
    """Returns the account that runs this process. Under sudo, that is the account of whoever typed it."""
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # A container may run as a user that has no name.
        return f"user {os.getuid()}"


class Action(Document):
    """Says what somebody did. It has no id of a record or a person, and no error's text, which might."""

    format: Literal[1]
    number: int
    time: str
    actor: str
    through: Through
    action: str
    about: str  # This is the name of a request, a node or a token, if the action has one.
    failed: bool  # This entry takes back an earlier one, whose action ended in an error.
    previous: str


class Actions(Document):
    """Holds the log as far as it is sound."""

    entries: tuple[Action, ...]
    head: str  # This is the hash of the last of those entries.
    problem: str | None = None

    @property
    def exit_code(self) -> int:
        return 4 if self.problem else 0


class ActionLog:
    def __init__(self, database: Database) -> None:
        self._database = database
        database.run(SCHEMA)

    def add(self, actor: str, through: Through, action: str, about: str = "", failed: bool = False) -> None:
        with self._database.transaction():
            last = self._database.run("SELECT number, hash FROM actions ORDER BY number DESC LIMIT 1")
            number, previous = last[0] if last else (0, GENESIS)
            entry = Action(
                format=1,
                number=number + 1,
                time=now(),
                actor=actor.encode(errors="replace").decode(),
                through=through,
                action=action,
                # What is no name was typed by mistake, and may be a person's.
                about=about if re.fullmatch(r"[\w.-]{1,64}", about, re.ASCII) else "",
                failed=failed,
                previous=previous,
            )
            row = entry.number, entry.model_dump_json(), entry.digest()
            self._database.run("INSERT INTO actions VALUES (?, ?, ?)", *row)

    @contextmanager
    def doing(self, actor: str, through: Through, action: str, about: str = "") -> Iterator[None]:
        """Logs the action before it begins, so that no crash leaves a change without its actor."""
        self.add(actor, through, action, about)
        try:
            yield
        except SplitAuditError:
            self.add(actor, through, action, about, failed=True)
            raise

    def checked(self, earlier_head: str = GENESIS) -> Actions:
        """Follows the chain. Only an `earlier_head` can show that the log was cut short, or made anew."""
        entries: list[Action] = []
        heads = [GENESIS]
        try:
            for body, stated in self._database.run("SELECT body, hash FROM actions ORDER BY number"):
                entry = parse(Action, body, f"entry {len(heads)}", IntegrityError)
                if (entry.number, entry.previous, entry.digest()) != (len(heads), heads[-1], stated):
                    raise IntegrityError(f"entry {len(heads)} has been changed or removed")
                entries.append(entry)
                heads.append(stated)
            if earlier_head.strip().lower() not in heads:
                raise IntegrityError("no entry has that hash, so the log was cut short or written anew")
        except (IntegrityError, ValueError) as error:
            return Actions(entries=tuple(entries), head=heads[-1], problem=str(error))
        return Actions(entries=tuple(entries), head=heads[-1])

"""Opens the SQLite databases in which the server and the coordinator keep their state.

They may hold people's record ids, so what is deleted must be gone from the disk too. `secure_delete` writes
zeros over it. There is no write-ahead log, which would keep old pages until some later checkpoint. The
rollback journal is used in its place, and that file is deleted by each commit.
"""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from splitaudit_common.errors import InputError, IntegrityError

FORMAT = 1
WAIT_SECONDS = 120  # A transaction waits this long for one of another process.


class Database:
    """One connection to a database file, which any thread may use. With no `path`, it is in memory."""

    def __init__(self, path: Path | None, schema: str) -> None:
        self._path, self._lock = path, threading.RLock()
        if path and not path.exists():
            path.touch(0o600)
        with self._reporting():
            self._connection = sqlite3.connect(
                path or ":memory:", WAIT_SECONDS, isolation_level=None, check_same_thread=False
            )
        self.run("PRAGMA secure_delete = ON")
        self.run("PRAGMA synchronous = EXTRA")  # A commit must outlast a power cut.
        if self.value("PRAGMA user_version") == 0:
            self._create(schema)
        if self.value("PRAGMA user_version") != FORMAT:
            raise InputError(f"{path} has a format that this release does not know. Upgrade splitaudit.")

    def _create(self, schema: str) -> None:
        with self.transaction():
            if self.value("PRAGMA user_version") == 0:  # Another process may have come first.
                for statement in schema.split(";"):
                    self.run(statement)
                self.run(f"PRAGMA user_version = {FORMAT}")

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:  # The disk is full or read-only, or the file is locked.
            raise OSError(f"{self._path}: {error}") from error
        except sqlite3.DatabaseError as error:
            raise IntegrityError(f"{self._path} is damaged: {error}") from error

    def run(self, statement: str, *values: object) -> list[Any]:
        """Runs one statement, and returns its rows."""
        with self._lock, self._reporting():
            return self._connection.execute(statement, values).fetchall()

    def column(self, statement: str, *values: object) -> list[Any]:
        return [row[0] for row in self.run(statement, *values)]

    def value(self, statement: str, *values: object) -> Any:
        """Returns the first value of the first row, or None if there is no row."""
        return next(iter(self.column(statement, *values)), None)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Makes all the changes of the block or none, while no other thread or process makes any."""
        with self._lock:
            if self._connection.in_transaction:
                yield
                return
            self.run("BEGIN IMMEDIATE")
            try:
                yield
                self.run("COMMIT")
            finally:
                self._connection.rollback()

    def dump(self) -> bytes:
        """Returns the whole database as SQL, for `load_dump`."""
        with self.transaction():
            return "\n".join([*self._connection.iterdump(), f"PRAGMA user_version = {FORMAT};"]).encode()

    def close(self) -> None:
        with self._lock:
            self._connection.close()


def load_dump(dump: bytes, path: Path) -> None:
    path.touch(0o600, exist_ok=False)
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(dump.decode())

"""Opens the coordinator's database, and names its tables."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from splitaudit.store import requests
from splitaudit.store.actions import ActionLog
from splitaudit.store.documents import DocumentColumn
from splitaudit_common.database import Database
from splitaudit_common.registry import tables
from splitaudit_common.registry.tables import Entry, Head, Registry

DATABASE_FILE = "coordinator.db"
SCHEMA = """
CREATE TABLE log_heads (
    node TEXT PRIMARY KEY,
    length INTEGER NOT NULL,
    head TEXT NOT NULL,
    broken INTEGER NOT NULL
);
CREATE TABLE runs (key TEXT PRIMARY KEY, body TEXT NOT NULL);
CREATE TABLE service (key TEXT PRIMARY KEY, body TEXT NOT NULL);
"""
LogHead = tuple[int, str]  # This is a log's length, and the hash of its last entry.


class SiteDatabase(Database):
    """Holds what one coordinator remembers of its site."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, tables.SCHEMA + requests.SCHEMA + SCHEMA)
        # This is the registry as last seen. By it, erased stays erased if the server is restored.
        self.registry = Registry(self)
        self.requests = requests.RequestTable(self)
        self.actions = ActionLog(self)
        self.runs = DocumentColumn(self, "runs", "body")  # What interrupted commands need in order to resume.
        self.service = DocumentColumn(self, "service", "body")  # The service's schedule and its outbox.

    def follow(self, entries: Sequence[Entry], head: Head, whole: bool) -> None:
        """Takes the server's entries, and with them forgets the ids of every request that has ended."""
        with self.transaction():
            self.registry.take(entries, head, whole)
            for entry in entries:
                if entry.kind == "request":
                    self.requests.follow(entry.key, entry.state)

    def forget_run(self, key: str) -> None:
        self.run("DELETE FROM runs WHERE key = ?", key)

    def forget_runs(self) -> None:
        self.run("DELETE FROM runs")

    def log_heads(self) -> dict[str, LogHead]:
        """Returns where each node's log ended when the coordinator last saw it whole."""
        return {node: (length, head) for node, length, head, _ in self.run("SELECT * FROM log_heads")}

    def has_broken_log(self, node: str) -> bool:
        """Tells whether the node's last answer did not carry on from its head."""
        return bool(self.value("SELECT broken FROM log_heads WHERE node = ?", node))

    def note_log_heads(self, heads: Mapping[str, LogHead], broken: bool = False) -> None:
        known = {row[0]: row for row in self.run("SELECT * FROM log_heads")}
        rows = [(node, length, head, broken) for node, (length, head) in heads.items()]
        if changed := [row for row in rows if row != known.get(row[0])]:
            with self.transaction():
                for row in changed:
                    self.run("INSERT OR REPLACE INTO log_heads VALUES (?, ?, ?, ?)", *row)

    def forget_log_head(self, node: str) -> None:
        self.run("DELETE FROM log_heads WHERE node = ?", node)

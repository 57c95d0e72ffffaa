"""Keeps documents in a column of a table, by key."""

from splitaudit_common.database import Database
from splitaudit_common.documents import D, Document, parse
from splitaudit_common.errors import IntegrityError


class DocumentColumn:
    """One column of documents. Its table has the primary key `key`, and defaults for its other columns."""

    def __init__(self, database: Database, table: str, column: str) -> None:
        self._database, self._table, self._column = database, table, column

    def where(self, kind: type[D], condition: str = "1", *values: object) -> dict[str, D]:
        """Returns the documents of the rows that meet an SQL condition, by key."""
        table, column = self._table, self._column
        statement = f"SELECT key, {column} FROM {table} WHERE {column} IS NOT NULL AND {condition}"
        rows = self._database.run(statement, *values)
        what = f"an entry of the coordinator's table {table}"
        return {key: parse(kind, content, what, IntegrityError) for key, content in rows}

    def get(self, kind: type[D], key: str) -> D | None:
        return self.where(kind, "key = ?", key).get(key)

    def put(self, key: str, document: Document) -> None:
        self.put_json(key, document.model_dump_json())

    def put_json(self, key: str, content: str) -> None:
        table, column = self._table, self._column
        self._database.run(
            f"INSERT INTO {table} (key, {column}) VALUES (?, ?) "
            f"ON CONFLICT (key) DO UPDATE SET {column} = ?2 WHERE {column} IS NOT ?2",
            key,
            content,
        )

    def __len__(self) -> int:
        return int(self._database.value(f"SELECT count({self._column}) FROM {self._table}"))

"""Besides paths and row numbers, a list of record ids may hold *searches*, which each edge resolves itself.

A search is written as `/KIND/VALUE`, which no path below a folder can be. So it is salted, stored, forgotten
and covered by a receipt just as any other id is.
"""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple, cast, get_args

from splitaudit_common.names import tidy

# The value is a person's id; a photo's signature; a heading and a cell, as `id/17`; or a pattern for paths.
Kind = Literal["subject", "photo", "column", "match"]


class Search(NamedTuple):
    kind: Kind
    value: str

    @property
    def id(self) -> str:
        return f"/{self.kind}/{self.value}"

    @property
    def takes_all(self) -> bool:
        """Tells whether it means whatever matches on any edge, even nothing, and not one record."""
        return self.kind != "column"


def search_in(record_id: str) -> Search | None:
    if not record_id.startswith("/"):
        return None
    kind, _, value = record_id[1:].partition("/")
    return Search(cast(Kind, kind), value) if kind in get_args(Kind) else None


def takes_all(record_id: str) -> bool:
    search = search_in(record_id)
    return search is not None and search.takes_all


def kinds_in(ids: Iterable[str]) -> set[Kind]:
    return {search.kind for search in map(search_in, ids) if search}


def plain_value(value: object) -> str:
    """Returns the standard spelling of a subject or a cell, since a table may turn 0042 into 42 or 42.0."""
    text = tidy(value.decode(errors="replace") if isinstance(value, bytes) else str(value))
    number = re.fullmatch(r"0*(\d+?)(\.0+)?", text, re.ASCII) if text[:1].isdigit() else None
    return number[1] if number else text


def spoken(record_id: str) -> str:
    """Returns an id as the user gave it, for a message."""
    search = search_in(record_id)
    if search is None:
        return record_id
    if search.kind == "column":
        return search.value.partition("/")[2]
    return "the photo" if search.kind == "photo" else search.value

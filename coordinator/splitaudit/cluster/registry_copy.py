"""Keeps the coordinator's copy of the registry up to date, and never lets a restored server set it back."""

import logging
from contextlib import closing

from splitaudit.cluster.client import NodeClient
from splitaudit.store.database import SiteDatabase
from splitaudit.store.migration import versions_kept_by_old_ledger
from splitaudit_common.errors import OutageError, listing
from splitaudit_common.registry.merging import Knowledge, KnownRequest, casework_in, free_name, news
from splitaudit_common.registry.tables import Entry, Head, Registry
from splitaudit_common.registry.transitions import Merge

logger = logging.getLogger("splitaudit.notes")


def _read_whole(server: NodeClient) -> tuple[list[Entry], Head]:
    if (whole := server.read_registry(None)) is None:
        raise OutageError("the server's registry changed while it was being read")
    return whole


def as_the_server_has_it(server: NodeClient) -> Registry:
    """Returns the server's registry in memory, without telling the server of anything that it has lost."""
    registry = Registry.open(None)
    registry.take(*_read_whole(server))
    return registry


def _known_request(database: SiteDatabase, theirs: Registry, name: str) -> KnownRequest:
    known = KnownRequest.of(database.registry, name)
    if not database.registry.versions:
        known = known.replacing(kept=versions_kept_by_old_ledger(database))
    if known.filed.state != "cancelled" and (other := free_name(theirs, name, known.filed)) != name:
        logger.warning(renaming_notice(name, other))
        database.requests.rename(name, other)
        return known.replacing(name=other)
    return known


def renaming_notice(name: str, other: str) -> str:
    advice = f"Cancel {name}, and open it under a new name."
    return f"An earlier request was also called {name}, and is now {other}. {advice}"


def _tell_restored_server(server: NodeClient, database: SiteDatabase) -> None:
    copy = database.registry
    with closing(as_the_server_has_it(server)) as theirs:
        their_summaries = theirs.summaries
        differing = [name for name, summary in copy.summaries.items() if summary != their_summaries.get(name)]
        known = [_known_request(database, theirs, name) for name in differing]
        lost, casework = news(theirs, known), casework_in(theirs, known)
    if lost:
        names = listing([request.name for request in lost])
        logger.warning(f"The server had lost track of erasure request {names}, and was told again.")
    site = copy.site
    knowledge = Knowledge(
        requests=tuple(lost),
        casework=casework,
        revoked=site.revoked,
        edges=site.edges,
        backups=site.backups,
        exports=site.exports,
    )
    server.apply(Merge(knowledge=knowledge))


def catch_up(server: NodeClient, database: SiteDatabase) -> None:
    """Takes the entries that have changed. A server that has lost some is first told what the copy knows."""
    while True:
        head = database.registry.head
        changed = server.read_registry(head)
        if changed is None:
            _tell_restored_server(server, database)
        entries, new_head = changed or _read_whole(server)
        if new_head == head:
            return None
        with database.transaction():
            if database.registry.head == head:  # Otherwise another command has just done the same.
                return database.follow(entries, new_head, whole=changed is None)

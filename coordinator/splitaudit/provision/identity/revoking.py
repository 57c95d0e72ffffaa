"""Shuts an edge out. By name, so that every certificate that it ever had goes with it."""

from contextlib import closing
from pathlib import Path

from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.registry import change_registry
from splitaudit.provision.identity.site_file import editing
from splitaudit_common.documents import Document, now
from splitaudit_common.errors import InputError


class Revoked(Document):
    name: str
    since: str


def revoke(site: Path | str, name: str) -> Revoked:
    """The server refuses the edge's very next message. The edge need not be present."""
    with closing(Fleet(Path(site))) as fleet:
        if name not in fleet.server.read_registry().revoked:
            fleet.edges([name])
        if fleet.edges() == (name,):
            raise InputError(f"{name} is the site's only edge. Add another before you revoke it.")
        change_registry(fleet, lambda registry: {"revoked": {name: now()} | registry.revoked})
        since = fleet.server.read_registry().revoked[name]
    with editing(Path(site)) as document:
        document["edges"].pop(name, None)
        if name in document.get("require_tpm", ()):
            document["require_tpm"].remove(name)
    return Revoked(name=name, since=since)

"""Settles what a restored registry and the other copies of a site's requests know between them.

The other copies are the coordinator's ledger and the sealed notes on the nodes. The functions here do no I/O.
Whichever copy has seen a request go furthest is believed, so a restore can never undo an erasure.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from splitaudit.requests.notes import Note
from splitaudit.requests.transitions import Changes, Versions, versions_after_purge
from splitaudit_common.documents import now
from splitaudit_common.evidence.version import ErasureRequest, Registry

Requests = Mapping[str, ErasureRequest]


@dataclass(frozen=True)
class NodeKnowledge:
    """What one edge or replica knows of the site's requests."""

    notes: list[Note]
    purged: list[str]  # The requests for which it has deleted its models, whether or not it has their notes.
    excluded: list[str]


def closed_only_in(one: Requests, other: Requests) -> list[str]:
    closed = {name for name, request in other.items() if request.state == "closed"}
    return [name for name, request in one.items() if request.state == "closed" and name not in closed]


def merge_ledger(registry: Registry, requests: Requests, kept: Sequence[str]) -> Changes:
    """Gives the registry the ledger's `requests`. `kept` are the versions that outlived the last to close."""
    closed = closed_only_in(requests, registry.erasures)
    return {
        "erasures": {**requests, **registry.erasures, **{name: requests[name] for name in closed}},
        "versions": versions_after_purge(registry.versions, closed, kept) if closed else registry.versions,
    }


def _progress(request: ErasureRequest | None) -> tuple[int, ...]:
    """Returns a value that is greater for a later copy of the same request."""
    if request is None:
        return ()
    ended = ("open", "cancelled", "closed").index(request.state)
    return (
        ended,
        request.contents or 0,
        -len(request.unasked),
        request.deletion_asked,
        request.delete_originals,
    )


def news(registry: Registry, notes: Sequence[Note]) -> list[Note]:
    """Returns the latest note on each request of which the registry knows less, oldest first."""
    by_progress = sorted(notes, key=lambda note: _progress(note.filed))
    latest = {note.name: note for note in by_progress if note.filed}
    newer = [
        note
        for name, note in latest.items()
        if _progress(note.filed) > _progress(registry.erasures.get(name))
    ]
    return sorted(newer, key=lambda note: (note.generation, note.filed and note.filed.opened))


def _versions_after(versions: Versions, closed: Note) -> Versions:
    """Lists versions that came after the backup as retired, so that their recipes can be repeated."""
    lost = {key: version.replacing(claim=None, retired=now()) for key, version in closed.lineage.items()}
    return versions_after_purge({**lost, **versions}, [closed.name], closed.kept)


def merge_notes(registry: Registry, heard: Mapping[str, NodeKnowledge]) -> Changes:
    """Gives a restored registry what these nodes know, and notes that they have been heard."""
    if (restored := registry.restored) is None:
        return {}
    notes = [note for node in heard.values() for note in node.notes]
    versions: Versions = registry.versions
    erasures, to_serve, cleared = dict(registry.erasures), restored.version, restored.cleared
    for note in news(registry, notes):
        assert note.filed is not None
        erasures[note.name] = note.filed
        if note.filed.state == "closed":
            versions, cleared = _versions_after(versions, note), ()
            if versions[to_serve].retired and note.filed.version in versions:
                to_serve = note.filed.version
    purged = (name for node in heard.values() for name in node.purged)
    unclosed = [name for name in purged if name not in erasures or erasures[name].state == "open"]
    sources: list[Registry | Note] = [registry, *notes]
    return {
        "erasures": erasures,
        "versions": versions,
        "revoked": {name: time for source in sources for name, time in source.revoked.items()},
        "edges": tuple(dict.fromkeys(edge for source in sources for edge in source.edges)),
        "backups": tuple({backup.id: backup for source in sources for backup in source.backups}.values()),
        "exports": tuple({export.id: export for source in sources for export in source.exports}.values()),
        "restored": restored.replacing(
            heard=(*restored.heard, *heard),
            barred=tuple(dict.fromkeys((*restored.barred, *unclosed))),
            version=to_serve,
            cleared=cleared,
        ),
    }

"""A restored site serves nothing until its nodes have told it what was erased since the backup."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from splitaudit.cluster.attesting import require_present
from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.registry_copy import renaming_notice
from splitaudit.cluster.upkeep import Upkeep
from splitaudit.judging.attestation import Attestation
from splitaudit.provision.identity.replacing import refuse_keys
from splitaudit.requests.notes import Note, read_notes
from splitaudit_common.config import SERVER
from splitaudit_common.errors import InputError, IntegrityError, NodeError, listing, short
from splitaudit_common.evidence.description import ExclusionStatus
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.evidence.requests import Wiping
from splitaudit_common.evidence.version import Restored
from splitaudit_common.registry import transitions
from splitaudit_common.registry.merging import Knowledge, casework_in, free_name, news
from splitaudit_common.registry.tables import Registry

logger = logging.getLogger("splitaudit.notes")


@dataclass(frozen=True)
class _NodeKnowledge:
    """What one edge or replica knows of the site."""

    notes: list[Note]
    exclusions: dict[str, ExclusionStatus]


def _renamed(registry: Registry, known: _NodeKnowledge) -> _NodeKnowledge:
    """Gives another name to each request whose own has meanwhile been given to other data."""
    names = {note.name: free_name(registry, note.name, note.filed) for note in known.notes if note.filed}
    for name, other in names.items():
        if other != name:
            logger.warning(renaming_notice(name, other))
    notes = [note.replacing(name=names.get(note.name, note.name)) for note in known.notes]
    return _NodeKnowledge(notes, {names.get(name, name): status for name, status in known.exclusions.items()})


def _knowledge_of(heard: Mapping[str, _NodeKnowledge]) -> Knowledge:
    notes = [note for node in heard.values() for note in node.notes]
    return Knowledge(
        requests=tuple(note.request for note in notes if note.request),
        purged=tuple(
            name for node in heard.values() for name, status in node.exclusions.items() if status.purged
        ),
        revoked={name: time for note in notes for name, time in note.revoked.items()},
        edges=tuple(edge for note in notes for edge in note.edges),
        backups=tuple(backup for note in notes for backup in note.backups),
        exports=tuple(export for note in notes for export in note.exports),
        heard=tuple(heard),
    )


def _hear(fleet: Fleet, nodes: Sequence[str]) -> None:
    """Reads these nodes' notes, and gives what is new in them to the database and to the registry."""
    seal, registry = Upkeep(fleet.server).seal(), fleet.registry()
    answers = fleet.on_each(
        nodes, lambda node: _NodeKnowledge(read_notes(node, seal), node.capabilities().exclusions)
    )
    heard = {
        name: _renamed(registry, answer)
        for name, answer in answers.items()
        if isinstance(answer, _NodeKnowledge)
    }
    notes, knowledge = [note for node in heard.values() for note in node.notes], _knowledge_of(heard)
    refuse_keys(fleet.file, {key: time for note in notes for key, time in note.replaced.items()})
    learnt = {request.name: request for request in news(registry, knowledge.requests)}
    for note in notes:
        if note.name in learnt and note.request == learnt[note.name]:
            fleet.database.requests.keep(note.name, note.listed, note.contents)
    casework = casework_in(registry, knowledge.requests)
    knowledge = knowledge.replacing(requests=tuple(learnt.values()), casework=casework)
    fleet.change(transitions.Merge(knowledge=knowledge))
    if learnt:
        logger.warning(f"Learnt of erasure request {listing([*learnt])} from the nodes.")
    if unknown := {name for node in heard.values() for name in node.exclusions} - registry.erasures.keys():
        logger.warning(f"Edges obey erasure request {listing(sorted(unknown))}, of which no note was kept.")


def _unheard(fleet: Fleet, registry: Registry, restored: Restored) -> list[str]:
    edges = dict.fromkeys((*fleet.edges(), *registry.site.edges))
    return [edge for edge in edges if edge not in (*restored.heard, *registry.site.revoked)]


def hold_on(fleet: Fleet, registry: Registry, free_of: Collection[str] = ()) -> str:
    """Returns why a restored site may not yet serve a version that is `free_of` these requests, if so."""
    if (restored := registry.site.restored) is None:
        return ""
    if (away := _unheard(fleet, registry, restored)) and not restored.skip_away:
        return (
            f"the site was restored, and {listing(away)} has yet to tell of any later erasure. "
            "Bring it back, or go on without it: splitaudit recover --skip-away"
        )
    if lost := [name for name in registry.barred if not registry.has_request(name, "open")]:
        return (
            f"the site was restored from before erasure request {listing(lost)}, of which no node knows. "
            f"Take it again under that name: splitaudit erase {lost[0]} …"
        )
    barred = [name for name in registry.barred if name not in free_of]
    advice = "Finish it with: splitaudit erasure run"
    return f"the site was restored from before erasure request {listing(barred)}. {advice}" if barred else ""


def _delete_retired(fleet: Fleet, registry: Registry, restored: Restored) -> Restored:
    """Deletes the server's halves of retired versions.

    It does so only once for each request, since a lost model that is being trained again has a retired id.
    """
    closed = tuple(registry.closed_names)
    if closed != restored.cleared:
        for state in registry.retired_states.intersection(fleet.server.describe().stored):
            fleet.server.drop(state)
    return restored.replacing(cleared=closed)


def _serve_what_is_allowed(fleet: Fleet, registry: Registry, restored: Restored) -> bool:
    """Stops or starts the server, by what is known now. Returns whether that changed what it serves."""
    server, serving = fleet.server, require_present(fleet, [SERVER]).serving(SERVER)
    known = [registry.versions[each.digest()] for each in serving if each.digest() in registry.versions]
    held = any(each.retired or (registry.barred and hold_on(fleet, registry, each.without)) for each in known)
    wanted = [] if held else serving
    back = registry.versions.get(restored.version)
    if not serving and back and not back.retired and not hold_on(fleet, registry):
        wanted = [back.version]
    if wanted != serving:
        server.activate(wanted, serving, "after a restore")
    cleared = _delete_retired(fleet, registry, restored)
    is_over = wanted and not registry.barred and not _unheard(fleet, registry, restored)
    fleet.change(transitions.NoteRecovery(expected=restored, restored=None if is_over else cleared))
    return wanted != serving


def sync_after_restore(fleet: Fleet, present: Collection[str]) -> bool:
    """Hears the nodes that have not been heard yet. Returns whether that changed what the server serves."""
    restored = fleet.registry().site.restored
    if restored and (new := [name for name in present if name not in (SERVER, *restored.heard)]):
        _hear(fleet, new)
    restored = (registry := fleet.registry()).site.restored
    return _serve_what_is_allowed(fleet, registry, restored) if restored else False


def stop_erased(fleet: Fleet, found: Attestation) -> str | None:
    """Stops a server that serves a retired version, as only a restored one can, and returns a message."""
    registry, serving = fleet.registry(), found.serving(SERVER)
    if not (serving and registry.is_retired(serving[0])):
        return None
    allowed = [version for version in serving if not registry.is_retired(version)]
    fleet.server.activate(allowed, serving, "its version was retired")
    fleet.server.wipe(Wiping(lease="", erasures=(), keep=tuple(sorted(registry.states))))
    return (
        f"{SERVER} served version {short(serving[0].digest())}, which may know erased data. "
        "It was restored from an older copy, and has been stopped."
    )


def require_no_hold(fleet: Fleet, registry: Registry, free_of: Collection[str]) -> None:
    if hold := hold_on(fleet, registry, free_of):
        raise IntegrityError(f"nothing may be served yet: {hold}")


def check_may_file(fleet: Fleet, name: str, forget: Forget) -> None:
    """Stops the name of a request that was lost from going to other data."""
    registry = fleet.registry()
    if (restored := registry.site.restored) is None:
        return
    if _unheard(fleet, registry, restored) and not restored.skip_away:
        raise NodeError(f"no request can be filed yet: {hold_on(fleet, registry)}")
    if name in registry.barred and restored.receipted.get(name, forget) != forget:
        raise InputError(
            f"the receipt of {name} is for other data. Give the very list that it was opened with. "
            "If another coordinator opened it, see `splitaudit recover --help`."
        )

"""A restored site serves nothing until its nodes have told it what was erased since the backup."""

import logging
from collections.abc import Collection, Sequence

from splitaudit.cluster.attesting import require_present
from splitaudit.cluster.client import NodeClient
from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.upkeep import Upkeep
from splitaudit.provision.identity.replacing import refuse_keys
from splitaudit.requests.folder import Request
from splitaudit.requests.merging import NodeKnowledge, merge_notes, news
from splitaudit.requests.notes import read_notes
from splitaudit_common.config import SERVER
from splitaudit_common.errors import InputError, IntegrityError, NodeError, listing
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.evidence.version import Registry, Restored

logger = logging.getLogger("splitaudit.notes")


def _renamed(registry: Registry, known: NodeKnowledge) -> NodeKnowledge:
    """Gives another name to each request whose own has meanwhile been given to other data."""
    taken = [
        note.name
        for note in known.notes
        if note.filed and registry.erasures.get(note.name, note.filed).forget != note.filed.forget
    ]
    names = {name: f"{name[:48]}.before-restore" for name in taken}
    for name, other in names.items():
        logger.warning(
            f"An earlier request was also called {name}, and is now {other}. "
            f"Cancel {name}, and open it under a new name."
        )
    notes = [note.replacing(name=names.get(note.name, note.name)) for note in known.notes]
    return NodeKnowledge(notes, [names.get(name, name) for name in known.purged], known.excluded)


def _hear(fleet: Fleet, nodes: Sequence[str]) -> None:
    """Reads these nodes' notes, and writes what is new in them to the requests' folders and the registry."""
    seal = Upkeep(fleet.server).seal()

    def ask(node: NodeClient) -> NodeKnowledge:
        exclusions = node.capabilities().exclusions
        purged = [name for name, exclusion in exclusions.items() if exclusion.purged]
        return NodeKnowledge(read_notes(node, seal), purged, [*exclusions])

    answers, registry = fleet.on_each(nodes, ask), fleet.registry()
    heard = {
        name: _renamed(registry, answer)
        for name, answer in answers.items()
        if isinstance(answer, NodeKnowledge)
    }
    notes = [note for node in heard.values() for note in node.notes]
    refuse_keys(fleet.file, {key: time for note in notes for key, time in note.replaced.items()})
    learnt = news(registry, notes)
    for note in learnt:
        assert note.filed is not None
        Request(note.name, note.filed, note.listed, note.contents).write(fleet)
    fleet.change_registry(lambda current: merge_notes(current, heard))
    if learnt:
        logger.warning(f"Learnt of erasure request {listing([note.name for note in learnt])} from the nodes.")
    excluded = {name for node in heard.values() for name in node.excluded}
    if unknown := excluded - fleet.registry().erasures.keys():
        logger.warning(f"Edges obey erasure request {listing(sorted(unknown))}, of which no note was kept.")


def _unheard(fleet: Fleet, registry: Registry, restored: Restored) -> list[str]:
    edges = dict.fromkeys((*fleet.edges(), *registry.edges))
    return [edge for edge in edges if edge not in (*restored.heard, *registry.revoked)]


def hold_on(fleet: Fleet, registry: Registry, free_of: Collection[str] = ()) -> str:
    """Returns why a restored site may not yet serve a version that is `free_of` these requests, if so."""
    if (restored := registry.restored) is None:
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
    closed = tuple(registry.closed_erasures)
    if closed != restored.cleared:
        versions = registry.versions.values()
        retired = {each.version.server for each in versions if each.retired} - registry.states
        for state in retired.intersection(fleet.server.describe().stored):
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
    changes = {"restored": None if is_over else cleared}
    fleet.change_registry(lambda current: changes if current.restored == restored else {})
    return wanted != serving


def sync_after_restore(fleet: Fleet, present: Collection[str]) -> bool:
    """Hears the nodes that have not been heard yet. Returns whether that changed what the server serves."""
    restored = fleet.registry().restored
    if restored and (new := [name for name in present if name not in (SERVER, *restored.heard)]):
        _hear(fleet, new)
    registry = fleet.registry()
    return _serve_what_is_allowed(fleet, registry, registry.restored) if registry.restored else False


def require_no_hold(fleet: Fleet, registry: Registry, free_of: Collection[str]) -> None:
    if hold := hold_on(fleet, registry, free_of):
        raise IntegrityError(f"nothing may be served yet: {hold}")


def check_may_file(fleet: Fleet, name: str, forget: Forget) -> None:
    """Stops the name of a request that was lost from going to other data."""
    registry = fleet.registry()
    if (restored := registry.restored) is None:
        return
    if _unheard(fleet, registry, restored) and not restored.skip_away:
        raise NodeError(f"no request can be filed yet: {hold_on(fleet, registry)}")
    if name in registry.barred and restored.receipted.get(name, forget) != forget:
        raise InputError(
            f"the receipt of {name} is for other data. Give the very list that it was opened with. "
            "If another coordinator opened it, see `splitaudit recover --help`."
        )

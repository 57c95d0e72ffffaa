"""A restored site serves nothing until its nodes have told it what was erased since the backup."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from splitaudit.cluster.attesting import require_present
from splitaudit.cluster.client import NodeClient
from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.upkeep import Upkeep
from splitaudit.provision.identity.replacing import refuse_keys
from splitaudit.requests.folder import Request
from splitaudit.requests.notes import Note, read_notes
from splitaudit_common.config import SERVER
from splitaudit_common.documents import now
from splitaudit_common.errors import InputError, IntegrityError, NodeError, listing
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.evidence.version import ErasureRequest, Registered, Registry, Restored

logger = logging.getLogger("splitaudit.notes")


@dataclass(frozen=True)
class _Told:
    notes: list[Note]
    purged: list[str]  # requests for which it has deleted its models, whether or not it has their notes
    excluded: list[str]


def _progress(filed: ErasureRequest | None) -> tuple[int, ...]:
    if filed is None:
        return ()
    ended = ("open", "cancelled", "closed").index(filed.state)
    return ended, filed.contents or 0, -len(filed.unasked), filed.deletion_asked, filed.delete_originals


def _renamed(registry: Registry, told: _Told) -> _Told:
    """A request whose name has meanwhile been given to other data is kept under another."""
    taken = [
        e.name
        for e in told.notes
        if e.filed and registry.erasures.get(e.name, e.filed).forget != e.filed.forget
    ]
    names = {name: f"{name[:48]}.before-restore" for name in taken}
    for name, other in names.items():
        logger.warning(
            f"An earlier request was also called {name}, and is now {other}. "
            f"Cancel {name}, and open it under a new name."
        )
    notes = [each.model_copy(update={"name": names.get(each.name, each.name)}) for each in told.notes]
    return _Told(notes, [names.get(name, name) for name in told.purged], told.excluded)


def _news(registry: Registry, notes: Sequence[Note]) -> list[Note]:
    """The latest word on each request, where that is later than the registry's. Oldest first."""
    latest = {each.name: each for each in sorted(notes, key=lambda each: _progress(each.filed)) if each.filed}
    news = [e for name, e in latest.items() if _progress(e.filed) > _progress(registry.erasures.get(name))]
    return sorted(news, key=lambda each: (each.generation, each.filed and each.filed.opened))


def _after(versions: Mapping[str, Registered], closed: Note) -> dict[str, Registered]:
    """Only what outlived the request stays. Lost versions are listed as retired, for their recipes."""
    lost = {
        name: each.model_copy(update={"claim": None, "retired": now()})
        for name, each in closed.lineage.items()
    }
    return {
        name: each.model_copy(
            update={"without": tuple(dict.fromkeys((*each.without, closed.name)))}
            if name in closed.kept
            else {"without": (), "retired": each.retired or now()}
        )
        for name, each in {**lost, **versions}.items()
    }


def _learnt(registry: Registry, told: Mapping[str, _Told]) -> dict[str, Any]:
    if (restored := registry.restored) is None:
        return {}
    notes = [note for each in told.values() for note in each.notes]
    erasures, versions, version = dict(registry.erasures), registry.versions, restored.version
    cleared = restored.cleared
    for note in _news(registry, notes):
        assert note.filed is not None
        erasures[note.name] = note.filed
        if note.filed.state == "closed":
            versions, cleared = _after(versions, note), ()
            if versions[version].retired and note.filed.version in versions:
                version = note.filed.version
    purged = (name for each in told.values() for name in each.purged)
    barred = [name for name in purged if name not in erasures or erasures[name].state == "open"]
    changes = {"heard": (*restored.heard, *told), "barred": tuple(dict.fromkeys((*restored.barred, *barred)))}
    sources: list[Registry | Note] = [registry, *notes]
    backups = {each.id: each for known in sources for each in known.backups}
    return {
        "erasures": erasures,
        "versions": versions,
        "revoked": {name: time for known in sources for name, time in known.revoked.items()},
        "edges": tuple(dict.fromkeys(edge for known in sources for edge in known.edges)),
        "backups": tuple(backups.values()),
        "exports": tuple({each.id: each for known in sources for each in known.exports}.values()),
        "restored": restored.model_copy(update=changes | {"version": version, "cleared": cleared}),
    }


def _hear(fleet: Fleet, nodes: Sequence[str]) -> None:
    seal = Upkeep(fleet.server).seal()

    def ask(node: NodeClient) -> _Told:
        obeyed = node.capabilities().exclusions
        return _Told(
            read_notes(node, seal), [name for name, each in obeyed.items() if each.purged], [*obeyed]
        )

    answers, known = fleet.on_each(nodes, ask), fleet.registry()
    told = {name: _renamed(known, each) for name, each in answers.items() if isinstance(each, _Told)}
    notes = [note for each in told.values() for note in each.notes]
    refuse_keys(fleet.file, {key: time for each in notes for key, time in each.replaced.items()})
    news = _news(known, notes)
    for note in news:
        assert note.filed is not None
        Request(note.name, note.filed, note.listed, note.contents).write(fleet)
    fleet.change_registry(lambda registry: _learnt(registry, told))
    if news:
        logger.warning(f"Learnt of erasure request {listing([each.name for each in news])} from the nodes.")
    if (
        unknown := {name for each in told.values() for name in each.excluded}
        - fleet.registry().erasures.keys()
    ):
        logger.warning(f"Edges obey erasure request {listing(sorted(unknown))}, of which no note was kept.")


def _unheard(fleet: Fleet, registry: Registry, restored: Restored) -> list[str]:
    edges = dict.fromkeys((*fleet.edges(), *registry.edges))
    return [edge for edge in edges if edge not in (*restored.heard, *registry.revoked)]


def hold_on(fleet: Fleet, registry: Registry, free_of: Collection[str] = ()) -> str:
    """Why a restored site may not serve yet, even a version that is `free_of` some requests."""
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
    """Once for each request, since a lost model that is being trained again has a retired version's id."""
    closed = tuple(registry.closed_erasures)
    if closed != restored.cleared:
        versions = registry.versions.values()
        retired = {each.version.server for each in versions if each.retired} - registry.states
        for state in retired.intersection(fleet.server.describe().stored):
            fleet.server.drop(state)
    return restored.model_copy(update={"cleared": closed})


def _obey(fleet: Fleet, registry: Registry, restored: Restored) -> bool:
    """Returns whether it changed what the server serves."""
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
    left = None if wanted and not registry.barred and not _unheard(fleet, registry, restored) else cleared
    fleet.change_registry(lambda now: {"restored": left} if now.restored == restored else {})
    return wanted != serving


def recall(fleet: Fleet, present: Collection[str]) -> bool:
    """Returns whether it changed what the server serves."""
    restored = fleet.registry().restored
    if restored and (new := [name for name in present if name not in (SERVER, *restored.heard)]):
        _hear(fleet, new)
    registry = fleet.registry()
    return _obey(fleet, registry, registry.restored) if registry.restored else False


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

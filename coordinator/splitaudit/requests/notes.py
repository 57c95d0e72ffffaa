"""Sealed notes on edges and replicas, from which a restored site learns what came after its backup."""

import base64
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from functools import cache, partial
from pathlib import Path
from typing import Literal

from cryptography.fernet import Fernet, InvalidToken
from pydantic import AwareDatetime, Field

from splitaudit.cluster.client import NodeClient
from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.upkeep import Upkeep
from splitaudit.requests.folder import RecordList, Request, RequestSamples
from splitaudit_common.config import SERVER
from splitaudit_common.documents import Document, added, digest_of, parse
from splitaudit_common.errors import InputError, IntegrityError, NodeError
from splitaudit_common.evidence.version import ErasureRequest, Export, KeptBackup, Registered, Registry


class Note(Document):
    """What a node keeps for the coordinator about one request or, if it has no name, about the whole site."""

    format: Literal[1]
    generation: int = 0  # The registry's generation when the note was written.
    name: str = ""
    filed: ErasureRequest | None = None
    listed: RecordList | None = None
    contents: RequestSamples | None = None
    kept: tuple[str, ...] = ()  # Once the request is closed, the versions that are free of its data.
    lineage: dict[str, Registered] = Field(default_factory=dict)  # How the version that answered it was made.
    revoked: dict[str, str] = Field(default_factory=dict)
    edges: tuple[str, ...] = ()
    backups: tuple[KeptBackup, ...] = ()
    exports: tuple[Export, ...] = added(())
    replaced: dict[str, AwareDatetime] = Field(default_factory=dict)  # When each key was replaced.


def _fernet(seal: bytes) -> Fernet:
    return Fernet(base64.urlsafe_b64encode(bytes.fromhex(digest_of(seal.decode()))))


def _of_request(fleet: Fleet, registry: Registry, name: str) -> Note:
    filed = registry.erasures[name]
    request = Request(name, filed) if filed.state == "cancelled" else Request.read(fleet, name, filed)
    versions = registry.versions if filed.state == "closed" else {}
    return Note(
        format=1,
        generation=registry.generation,
        name=name,
        filed=filed,
        listed=request.listed,
        contents=request.contents,
        kept=tuple(key for key, each in versions.items() if name in each.without and not each.retired),
        lineage={key: versions[key] for key in registry.lineage(filed.version) if key in versions},
    )


def leave_notes(fleet: Fleet, registry: Registry, nodes: Iterable[str]) -> None:
    """Brings these nodes' notes up to date, if the site has a backup. A node that fails gets them later."""
    if not registry.backups:
        return
    seal = Upkeep(fleet.server).seal()
    whole = Note(
        format=1,
        revoked=registry.revoked,
        edges=registry.edges,
        backups=registry.backups,
        exports=registry.exports,
        replaced=dict(fleet.keyring.trust.replaced),
    )
    wanted: list[tuple[str, str, Callable[[], Note]]] = [("", whole.digest(), lambda: whole)]
    for name, filed in registry.erasures.items():
        stamp = filed.replacing(told=()).digest()
        wanted.append((name, stamp, partial(_of_request, fleet, registry, name)))

    @cache
    def sealed(make: Callable[[], Note]) -> bytes:
        return _fernet(seal).encrypt(make().to_json())

    def leave(node: NodeClient) -> None:
        stamps = Upkeep(node).stamps()
        for name, stamp, make in wanted:
            name, stamp = (digest_of([seal.decode(), each]) for each in (name, stamp))
            if stamps.get(name) != stamp:
                with suppress(InputError, IntegrityError):  # Another coordinator has the request's folder.
                    Upkeep(node).write_note(name, stamp, sealed(make))

    # What a node knows must be heard before it is written over.
    fleet.on_each(
        [n for n in nodes if n != SERVER and (not registry.restored or n in registry.restored.heard)], leave
    )


def leave_notes_now(site: Path) -> None:
    """Updates the notes after a change that no workflow has made, such as a revocation or a new key."""
    with suppress(NodeError), closing(Fleet(site)) as fleet:
        if (registry := fleet.registry()).backups:
            away = fleet.on_each(list(fleet.nodes), NodeClient.ping)
            leave_notes(fleet, registry, (name for name, error in away.items() if not error))


def read_notes(node: NodeClient, seal: bytes) -> list[Note]:
    """Returns the node's notes, less any that were not sealed with this site's key."""
    found = []
    for name in Upkeep(node).stamps():
        with suppress(InvalidToken):
            content = _fernet(seal).decrypt(Upkeep(node).read_note(name))
            found.append(parse(Note, content, f"a note on {node.name}", IntegrityError))
    return found

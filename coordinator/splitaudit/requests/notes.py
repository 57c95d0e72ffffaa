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
from splitaudit.requests.request import Request
from splitaudit.store.requests import RecordList, RequestSamples
from splitaudit_common.config import SERVER
from splitaudit_common.documents import Document, added, digest_of, parse
from splitaudit_common.errors import InputError, IntegrityError, NodeError
from splitaudit_common.evidence.version import ErasureRequest, Export, KeptBackup, Registered
from splitaudit_common.registry.merging import KnownRequest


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

    @property
    def request(self) -> KnownRequest | None:
        fields = {name: getattr(self, name) for name in KnownRequest.model_fields}
        return KnownRequest(**fields) if self.filed else None


def _fernet(seal: bytes) -> Fernet:
    return Fernet(base64.urlsafe_b64encode(bytes.fromhex(digest_of(seal.decode()))))


def _of_request(fleet: Fleet, name: str) -> Note:
    request, known = Request.read(fleet, name), KnownRequest.of(fleet.database.registry, name)
    return Note(format=1, listed=request.id_list, contents=request.known_samples, **dict(known))


def leave_notes(fleet: Fleet, nodes: Iterable[str]) -> None:
    """Brings these nodes' notes up to date, if the site has a backup. A node that fails gets them later."""
    registry = fleet.registry()
    if not (site := registry.site).backups:
        return
    seal = Upkeep(fleet.server).seal()
    whole = Note(
        format=1,
        revoked=site.revoked,
        edges=site.edges,
        backups=site.backups,
        exports=site.exports,
        replaced=dict(fleet.keyring.trust.replaced),
    )
    wanted: list[tuple[str, str, Callable[[], Note]]] = [("", whole.digest(), lambda: whole)]
    for name, summary in registry.summaries.items():
        wanted.append((name, summary.stamp, partial(_of_request, fleet, name)))

    @cache
    def sealed(make: Callable[[], Note]) -> bytes:
        return _fernet(seal).encrypt(make().to_json())

    def leave(node: NodeClient) -> None:
        stamps = Upkeep(node).stamps()
        for name, stamp, make in wanted:
            name, stamp = (digest_of([seal.decode(), each]) for each in (name, stamp))
            if stamps.get(name) != stamp:
                with suppress(InputError, IntegrityError):  # Another coordinator has the request's ids.
                    Upkeep(node).write_note(name, stamp, sealed(make))

    # What a node knows must be heard before it is written over.
    keepers = [
        node for node in nodes if node != SERVER and (not site.restored or node in site.restored.heard)
    ]
    fleet.on_each(keepers, leave)


def leave_notes_now(site: Path) -> None:
    """Updates the notes after a change that no workflow has made, such as a revocation or a new key."""
    with suppress(NodeError), closing(Fleet(site)) as fleet:
        if fleet.registry().site.backups:
            away = fleet.on_each(list(fleet.nodes), NodeClient.ping)
            leave_notes(fleet, (name for name, error in away.items() if not error))


def read_notes(node: NodeClient, seal: bytes) -> list[Note]:
    """Returns the node's notes, less any that were not sealed with this site's key."""
    found = []
    for name in Upkeep(node).stamps():
        with suppress(InvalidToken):
            content = _fernet(seal).decrypt(Upkeep(node).read_note(name))
            found.append(parse(Note, content, f"a note on {node.name}", IntegrityError))
    return found

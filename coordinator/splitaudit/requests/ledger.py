"""The coordinator's own copy of the requests, by which erased stays erased when a server is restored."""

import logging
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from splitaudit.cluster.fleet import Fleet
from splitaudit.judging.attestation import Attestation
from splitaudit.requests.folder import FOLDER
from splitaudit_common.config import SERVER
from splitaudit_common.documents import Document, now, parse
from splitaudit_common.errors import IntegrityError, listing, short
from splitaudit_common.evidence.requests import Wiping
from splitaudit_common.evidence.version import ErasureRequest, Registry
from splitaudit_common.files import locked, write_atomically

logger = logging.getLogger("splitaudit.notes")
LEDGER_FILE = "_ledger.json"  # no request's name starts so


class _Ledger(Document):
    format: Literal[1]
    requests: dict[str, ErasureRequest] = Field(default_factory=dict)
    kept: tuple[str, ...] = ()  # the versions that outlived the last request to be closed


def _closed_only_in(one: dict[str, ErasureRequest], other: dict[str, ErasureRequest]) -> list[str]:
    closed = {name for name, each in other.items() if each.state == "closed"}
    return [name for name, each in one.items() if each.state == "closed" and name not in closed]


def _mended(ledger: _Ledger, registry: Registry) -> dict[str, Any]:
    closed = _closed_only_in(ledger.requests, registry.erasures)
    versions = dict(registry.versions)
    for name, each in versions.items() if closed else ():
        spared = name in ledger.kept
        changes = {"without": tuple(dict.fromkeys((*each.without, *closed)))} if spared else {"without": ()}
        versions[name] = each.model_copy(
            update=changes | {"retired": each.retired or ("" if spared else now())}
        )
    erasures = ledger.requests | registry.erasures | {name: ledger.requests[name] for name in closed}
    return {"erasures": erasures, "versions": versions}


def _read(path: Path) -> _Ledger:
    return parse(_Ledger, path.read_bytes(), path, IntegrityError) if path.exists() else _Ledger(format=1)


def last_known(site: Path) -> dict[str, ErasureRequest]:
    """The requests, with no need of the server."""
    return _read(site / FOLDER / LEDGER_FILE).requests


def reconcile(fleet: Fleet) -> Registry:
    """The registry, once it and the ledger have each learnt what the other knows."""
    with locked(fleet.folder):  # or a slower command could write an older list over a newer
        return _reconcile(fleet, fleet.folder / FOLDER / LEDGER_FILE)


def _reconcile(fleet: Fleet, path: Path) -> Registry:
    ledger = _read(path)
    registry = fleet.registry()
    if lost := [
        *(ledger.requests.keys() - registry.erasures),
        *_closed_only_in(ledger.requests, registry.erasures),
    ]:
        logger.warning(
            f"The server had lost track of erasure request {listing(sorted(set(lost)))}, and was told again."
        )
        fleet.change_registry(lambda current: _mended(ledger, current))
        registry = fleet.registry()
    if registry.erasures != ledger.requests:
        kept = ledger.kept
        if closed := set(_closed_only_in(registry.erasures, ledger.requests)):
            kept = tuple(
                n for n, each in registry.versions.items() if not each.retired and closed <= {*each.without}
            )
        write_atomically(path, _Ledger(format=1, requests=registry.erasures, kept=kept).to_json())
    return registry


def stop_erased(fleet: Fleet, registry: Registry, found: Attestation) -> str | None:
    """Only a server that was restored has a retired version live. Says so, and stops it."""
    serving = found.serving(SERVER)
    retired = [each for each in serving if (known := registry.versions.get(each.digest())) and known.retired]
    closed = tuple(registry.closed_erasures)
    if not (closed and serving[:1] == retired[:1] != []):
        return None
    said = f"{SERVER} served version {short(serving[0].digest())}, which may know erased data"
    fleet.server.activate(
        [each for each in serving if each not in retired], serving, "its version was retired"
    )
    fleet.server.wipe(Wiping(lease="", erasures=closed[-1:], keep=tuple(sorted(registry.states))))
    return f"{said}. It was restored from an older copy, and has been stopped."

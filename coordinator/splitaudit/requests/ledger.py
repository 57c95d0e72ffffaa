"""The coordinator's own copy of the requests, by which erased stays erased when a server is restored."""

import logging
from pathlib import Path
from typing import Literal

from pydantic import Field

from splitaudit.cluster.fleet import Fleet
from splitaudit.judging.attestation import Attestation
from splitaudit.requests.folder import FOLDER
from splitaudit.requests.merging import closed_only_in, merge_ledger
from splitaudit_common.config import SERVER
from splitaudit_common.documents import Document, parse
from splitaudit_common.errors import IntegrityError, listing, short
from splitaudit_common.evidence.requests import Wiping
from splitaudit_common.evidence.version import ErasureRequest, Registry
from splitaudit_common.files import locked, write_atomically

logger = logging.getLogger("splitaudit.notes")
LEDGER_FILE = "_ledger.json"  # No request's name starts with an underscore.


class _Ledger(Document):
    format: Literal[1]
    requests: dict[str, ErasureRequest] = Field(default_factory=dict)
    kept: tuple[str, ...] = ()  # The versions that outlived the last request to be closed.


def _read(path: Path) -> _Ledger:
    return parse(_Ledger, path.read_bytes(), path, IntegrityError) if path.exists() else _Ledger(format=1)


def last_known(site: Path) -> dict[str, ErasureRequest]:
    """Returns the requests as the coordinator last saw them, without asking the server."""
    return _read(site / FOLDER / LEDGER_FILE).requests


def reconcile(fleet: Fleet) -> Registry:
    """Returns the registry, once it and the ledger have each learnt what the other knows."""
    with locked(fleet.folder):  # Otherwise a slower command could write an older list over a newer one.
        return _reconcile(fleet, fleet.folder / FOLDER / LEDGER_FILE)


def _reconcile(fleet: Fleet, path: Path) -> Registry:
    ledger, registry = _read(path), fleet.registry()
    lost = {
        *(ledger.requests.keys() - registry.erasures),
        *closed_only_in(ledger.requests, registry.erasures),
    }
    if lost:
        logger.warning(
            f"The server had lost track of erasure request {listing(sorted(lost))}, and was told again."
        )
        fleet.change_registry(lambda current: merge_ledger(current, ledger.requests, ledger.kept))
        registry = fleet.registry()
    if registry.erasures != ledger.requests:
        kept = ledger.kept
        if closed := set(closed_only_in(registry.erasures, ledger.requests)):
            versions = registry.versions.items()
            kept = tuple(
                key for key, version in versions if not version.retired and closed <= {*version.without}
            )
        write_atomically(path, _Ledger(format=1, requests=registry.erasures, kept=kept).to_json())
    return registry


def stop_erased(fleet: Fleet, registry: Registry, found: Attestation) -> str | None:
    """Stops a server that serves a retired version, as only a restored one can, and returns a message."""
    serving = found.serving(SERVER)
    retired = [each for each in serving if (known := registry.versions.get(each.digest())) and known.retired]
    closed = tuple(registry.closed_erasures)
    if not (closed and serving and serving[0] in retired):
        return None
    said = f"{SERVER} served version {short(serving[0].digest())}, which may know erased data"
    fleet.server.activate(
        [each for each in serving if each not in retired], serving, "its version was retired"
    )
    fleet.server.wipe(Wiping(lease="", erasures=closed[-1:], keep=tuple(sorted(registry.states))))
    return f"{said}. It was restored from an older copy, and has been stopped."

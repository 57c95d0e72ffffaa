"""Imports the files that earlier releases kept on a coordinator. Nothing else knows their formats."""

from pathlib import Path
from typing import Literal

from pydantic import ConfigDict, Field

from splitaudit.store.database import SiteDatabase
from splitaudit.store.requests import RecordList, RequestSamples
from splitaudit_common.documents import D, Digest, Document, parse
from splitaudit_common.errors import IntegrityError
from splitaudit_common.evidence.version import ErasureRequest
from splitaudit_common.files import locked, read_text
from splitaudit_common.registry.tables import Changes
from splitaudit_common.states.provenance import GENESIS

_LEDGER, _SEEN = "erasures/_ledger.json", "seen.json"
_QUEUE, _SCHEDULE, _OUTBOX = "_service/intake/*.json", "_service/schedule.json", "_service/webhooks.json"
_REQUEST_FILES = ("records.json", "contents.json", "visits.json")


class _Named(Document):
    model_config = ConfigDict(extra="ignore")

    name: str


class _Queued(Document):
    format: Literal[1]
    request: _Named
    time: str


class _Seen(Document):
    format: Literal[1]
    logs: dict[str, tuple[int, Digest]] = Field(default_factory=dict)
    broken: tuple[str, ...] = ()


class _Ledger(Document):
    format: Literal[1]
    requests: dict[str, ErasureRequest] = Field(default_factory=dict)
    kept: tuple[str, ...] = ()


def _read(kind: type[D], path: Path) -> D:
    return parse(kind, path.read_bytes(), path, IntegrityError)


def _import_request(database: SiteDatabase, folder: Path) -> None:
    ids, samples, visits = (folder / name for name in _REQUEST_FILES)
    database.requests.adopt(
        folder.name,
        _read(RecordList, ids) if ids.exists() else None,
        _read(RequestSamples, samples) if samples.exists() else None,
    )
    if visits.exists() and database.requests.stage(folder.name) not in ("closed", "cancelled"):
        database.requests.visits.put_json(folder.name, read_text(visits))
        database.requests.advance([folder.name], "confirming")


def _import(database: SiteDatabase, site: Path) -> None:
    """Adds what the files hold. It replaces no newer knowledge, so it may be repeated after a crash."""
    if (site / _LEDGER).exists() and database.registry.head is None:
        # The server does not know the head that this gives the copy, and so will be told of all it lacks.
        ledger = _read(_Ledger, site / _LEDGER)
        requests = ledger.requests
        database.runs.put("ledger", _Ledger(format=1, kept=ledger.kept))
        database.registry.write(Changes(erasures=requests))
        for name, request in requests.items():
            database.requests.follow(name, request.state)
    if (site / _SEEN).exists() and not database.log_heads():
        seen = _read(_Seen, site / _SEEN)
        database.note_log_heads(seen.logs)
        database.note_log_heads(
            {node: seen.logs.get(node, (0, GENESIS)) for node in seen.broken}, broken=True
        )
    for folder in filter(Path.is_dir, site.glob("erasures/*")):
        _import_request(database, folder)
    for path in site.glob(_QUEUE):
        database.requests.queued.put_json(_read(_Queued, path).request.name, read_text(path))
    for path in filter(Path.exists, (site / _SCHEDULE, site / _OUTBOX)):
        database.service.put_json(path.stem, read_text(path))
    for path in site.glob("runs/*.json"):
        database.runs.put_json(path.stem, path.read_text(errors="replace"))


def versions_kept_by_old_ledger(database: SiteDatabase) -> tuple[str, ...]:
    """Returns the versions that outlived the last erasure, for a copy that has yet to meet the server."""
    ledger = database.runs.get(_Ledger, "ledger")
    return ledger.kept if ledger else ()


def import_old_files(database: SiteDatabase, site: Path) -> None:
    """Moves the old files into the database, if there are any."""
    signs = (_LEDGER, _SCHEDULE, _SEEN)  # These are deleted last, and spare other commands a search.
    if database.registry.head and not any((site / sign).exists() for sign in signs):
        return
    patterns = (*(f"erasures/*/{name}" for name in _REQUEST_FILES), _QUEUE, _OUTBOX, "runs/*.json", *signs)
    with locked(site / ".import.lock"):
        if files := [path for pattern in patterns for path in site.glob(pattern)]:
            with database.transaction():
                _import(database, site)
        for path in files:
            path.unlink()

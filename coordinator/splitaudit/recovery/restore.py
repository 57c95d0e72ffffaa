"""`restore` and `recover` rebuild a coordinator and a server from a backup, and apply later erasures."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from splitaudit.cluster.attesting import SEEN_FILE, Seen
from splitaudit.cluster.config import CA_KEY_FILE, CREDENTIALS, SITE_FILE, SiteConfig
from splitaudit.provision import backup_file
from splitaudit.provision.identity.authority import authority_of, editing, enrol
from splitaudit.provision.identity.certifying import COORDINATOR
from splitaudit.recovery.backup import CONTENTS_FILE, BackupContents, default_key
from splitaudit.reports.checking import check
from splitaudit.reports.outcomes import RestoredSite, Status
from splitaudit.reports.receipt_files import RECEIPT_FILE, receipts_in
from splitaudit.reports.receipts import ErasureReport, ExactReport
from splitaudit.requests.drafting import check_name
from splitaudit.requests.folder import FOLDER
from splitaudit.workflows.coordinator import Coordinator
from splitaudit.workflows.status import status
from splitaudit_common.config import SERVER, NodeConfig
from splitaudit_common.documents import parse, read_toml, write_toml
from splitaudit_common.errors import InputError, IntegrityError, listing, short
from splitaudit_common.evidence.version import LOG_FILE, REGISTRY_FILE, KeptBackup, Registry, Restored
from splitaudit_common.files import read_bytes, secret_in, write_atomically
from splitaudit_common.identity.certificates import Holder
from splitaudit_common.identity.trust import Trust
from splitaudit_common.states.provenance import GENESIS, ProvenanceLog
from splitaudit_common.user_code import HUGGING_FACE

Receipts = Sequence[ErasureReport | ExactReport]


def _take_receipts(site: Path, ca: Path, given: Sequence[Path | str]) -> Receipts:
    """Checks the given receipts and returns them. Each is also kept, if the site has lost its own copy."""
    receipts = []
    for file in receipts_in(given):
        checked = check(file, ca)
        if checked.erasure is None:
            raise IntegrityError(f"{file} is no receipt of this site: {checked.problem or 'it is a record'}")
        name = checked.erasure.question.name
        check_name(name)
        own = site / FOLDER / name / RECEIPT_FILE
        if not own.exists():
            write_atomically(own, file.read_text("utf-8-sig"))
        receipts.append(checked.erasure)
    return receipts


def _told_of(receipts: Receipts, registry: Registry, restored: Restored) -> dict[str, Any]:
    """Returns the changes that bring the registry up to date with what these receipts say."""
    closed = {name: request.forget for name, request in registry.closed_erasures.items()}
    missed = {
        receipt.question.name: receipt.forget
        for receipt in receipts
        if closed.get(receipt.question.name) != receipt.forget
    }
    changes = {
        "barred": tuple(dict.fromkeys((*restored.barred, *missed))),
        "receipted": restored.receipted | missed,
    }
    # What the later backups hold is not known, so every later receipt names them.
    later = [
        backup
        for receipt in receipts
        for backup in receipt.question.backups
        if restored.since and backup.time >= restored.since
    ]
    backups = {backup.id: backup for backup in registry.backups}
    for backup in later:
        backups.setdefault(backup.id, KeptBackup(**dict(backup), versions=(GENESIS,)))
    needed = missed or registry.restored or restored.since
    if not needed:
        return {}
    exports = [export for receipt in receipts for export in receipt.exports if export.time >= restored.since]
    return {
        "restored": restored.model_copy(update=changes),
        "backups": tuple(backups.values()),
        "exports": tuple({export.id: export for export in (*registry.exports, *exports)}.values()),
    }


def _make_coordinator(draft: Path, ca_key: Path | None) -> None:
    with editing(draft) as document:
        document["tls"] = CREDENTIALS.model_dump(mode="json")
    if ca_key:
        write_atomically(draft / CA_KEY_FILE, read_bytes(ca_key), 0o600)
    if not (draft / CA_KEY_FILE).exists():
        raise InputError("the backup was taken without the CA's key. Give that file as --ca-key.")
    path = draft / SEEN_FILE
    # This file was copied a moment after the server's log, so its head for that log may be too new.
    if path.exists():
        seen = parse(Seen, path.read_bytes(), path)
        others = {name: head for name, head in seen.logs.items() if name != SERVER}
        write_atomically(path, seen.model_copy(update={"logs": others}).to_json())


def _make_server(folder: Path, contents: BackupContents, receipts: Receipts) -> list[str]:
    """Sets up the server's folder, and returns what is left for the operator to do.

    The folder has no live.json, so the server starts by serving nothing.
    """
    old = parse(NodeConfig, read_bytes(folder / "node.json"), "the backup")
    store, model = folder / "store", contents.model
    own = {"store": Path("store"), "tls": CREDENTIALS, "tpm": None, "methods": ()}
    if model.source.startswith(f"{HUGGING_FACE}/"):
        model = model.model_copy(update={"source": f"{HUGGING_FACE}./model"})
    write_toml(old.model_copy(update=own | {"model": model}), folder / "node.toml")
    (folder / "node.json").unlink()
    registry = parse(Registry, read_bytes(store / REGISTRY_FILE), "the backup's registry", IntegrityError)
    anew = {"version": contents.live, "since": contents.backup.time, "heard": (), "skip_away": False}
    changes = _told_of(
        receipts, registry, (registry.restored or Restored(version="")).model_copy(update=anew)
    )
    # The generation must pass any that the lost server can have written, or replicas would take this server
    # to be behind for good.
    changes["generation"] = max(registry.generation, time.time_ns() // 10**6)
    write_atomically(store / REGISTRY_FILE, registry.model_copy(update=changes).to_json())
    ProvenanceLog(store / LOG_FILE).append(
        "activate", note=f"restored from backup {short(contents.backup.id)}"
    )
    notes = ["The server had a TPM. Enrol the new machine's: see `splitaudit tpm --help`."] if old.tpm else []
    if model.source.startswith(("model/", f"{HUGGING_FACE}./")) and not (folder / "model").exists():
        notes.append("Copy the `model` folder of any edge beside the server's node.toml.")
    return notes


def restore(
    file: Path | str,
    folder: Path | str,
    key_file: Path | str | None = None,
    *,
    receipts: Sequence[Path | str] = (),
    ca_key: Path | str | None = None,
) -> RestoredSite:
    """Writes the coordinator's folder, and the server's inside it, whole or not at all. Both get new keys."""
    file, folder = Path(file), Path(folder)
    backup_file.check_format(file)
    beside = file.with_name(f"{file.name}.key")  # Earlier releases wrote a backup's key there.
    if not (key_file := Path(key_file or (beside if beside.exists() else default_key()))).exists():
        raise InputError(f"there is no {key_file}. Name the backup's key with --key-file.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not empty, and may hold a site's keys. Choose a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as name:
        draft = Path(name)
        backup_file.unpack(file, secret_in(key_file, make=False), draft)
        contents = parse(BackupContents, read_bytes(draft / CONTENTS_FILE), "the backup", IntegrityError)
        (draft / CONTENTS_FILE).unlink()
        _make_coordinator(draft, Path(ca_key) if ca_key else None)
        notes = _make_server(
            draft / SERVER, contents, _take_receipts(draft, draft / CREDENTIALS.ca, receipts)
        )
        config, authority = read_toml(SiteConfig, draft / SITE_FILE), authority_of(draft)
        for holder, place in (
            (Holder(COORDINATOR, "coordinator"), draft),
            (Holder(SERVER, "server"), draft / SERVER),
        ):
            enrol(authority, holder, place, Trust.read(config.tls.ca), config.lifetime)
        for made in sorted(draft.iterdir(), key=lambda path: path.name == SITE_FILE):
            made.rename(folder / made.name)
    site, server = str(folder / SITE_FILE), str(folder / SERVER / "node.toml")
    return RestoredSite(site=site, server=server, time=contents.backup.time, notes=notes)


def recover(
    site: Coordinator,
    receipts: Sequence[Path | str] = (),
    *,
    skip_away: bool = False,
    waive: Sequence[str] = (),
) -> Status:
    """Helps a restored site on: by receipts, by not waiting for edges, or by waiving a request."""
    fleet, live = site.fleet, status(site).version
    given = _take_receipts(fleet.folder, fleet.config.tls.ca, receipts)

    def helping(registry: Registry) -> dict[str, Any]:
        if unknown := [name for name in waive if name not in registry.barred]:
            raise InputError(
                f"{unknown[0]!r:.80} holds nothing up. These do: {listing(registry.barred) or 'none'}."
            )
        known = registry.restored or Restored(version=live or "")
        changes = {"waived": (*known.waived, *waive), "skip_away": known.skip_away or skip_away}
        return _told_of(given, registry, known.model_copy(update=changes))

    fleet.change_registry(helping)
    return status(site)

"""`restore` and `recover` rebuild a coordinator and a server from a backup, and apply later erasures."""

import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from splitaudit.cluster.config import CA_KEY_FILE, CREDENTIALS, SITE_FILE, SiteConfig
from splitaudit.cluster.fleet import Fleet
from splitaudit.provision import backup_file
from splitaudit.provision.identity.authority import authority_of, editing, enrol
from splitaudit.provision.identity.certifying import COORDINATOR
from splitaudit.recovery.backup import CONTENTS_FILE, DUMP_FILE, BackupContents, default_key
from splitaudit.reports.checking import check
from splitaudit.reports.outcomes import RestoredSite, Status
from splitaudit.reports.receipt_files import RECEIPT_FILE, receipts_in
from splitaudit.reports.receipts import ErasureReport, ExactReport
from splitaudit.requests.drafting import check_name
from splitaudit.requests.folder import FOLDER
from splitaudit.requests.queue import QueuedRequest, RequestQueue
from splitaudit.store.database import DATABASE_FILE, SiteDatabase
from splitaudit.store.migration import import_old_files
from splitaudit.workflows.coordinator import Coordinator
from splitaudit.workflows.status import status
from splitaudit_common.config import SERVER, NodeConfig
from splitaudit_common.database import load_dump
from splitaudit_common.documents import parse, read_toml, write_toml
from splitaudit_common.errors import InputError, IntegrityError, short
from splitaudit_common.evidence.version import LOG_FILE, SNAPSHOT_FILE, KeptBackup, RegistrySnapshot, Restored
from splitaudit_common.files import read_bytes, secret_in, write_atomically
from splitaudit_common.identity.certificates import Holder
from splitaudit_common.identity.trust import Trust
from splitaudit_common.registry import transitions
from splitaudit_common.registry.merging import Knowledge
from splitaudit_common.registry.tables import REGISTRY_FILE, Registry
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


def _told_by(receipts: Receipts, registry: Registry, live: str) -> transitions.Merge:
    """Returns the transition by which the registry learns what these receipts say."""
    since = restored.since if (restored := registry.site.restored) else ""
    if not restored:  # A receipt that the site knows would only bring back what has since been struck off.
        closed = {
            name: summary.forget for name, summary in registry.summaries.items() if summary.state == "closed"
        }
        receipts = [receipt for receipt in receipts if closed.get(receipt.question.name) != receipt.forget]
    # What the later backups hold is not known, so every later receipt names them.
    backups = [
        KeptBackup(**dict(backup), versions=(GENESIS,))
        for receipt in receipts
        for backup in receipt.question.backups
        if since and backup.time >= since
    ]
    knowledge = Knowledge(
        receipted={receipt.question.name: receipt.forget for receipt in receipts},
        backups=tuple(backups),
        exports=tuple(export for receipt in receipts for export in receipt.exports if export.time >= since),
        live=live,
    )
    return transitions.Merge(knowledge=knowledge)


def _make_coordinator(draft: Path, ca_key: Path | None) -> None:
    with editing(draft) as document:
        document["tls"] = CREDENTIALS.model_dump(mode="json")
    if ca_key:
        write_atomically(draft / CA_KEY_FILE, read_bytes(ca_key), 0o600)
    if not (draft / CA_KEY_FILE).exists():
        raise InputError("the backup was taken without the CA's key. Give that file as --ca-key.")
    if (dump := draft / DUMP_FILE).exists():
        load_dump(dump.read_bytes(), draft / DATABASE_FILE)
        dump.unlink()
    with closing(SiteDatabase(draft / DATABASE_FILE)) as database:
        import_old_files(database, draft)
        database.forget_runs()  # The states that they had reached are not in a backup.
        database.forget_log_head(SERVER)  # It was copied a moment after the server's log, and may be too new.


def _make_registry(store: Path, contents: BackupContents, receipts: Receipts) -> None:
    file = store / SNAPSHOT_FILE
    snapshot = parse(RegistrySnapshot, read_bytes(file), "the backup's registry", IntegrityError)
    restored = (snapshot.restored or Restored(version="")).replacing(
        version=contents.live, since=contents.backup.time, heard=(), skip_away=False
    )
    # The generation must pass any that the lost server can have written, or replicas would take this server
    # to be behind for good.
    generation = max(snapshot.generation, time.time_ns() // 10**6)
    with closing(Registry.open(store / REGISTRY_FILE)) as registry:
        registry.fill(snapshot.replacing(restored=restored, generation=generation))
        _told_by(receipts, registry, contents.live).apply_to(registry)
    file.unlink()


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
    _make_registry(store, contents, receipts)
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
    requests_from: Path | str | None = None,
) -> Status:
    """Helps a restored site on: by receipts, by not waiting for edges, or by waiving a request.

    `requests_from` is another coordinator's database, from which to take the ids that this one lacks.
    """
    fleet, live = site.fleet, status(site).version
    given = _take_receipts(fleet.folder, fleet.config.tls.ca, receipts)
    if requests_from is not None:
        _adopt_requests(fleet, Path(requests_from))
    fleet.change(_told_by(given, fleet.registry(), live or ""))
    fleet.change(transitions.Waive(names=tuple(waive), skip_away=skip_away))
    return status(site)


def _adopt_requests(fleet: Fleet, file: Path) -> None:
    if not file.is_file() or not file.stat().st_size:
        raise InputError(f"there is no file {file}. Give the {DATABASE_FILE} beside the other site.toml.")
    with closing(SiteDatabase(file)) as other:
        theirs = other.registry.summaries
        for name, summary in fleet.registry().summaries.items():
            if name in theirs and theirs[name].forget == summary.forget:
                fleet.database.requests.adopt(name, other.requests.ids(name), other.requests.samples(name))
        queue = RequestQueue(fleet)
        for queued in other.requests.queued.where(QueuedRequest).values():
            if not queue.get(queued.request.name):
                queue.put(queued)

"""`backup` writes the server's and the coordinator's state to one encrypted file, while they run."""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from splitaudit.cluster.config import CA_KEY_FILE, CREDENTIALS, SITE_FILE
from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.session import Cluster
from splitaudit.cluster.upkeep import Upkeep
from splitaudit.provision import backup_file
from splitaudit.provision.identity.certifying import changing_keys
from splitaudit.provision.identity.replacing import CHANGE_FILE
from splitaudit.reports import kept_records
from splitaudit.reports.outcomes import BackedUp, Backups, ListedBackup
from splitaudit.requests.folder import FOLDER, SECRET_FILE
from splitaudit.requests.notes import leave_notes
from splitaudit.versions.activation import last_live
from splitaudit.versions.registration import find_copy
from splitaudit.workflows.coordinator import Coordinator, work_on
from splitaudit_common.config import SERVER, ModelConfig
from splitaudit_common.documents import Document
from splitaudit_common.errors import InputError, SplitAuditError, listing
from splitaudit_common.evidence.version import KeptBackup
from splitaudit_common.files import check_out, printable_name, read_bytes, secret_in
from splitaudit_common.registry import transitions

CONTENTS_FILE, DUMP_FILE = "backup.json", "coordinator.sql"
_KEPT = (
    CA_KEY_FILE,
    f"{CA_KEY_FILE}.next",
    CHANGE_FILE,
    f"{FOLDER}/**/*",
    "log_excerpts/*",
    f"{kept_records.FOLDER}/*",
)


class BackupContents(Document):
    format: Literal[1]
    backup: KeptBackup
    live: str
    model: ModelConfig


def default_key() -> Path:
    """Returns the default path of the key, which is in the user's configuration folder.

    Beside a backup the key would be copied with it, and in a site's folder it would be lost with the site.
    """
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "splitaudit" / "backup.key"


def _own_files(fleet: Fleet) -> Iterator[tuple[str, bytes]]:
    """Yields the coordinator's files, each with its name in the backup."""
    yield DUMP_FILE, fleet.database.dump()
    with changing_keys(fleet.file):
        yield SITE_FILE, read_bytes(fleet.file)
        yield str(CREDENTIALS.ca), read_bytes(fleet.config.tls.ca)
        for path in (path for pattern in _KEPT for path in sorted(fleet.folder.glob(pattern))):
            if path.is_file() and not path.name.startswith("."):
                with suppress(FileNotFoundError):
                    yield str(path.relative_to(fleet.folder)), path.read_bytes()
    # No code crosses the wire, so the model's is kept only if a node's folder is on this machine.
    code = next(filter(Path.is_dir, (fleet.folder / node / "model" for node in fleet.nodes)), None)
    for path in filter(Path.is_file, code.rglob("*")) if code else ():
        if code and "__pycache__" not in path.parts:
            yield f"{SERVER}/model/{path.relative_to(code)}", path.read_bytes()


def backup(site: Coordinator, file: Path | str, key_file: Path | str | None = None) -> BackedUp:
    """Writes a backup to `file`. `key_file` holds the key or a passphrase, and is made if it is missing."""
    fleet, file, name = site.fleet, Path(file), secrets.token_hex(32)
    if key_file is None and file.resolve().parent == default_key().resolve().parent:
        raise InputError(
            f"{default_key()} would lie beside the backup. Choose another folder, or --key-file."
        )
    key_file = Path(key_file or default_key())
    if file.exists() or file.resolve() == key_file.resolve():
        raise InputError(f"{file} is taken. Choose a new name, since receipts list each backup by its own.")
    check_out(file.parent)
    secret = secret_in(key_file)

    def work(cluster: Cluster, _: object) -> BackedUp:
        with cluster.leases.alone():
            live, model = last_live(cluster), fleet.server.read_model()
            # The backup is listed first, so that no crash leaves a copy which nothing tells of.
            registry = fleet.change(transitions.ListBackup(id=name, file=printable_name(file)))
            [listed] = (entry for entry in registry.site.backups if entry.id == name)
            secret_in(fleet.folder / FOLDER / SECRET_FILE)
            leave_notes(fleet, [*cluster.edges, *cluster.replicas])
            contents = BackupContents(format=1, backup=listed, live=live, model=model).to_json()
            with backup_file.writing(file, secret) as add, Upkeep(fleet.server).copy(name) as pieces:
                for path, size, data in pieces:
                    add(path and f"{SERVER}/{path}", size, data)
                for path, data in ((CONTENTS_FILE, contents), *_own_files(fleet)):
                    add(path, len(data), data)
        notes = [
            f"Without {key_file} nothing can be restored. Keep a copy of it off this machine, "
            "and not with the backup."
        ]
        if cluster.away:
            notes.append(
                f"Away, and so unable to tell a restored site of this backup: {listing([*cluster.away])}."
            )
        if len(fleet.keyring.trust.in_force) > 1:
            notes.append(
                "A change of CA is under way. Once it has ended, this backup is of no use: take another."
            )
        if not (fleet.folder / CA_KEY_FILE).exists():
            notes.append(f"There is no {CA_KEY_FILE} here, so `restore` will need it as --ca-key.")
        return BackedUp(
            id=name, file=str(file), key_file=str(key_file), versions=listed.versions, notes=notes
        )

    try:
        return work_on(site, work)
    except (SplitAuditError, OSError):
        if not file.exists():
            with suppress(SplitAuditError, OSError):
                fleet.change(transitions.StrikeOff(ids=(name,)))
        raise


def backups(site: Coordinator, destroyed: Sequence[str] = ()) -> Backups:
    """Lists the backups that the site knows of. `destroyed` strikes some off, by id or by name."""
    fleet = site.fleet
    gone = [find_copy(fleet.registry().site.backups, given, "backups") for given in destroyed]
    registry = fleet.change(transitions.StrikeOff(ids=tuple(gone)))
    listed = [
        ListedBackup(**dict(entry), erased=registry.closed_but_known_to(entry.versions))
        for entry in registry.site.backups
    ]
    return Backups(backups=tuple(listed))

"""Opens what earlier releases stored on the server. Nothing else in this package knows their formats."""

from pathlib import Path

from splitaudit_common.documents import parse
from splitaudit_common.errors import IntegrityError
from splitaudit_common.evidence.version import RegistrySnapshot
from splitaudit_common.files import read_bytes
from splitaudit_common.registry.tables import Registry


def import_old_registry(store: Path, registry: Registry) -> None:
    """Moves registry.json into the database. After a crash between the two steps, it is only deleted."""
    old = store / "registry.json"
    if old.exists():
        if registry.head is None:
            registry.fill(parse(RegistrySnapshot, read_bytes(old), old, IntegrityError))
        old.unlink()

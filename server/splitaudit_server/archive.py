"""The server's part of a backup: its configuration, log, registry and states, as of one moment."""

import io
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from splitaudit_common.errors import InputError, IntegrityError, NodeError, short
from splitaudit_common.evidence.version import LOG_FILE, SNAPSHOT_FILE
from splitaudit_common.files import secret_in
from splitaudit_common.node.node import Node
from splitaudit_common.registry.tables import Registry
from splitaudit_common.rpc.pieces import PIECE_BYTES
from splitaudit_common.rpc.serving import Context
from splitaudit_common.rpc.v1.node_pb2 import Empty
from splitaudit_common.rpc.v1.upkeep_pb2 import BackupName, Piece
from splitaudit_common.rpc.v1.upkeep_pb2_grpc import ArchiveServicer

SEAL_FILE = "seal.key"


class ArchiveService(ArchiveServicer):
    """Gives the coordinator the files of a backup, and the key that seals its notes."""

    def __init__(self, node: Node, registry: Registry) -> None:
        self._node, self._registry, self._making_seal = node, registry, threading.Lock()

    def _seal(self) -> bytes:
        with self._making_seal:
            return secret_in(self._node.config.store / SEAL_FILE).encode()

    def ReadSeal(self, request: Empty, context: Context) -> Piece:
        return Piece(data=self._seal())

    def _open_files(self, backup: str, stack: ExitStack) -> dict[str, BinaryIO]:
        node, registry = self._node, self._registry.snapshot()
        # Stops a copy that no receipt would tell of.
        if (listed := next((entry for entry in registry.backups if entry.id == backup), None)) is None:
            raise InputError("the registry lists no such backup")
        kept = {name for name, entry in registry.versions.items() if not entry.retired}
        if not kept.issubset(listed.versions):
            raise NodeError("another coordinator has just made a version; run the command again")
        states = sorted({registry.versions[name].version.server for name in listed.versions})
        if damage := next(filter(None, map(node.store.damage_to, states)), None):
            raise IntegrityError(f"{damage}. Mend it, or retire its version, before a backup.")
        node.log.append("backup", note=f"{short(backup)} ({listed.file})")
        small = {
            "node.json": node.config.to_json(),
            f"store/{SEAL_FILE}": self._seal() + b"\n",
            f"store/{SNAPSHOT_FILE}": registry.to_json(),
            f"store/{LOG_FILE}": node.log.content(),
        }
        files: dict[str, BinaryIO] = {name: io.BytesIO(content) for name, content in small.items()}
        for path in map(node.store.file_of, states):  # An open file outlives its deletion.
            files[str("store" / Path(*path.parts[-2:]))] = stack.enter_context(path.open("rb"))
        return files

    def Copy(self, request: BackupName, context: Context) -> Iterator[Piece]:
        with ExitStack() as stack:
            with self._node.standing_still():
                files = self._open_files(request.id, stack)
            for path, file in files.items():
                yield Piece(path=path, size=file.seek(0, io.SEEK_END))
                file.seek(0)
                while data := file.read(PIECE_BYTES):
                    yield Piece(data=data)

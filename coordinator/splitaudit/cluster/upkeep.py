"""The coordinator's calls about keys, notes and backups."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from splitaudit.cluster.client import NodeClient
from splitaudit_common.errors import IntegrityError
from splitaudit_common.identity.trust import Trust
from splitaudit_common.rpc.channels import CALL_SECONDS, QUICK_SECONDS
from splitaudit_common.rpc.pieces import cut
from splitaudit_common.rpc.v1.node_pb2 import Certificate, Empty
from splitaudit_common.rpc.v1.upkeep_pb2 import BackupName, Note
from splitaudit_common.rpc.v1.upkeep_pb2_grpc import ArchiveStub, KeysStub, NotesStub

Piece = tuple[str, int, bytes]  # A piece that starts a file has the file's path and size before its bytes.


@dataclass(frozen=True)
class Upkeep:
    """Makes the calls of upkeep.proto to one node."""

    node: NodeClient

    def make_key(self) -> ec.EllipticCurvePublicKey:
        pem = self.node.call(KeysStub(self.node.channel).Make, Empty(), QUICK_SECONDS).pem
        if not isinstance(key := serialization.load_pem_public_key(pem), ec.EllipticCurvePublicKey):
            raise IntegrityError(f"the new key of {self.node.name} is not an elliptic-curve key")
        return key

    def trust(self, trust: Trust) -> None:
        self.node.call(KeysStub(self.node.channel).Trust, Certificate(pem=trust.pem()), QUICK_SECONDS)

    def stamps(self) -> dict[str, str]:
        """Returns the stamp of each note that the node keeps, by the note's name."""
        with self.node.stream(NotesStub(self.node.channel).List, Empty(), CALL_SECONDS) as notes:
            return {note.name: note.stamp for note in notes}

    def read_note(self, name: str) -> bytes:
        with self.node.stream(NotesStub(self.node.channel).Read, Note(name=name), CALL_SECONDS) as pieces:
            return b"".join(piece.data for piece in pieces)

    def write_note(self, name: str, stamp: str, content: bytes) -> None:
        notes = [Note(name=name, stamp=stamp, size=len(content)), *(Note(data=part) for part in cut(content))]
        self.node.call(NotesStub(self.node.channel).Write, iter(notes))

    def seal(self) -> bytes:
        return bytes(self.node.call(ArchiveStub(self.node.channel).ReadSeal, Empty(), QUICK_SECONDS).data)

    @contextmanager
    def copy(self, backup: str) -> Iterator[Iterator[Piece]]:
        with self.node.stream(ArchiveStub(self.node.channel).Copy, BackupName(id=backup)) as pieces:
            yield ((piece.path, piece.size, piece.data) for piece in pieces)

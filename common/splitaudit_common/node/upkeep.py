"""Does a node's part in replacing keys, and keeps notes for a site that is restored."""

import re
from collections.abc import Iterator
from pathlib import Path

import grpc

from splitaudit_common.config import SERVER, NodeConfig
from splitaudit_common.errors import InputError
from splitaudit_common.files import write_atomically
from splitaudit_common.identity.certificates import public_pem
from splitaudit_common.identity.keyring import Keyring
from splitaudit_common.identity.trust import Trust
from splitaudit_common.rpc.pieces import MOST_BYTES, cut
from splitaudit_common.rpc.serving import Context
from splitaudit_common.rpc.v1 import upkeep_pb2_grpc as services
from splitaudit_common.rpc.v1.node_pb2 import Certificate, Empty
from splitaudit_common.rpc.v1.upkeep_pb2 import Note

NOTE_FORMAT = "splitaudit-note-1:"  # The stamp follows this, and the content starts on the next line.


class KeysService(services.KeysServicer):
    """Lets the coordinator replace this node's key, and the CAs that it trusts."""

    def __init__(self, keyring: Keyring) -> None:
        self._keyring = keyring

    def Make(self, request: Empty, context: Context) -> Certificate:
        return Certificate(pem=public_pem(self._keyring.make_key()))

    def Trust(self, request: Certificate, context: Context) -> Empty:
        self._keyring.adopt(Trust.parse(request.pem, "the new ca.pem"))
        return Empty()


def _checked(digest: str) -> str:
    if not re.fullmatch("[0-9a-f]{64}", digest):
        raise InputError("a note's name and stamp are 64 hexadecimal digits each")
    return digest


class NotesService(services.NotesServicer):
    """Stores the coordinator's sealed notes, from which a restored site learns what it has missed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def List(self, request: Empty, context: Context) -> Iterator[Note]:
        for path in self._folder.glob("[0-9a-f]*"):
            with path.open(errors="replace") as file:
                stamp = file.readline(100).strip().removeprefix(NOTE_FORMAT)
            yield Note(name=path.name, stamp=stamp)

    def Read(self, request: Note, context: Context) -> Iterator[Note]:
        content = (self._folder / _checked(request.name)).read_bytes().partition(b"\n")[2]
        return (Note(data=piece) for piece in cut(content))

    def Write(self, request_iterator: Iterator[Note], context: Context) -> Empty:
        head = next(request_iterator, Note())
        content = bytearray(head.data)
        for note in request_iterator:
            content += note.data
            if len(content) > MOST_BYTES:
                raise InputError(f"the note is over the limit of {MOST_BYTES >> 20} MiB")
        if len(content) != head.size:
            raise InputError("the note was cut short")
        first_line = f"{NOTE_FORMAT}{_checked(head.stamp)}\n".encode()
        write_atomically(self._folder / _checked(head.name), first_line + content, 0o600)
        return Empty()


def add_upkeep(server: grpc.Server, config: NodeConfig, keyring: Keyring) -> None:
    services.add_KeysServicer_to_server(KeysService(keyring), server)
    if config.name != SERVER:
        services.add_NotesServicer_to_server(NotesService(config.store / "notes"), server)

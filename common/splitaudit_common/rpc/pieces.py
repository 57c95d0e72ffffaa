"""Sends documents in pieces, since gRPC refuses a message of over 4 MiB."""

from collections.abc import Iterable, Iterator

from splitaudit_common.documents import D, Document, parse
from splitaudit_common.errors import InputError
from splitaudit_common.rpc.v1 import node_pb2 as pb

PIECE_BYTES, MOST_BYTES = 1 << 20, 256 << 20


def cut(content: bytes) -> Iterator[bytes]:
    return (content[start : start + PIECE_BYTES] for start in range(0, len(content), PIECE_BYTES))


def in_pieces(document: Document) -> Iterator[pb.Json]:
    """Returns the messages that carry a document, for `received` to put together."""
    return (pb.Json(json=piece) for piece in cut(document.to_json()))


def reply(document: Document) -> Iterator[pb.JobEvent]:
    """Returns the events that carry a document, for an RPC that also reports its progress."""
    return (pb.JobEvent(piece=piece) for piece in cut(document.to_json()))


def received(kind: type[D], messages: Iterable[pb.Json], what: str = "the request") -> D:
    """Puts a document together. A stream that was cut short is not valid JSON, so it needs no commit."""
    content = bytearray()
    for message in messages:
        content += message.json
        if len(content) > MOST_BYTES:
            raise InputError(f"{what} is over the limit of {MOST_BYTES >> 20} MiB")
    return parse(kind, bytes(content), what)

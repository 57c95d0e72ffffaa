"""Documents that may be too long for one message."""

from collections.abc import Iterable, Iterator

from splitaudit_common.documents import D, Document, parse
from splitaudit_common.errors import InputError
from splitaudit_common.rpc.v1 import node_pb2 as pb

PIECE_BYTES, MOST_BYTES = 1 << 20, 256 << 20


def cut(content: bytes) -> Iterator[bytes]:
    return (content[start : start + PIECE_BYTES] for start in range(0, len(content), PIECE_BYTES))


def pieces(document: Document) -> Iterator[bytes]:
    return cut(document.to_json())


def request_of(document: Document) -> Iterator[pb.Json]:
    return (pb.Json(json=piece) for piece in pieces(document))


def reply(document: Document) -> Iterator[pb.JobEvent]:
    return (pb.JobEvent(piece=piece) for piece in pieces(document))


def received(kind: type[D], messages: Iterable[pb.Json]) -> D:
    """A stream that was cut short gives no valid JSON, so it needs no commit."""
    content = bytearray()
    for message in messages:
        content += message.json
        if len(content) > MOST_BYTES:
            raise InputError(f"the request is over the limit of {MOST_BYTES >> 20} MiB")
    return parse(kind, bytes(content), "the request")

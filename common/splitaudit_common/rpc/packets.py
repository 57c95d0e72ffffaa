"""Sends messages of any size as runs of packets. Only rpc.tensors gives their bytes a meaning."""

import math
from collections.abc import Iterable, Iterator, Sequence

from splitaudit_common.errors import InputError
from splitaudit_common.rpc.v1.node_pb2 import Packet, TensorHeader

# gRPC allows 4 MiB. A packet is copied several times on its way, which is cheaper while it is in the cache.
CHUNK_BYTES = 1 << 20
MOST_BYTES = 2 << 30
MOST_DIMENSIONS = 8
ITEM_BYTES = {
    "bool": 1, "uint8": 1, "int8": 1, "int16": 2, "int32": 4, "int64": 8,
    "float16": 2, "bfloat16": 2, "float32": 4, "float64": 8,
}  # fmt: skip


def size_of(header: TensorHeader) -> int:
    """Returns the size of a tensor in memory, after checking that its header is within the limits."""
    if header.dtype not in ITEM_BYTES:
        raise InputError(f"a tensor has the unknown dtype {header.dtype!r:.40}")
    shape = header.shape
    if len(shape) > MOST_DIMENSIONS or max(shape, default=0) > MOST_BYTES:
        raise InputError(f"a tensor has over {MOST_DIMENSIONS} dimensions, or one over {MOST_BYTES}")
    if header.channels_last and len(shape) != 4:
        raise InputError("only a tensor with four dimensions can be channels_last")
    # A zero hides the other dimensions from the size, and torch's strides would still overflow.
    if math.prod(filter(None, shape)) > 1 << 48:
        raise InputError("a tensor's shape is over the limit")
    return math.prod(shape) * ITEM_BYTES[header.dtype]


def sent_size(header: TensorHeader) -> int:
    """Returns the size of a tensor on the wire, which is smaller if its zeros were left out."""
    size, count = size_of(header), math.prod(header.shape)
    if not header.HasField("nonzero"):
        return size
    if header.nonzero > count:
        raise InputError(f"a tensor of {count} elements cannot have {header.nonzero} that are not zero")
    return (count + 7) // 8 + header.nonzero * ITEM_BYTES[header.dtype]


def split(head: Packet, parts: Sequence[memoryview]) -> Iterator[Packet]:
    """Yields `head`, which already describes the tensors, and as many more packets as their bytes need."""
    packet: Packet | None = head
    for part in parts:
        for start in range(0, len(part), CHUNK_BYTES):
            packet = packet or Packet()
            packet.data = bytes(part[start : start + CHUNK_BYTES])
            yield packet
            packet = None
    if packet is not None:
        yield packet


def join(packets: Iterable[Packet], most_bytes: int = MOST_BYTES) -> Iterator[tuple[Packet, list[bytearray]]]:
    """Yields each message's head, with the bytes of each of its tensors."""
    stream = iter(packets)
    for head in stream:
        if head.WhichOneof("head") is None:
            raise InputError("a packet carries on a message that never began")
        # The limit is on what the bytes stand for, so that leaving zeros out cannot get round it.
        if (whole := sum(map(size_of, head.tensors))) > most_bytes:
            raise InputError(f"a message of {whole} bytes is over the limit of {most_bytes}")
        # Memory grows with the bytes that arrive, not with those that a header promises.
        data, parts = memoryview(head.data), []
        for size in map(sent_size, head.tensors):
            part = bytearray()
            while len(part) < size:
                if not data:
                    following = next(stream, None)
                    if following is None or following.WhichOneof("head") is not None:
                        raise InputError("a message ended before all its bytes came")
                    data = memoryview(following.data)
                missing = size - len(part)
                part += data[:missing]
                data = data[missing:]
            parts.append(part)
        if data:
            raise InputError("a message holds more bytes than its tensors need")
        yield head, parts

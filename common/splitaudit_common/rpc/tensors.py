"""Turns tensors into packets, and packets back into tensors."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from splitaudit_common.rpc import packets, zeros
from splitaudit_common.rpc.v1.node_pb2 import Packet, TensorHeader
from splitaudit_common.states.tensors import (
    AnyTensor,
    Array,
    array_type,
    as_array,
    as_torch,
    dtype_name,
    raw_bytes,
)


def pack(
    head: Packet, tensors: Sequence[AnyTensor] | Mapping[str, AnyTensor] = (), squeeze: bool = False
) -> Iterator[Packet]:
    """Returns the packets of one message. With `squeeze`, zeros are left out where that saves bytes."""
    named = tensors.items() if isinstance(tensors, Mapping) else [("", tensor) for tensor in tensors]
    parts = []
    for name, tensor in named:
        # A tensor is sent as it lies in memory, which spares both sides a transposition.
        array = as_array(tensor)
        moved = array.transpose(0, 2, 3, 1) if array.ndim == 4 else array
        channels_last = moved.flags.c_contiguous and not array.flags.c_contiguous
        header = head.tensors.add(
            name=name, dtype=dtype_name(tensor), shape=array.shape, channels_last=channels_last
        )
        raw = raw_bytes(moved if channels_last else array)
        parts.append(zeros.squeeze(header, raw) if squeeze else raw)
    return packets.split(head, parts)


def _array(header: TensorHeader, content: bytearray) -> Array:
    flat = np.frombuffer(zeros.expand(header, content), array_type(header.dtype))
    if not header.channels_last:
        return flat.reshape(tuple(header.shape))
    count, channels, height, width = header.shape
    return flat.reshape(count, height, width, channels).transpose(0, 3, 1, 2)


def unpack(
    stream: Iterable[Packet],
    most_bytes: int = packets.MOST_BYTES,
    convert: Callable[[Array], AnyTensor] = as_torch,
) -> Iterator[tuple[Packet, list[AnyTensor]]]:
    for head, parts in packets.join(stream, most_bytes):
        yield head, [convert(_array(header, part)) for header, part in zip(head.tensors, parts, strict=True)]


def by_name(head: Packet, tensors: Sequence[AnyTensor]) -> dict[str, AnyTensor]:
    return {header.name: tensor for header, tensor in zip(head.tensors, tensors, strict=True)}


class StreamDigest:
    """Both ends compare this digest at a commit, since a cancelled stream can look like a finished one.

    TLS already protects the bytes, so this covers only which batches came, in which order and shape.
    """

    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def add(self, batch: Packet.Batch, tensors: Sequence[AnyTensor]) -> None:
        shapes = [tuple(tensor.shape) for tensor in tensors]
        self._hash.update(repr((batch.number, batch.feed, batch.gradient, shapes)).encode())

    def value(self) -> str:
        return self._hash.hexdigest()

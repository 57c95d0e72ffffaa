"""Turns tensors into packets, and packets back into tensors."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from splitaudit_common.rpc import packets, zeros
from splitaudit_common.rpc.v1.node_pb2 import Packet, TensorHeader
from splitaudit_common.states.state import dtype_name, raw_bytes


def pack(
    head: Packet, tensors: Sequence[Tensor] | Mapping[str, Tensor] = (), squeeze: bool = False
) -> Iterator[Packet]:
    """Returns the packets of one message. With `squeeze`, zeros are left out where that saves bytes."""
    named = tensors.items() if isinstance(tensors, Mapping) else [("", tensor) for tensor in tensors]
    parts = []
    for name, tensor in named:
        # A tensor is sent as it lies in memory, which spares both sides a transposition.
        channels_last = not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last)
        header = head.tensors.add(
            name=name, dtype=dtype_name(tensor.dtype), shape=tensor.shape, channels_last=channels_last
        )
        raw = raw_bytes(tensor.permute(0, 2, 3, 1) if channels_last else tensor)
        parts.append(zeros.squeeze(header, raw) if squeeze else raw)
    return packets.split(head, parts)


def _tensor(header: TensorHeader, content: bytearray) -> Tensor:
    dtype, content = getattr(torch, header.dtype), zeros.expand(header, content)
    flat = torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
    if not header.channels_last:
        return flat.view(tuple(header.shape))
    count, channels, height, width = header.shape
    return flat.view(count, height, width, channels).permute(0, 3, 1, 2)


def unpack(
    stream: Iterable[Packet], most_bytes: int = packets.MOST_BYTES
) -> Iterator[tuple[Packet, list[Tensor]]]:
    for head, parts in packets.join(stream, most_bytes):
        yield head, [_tensor(header, part) for header, part in zip(head.tensors, parts, strict=True)]


def by_name(head: Packet, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {header.name: tensor for header, tensor in zip(head.tensors, tensors, strict=True)}


class StreamDigest:
    """Both ends compare this digest at a commit, since a cancelled stream can look like a finished one.

    TLS already protects the bytes, so this covers only which batches came, in which order and shape.
    """

    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def add(self, batch: Packet.Batch, tensors: Sequence[Tensor]) -> None:
        shapes = [tuple(tensor.shape) for tensor in tensors]
        self._hash.update(repr((batch.number, batch.feed, batch.gradient, shapes)).encode())

    def value(self) -> str:
        return self._hash.hexdigest()

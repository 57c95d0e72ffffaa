"""Leaves the zeros out of a tensor's bytes. After a ReLU about half of all activations are zero."""

import math

import numpy as np

from splitaudit_common.errors import InputError
from splitaudit_common.rpc.packets import ITEM_BYTES
from splitaudit_common.rpc.v1.node_pb2 import TensorHeader

WORTHWHILE = 0.9  # Zeros are left out only if that brings a tensor below this share of its size.


def squeeze(header: TensorHeader, raw: memoryview) -> memoryview:
    """Marks `header` if it has made `raw` smaller. Elements count as integers, so −0.0 and NaN survive."""
    elements = np.frombuffer(raw, f"u{ITEM_BYTES[header.dtype]}")
    kept = elements != 0
    count = int(np.count_nonzero(kept))
    if len(elements) / 8 + count * elements.itemsize >= WORTHWHILE * len(raw):
        return raw
    header.nonzero = count
    values = elements.compress(kept).view(np.uint8)
    return np.concatenate([np.packbits(kept, bitorder="little"), values]).data


def expand(header: TensorHeader, content: bytearray) -> bytearray:
    if not header.HasField("nonzero"):
        return content
    count, size = math.prod(header.shape), ITEM_BYTES[header.dtype]
    bitmap = np.frombuffer(content, np.uint8, (count + 7) // 8)
    kept = np.unpackbits(bitmap, count=count, bitorder="little").view(bool)
    if np.count_nonzero(kept) != header.nonzero:
        raise InputError(f"a tensor's bitmap does not mark the {header.nonzero} elements that came")
    whole = bytearray(count * size)
    if header.nonzero:
        np.frombuffer(whole, f"u{size}")[np.flatnonzero(kept)] = np.frombuffer(
            content, f"u{size}", offset=len(bitmap)
        )
    return whole

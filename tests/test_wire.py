from contextlib import suppress

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from splitaudit_common.errors import InputError
from splitaudit_common.rpc.packets import ITEM_BYTES
from splitaudit_common.rpc.tensors import pack, unpack
from splitaudit_common.rpc.v1.node_pb2 import Empty, Packet, TensorHeader

SHAPES = st.lists(st.integers(0, 4), max_size=5)


def round_trip(tensors):
    [(_, received)] = unpack(pack(Packet(plain=Empty()), tensors))
    return received


@given(st.lists(st.tuples(SHAPES, st.sampled_from(sorted(ITEM_BYTES)), st.booleans()), max_size=3))
def test_tensors_arrive_as_they_left(specs):
    tensors = []
    for shape, dtype, transposed in specs:
        tensor = torch.arange(torch.Size(shape).numel()).reshape(shape).to(getattr(torch, dtype))
        tensors.append(tensor.movedim(-1, 1) if transposed and len(shape) > 1 else tensor)
    for sent, received in zip(tensors, round_trip(tensors), strict=True):
        assert received.dtype == sent.dtype and torch.equal(received, sent)


def test_a_large_tensor_is_chunked_under_the_limit_of_grpc():
    tensor = torch.rand(40, 64, 32, 32).contiguous(memory_format=torch.channels_last)
    packets = list(pack(Packet(plain=Empty()), [tensor]))
    assert len(packets) > 2 and max(packet.ByteSize() for packet in packets) < 4 << 20
    assert torch.equal(round_trip([tensor])[0], tensor)
    with pytest.raises(InputError, match="ended before all its bytes"):
        list(unpack(packets[:-1]))


def test_a_promised_giant_is_refused_before_it_is_read():
    giant = Packet(plain=Empty(), tensors=[TensorHeader(dtype="float32", shape=[1 << 20, 1 << 20])])
    with pytest.raises(InputError, match="over the limit"):
        list(unpack([giant]))


HEADERS = st.builds(
    TensorHeader,
    dtype=st.sampled_from([*ITEM_BYTES, "", "object"]),
    shape=st.lists(st.sampled_from([0, 1, 2, 3, 2**31, 2**63]), max_size=9),
    channels_last=st.booleans(),
)


@given(st.lists(HEADERS, max_size=2), st.binary(max_size=24))
def test_a_malformed_packet_is_bad_input_and_never_a_crash(headers, data):
    with suppress(InputError):
        [(_, tensors)] = unpack([Packet(plain=Empty(), tensors=headers, data=data)])
        assert sum(tensor.nbytes for tensor in tensors) == len(data)

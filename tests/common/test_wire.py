from contextlib import suppress

import pytest
import torch
from google.protobuf.message import DecodeError
from hypothesis import given, strategies as st

from splitaudit_common.errors import InputError
from splitaudit_common.rpc.packets import ITEM_BYTES, size_of
from splitaudit_common.rpc.tensors import pack, unpack
from splitaudit_common.rpc.v1.node_pb2 import Empty, Packet, TensorHeader
from splitaudit_common.states.tensors import raw_bytes
from splitaudit_edge.link_speed import LinkSpeed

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
    nonzero=st.sampled_from([None, None, 0, 1, 2**63]),
)


@given(st.lists(HEADERS, max_size=2), st.binary(max_size=24))
def test_a_malformed_packet_is_bad_input_and_never_a_crash(headers, data):
    with suppress(InputError):
        [(_, tensors)] = unpack([Packet(plain=Empty(), tensors=headers, data=data)])
        assert sum(tensor.nbytes for tensor in tensors) == sum(map(size_of, headers))


@given(
    st.lists(st.sampled_from([0.0, 0.0, -0.0, 1.5, torch.nan, torch.inf, 1e-45]), max_size=70),
    st.sampled_from(sorted(ITEM_BYTES)),
)
def test_leaving_zeros_out_loses_no_bit(values, dtype):
    sent = torch.tensor(values).to(getattr(torch, dtype))
    [(_, [received])] = unpack(pack(Packet(plain=Empty()), [sent], squeeze=True))
    assert bytes(raw_bytes(received)) == bytes(raw_bytes(sent)) and received.shape == sent.shape


def test_activations_shrink_by_their_zeros_and_a_dense_tensor_is_left_alone():
    dense = torch.randn(64, 64, 8, 8, generator=torch.Generator().manual_seed(0))
    sparse = dense.relu().contiguous(memory_format=torch.channels_last)
    [small], [whole] = (list(pack(Packet(plain=Empty()), [each], squeeze=True)) for each in (sparse, dense))
    assert len(small.data) == 4 * sparse.count_nonzero() + sparse.numel() // 8
    assert len(whole.data) == dense.nbytes and torch.equal(next(unpack([small]))[1][0], sparse)


def test_the_limit_is_on_the_size_with_zeros_put_back():
    zeros = TensorHeader(dtype="float32", shape=[1 << 20], nonzero=0)
    with pytest.raises(InputError, match="over the limit"):
        list(unpack([Packet(plain=Empty(), tensors=[zeros], data=bytes(1 << 17))], 1 << 20))


@given(st.integers(0, 10**4), st.binary(max_size=4), st.integers(0, 4), st.booleans())
def test_a_packet_with_changed_bytes_is_bad_input_or_whole_tensors(place, inserted, removed, squeeze):
    [packet] = pack(Packet(plain=Empty()), [torch.arange(-9.0, 9).relu().view(1, 2, 3, 3)], squeeze)
    raw = packet.SerializeToString()
    changed = raw[: (at := place % len(raw))] + inserted + raw[at + removed :]
    with suppress(InputError, DecodeError):
        for head, tensors in unpack([Packet.FromString(changed)], 1 << 20):
            assert [list(each.shape) for each in tensors] == [list(each.shape) for each in head.tensors]


def test_zeros_are_left_out_on_a_slow_link_and_not_on_a_fast_one(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("splitaudit_edge.link_speed.time.perf_counter", lambda: clock[0])

    def link(bytes_per_second, delay):
        return LinkSpeed(lambda size: clock.insert(0, clock[0] + delay + size / bytes_per_second))

    assert link(2.5e6, 0.1).is_slow(1 << 20) and link(50e6, 0.001).is_slow(1 << 20)
    assert not link(500e6, 0.1).is_slow(1 << 20), "delay alone is not helped by fewer bytes"

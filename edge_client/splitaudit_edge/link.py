"""The edge's connection to the server."""

import queue
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from splitaudit_common.config import SERVER
from splitaudit_common.errors import OutageError
from splitaudit_common.identity.certificates import Holder
from splitaudit_common.identity.keyring import Keyring
from splitaudit_common.rpc.channels import CALL_SECONDS, JOB_SECONDS, PROBE_SECONDS, calling, open_channel
from splitaudit_common.rpc.tensors import StreamDigest, pack, unpack
from splitaudit_common.rpc.v1.node_pb2 import Packet
from splitaudit_common.rpc.v1.node_pb2_grpc import ComputeStub
from splitaudit_edge.link_speed import LinkSpeed

OnReply = Callable[[list[Tensor]], None]
# Enough in flight for both sides to compute at once, and a bound on the memory that this takes.
WINDOW_BYTES = 6 << 20
WINDOW_MESSAGES = 64


class Exchange:
    """A stream on which every message is answered, in order."""

    def __init__(self, method: Any, squeezes: Callable[[int], bool]) -> None:
        self._squeezes = squeezes
        self._outgoing: queue.SimpleQueue[Packet | None] = queue.SimpleQueue()
        self._call = method(iter(self._outgoing.get, None), timeout=JOB_SECONDS)
        self._replies = unpack(self._call)
        self._waiting: deque[tuple[int, OnReply | None]] = deque()

    def post(self, head: Packet, tensors: Sequence[Tensor] = ()) -> None:
        for packet in pack(head, tensors, self._squeezes(sum(tensor.nbytes for tensor in tensors))):
            self._outgoing.put(packet)

    def send(self, head: Packet, tensors: Sequence[Tensor], on_reply: OnReply | None = None) -> None:
        self.post(head, tensors)
        self._waiting.append((sum(tensor.nbytes for tensor in tensors), on_reply))
        while (
            len(self._waiting) > WINDOW_MESSAGES or sum(s for s, _ in list(self._waiting)[1:]) > WINDOW_BYTES
        ):
            self._receive()

    def _receive(self) -> list[Tensor]:
        reply = next(self._replies, None)
        if reply is None:
            raise OutageError("the server ended the stream early")
        if on_reply := self._waiting.popleft()[1]:
            on_reply(reply[1])
        return reply[1]

    def drain(self) -> list[Tensor]:
        """Waits for every answer, and returns the last."""
        tensors: list[Tensor] = []
        while self._waiting:
            tensors = self._receive()
        return tensors

    def close(self) -> None:
        self._outgoing.put(None)
        self._call.cancel()


class Drive:
    """The batches of one job."""

    def __init__(self, exchange: Exchange) -> None:
        self.exchange, self.digest = exchange, StreamDigest()

    def send(self, batch: Packet.Batch, tensors: Sequence[Tensor], on_reply: OnReply | None = None) -> None:
        self.digest.add(batch, tensors)
        self.exchange.send(Packet(batch=batch), tensors, on_reply)

    def about_weights(self, topic: str, tensors: Sequence[Tensor] = (), name: str = "") -> list[Tensor]:
        self.exchange.send(Packet(weights=Packet.Weights(topic=topic, name=name)), tensors)
        return self.exchange.drain()


class ServerLink:
    def __init__(self, address: str, keyring: Keyring, compression: str = "auto") -> None:
        self._address, self._keyring, self._compression = address, keyring, compression
        self._speed = LinkSpeed(self._sound)
        self._connect()

    def _connect(self) -> None:
        self._certificate = self._keyring.certificate
        self._channel = open_channel(self._address, Holder(SERVER, "server"), self._keyring)
        self._compute = ComputeStub(self._channel)

    @property
    def _stub(self) -> ComputeStub:
        if (
            self._certificate is not self._keyring.certificate
        ):  # renewed; calls under way keep the old channel
            self._connect()
        return self._compute

    def ping(self) -> None:
        with calling(SERVER, self._address):
            list(self._stub.Serve(iter(()), timeout=PROBE_SECONDS - 0.5))

    def _sound(self, size: int) -> None:
        self._stub.Sound(Packet(data=bytes(size)), timeout=CALL_SECONDS)

    def _squeezes(self, size: int) -> bool:
        return self._speed.is_slow(size) if self._compression == "auto" else self._compression == "always"

    @contextmanager
    def _exchange(self, method: Any) -> Iterator[Exchange]:
        with calling(SERVER, self._address):
            exchange = Exchange(method, self._squeezes)
            try:
                yield exchange
            finally:
                exchange.close()

    @contextmanager
    def serving(self) -> Iterator[Exchange]:
        with self._exchange(self._stub.Serve) as exchange:
            yield exchange

    @contextmanager
    def driving(self, begin: Packet.Begin) -> Iterator[Drive]:
        """Commits if the block ends without an error."""
        with self._exchange(self._stub.Drive) as exchange:
            exchange.post(Packet(begin=begin))
            drive = Drive(exchange)
            yield drive
            exchange.send(
                Packet(commit=Packet.Commit(batches=begin.batches, digest=drive.digest.value())), []
            )
            exchange.drain()

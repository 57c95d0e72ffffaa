"""The edge's connections to the servers."""

import queue
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from splitaudit_common.config import SERVER
from splitaudit_common.errors import InputError, OutageError
from splitaudit_common.identity.keyring import Keyring
from splitaudit_common.rpc.channels import CALL_SECONDS, JOB_SECONDS, PROBE_SECONDS, Connection
from splitaudit_common.rpc.tensors import StreamDigest, pack, unpack
from splitaudit_common.rpc.v1.node_pb2 import Packet
from splitaudit_common.rpc.v1.node_pb2_grpc import ComputeStub
from splitaudit_common.states.tensors import AnyTensor, Array
from splitaudit_edge.link_speed import LinkSpeed

OnReply = Callable[[list[AnyTensor]], None]
Convert = Callable[[Array], AnyTensor]  # It turns what has come into a tensor of the edge's runtime.
# These let enough be in flight for both sides to compute at once, and bound the memory that it takes.
WINDOW_BYTES = 6 << 20
WINDOW_MESSAGES = 64
SHUN_SECONDS = 30  # A server that has failed is tried last for this long.


class Exchange:
    """A stream on which every message is answered, in order."""

    def __init__(self, method: Any, squeezes: Callable[[int], bool], convert: Convert) -> None:
        self._squeezes = squeezes
        self._outgoing: queue.SimpleQueue[Packet | None] = queue.SimpleQueue()
        self._call = method(iter(self._outgoing.get, None), timeout=JOB_SECONDS)
        self._replies = unpack(self._call, convert=convert)
        self._waiting: deque[tuple[int, OnReply | None]] = deque()

    def post(self, head: Packet, tensors: Sequence[AnyTensor] = ()) -> None:
        """Sends a message that gets no answer."""
        for packet in pack(head, tensors, self._squeezes(sum(tensor.nbytes for tensor in tensors))):
            self._outgoing.put(packet)

    def send(self, head: Packet, tensors: Sequence[AnyTensor], on_reply: OnReply | None = None) -> None:
        """Sends a message, and waits for earlier answers only if too much is in flight."""
        self.post(head, tensors)
        self._waiting.append((sum(tensor.nbytes for tensor in tensors), on_reply))
        while (
            len(self._waiting) > WINDOW_MESSAGES or sum(s for s, _ in list(self._waiting)[1:]) > WINDOW_BYTES
        ):
            self._receive()

    def _receive(self) -> list[AnyTensor]:
        reply = next(self._replies, None)
        if reply is None:
            raise OutageError("the server ended the stream early")
        if on_reply := self._waiting.popleft()[1]:
            on_reply(reply[1])
        return reply[1]

    def drain(self) -> list[AnyTensor]:
        """Waits for every answer, and returns the last."""
        tensors: list[AnyTensor] = []
        while self._waiting:
            tensors = self._receive()
        return tensors

    def close(self) -> None:
        self._outgoing.put(None)
        self._call.cancel()


class Drive:
    """Sends the batches of one job, and keeps the digest that its commit must carry."""

    def __init__(self, exchange: Exchange) -> None:
        self.exchange, self.digest = exchange, StreamDigest()

    def send(
        self, batch: Packet.Batch, tensors: Sequence[AnyTensor], on_reply: OnReply | None = None
    ) -> None:
        self.digest.add(batch, tensors)
        self.exchange.send(Packet(batch=batch), tensors, on_reply)

    def about_weights(self, topic: str, tensors: Sequence[AnyTensor] = (), name: str = "") -> list[AnyTensor]:
        """Sends tensors that go with the weights and not with a batch, and returns the server's answer."""
        self.exchange.send(Packet(weights=Packet.Weights(topic=topic, name=name)), tensors)
        return self.exchange.drain()


class ServerLink:
    """Opens streams to the primary and its replicas, and remembers which of them have failed lately."""

    def __init__(
        self,
        address: str,
        keyring: Keyring,
        convert: Convert,
        compression: str = "auto",
        replicas: Mapping[str, str] | None = None,
        proxy: str | None = None,
    ) -> None:
        addresses = {SERVER: address, **(replicas or {})}
        self._servers = {n: Connection(n, at, keyring, ComputeStub, proxy) for n, at in addresses.items()}
        self._compression, self._convert = compression, convert
        self._speeds = {name: LinkSpeed(partial(self._sound, name)) for name in addresses}
        # Edges that are numbered in a row get the servers in turn.
        names, first = list(addresses), sum(keyring.holder.name.encode()) % len(addresses)
        self._preferred = names[first:] + names[:first]
        self._shunned = dict.fromkeys(names, 0.0)  # Each server is tried last until this time.

    def servers(self) -> list[str]:
        """Returns the servers in the order in which to try them."""
        return sorted(self._preferred, key=lambda name: self._shunned[name] > time.monotonic())

    def shun(self, server: str) -> None:
        self._shunned[server] = time.monotonic() + SHUN_SECONDS

    def ping(self, server: str = SERVER) -> None:
        with self._servers[server].calling() as stub:
            list(stub.Serve(iter(()), timeout=PROBE_SECONDS - 0.5))

    def _sound(self, server: str, size: int) -> None:
        self._servers[server].stub.Sound(Packet(data=bytes(size)), timeout=CALL_SECONDS)

    def _squeezes(self, server: str, size: int) -> bool:
        if self._compression == "auto":
            return self._speeds[server].is_slow(size)
        return self._compression == "always"

    @contextmanager
    def _exchange(self, server: str, method: str) -> Iterator[Exchange]:
        if server not in self._servers:
            raise InputError(f"its node.toml has no address for the replica {server!r:.80}")
        with self._servers[server].calling() as stub:
            exchange = Exchange(getattr(stub, method), partial(self._squeezes, server), self._convert)
            try:
                yield exchange
            finally:
                exchange.close()

    def serving(self, server: str = SERVER) -> AbstractContextManager[Exchange]:
        return self._exchange(server, "Serve")

    @contextmanager
    def driving(self, begin: Packet.Begin, server: str = SERVER) -> Iterator[Drive]:
        """Opens a job's stream, and commits the job if the block ends without an error."""
        with self._exchange(server, "Drive") as exchange:
            exchange.post(Packet(begin=begin))
            drive = Drive(exchange)
            yield drive
            exchange.send(
                Packet(commit=Packet.Commit(batches=begin.batches, digest=drive.digest.value())), []
            )
            exchange.drain()

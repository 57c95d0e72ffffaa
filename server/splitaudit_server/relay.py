"""The relay: it joins a coordinator's stream to that of an edge which has dialled in."""

import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import grpc

from splitaudit_common.errors import InputError, NodeError, OutageError
from splitaudit_common.identity.certificates import Holder
from splitaudit_common.rpc.serving import Context, caller_of, pushing, when_over
from splitaudit_common.rpc.tunnels import MOST_CHUNK
from splitaudit_common.rpc.v1.node_pb2 import Empty
from splitaudit_common.rpc.v1.relay_pb2 import Chunk, EdgeName, Sent

MOST_EDGES = 4096
MOST_TUNNELS = 8192
MOST_TUNNELS_TO_AN_EDGE = 16
MOST_SENDS = 128  # Each send that is under way holds a thread and a chunk. The relay buffers nothing else.
Push = Callable[[Chunk], None]


@dataclass(eq=False)
class _Stream:
    """A stream of chunks from the server to one caller."""

    caller: Holder
    context: Context
    _push: Push
    _pushing: threading.Lock = field(default_factory=threading.Lock)

    def push(self, chunk: Chunk) -> None:
        """Returns once the connection has taken it, so a slow reader slows the writer."""
        with self._pushing:
            self._push(chunk)


@dataclass(eq=False)
class _Tunnel:
    """One connection between a coordinator and an edge. It has no `edge` until the edge accepts."""

    line: "_Line"
    coordinator: _Stream
    edge: _Stream | None = None
    sending: set[Holder] = field(default_factory=set)


@dataclass(eq=False)
class _Line:
    """An edge that has dialled in, with the stream on which it hears of new tunnels."""

    waiting: _Stream
    tunnels: set[str] = field(default_factory=set)


class Relay:
    """Serves both services of relay.proto, and passes each tunnel's chunks from one end to the other."""

    def __init__(self, revoked: Callable[[str], bool]) -> None:
        self._revoked, self._lock = revoked, threading.Lock()
        self._lines: dict[str, _Line] = {}
        self._tunnels: dict[str, _Tunnel] = {}
        self._sends = threading.Semaphore(MOST_SENDS)

    def _admit(self, edge: str) -> None:
        if self._revoked(edge):
            raise NodeError(f"{edge} has been revoked. Add the device again, under a new name.")

    def _end(self, name: str) -> None:
        with self._lock:
            if (tunnel := self._tunnels.pop(name, None)) is None:
                return
            tunnel.line.tunnels.discard(name)
        for stream in filter(None, (tunnel.coordinator, tunnel.edge)):
            stream.context.cancel()

    def _hang_up(self, line: _Line) -> None:
        with self._lock:
            if self._lines.get(edge := line.waiting.caller.name) is line:
                del self._lines[edge]
            tunnels = list(line.tunnels)
        for name in tunnels:
            self._end(name)

    def wait(self, request: Empty, context: Context, push: Push) -> None:
        line = _Line(_Stream(caller_of(context), context, push))
        self._admit(edge := line.waiting.caller.name)
        with self._lock:
            if (old := self._lines.get(edge)) is None and len(self._lines) >= MOST_EDGES:
                raise NodeError(f"{MOST_EDGES} edges have dialled in, which is the limit")
            self._lines[edge] = line
        if old:  # Its earlier connection died unnoticed.
            old.waiting.context.cancel()
        when_over(context, lambda: self._hang_up(line))
        line.waiting.push(Chunk())

    def open(self, request: EdgeName, context: Context, push: Push) -> None:
        edge, name = request.name[:80], secrets.token_hex(16)
        self._admit(edge)
        stream = _Stream(caller_of(context), context, push)
        with self._lock:
            if (line := self._lines.get(edge)) is None:
                raise OutageError(f"{edge} has not dialled in: it is off, or cannot reach the server")
            if len(line.tunnels) >= MOST_TUNNELS_TO_AN_EDGE or len(self._tunnels) >= MOST_TUNNELS:
                raise NodeError(f"the relay is at its limit of tunnels, in all or to {edge}")
            self._tunnels[name] = _Tunnel(line, stream)
            line.tunnels.add(name)
        when_over(context, lambda: self._end(name))
        line.waiting.push(Chunk(tunnel=name))

    def accept(self, request: Chunk, context: Context, push: Push) -> None:
        stream = _Stream(caller_of(context), context, push)
        self._admit(stream.caller.name)
        with self._lock:
            tunnel = self._tunnels.get(request.tunnel)
            if tunnel is None or tunnel.edge or tunnel.line.waiting.caller != stream.caller:
                raise OutageError(f"no such tunnel is waiting for {stream.caller.name}")
            tunnel.edge = stream
        when_over(context, lambda: self._end(request.tunnel))
        tunnel.coordinator.push(Chunk(tunnel=request.tunnel))

    def send(self, request: Chunk, context: Context) -> Sent:
        if len(request.data) > MOST_CHUNK:
            raise InputError(f"a chunk is over the limit of {MOST_CHUNK >> 10} KiB")
        caller, tunnel = caller_of(context), self._tunnels.get(request.tunnel)
        if not (tunnel and tunnel.edge and caller in (tunnel.edge.caller, tunnel.coordinator.caller)):
            raise OutageError(f"{caller.name} has no such tunnel")
        self._admit(tunnel.edge.caller.name)
        with self._lock:
            if caller in tunnel.sending or not self._sends.acquire(blocking=False):
                return Sent(busy=True)
            tunnel.sending.add(caller)
        delivered = threading.Event()
        # Stops a reader that takes nothing from keeping this thread once the writer has given up.
        when_over(context, lambda: None if delivered.is_set() else self._end(request.tunnel))
        try:
            (tunnel.coordinator if caller.role == "edge" else tunnel.edge).push(Chunk(data=request.data))
            delivered.set()
        finally:
            tunnel.sending.discard(caller)
            self._sends.release()
        return Sent()

    def add_to(self, server: grpc.Server) -> None:
        """Registers the handlers by hand, since the generated servicers have no streams that push."""

        def stream(behaviour: Callable[[Any, Context, Push], None], request: Any) -> Any:
            return grpc.unary_stream_rpc_method_handler(
                pushing(behaviour), request.FromString, Chunk.SerializeToString
            )

        send = grpc.unary_unary_rpc_method_handler(self.send, Chunk.FromString, Sent.SerializeToString)
        services = {
            "Relay": {"Open": stream(self.open, EdgeName), "Send": send},
            "DialIn": {"Wait": stream(self.wait, Empty), "Accept": stream(self.accept, Chunk), "Send": send},
        }
        for name, methods in services.items():
            handler = grpc.method_handlers_generic_handler(f"splitaudit.v1.{name}", methods)
            server.add_generic_rpc_handlers([handler])

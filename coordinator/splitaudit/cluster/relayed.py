"""The route to an edge that dials out.

gRPC cannot run a channel over another call, but it can use a CONNECT proxy. So each command has one, on
loopback and behind a password, which turns every connection into a tunnel through the server's relay.
"""

import base64
import http.client
import secrets
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass

import grpc

from splitaudit.cluster.client import NodeClient
from splitaudit_common.errors import SplitAuditError
from splitaudit_common.identity.certificates import Holder
from splitaudit_common.identity.keyring import Keyring
from splitaudit_common.rpc import channels
from splitaudit_common.rpc.tunnels import carry
from splitaudit_common.rpc.v1.relay_pb2 import EdgeName
from splitaudit_common.rpc.v1.relay_pb2_grpc import RelayStub

ACCEPT_SECONDS = 15


class Tunnels:
    """The local proxy that turns each connection to an edge into a tunnel through the server."""

    def __init__(self, server: NodeClient) -> None:
        self._server, self._listener = server, socket.create_server(("127.0.0.1", 0), backlog=1024)
        login = f"coordinator:{secrets.token_hex(16)}"
        self.proxy = f"http://{login}@127.0.0.1:{self._listener.getsockname()[1]}"
        self._authorisation = b"Basic " + base64.b64encode(login.encode())
        self.refusals: dict[str, str] = {}  # This says, for each edge, why its last tunnel was not opened.
        threading.Thread(target=self._listen, daemon=True).start()

    def close(self) -> None:
        with suppress(OSError), self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)

    def _listen(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, local: socket.socket) -> None:
        with suppress(OSError, ValueError, http.client.HTTPException), local, local.makefile("rb") as request:
            local.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            _, target, _ = request.readline(1024).decode().split()
            given = http.client.parse_headers(request).get("Proxy-Authorization", "")
            if secrets.compare_digest(given.encode(), self._authorisation):
                self._tunnel(local, target.partition(".")[0])

    def _tunnel(self, local: socket.socket, edge: str) -> None:
        relay = RelayStub(self._server.channel)
        incoming = relay.Open(EdgeName(name=edge))
        patience = threading.Timer(ACCEPT_SECONDS, incoming.cancel)
        patience.daemon = True
        patience.start()
        try:
            with self._server.calling():
                tunnel = next(incoming).tunnel
            patience.cancel()
            self.refusals.pop(edge, None)
            local.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
            carry(local, tunnel, incoming, relay.Send)
        except SplitAuditError as error:
            self.refusals[edge] = str(error)
        finally:
            patience.cancel()
            incoming.cancel()


@dataclass(frozen=True)
class Relayed:
    """The route to one edge through the server's relay."""

    tunnels: Tunnels
    edge: str
    address: str = "the relay"

    @property
    def refusal(self) -> str:
        return self.tunnels.refusals.get(self.edge, "")

    def open(self, peer: Holder, keyring: Keyring) -> grpc.Channel:
        address = f"{peer.hostname}:443"
        return channels.open_channel(address, peer, keyring, self.tunnels.proxy, channels.THROUGH_A_TUNNEL)

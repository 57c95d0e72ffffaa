"""Runs one end of a tunnel, which carries the bytes of a local socket through the server's relay."""

import random
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import grpc

from splitaudit_common.rpc.v1.relay_pb2 import Chunk, Sent

MOST_CHUNK = 256 << 10
SEND_SECONDS = 120  # A tunnel is ended if the other end takes nothing for this long.
Send = Callable[..., Sent]


def _deliver(send: Send, chunk: Chunk) -> None:
    while True:
        try:
            if not send(chunk, timeout=SEND_SECONDS).busy:
                return
        except grpc.RpcError as error:
            # A call that was refused for want of resources never ran, so it can be repeated.
            if error.code() != grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise
        time.sleep(random.uniform(0.01, 0.1))


def carry(local: socket.socket, tunnel: str, incoming: Any, send: Send) -> None:
    """Carries bytes both ways until either end closes. `incoming` yields the other end's bytes."""

    def outwards() -> None:
        with suppress(OSError, grpc.RpcError, ValueError):  # A closed channel raises ValueError.
            while data := local.recv(MOST_CHUNK):
                _deliver(send, Chunk(tunnel=tunnel, data=data))
        incoming.cancel()

    (sender := threading.Thread(target=outwards, daemon=True)).start()
    with suppress(OSError, grpc.RpcError):
        for chunk in incoming:
            local.sendall(chunk.data)
    incoming.cancel()
    with suppress(OSError):
        local.shutdown(socket.SHUT_RDWR)
    sender.join()

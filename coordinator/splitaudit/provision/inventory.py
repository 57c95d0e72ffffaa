"""Where a new site's nodes will run: from the user's file, or on free loopback ports."""

import random
import socket
from contextlib import ExitStack, suppress
from typing import Literal

from pydantic import Field, model_validator

from splitaudit_common.config import SERVER, Address
from splitaudit_common.documents import Document, NodeName
from splitaudit_common.errors import InputError

RESERVED = (SERVER, "coordinator", "runs", "erasures")  # an edge's folder lies beside these


class Host(Document):
    address: Address  # at which the others reach it
    listen: Address | None = None
    device: str | None = None

    def listening(self) -> str:
        host, _, port = self.address.rpartition(":")
        local = host in ("localhost", "[::1]") or host.startswith("127.")
        return self.listen or (self.address if local else f"[::]:{port}")


class EdgeHost(Host):
    name: NodeName
    data: str | None = None  # as that device sees it


class Inventory(Document):
    format: Literal[1] = 1
    server: Host
    edges: tuple[EdgeHost, ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _nothing_twice(self) -> "Inventory":
        names = [*RESERVED, *(edge.name for edge in self.edges)]
        addresses = [host.address for host in (self.server, *self.edges)]
        for values in (names, addresses):
            if repeated := [value for value in values if values.count(value) > 1]:
                raise ValueError(f"{repeated[0]} is reserved, or is used twice")
        return self


def free_addresses(count: int) -> list[str]:
    """Below the range from which Linux takes the ports of outgoing connections."""
    addresses: list[str] = []
    with ExitStack() as held:
        for port in random.SystemRandom().sample(range(20000, 32000), 2000):
            with suppress(OSError):
                held.enter_context(socket.socket()).bind(("127.0.0.1", port))
                addresses.append(f"127.0.0.1:{port}")
            if len(addresses) == count:
                return addresses
    raise InputError("there are not enough free ports on 127.0.0.1")


def on_loopback(edges: int) -> Inventory:
    first, *rest = free_addresses(edges + 1)
    hosts = (EdgeHost(name=f"edge-{number}", address=address) for number, address in enumerate(rest, 1))
    return Inventory(server=Host(address=first), edges=tuple(hosts))

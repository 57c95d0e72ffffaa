"""Says where a new site's nodes will run, from the user's file or on free loopback ports."""

import random
import socket
from collections.abc import Collection
from contextlib import ExitStack, suppress
from typing import Literal

from pydantic import Field, field_validator, model_validator

from splitaudit_common.config import SERVER, Address, DataConfig, Proxy
from splitaudit_common.documents import Document, NodeName, checked
from splitaudit_common.errors import InputError

MOST_SERVERS = 16
# These lie below the ports that Linux gives to outgoing connections.
PORTS = range(20000, 32000)
# No edge may take these names, since its folder lies beside folders that have them.
RESERVED = (SERVER, "coordinator", "runs", "erasures")


def _is_local(address: str) -> bool:
    host = address.rpartition(":")[0]
    return host in ("localhost", "[::1]") or host.startswith("127.")


class Host(Document):
    address: Address | None = None  # The others reach the node at this address.
    listen: Address | None = None
    device: str | None = None

    def listening(self) -> str | None:
        if self.listen or self.address is None:
            return self.listen
        return self.address if _is_local(self.address) else f"[::]:{self.address.rpartition(':')[2]}"


class ServerHost(Host):
    address: Address
    replicas: int = Field(1, ge=1, le=MOST_SERVERS)  # The count includes the primary.
    replica_addresses: tuple[Address, ...] = ()

    @model_validator(mode="after")
    def _each_replica_has_an_address(self) -> "ServerHost":
        if len(self.replica_addresses) not in (0, self.replicas - 1):
            raise ValueError(f"replica_addresses needs {self.replicas - 1} for `replicas = {self.replicas}`")
        return self

    def others(self, taken: Collection[str | None]) -> dict[str, Host]:
        """Returns the replicas other than the primary, by name. By default they share its machine."""
        host, _, port = self.address.rpartition(":")
        if self.replica_addresses or self.replicas == 1:
            return {
                f"{SERVER}-{number}": Host(address=address, listen=self.listen, device=self.device)
                for number, address in enumerate(self.replica_addresses, 2)
            }
        near = [f"{host}:{number}" for number in range(int(port) + 1, 65536)[: self.replicas + len(taken)]]
        candidates = free_addresses(len(near)) if _is_local(self.address) else near
        free = (address for address in candidates if address not in taken)
        return {
            f"{SERVER}-{number}": Host(address=next(free), device=self.device)
            for number in range(2, self.replicas + 1)
        }


class EdgeHost(Host):
    name: NodeName
    data: str | None = None  # This is the path as that device sees it.
    proxy: Proxy | None = None
    runtime: Literal["auto", "torch", "onnx"] | None = None
    subject_pattern: str | None = None  # Either of these replaces what `init` was given, for this edge.
    subject_column: str | None = None

    @field_validator("data")
    @classmethod
    def _has_no_escapes(cls, data: str | None) -> str | None:
        if data and any(character < " " for character in data):
            raise ValueError(
                "in double quotes, TOML reads \\t or \\n as a control character. Write / in a path"
            )
        return data

    def with_own_subjects(self, data: DataConfig) -> DataConfig:
        if self.subject_pattern is None and self.subject_column is None:
            return data
        own = {"subject_pattern": self.subject_pattern or "", "subject_column": self.subject_column or ""}
        return checked(DataConfig, **dict(data) | own)

    @model_validator(mode="after")
    def _listens_only_at_an_address(self) -> "EdgeHost":
        if self.listen and not self.address:
            raise ValueError("an edge with no `address` dials out, and takes no `listen`")
        return self


class Inventory(Document):
    format: Literal[1] = 1
    server: ServerHost
    edges: tuple[EdgeHost, ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _nothing_twice(self) -> "Inventory":
        names = [
            *RESERVED,
            *(f"{SERVER}-{number}" for number in range(2, self.server.replicas + 1)),
            *(edge.name for edge in self.edges),
        ]
        addresses = [host.address for host in (self.server, *self.edges) if host.address]
        addresses += self.server.replica_addresses
        for values in (names, addresses):
            if repeated := [value for value in values if values.count(value) > 1]:
                raise ValueError(f"{repeated[0]} is reserved, or is used twice")
        return self


def free_addresses(count: int) -> list[str]:
    """Returns loopback addresses on which nothing listens now."""
    addresses: list[str] = []
    with ExitStack() as held:
        for port in random.SystemRandom().sample(PORTS, len(PORTS)):
            with suppress(OSError):
                held.enter_context(socket.socket()).bind(("127.0.0.1", port))
                addresses.append(f"127.0.0.1:{port}")
            if len(addresses) == count:
                return addresses
    raise InputError("there are not enough free ports on 127.0.0.1")


def on_loopback(edges: int) -> Inventory:
    first, *rest = free_addresses(edges + 1)
    hosts = (EdgeHost(name=f"edge-{number}", address=address) for number, address in enumerate(rest, 1))
    return Inventory(server=ServerHost(address=first), edges=tuple(hosts))

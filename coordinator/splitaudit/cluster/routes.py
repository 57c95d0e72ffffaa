"""How a node is reached. Whatever carries the bytes, TLS runs from the coordinator to the node itself."""

from dataclasses import dataclass
from typing import Protocol

import grpc

from splitaudit_common.identity.certificates import Holder
from splitaudit_common.identity.keyring import Keyring
from splitaudit_common.rpc.channels import open_channel


class Route(Protocol):
    @property
    def address(self) -> str:
        """Where the node is, for messages."""

    def open(self, peer: Holder, keyring: Keyring) -> grpc.Channel: ...


@dataclass(frozen=True)
class Direct:
    address: str

    def open(self, peer: Holder, keyring: Keyring) -> grpc.Channel:
        return open_channel(self.address, peer, keyring)

"""`splitaudit server`."""

from pathlib import Path
from typing import TYPE_CHECKING

import grpc

from splitaudit_common.identity.keyring import Keyring
from splitaudit_common.node.process import run_node
from splitaudit_common.rpc.v1 import node_pb2_grpc as services

if TYPE_CHECKING:
    from splitaudit_common.node.node import Node


def attach(server: grpc.Server, node: "Node", keyring: Keyring, config_file: Path) -> None:
    # These import torch, which must wait until run_node has set it up.
    from splitaudit_server.compute import ComputeService
    from splitaudit_server.registry import RegistryService
    from splitaudit_server.service import ServerService

    service, registry = ServerService(node, keyring), RegistryService(node)  # type: ignore[abstract]
    services.add_NodeServicer_to_server(service, server)
    services.add_ComputeServicer_to_server(ComputeService(node, service.jobs, registry.has_revoked), server)
    services.add_RegistryServicer_to_server(registry, server)


def run(config_file: Path, device: str | None = None) -> None:
    run_node(config_file, "server", device, attach)

"""`splitaudit server`."""

from pathlib import Path
from typing import TYPE_CHECKING

import grpc

from splitaudit_common.node.process import read_config, run_node
from splitaudit_common.rpc.v1 import node_pb2_grpc as services

if TYPE_CHECKING:
    from splitaudit_common.node.node import Node


def run(path: Path, device: str | None = None) -> None:
    config, keyring = read_config(path, "server")

    def attach(server: grpc.Server, node: "Node") -> None:
        # These import torch, which must wait until run_node has set it up.
        from splitaudit_server.compute import ComputeService
        from splitaudit_server.registry import RegistryService
        from splitaudit_server.service import ServerService

        service = ServerService(node, keyring)
        services.add_NodeServicer_to_server(service, server)
        services.add_ComputeServicer_to_server(ComputeService(node, service.jobs), server)
        services.add_RegistryServicer_to_server(RegistryService(node), server)

    run_node(config.model_copy(update={"device": device or config.device}), keyring, attach)

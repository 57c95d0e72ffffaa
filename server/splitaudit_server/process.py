"""`splitaudit server`."""

from pathlib import Path
from typing import TYPE_CHECKING

import grpc

from splitaudit_common.identity.keyring import Keyring
from splitaudit_common.node.process import Ready, run_node
from splitaudit_common.node.upkeep import add_upkeep
from splitaudit_common.rpc.v1 import node_pb2_grpc as services
from splitaudit_common.rpc.v1.upkeep_pb2_grpc import add_ArchiveServicer_to_server

if TYPE_CHECKING:
    from splitaudit_common.node.node import Node


def attach(server: grpc.Server, node: "Node", keyring: Keyring, config_file: Path) -> Ready:
    # These import torch, which must wait until run_node has set it up.
    from splitaudit_server.archive import ArchiveService
    from splitaudit_server.compute import ComputeService
    from splitaudit_server.registry import RegistryService
    from splitaudit_server.relay import Relay
    from splitaudit_server.replication import Follower, PrimaryService
    from splitaudit_server.service import ServerService

    service = ServerService(node, keyring)
    services.add_NodeServicer_to_server(service, server)
    if node.config.is_replica:
        services.add_ReplicaServicer_to_server(follower := Follower(node, keyring), server)
        compute = ComputeService(node, service.jobs, follower.has_revoked, follower.require_in_step)
        follower.start()
    else:
        services.add_RegistryServicer_to_server(registry := RegistryService(node), server)
        services.add_PrimaryServicer_to_server(PrimaryService(node, registry.registry), server)
        add_ArchiveServicer_to_server(ArchiveService(node, registry.registry), server)
        Relay(registry.has_revoked).add_to(server)
        compute = ComputeService(node, service.jobs, registry.has_revoked)
    services.add_ComputeServicer_to_server(compute, server)
    add_upkeep(server, node.config, keyring)
    return compute.require_ready


def run(config_file: Path, device: str | None = None) -> None:
    run_node(config_file, "server", device, attach)

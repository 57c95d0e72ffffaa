"""`splitaudit edge`."""

from pathlib import Path
from typing import TYPE_CHECKING

import grpc

from splitaudit_common.identity.keyring import Keyring
from splitaudit_common.node.process import Ready, run_node
from splitaudit_common.node.upkeep import add_upkeep
from splitaudit_common.rpc.v1 import node_pb2_grpc as services
from splitaudit_edge.dialling import Dialler

if TYPE_CHECKING:
    from splitaudit_common.node.node import Node


def attach(server: grpc.Server, node: "Node", keyring: Keyring, config_file: Path) -> Ready:
    # These import torch, which must wait until run_node has set it up.
    from splitaudit_edge.classifier import ClassifierService
    from splitaudit_edge.link import ServerLink
    from splitaudit_edge.rescanning import LiveData
    from splitaudit_edge.service import EdgeService

    config = node.config
    assert config.server is not None
    link = ServerLink(config.server, keyring, config.compression, config.replicas, config.proxy)
    data = LiveData(config, config_file.absolute().parent)
    services.add_NodeServicer_to_server(EdgeService(node, keyring, data, link), server)
    services.add_ClassifierServicer_to_server(ClassifierService(node, link), server)
    add_upkeep(server, config, keyring)
    if config.listen is None:
        Dialler(config, keyring).start()
    return lambda: node.live


def run(config_file: Path, device: str | None = None) -> None:
    run_node(config_file, "edge", device, attach)

"""`splitaudit edge`."""

from pathlib import Path
from typing import TYPE_CHECKING

import grpc

from splitaudit_common.node.process import read_config, run_node
from splitaudit_common.rpc.v1 import node_pb2_grpc as services

if TYPE_CHECKING:
    from splitaudit_common.node.node import Node


def run(path: Path, device: str | None = None) -> None:
    config, keyring = read_config(path, "edge")

    def attach(server: grpc.Server, node: "Node") -> None:
        # These import torch, which must wait until run_node has set it up.
        from splitaudit_edge.classifier import ClassifierService
        from splitaudit_edge.holdings import Holdings
        from splitaudit_edge.link import ServerLink
        from splitaudit_edge.service import EdgeService

        assert config.server is not None
        link, data = ServerLink(config.server, keyring), Holdings(config, path.absolute().parent)
        services.add_NodeServicer_to_server(EdgeService(node, keyring, data, link), server)
        services.add_ClassifierServicer_to_server(ClassifierService(node, link), server)

    run_node(config.model_copy(update={"device": device or config.device}), keyring, attach)

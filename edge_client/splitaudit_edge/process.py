"""`splitaudit edge`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import grpc

from splitaudit_common.errors import InputError
from splitaudit_common.identity.keyring import Keyring
from splitaudit_common.node.process import Ready, run_node
from splitaudit_common.node.upkeep import add_upkeep
from splitaudit_common.rpc.v1 import node_pb2_grpc as services
from splitaudit_edge.dialling import Dialler
from splitaudit_edge.http_api import HttpOptions, HttpServer

if TYPE_CHECKING:
    from splitaudit_common.node.node import Node


def attach(
    server: grpc.Server, node: "Node", keyring: Keyring, config_file: Path, http: HttpOptions | None = None
) -> Ready:
    # These import NumPy, which must wait until run_node has set it up.
    from splitaudit_edge.classifier import ClassifierService
    from splitaudit_edge.link import ServerLink
    from splitaudit_edge.rescanning import LiveData
    from splitaudit_edge.service import EdgeService

    config = node.config
    assert config.server is not None
    link = ServerLink(
        config.server, keyring, node.runtime.tensor, config.compression, config.replicas, config.proxy
    )
    data = LiveData(config, config_file.absolute().parent)
    services.add_NodeServicer_to_server(EdgeService(node, keyring, data, link), server)
    services.add_ClassifierServicer_to_server(classifier := ClassifierService(node, link), server)
    add_upkeep(server, config, keyring)
    if config.listen is None:
        Dialler(config, keyring).start()
    if http:
        HttpServer(http, node, classifier).start()
    return lambda: node.live


def run(config_file: Path, device: str | None = None, http: str = "", token_file: Path | None = None) -> None:
    if token_file and not http:
        raise InputError("--http-token-file goes with --http")
    options = HttpOptions.of(http, token_file) if http else None
    run_node(config_file, "edge", device, partial(attach, http=options))

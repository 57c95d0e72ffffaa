"""Nodes that run inside the test's own process, so that they start at once and a test can reach into them."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import splitaudit
from photos import Cameras, path_of
from splitaudit_common.config import NodeConfig
from splitaudit_common.documents import read_toml
from splitaudit_common.node.process import load_node, read_config, start_serving
from splitaudit_common.rpc.serving import listen
from splitaudit_edge import process as edge_process
from splitaudit_server import process as server_process

ANY_FALL = {"max_accuracy_drop": 1}  # Such short trainings vary widely.
TRAINING = {"epochs": 1, "batch_size": 64, "activate": True, **ANY_FALL}
PERSON = path_of(3, "Ada Lovelace")


def small_site(root, in_process, held, with_person=True, tests=range(900, 906), **setup):
    """Returns the folders of a trained site, its nodes, and its live version."""
    cameras = Cameras(root, held, tests=tests, **setup)
    if with_person:
        cameras.save("gate", 3, name="Ada Lovelace")
    nodes = in_process(cameras.folder)
    return cameras, nodes, nodes.site.train(**TRAINING).version


@dataclass
class OpenSite:
    """The nodes are the real ones, and listen on real sockets with TLS."""

    folder: Path
    stack: ExitStack

    def __post_init__(self):
        self.nodes, self.servers = {}, {}
        self.site = self.stack.enter_context(splitaudit.Site(self.folder))

    def start(self, name):
        path = self.folder / name / "node.toml"
        config, keyring = read_config(path, read_toml(NodeConfig, path).role)
        if name in self.servers:
            self.servers[name].stop(0).wait()
        self.nodes[name] = load_node(config, path)
        self.servers[name] = server = listen(config.socket, keyring)
        (server_process if name == "server" else edge_process).attach(server, self.nodes[name], keyring, path)
        start_serving(server)
        self.stack.callback(server.stop, 0)
        self.site = self.stack.enter_context(splitaudit.Site(self.folder))

    def stop(self, name):
        self.servers.pop(name).stop(0).wait()

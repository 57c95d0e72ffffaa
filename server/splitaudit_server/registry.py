"""The site's versions and tags, changed by compare-and-swap."""

import threading

from splitaudit_common.documents import parse, short
from splitaudit_common.errors import InputError, IntegrityError, NodeError
from splitaudit_common.files import read_bytes, write_atomically
from splitaudit_common.node.node import Node
from splitaudit_common.rpc.serving import Context
from splitaudit_common.rpc.v1 import node_pb2 as pb
from splitaudit_common.rpc.v1.node_pb2_grpc import RegistryServicer
from splitaudit_common.states.version import REGISTRY_FILE, Registry


class RegistryService(RegistryServicer):
    def __init__(self, node: Node) -> None:
        self._node, self._path = node, node.config.store / REGISTRY_FILE
        self._lock = threading.Lock()
        self._registry = parse(Registry, read_bytes(self._path), self._path, IntegrityError)

    def Read(self, request: pb.Empty, context: Context) -> pb.Json:
        return pb.Json(json=self._registry.to_json())

    def Write(self, request: pb.Json, context: Context) -> pb.Empty:
        registry = parse(Registry, request.json, "the registry")
        for name, registered in registry.versions.items():
            if registered.version.digest() != name or registered.version.server not in self._node.store:
                raise InputError(f"version {short(name)} is misnamed, or its state is not stored here")
        if not set(registry.tags.values()) <= set(registry.versions):
            raise InputError("a tag names a version that is not registered")
        with self._lock:
            if registry.generation != self._registry.generation + 1:
                raise NodeError("another coordinator has just changed the registry; run the command again")
            write_atomically(self._path, registry.to_json())
            self._registry = registry
        return pb.Empty()

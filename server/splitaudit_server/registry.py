"""Keeps the registry of versions, tags and erasure requests, and changes it by compare-and-swap."""

import threading
from collections.abc import Iterator

from splitaudit_common.documents import parse
from splitaudit_common.errors import InputError, IntegrityError, NodeError, short
from splitaudit_common.evidence.version import REGISTRY_FILE, Registry
from splitaudit_common.files import read_bytes, write_atomically
from splitaudit_common.node.node import Node
from splitaudit_common.rpc.pieces import in_pieces, received
from splitaudit_common.rpc.serving import Context
from splitaudit_common.rpc.v1 import node_pb2 as pb
from splitaudit_common.rpc.v1.node_pb2_grpc import RegistryServicer


def _fault_in(registry: Registry) -> str | None:
    for name, registered in registry.versions.items():
        if registered.version.digest() != name:
            return f"version {short(name)} is misnamed"
    if not set(registry.tags.values()) <= set(registry.versions):
        return "a tag names a version that is not registered"
    return None


class RegistryService(RegistryServicer):
    """Stores the registry, and refuses a write that is stale or that names a state which is not stored."""

    def __init__(self, node: Node) -> None:
        self._node, self._path = node, node.config.store / REGISTRY_FILE
        self._lock = threading.Lock()
        self._registry = parse(Registry, read_bytes(self._path), self._path, IntegrityError)
        if fault := _fault_in(self._registry):
            raise IntegrityError(f"{self._path} is damaged: {fault}")

    def current(self) -> Registry:
        return self._registry

    def has_revoked(self, edge: str) -> bool:
        return edge in self._registry.revoked

    def Read(self, request: pb.Empty, context: Context) -> Iterator[pb.Json]:
        return in_pieces(self._registry)

    def Write(self, request_iterator: Iterator[pb.Json], context: Context) -> pb.Empty:
        registry = received(Registry, request_iterator, "the registry")
        if fault := _fault_in(registry):
            raise InputError(fault)
        with self._lock:
            known = self._registry
            if registry.generation != known.generation + 1:
                raise NodeError("another coordinator has just changed the registry; run the command again")
            for name, entry in registry.versions.items():
                changed = entry != known.versions.get(name)
                if changed and not entry.retired and entry.version.server not in self._node.store:
                    raise InputError(f"the state of version {short(name)} is not stored here")
            write_atomically(self._path, registry.to_json())
            self._registry = registry
        return pb.Empty()

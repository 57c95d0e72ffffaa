"""Serves the registry to coordinators: its entries by the page, and its transitions by name."""

from collections.abc import Iterator

from splitaudit_common.documents import parse
from splitaudit_common.errors import InputError, IntegrityError, short
from splitaudit_common.node.node import Node
from splitaudit_common.registry.tables import REGISTRY_FILE, Reading, Registry
from splitaudit_common.registry.transitions import Merge, NamedTransition, Register
from splitaudit_common.rpc.pieces import in_pieces, received
from splitaudit_common.rpc.serving import Context
from splitaudit_common.rpc.v1 import node_pb2 as pb
from splitaudit_common.rpc.v1.node_pb2_grpc import RegistryServicer
from splitaudit_server.migration import import_old_registry


class RegistryService(RegistryServicer):
    """Owns the registry of the primary server."""

    def __init__(self, node: Node) -> None:
        path = node.config.store / REGISTRY_FILE
        self._node, self.registry = node, Registry.open(path)
        if (damage := self.registry.database.value("PRAGMA quick_check")) != "ok":
            raise IntegrityError(f"{path} is damaged: {damage}")
        import_old_registry(node.config.store, self.registry)
        if self.registry.head is None:
            raise InputError(f"{path} is missing or empty. Restore the site from a backup.")
        # Every message of an edge is checked against this, so it must not wait for the database.
        self._revoked = self.registry.site.revoked

    def has_revoked(self, edge: str) -> bool:
        return edge in self._revoked

    def _merge(self, merge: Merge) -> None:
        """Deletes what a restored server turns out to have kept of erased data, before the merge is stored.

        If the live version is among that, the coordinator stops it, and tells the operator.
        """
        node, registry = self._node, self.registry
        before = registry.states, registry.closed_names
        merge.apply_to(registry)
        if (registry.states, registry.closed_names) != before:
            with node.standing_still():
                serving = [served.version for served in node.served.values()]
                allowed = [
                    *serving[:1],
                    *(version for version in serving[1:] if not registry.is_retired(version)),
                ]
                if allowed != serving:
                    node.activate(allowed, list(node.served), "a version was retired")
                node.purge("after a restore", registry.states)

    def Read(self, request: pb.Json, context: Context) -> Iterator[pb.Json]:
        return in_pieces(self.registry.page(parse(Reading, request.json, "the request")))

    def Apply(self, request_iterator: Iterator[pb.Json], context: Context) -> pb.Empty:
        transition = received(NamedTransition, request_iterator).transition()
        if isinstance(transition, Register) and transition.version.server not in self._node.store:
            raise InputError(f"the state of version {short(transition.version.digest())} is not stored here")
        with self.registry.database.transaction():
            if isinstance(transition, Merge):
                self._merge(transition)
            else:
                transition.apply_to(self.registry)
            self._revoked = self.registry.site.revoked
        return pb.Empty()

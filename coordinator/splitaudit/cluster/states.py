"""Which node has which state, and moving and keeping states under a command's leases."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from splitaudit.cluster.leases import Leases
from splitaudit_common.errors import IntegrityError, NodeError, short
from splitaudit_common.rpc.channels import CALL_SECONDS
from splitaudit_common.rpc.v1 import node_pb2 as pb

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class States:
    """Knows which node has which state, and copies a state to a node that needs it."""

    leases: Leases
    on: dict[str, set[str]]  # Each node has stored these states, or has made them for this command.

    def _name(self, state: str) -> pb.StateName:
        return pb.StateName(lease=self.leases.nonce, state=state)

    def _made(self, node: str, reply: pb.StateName) -> str:
        self.on[node].add(reply.state)
        return reply.state

    def _put(self, node: str, packets: Iterable[pb.Packet]) -> str:
        return self._made(node, self.leases.call(node, "PutState", iter(packets)))

    def _get(self, node: str, state: str, export: str = "") -> list[pb.Packet]:
        self.bring(node, state)
        name = pb.StateName(lease=self.leases.nonce, state=state, export=export)
        with self.leases.stream(node, "GetState", name, CALL_SECONDS) as packets:
            return list(packets)

    def upload(
        self, node: str, tensors: Mapping[str, "Tensor"], source: str, added_classes: Sequence[str] = ()
    ) -> str:
        from splitaudit_common.rpc.tensors import pack
        from splitaudit_common.states.state import content_digest

        head = pb.Packet.Upload(
            lease=self.leases.nonce,
            digest=content_digest(tensors),
            source=source,
            added_classes=added_classes,
        )
        return self._put(node, pack(pb.Packet(upload=head), tensors))

    def download(self, node: str, state: str, export: str = "") -> dict[str, "Tensor"]:
        """Returns a state's tensors. `export` names the file that they are for, which the node logs."""
        from splitaudit_common.rpc.tensors import by_name, unpack
        from splitaudit_common.states.state import content_digest

        [(head, received)] = unpack(self._get(node, state, export))
        if content_digest(tensors := by_name(head, received)) != head.upload.digest:
            raise IntegrityError(f"the state that {node} sent does not match its digest")
        return tensors

    def run(self, node: str, state: str, inputs: Sequence["Tensor"]) -> list["Tensor"]:
        """Has a node run a state on these inputs, in its plainest way."""
        from splitaudit_common.rpc.tensors import pack, unpack

        with self.leases.stream(
            node, "RunState", pack(pb.Packet(trial=self._name(state)), inputs)
        ) as packets:
            [(_, outputs)] = unpack(packets)
        return outputs

    def snapshot(self, node: str) -> str:
        return self._made(node, self.leases.call(node, "Snapshot", pb.Lease(id=self.leases.nonce)))

    def holder_of(self, state: str) -> str | None:
        return next((name for name, held in self.on.items() if state in held), None)

    def bring(self, node: str, *states: str) -> None:
        """Copies to `node` those of the states that it lacks, from any node that has them."""
        for state in set(states) - self.on[node]:
            source = self.holder_of(state)
            if source is None:
                raise NodeError(f"neither {node} nor any other node at hand holds state {short(state)}")
            packets = self._get(source, state)
            packets[0].upload.lease, packets[0].upload.source = self.leases.nonce, f"copied from {source}"
            if self._put(node, packets) != state:
                raise IntegrityError(f"{node} gives state {short(state)} another id: its [model] differs")

    def keep(self, node: str, state: str) -> None:
        if self.holder_of(state):  # If no node lists it, this one may still have it in memory.
            self.bring(node, state)
        self.leases.call(node, "Keep", self._name(state))

    def drop(self, node: str, state: str) -> None:
        self.leases.call(node, "Drop", self._name(state))
        self.on[node].discard(state)

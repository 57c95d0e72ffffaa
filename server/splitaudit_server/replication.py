"""A replica serves what the primary does. It asks every second, and keeps only the states that it serves."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

from splitaudit_common.config import SERVER
from splitaudit_common.documents import parse
from splitaudit_common.errors import IntegrityError, NodeError, OutageError, SplitAuditError, short
from splitaudit_common.evidence.version import PrimaryStatus, Version
from splitaudit_common.files import write_atomically
from splitaudit_common.identity.keyring import Keyring
from splitaudit_common.node.lease import Lease, Scratch
from splitaudit_common.node.node import Node
from splitaudit_common.registry.tables import Registry
from splitaudit_common.rpc.channels import CALL_SECONDS, PROBE_SECONDS, Connection
from splitaudit_common.rpc.pieces import in_pieces, received
from splitaudit_common.rpc.serving import Context, caller_of
from splitaudit_common.rpc.tensors import by_name, pack, unpack
from splitaudit_common.rpc.v1 import node_pb2 as pb
from splitaudit_common.rpc.v1.node_pb2_grpc import PrimaryServicer, PrimaryStub, ReplicaServicer

logger = logging.getLogger("splitaudit")
FOLLOW_SECONDS = 1
ALONE_SECONDS = 300  # A replica goes on serving for this long without its primary.
ASLEEP_SECONDS = 10  # If it has not even tried for this long, its machine was probably suspended.


def _now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # This clock runs on during a suspension.


class PrimaryService(PrimaryServicer):
    """Tells replicas what to serve, and gives them the states."""

    def __init__(self, node: Node, registry: Registry) -> None:
        self._node, self._registry = node, registry

    def _admit(self, context: Context) -> None:
        name, site = caller_of(context).name, self._registry.site
        if name not in site.replicas or name in site.revoked:
            raise NodeError(f"{name} is no replica of this site, or has been revoked")

    def ReadStatus(self, request: pb.Empty, context: Context) -> Iterator[pb.Json]:
        self._admit(context)
        status = PrimaryStatus(
            format=1,
            generation=self._registry.generation,
            serving=tuple(served.version for served in self._node.served.values()),
            retired=tuple(self._registry.retired_names),
            revoked=tuple(self._registry.site.revoked),
        )
        return in_pieces(status)

    def Fetch(self, request: pb.StateName, context: Context) -> Iterator[pb.Packet]:
        self._admit(context)
        for served in self._node.served.values():
            if served.expected.id == request.state:
                head = pb.Packet.Upload(added_classes=self._node.added_classes_of(served.expected))
                return pack(pb.Packet(upload=head), served.expected.tensors)
        raise OutageError(f"it no longer serves state {short(request.state)}")


class Follower(ReplicaServicer):
    """Keeps a replica serving what the primary serves, and knows when it has fallen behind."""

    def __init__(self, node: Node, keyring: Keyring) -> None:
        assert node.config.server is not None
        self._node, self._primary = node, Connection(SERVER, node.config.server, keyring, PrimaryStub)
        self._path, self._lock = node.config.store / "standing.json", threading.Lock()
        self._known = PrimaryStatus(format=1)
        if self._path.exists():
            self._known = parse(PrimaryStatus, self._path.read_bytes(), self._path, IntegrityError)
        self._in_step: float | None = None  # This is when it last agreed with the primary.
        self._tried, self._fault = _now(), ""

    def has_revoked(self, edge: str) -> bool:
        return edge in self._known.revoked

    def require_in_step(self) -> None:
        """Stops a replica that missed an erasure from answering with the old model."""
        now = _now()
        if self._in_step is None or now - self._in_step > ALONE_SECONDS or now - self._tried > ASLEEP_SECONDS:
            raise OutageError(f"it has yet to catch up with the primary. {self._fault}".strip())

    def _fetch(self, state: str) -> None:
        node, lease = self._node, Lease("")
        with self._primary.calling() as primary:
            [(head, tensors)] = unpack(primary.Fetch(pb.StateName(state=state), timeout=CALL_SECONDS))
        adopted = node.adopt(by_name(head, tensors), head.upload.added_classes)
        copied = lease.add(Scratch(adopted, "import", note=f"copied from {SERVER}"))
        if copied != state:
            raise IntegrityError(f"it gives state {short(state)} another id: its [model] differs")
        node.keep(state, lease)

    def _wanted(self) -> list[Version]:
        """Asks the primary what it serves, and returns those versions that are not known to be retired."""
        with self._primary.calling() as primary:
            status = received(
                PrimaryStatus, primary.ReadStatus(pb.Empty(), timeout=PROBE_SECONDS), "its answer"
            )
        known, asked, revoked = self._known, status.serving, {*self._known.revoked, *status.revoked}
        # A primary that was restored from a backup must not bring back what was retired.
        if status.generation < known.generation:
            status = known.replacing(retired=sorted({*known.retired, *status.retired}))
        status = status.replacing(revoked=sorted(revoked))
        wanted = [version for version in asked if version.digest() not in status.retired]
        if status != known:
            write_atomically(self._path, status.to_json())
            self._known = status
        if len(wanted) < len(asked) and len(self._node.served) != len(wanted):
            logger.warning("refusing a retired version that the primary serves")
        return wanted

    def _follow(self, mend: bool) -> None:
        node, wanted = self._node, self._wanted()
        serving = [served.version for served in node.served.values()]
        if any(name in self._known.retired for name in node.served):
            self._in_step = None
        faulty = mend and any(served.drift or served.irregularities for served in node.measure().served)
        if faulty or wanted != serving:
            for state in {version.server for version in wanted}:
                if faulty or state not in node.store:
                    self._fetch(state)
            node.activate(wanted, list(node.served), f"following {SERVER}")
        for state in set(node.store.ids()) - node.serving:
            node.drop(state)

    def follow(self, mend: bool = False) -> None:
        with self._lock:
            if _now() - self._tried > ASLEEP_SECONDS:
                self._in_step = None
            try:
                self._follow(mend)
                self._in_step, self._fault = _now(), ""
            except (SplitAuditError, OSError) as error:
                if str(error) != self._fault:
                    logger.warning("not following", extra={"fields": {"error": str(error)}})
                self._fault = str(error)
                if not isinstance(error, OutageError):
                    self._in_step = None
                raise
            finally:
                self._tried = _now()

    def start(self) -> None:
        def once() -> None:
            with suppress(SplitAuditError, OSError):
                self.follow()

        def always() -> None:
            while True:
                time.sleep(FOLLOW_SECONDS)
                once()

        once()
        threading.Thread(target=always, daemon=True).start()

    def CatchUp(self, request: pb.Empty, context: Context) -> pb.Empty:
        self.follow(mend=True)
        return pb.Empty()

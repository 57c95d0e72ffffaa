"""The coordinator's calls to one node."""

import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from splitaudit_common.config import SERVER, ModelConfig
from splitaudit_common.documents import D, parse
from splitaudit_common.errors import IntegrityError, NodeError, OutageError
from splitaudit_common.evidence.blueprint import Blueprint
from splitaudit_common.evidence.description import Capabilities, Description
from splitaudit_common.evidence.requests import PROTOCOL, DataReport, Reviewing, Wiping
from splitaudit_common.evidence.version import Version
from splitaudit_common.identity.certificates import Holder
from splitaudit_common.identity.keyring import Keyring
from splitaudit_common.identity.signing import Signed
from splitaudit_common.registry.tables import Entry, Head, Page, Reading
from splitaudit_common.registry.transitions import Transition
from splitaudit_common.rpc import channels
from splitaudit_common.rpc.channels import CALL_SECONDS, JOB_SECONDS
from splitaudit_common.rpc.pieces import in_pieces
from splitaudit_common.rpc.v1 import node_pb2 as pb
from splitaudit_common.rpc.v1.node_pb2_grpc import ComputeStub, NodeStub, RegistryStub, ReplicaStub
from splitaudit_common.states import provenance

LATELY_SECONDS = 0.5  # A node that answered as lately as this need not be pinged.
Opened = Callable[[Any], object]  # It is given each call, so that another thread can cancel the call.


class Route(Protocol):
    """How a node is reached. Whatever carries the bytes, TLS runs from the coordinator to the node itself."""

    @property
    def address(self) -> str:
        """Says where the node is, for use in messages."""

    def open(self, peer: Holder, keyring: Keyring) -> grpc.Channel: ...


@dataclass(frozen=True)
class Direct:
    """The route to a node that listens at an address."""

    address: str
    proxy: str | None = None

    def open(self, peer: Holder, keyring: Keyring) -> grpc.Channel:
        return channels.open_channel(self.address, peer, keyring, self.proxy)


class NodeClient:
    """A connection to one node, with a method for each call that needs no lease."""

    def __init__(self, name: str, route: Route, keyring: Keyring, replica: bool = False) -> None:
        self.name, self.address, self._route, self._keyring = name, route.address, route, keyring
        self._peer = Holder(name, "server" if replica or name == SERVER else "edge")
        self.last_attestation: Signed | None = None
        self.last_answer = -math.inf  # This is by the monotonic clock. Reading the registry does not count.
        self._connect()

    def _connect(self) -> None:
        edition, self._channel = self._keyring.edition, self._route.open(self._peer, self._keyring)
        self._stub, self._edition = NodeStub(self._channel), edition

    def _follow(self) -> None:
        """Connects anew if the certificates have changed. Calls that are under way keep their channel."""
        self._keyring.follow()
        if self._edition != self._keyring.edition:
            self._connect()

    @property
    def channel(self) -> grpc.Channel:
        self._follow()
        return self._channel

    @property
    def stub(self) -> NodeStub:
        self._follow()
        return self._stub

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Turns the failure of a call in this block into an error that names the node."""
        channel = self._channel
        try:
            with channels.calling(self.name, self.address):
                yield
        except OutageError as error:
            if not channels.is_unreachable(error):
                raise
            # Only a host name needs a new channel, for a fresh look-up. Others keep theirs, since a
            # Ctrl-C that strikes while a channel is being freed is lost.
            if channel is self._channel and re.fullmatch(r"[\w.-]*[a-z][\w.-]*:\d+", self.address, re.I):
                self._connect()
            if refusal := getattr(self._route, "refusal", ""):
                raise OutageError(f"{self.name} could not be reached through {refusal}") from error
            raise

    def close(self) -> None:
        self._channel.close()

    def call(
        self, method: Any, request: Any, seconds: float = CALL_SECONDS, opened: Opened | None = None
    ) -> Any:
        """Makes a call that has one reply, and returns the reply."""
        with self.calling():
            if opened is None:
                return self._noted(method(request, timeout=seconds))
            call = method.future(request, timeout=seconds)
            try:
                opened(call)
                return self._noted(call.result())
            except grpc.FutureCancelledError as error:
                raise OutageError(f"a call to {self.name} was cancelled") from error
            finally:
                call.cancel()

    def _noted(self, reply: Any) -> Any:
        self.last_answer = time.monotonic()
        return reply

    def _named(self, replies: Iterable[Any]) -> Iterator[Any]:
        with self.calling():
            yield from map(self._noted, replies)
        self._noted(None)

    @contextmanager
    def stream(
        self, method: Any, request: Any, seconds: float = JOB_SECONDS, opened: Opened = id
    ) -> Iterator[Iterator[Any]]:
        """Yields a call's replies. Leaving the block cancels the call, and frees what it held."""
        call = method(request, timeout=seconds)
        try:
            opened(call)
            yield self._named(call)
        finally:
            call.cancel()

    def read(self, kind: type[D], content: bytes) -> D:
        return parse(kind, content, f"an answer of {self.name}", IntegrityError)

    def ping(self, ready: bool = False) -> None:
        """Fails within seconds if the node is away, which a call that may take long cannot."""
        check = health_pb2_grpc.HealthStub(self.channel).Check
        self.call(
            check,
            health_pb2.HealthCheckRequest(service=channels.READY if ready else ""),
            channels.QUICK_SECONDS,
        )

    def probe(self) -> None:
        self.call(self.stub.Probe, pb.Empty(), channels.PROBE_SECONDS)

    def probe_as_edge(self, seconds: float) -> None:
        """Opens an empty stream, which meets all the server's checks on its caller and computes nothing."""
        with self.stream(ComputeStub(self.channel).Serve, iter(()), seconds) as replies:
            list(replies)

    def read_model(self) -> ModelConfig:
        return self.read(ModelConfig, self.call(self.stub.ReadModel, pb.Empty(), channels.QUICK_SECONDS).json)

    def read_blueprint(self, lease: str = "", state: str = "") -> Blueprint:
        """Returns the node's half as ONNX graphs, with the classes of `state` if one is named."""
        with self.stream(
            self.stub.ReadBlueprint, pb.StateName(lease=lease, state=state), CALL_SECONDS
        ) as pieces:
            return self.read(Blueprint, b"".join(piece.json for piece in pieces))

    def renew(self, certificate: bytes) -> None:
        self.call(self.stub.Renew, pb.Certificate(pem=certificate))

    def describe(self) -> Description:
        return self.read(Description, self.call(self.stub.Describe, pb.Empty(), channels.QUICK_SECONDS).json)

    def capabilities(self) -> Capabilities:
        return self.read(Capabilities, self.call(self.stub.ReadCapabilities, pb.Empty()).json)

    def attest(self, nonce: str) -> Signed:
        """Returns the node's signed measurement of itself.

        Every command begins with this, so a node of another release counts as away in all of them.
        """
        if time.monotonic() > self.last_answer + LATELY_SECONDS:
            self.ping()
        reply = self.call(self.stub.Attest, pb.AttestRequest(nonce=nonce))
        if reply.protocol != PROTOCOL:
            raise NodeError(
                f"{self.name} runs another release of splitaudit than this coordinator. "
                "Install the same release on both."
            )
        signed = self.read(Signed, reply.json)
        self.last_attestation = signed
        return signed

    def log(self, start: int = 0) -> list[provenance.Entry]:
        with self.stream(self.stub.ReadLog, pb.LogRequest(start=start), CALL_SECONDS) as replies:
            return [self.read(provenance.Entry, reply.json) for reply in replies]

    def activate(
        self, versions: Sequence[Version], expected: Sequence[Version], note: str = "", dry_run: bool = False
    ) -> None:
        request = pb.ActivateRequest(
            versions=[version.to_json() for version in versions],
            expected=[version.digest() for version in expected],
            note=note,
            dry_run=dry_run,
        )
        self.call(self.stub.Activate, request)

    def drop(self, state: str) -> None:
        self.call(self.stub.Drop, pb.StateName(state=state))

    def catch_up(self) -> None:
        self.call(ReplicaStub(self.channel).CatchUp, pb.Empty())

    def wipe(self, order: Wiping) -> None:
        with self.stream(self.stub.Wipe, in_pieces(order)) as events:
            list(events)

    def review(self) -> DataReport:
        """Returns an edge's report on its data. It takes no lease, and so holds up no command."""
        with self.stream(self.stub.Review, in_pieces(Reviewing())) as events:
            return self.read(DataReport, b"".join(event.piece for event in events))

    def read_registry(self, head: Head | None) -> tuple[list[Entry], Head] | None:
        """Returns the registry's entries after `head` and its own head, or None if it never had that one."""
        entries: list[Entry] = []
        reading = Reading(head=head, after=head.generation if head else 0)
        while True:
            request = pb.Json(json=reading.to_json())
            with self.calling():
                pieces = RegistryStub(self.channel).Read(request, timeout=channels.QUICK_SECONDS)
                page = self.read(Page, b"".join(piece.json for piece in pieces))
            if page.diverged:
                return None
            entries += page.entries
            if page.head:
                return entries, page.head
            reading = reading.replacing(after=entries[-1].generation)

    def apply(self, transition: Transition) -> None:
        self.call(RegistryStub(self.channel).Apply, in_pieces(transition.named()))

"""Calls another node over mutual TLS with keepalive, and turns gRPC's failures into our own errors."""

import base64
import os
import re
import resource
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar
from urllib.parse import unquote, unquote_to_bytes

import grpc
from grpc.experimental import ChannelOptions

from splitaudit_common.errors import (
    DataLostError,
    InputError,
    IntegrityError,
    LinkTimeoutError,
    NodeError,
    OutageError,
    OverBudgetError,
    SilenceError,
    SplitAuditError,
)
from splitaudit_common.identity.certificates import Holder, certificate_pem, key_pem
from splitaudit_common.identity.keyring import Keyring

S = TypeVar("S")
# gRPC has no default deadline. Keepalive finds a dead peer long before these pass.
PROBE_SECONDS = 3
QUICK_SECONDS = 6
CALL_SECONDS = 600
JOB_SECONDS = 7 * 24 * 3600

READY = "ready"  # The health of this service says whether a node can answer users.
# Under this key a node says what a status cannot: how an edge's link failed, or that a job is too large.
OUTAGE_KEY = "splitaudit-outage"
OUTAGES = {
    "silence": SilenceError,
    "timeout": LinkTimeoutError,
    "budget": OverBudgetError,
    "data lost": DataLostError,
}

Options = Sequence[tuple[str, int]]
KEEPALIVE: Options = [
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 8000),
    ("grpc.keepalive_permit_without_calls", 1),
    # Without these two, a link that goes silent is missed for over a minute.
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.ping_timeout_ms", 8000),
]

# Each hop has its own keepalive. An idle tunnel closes, and one that failed is not tried for ever.
THROUGH_A_TUNNEL: Options = [("grpc.client_idle_timeout_ms", 2000)]
# Whoever reads a stream also polls for it, which takes a third of the wake-ups while it is idle.
MOSTLY_IDLE: Options = [*KEEPALIVE, (ChannelOptions.SingleThreadedUnaryStream, 1)]

STATUS_OF: dict[type[SplitAuditError], grpc.StatusCode] = {
    InputError: grpc.StatusCode.INVALID_ARGUMENT,
    IntegrityError: grpc.StatusCode.DATA_LOSS,
    NodeError: grpc.StatusCode.FAILED_PRECONDITION,
    OutageError: grpc.StatusCode.ABORTED,
    SplitAuditError: grpc.StatusCode.UNKNOWN,
}
_ERROR_OF = {status: error for error, status in STATUS_OF.items()}


def allow_many_connections() -> None:
    """Raises the limit on open files, which is often 1,024, since each edge takes two descriptors."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def is_on_this_machine(address: str) -> bool:
    """Tells whether a node's address, or gRPC's name for a peer, is a loopback address."""
    return bool(
        re.match(r"(ipv[46]:)?(127\.[\d.]+|localhost|\[::1]|\[::ffff:127\.[\d.]+]):", unquote(address))
    )


def _through(proxy: str | None) -> list[tuple[str, str | int]]:
    if not proxy:
        return [("grpc.enable_http_proxy", 0)]  # A proxy variable would capture even 127.0.0.1.
    login, _, address = proxy.removeprefix("http://").rstrip("/").rpartition("@")
    # The login is sent apart, since gRPC 1.70 silently goes round a proxy whose login has an escaped @.
    header = f"Proxy-Authorization:Basic {base64.b64encode(unquote_to_bytes(login)).decode()}"
    return [
        ("grpc.http_proxy", f"http://{address}"),
        *([("grpc.http_connect_headers", header)] if login else []),
    ]


def open_channel(
    address: str, peer: Holder, keyring: Keyring, proxy: str | None = None, use: Options = KEEPALIVE
) -> grpc.Channel:
    keyring = keyring.copy()
    credentials = grpc.ssl_channel_credentials(
        keyring.trust.roots(), key_pem(keyring.key), certificate_pem(keyring.certificate)
    )
    if proxy and os.environ.get("no_grpc_proxy") != "":  # noqa: SIM112
        os.environ.update(no_grpc_proxy="")  # Otherwise `no_proxy` would overrule the configuration.
    options = [
        *use,
        ("grpc.default_authority", peer.hostname),
        *_through(proxy),
        # The default back-off grows to two minutes, long after a node is back.
        ("grpc.initial_reconnect_backoff_ms", 200),
        ("grpc.max_reconnect_backoff_ms", 1000),
        ("grpc.dns_min_time_between_resolutions_ms", 500),
        # A shared pool would hand a new channel the back-off of an old one.
        ("grpc.use_local_subchannel_pool", 1),
    ]
    return grpc.secure_channel(address, credentials, options)


def is_unreachable(error: BaseException) -> bool:
    """Tells whether a call failed for want of a connection.

    The caller should then open a new channel, since after a failed look-up the old one waits for up to two
    minutes.
    """
    cause = error.__cause__
    return isinstance(cause, grpc.RpcError) and cause.code() == grpc.StatusCode.UNAVAILABLE


class Connection(Generic[S]):
    """Keeps a node connected to a server. Calls that are under way keep the channel that they have."""

    def __init__(
        self,
        name: str,
        address: str,
        keyring: Keyring,
        stub: Callable[[grpc.Channel], S],
        proxy: str | None = None,
        use: Options = KEEPALIVE,
    ) -> None:
        self.name, self._address, self._keyring, self._proxy = name, address, keyring, proxy
        self._make_stub, self._use = stub, use
        self._connect()

    def _connect(self) -> None:
        edition = self._keyring.edition
        peer = Holder(self.name, "server")
        self._stub = self._make_stub(open_channel(self._address, peer, self._keyring, self._proxy, self._use))
        self._edition = edition

    @property
    def stub(self) -> S:
        if self._edition != self._keyring.edition:  # The certificate has been renewed.
            self._connect()
        return self._stub

    @contextmanager
    def calling(self) -> Iterator[S]:
        stub = self.stub
        try:
            with calling(self.name, self._address):
                yield stub
        except OutageError as error:
            if is_unreachable(error) and stub is self._stub:
                self._connect()
            raise


@contextmanager
def calling(name: str, address: str) -> Iterator[None]:
    """Turns the failure of a call into an error that names the node."""
    try:
        yield
    except grpc.RpcError as error:
        code, details = error.code(), error.details() or ""
        # gRPC gives a connection whose bytes were corrupted the status that we give a bug.
        if code in _ERROR_OF and not details.startswith("Stream removed"):
            metadata = error.trailing_metadata() or ()
            cause = next((item.value for item in metadata if item.key == OUTAGE_KEY), "")
            failure = OUTAGES.get(str(cause), _ERROR_OF[code])(f"{name}: {details}")
            if isinstance(failure, DataLostError):
                failure.edge = name
            raise failure from error
        if code == grpc.StatusCode.UNIMPLEMENTED:
            raise NodeError(f"{name} runs another release, which lacks this call") from error
        if code in (grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.RESOURCE_EXHAUSTED):
            raise NodeError(f"{name} refused: {details}") from error
        raise outage(name, address, code, details) from error


def outage(name: str, address: str, code: grpc.StatusCode, details: str) -> OutageError:
    """Returns the error for a failed connection.

    gRPC tells such failures apart only in words. Those words become types here, and nowhere else.
    """
    where = f"{name} at {address}"
    said = details.replace(address.rpartition(":")[0], "").lower()  # A host's name may hold any word.
    if code == grpc.StatusCode.DEADLINE_EXCEEDED:
        return SilenceError(f"{where} did not answer in time")
    # This comes first, since a failed look-up may also mention "hostname".
    if any(word in said for word in ("resolving", "dns resolution", "lookup failed")):
        return OutageError(f"{where} could not be reached: resolving its name failed")
    if "refused" in said:
        return OutageError(f"{where} is not running, or listens elsewhere (connection refused)")
    if any(word in said for word in ("handshake", "peer name", "hostname", "ssl")):
        advice = "check the link, both clocks, and that it is this node of this site"
        return OutageError(f"{where} failed the TLS handshake: {advice}")
    kind = LinkTimeoutError if "timeout" in said else OutageError
    return kind(f"{where} could not be reached ({details or code.name})")

"""Calling another node: mutual TLS, keepalive, and gRPC failures as our own errors."""

from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from splitaudit_common.errors import (
    InputError,
    IntegrityError,
    LinkTimeoutError,
    NodeError,
    OutageError,
    SilenceError,
    SplitAuditError,
    TooOldError,
)
from splitaudit_common.identity.certificates import Holder, certificate_pem, key_pem
from splitaudit_common.identity.keyring import Keyring

# gRPC has no default deadline. Keepalive finds a dead peer long before these pass.
PROBE_SECONDS = 3
QUICK_SECONDS = 6
CALL_SECONDS = 600
JOB_SECONDS = 7 * 24 * 3600

# With ABORTED, an edge says under this key how its own link to the server failed.
OUTAGE_KEY = "splitaudit-outage"
OUTAGES = {"silence": SilenceError, "timeout": LinkTimeoutError}

KEEPALIVE = [
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 8000),
    ("grpc.keepalive_permit_without_calls", 1),
    # Without these two, a link that goes silent is missed for over a minute.
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.ping_timeout_ms", 8000),
]

STATUS_OF: dict[type[SplitAuditError], grpc.StatusCode] = {
    InputError: grpc.StatusCode.INVALID_ARGUMENT,
    IntegrityError: grpc.StatusCode.DATA_LOSS,
    NodeError: grpc.StatusCode.FAILED_PRECONDITION,
    OutageError: grpc.StatusCode.ABORTED,
    SplitAuditError: grpc.StatusCode.UNKNOWN,
}
_ERROR_OF = {status: error for error, status in STATUS_OF.items()}


def open_channel(address: str, peer: Holder, keyring: Keyring) -> grpc.Channel:
    credentials = grpc.ssl_channel_credentials(
        certificate_pem(keyring.ca), key_pem(keyring.key), certificate_pem(keyring.certificate)
    )
    options = [
        *KEEPALIVE,
        ("grpc.default_authority", peer.hostname),
        # A proxy variable would capture even 127.0.0.1.
        ("grpc.enable_http_proxy", 0),
        # The default back-off grows to two minutes, long after a node is back.
        ("grpc.initial_reconnect_backoff_ms", 200),
        ("grpc.max_reconnect_backoff_ms", 1000),
        # A shared pool would hand a new channel the back-off of an old one.
        ("grpc.use_local_subchannel_pool", 1),
    ]
    return grpc.secure_channel(address, credentials, options)


@contextmanager
def calling(name: str, address: str) -> Iterator[None]:
    """Turns the failure of a call into an error that names the node."""
    try:
        yield
    except grpc.RpcError as error:
        code, details = error.code(), error.details() or ""
        if code in _ERROR_OF:
            how = next((each.value for each in error.trailing_metadata() or () if each.key == OUTAGE_KEY), "")
            raise OUTAGES.get(str(how), _ERROR_OF[code])(f"{name}: {details}") from error
        if code == grpc.StatusCode.UNIMPLEMENTED:
            raise TooOldError(f"{name} runs an older release, which lacks this call") from error
        if code in (grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.RESOURCE_EXHAUSTED):
            raise NodeError(f"{name} refused: {details}") from error
        raise outage(name, address, code, details) from error


def outage(name: str, address: str, code: grpc.StatusCode, details: str) -> OutageError:
    """gRPC tells its failures to connect apart only in words. They become types here, and nowhere else."""
    where = f"{name} at {address}"
    said = details.replace(address.rpartition(":")[0], "").lower()  # a host's name may hold any word
    if code == grpc.StatusCode.DEADLINE_EXCEEDED:
        return SilenceError(f"{where} did not answer in time")
    if any(word in said for word in ("resolving", "dns resolution")):  # first: it may also say "hostname"
        return OutageError(f"{where} could not be reached: resolving its name failed")
    if "refused" in said:
        return OutageError(f"{where} is not running, or listens elsewhere (connection refused)")
    if any(word in said for word in ("handshake", "peer name", "hostname", "ssl")):
        advice = "check the link, both clocks, and that it is this node of this site"
        return OutageError(f"{where} failed the TLS handshake: {advice}")
    kind = LinkTimeoutError if "timeout" in said else OutageError
    return kind(f"{where} could not be reached ({details or code.name})")

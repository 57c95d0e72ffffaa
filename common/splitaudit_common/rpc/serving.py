"""Answers calls over mutual TLS, checks each caller's role, and turns our own errors into gRPC statuses."""

import functools
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime, timezone
from typing import Any

import grpc
from cryptography import x509

from splitaudit_common.errors import (
    InputError,
    IntegrityError,
    NodeError,
    SplitAuditError,
    not_installed,
)
from splitaudit_common.identity.certificates import Holder, certificate_pem, check_dates, holder_of, key_pem
from splitaudit_common.identity.keyring import Keyring
from splitaudit_common.identity.trust import Trust
from splitaudit_common.rpc.channels import KEEPALIVE, OUTAGE_KEY, OUTAGES, STATUS_OF

Context = grpc.ServicerContext
# Every open call has a thread, so that long jobs cannot starve health checks.
MOST_CALLS = 512
MOST_DETAILS = 1500  # A status travels in a header of at most 8 KiB.

# These are the roles that may call each service.
CALLERS = {
    "splitaudit.v1.Node": ("coordinator",),
    "splitaudit.v1.Registry": ("coordinator",),
    "splitaudit.v1.Relay": ("coordinator",),
    "splitaudit.v1.Replica": ("coordinator",),
    "splitaudit.v1.Keys": ("coordinator",),
    "splitaudit.v1.Notes": ("coordinator",),
    "splitaudit.v1.Archive": ("coordinator",),
    "splitaudit.v1.Primary": ("server",),
    "splitaudit.v1.DialIn": ("edge",),
    "splitaudit.v1.Compute": ("edge",),
    "splitaudit.v1.Classifier": ("edge",),
    "grpc.health.v1.Health": ("coordinator", "edge", "server"),
}

logger = logging.getLogger("splitaudit")


@functools.lru_cache(maxsize=1024)
def _read_certificate(pem: bytes) -> tuple[x509.Certificate, Holder]:
    certificate = x509.load_pem_x509_certificate(pem)
    return certificate, holder_of(certificate)


def caller_of(context: Context, trust: Trust | None = None) -> Holder:
    """Returns who is calling. It checks dates, since TLS lets a certificate expire on an open connection."""
    certificate, holder = _read_certificate(next(iter(context.auth_context()["x509_pem_cert"])))
    check_dates(certificate, datetime.now(timezone.utc), holder.name)
    if trust and (
        trust.replaced_at(certificate) or trust.issuer_of(certificate).subject != certificate.issuer
    ):
        raise IntegrityError(f"the key of {holder.name}, or of its CA, has been replaced")
    return holder


def when_over(context: Context, action: Callable[[], None]) -> None:
    """Runs `action` when the call ends, or at once if it has already ended."""
    if not context.add_callback(action):
        action()


@contextmanager
def _guarded(method: str, context: Context, trust: Trust) -> Iterator[None]:
    # Any certificate from the CA completes the handshake, so the role is checked on each call.
    try:
        caller = caller_of(context, trust)
    except IntegrityError as error:
        context.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))
    _, service, name = method.split("/")
    if caller.role not in CALLERS[service]:
        logger.warning("refused", extra={"fields": {"method": name, "caller": caller.name}})
        context.abort(
            grpc.StatusCode.PERMISSION_DENIED,
            f"{name} needs a certificate with the role {' or '.join(CALLERS[service])}, "
            f"but that of {caller.name} has the role {caller.role}",
        )
    try:
        yield
    except grpc.RpcError:
        return  # The caller has gone, so nobody is left to tell.
    except Exception as error:
        known = error if isinstance(error, SplitAuditError) else _unforeseen(error)
        fields = {"method": name, "caller": caller.name, "error": str(known)}
        logger.warning("failed", extra={"fields": fields}, exc_info=type(known) is SplitAuditError)
        context.set_trailing_metadata(
            tuple((OUTAGE_KEY, cause) for cause, kind in OUTAGES.items() if type(known) is kind)
        )
        status = next(STATUS_OF[kind] for kind in type(known).__mro__ if kind in STATUS_OF)
        context.abort(status, str(known).encode()[:MOST_DETAILS].decode(errors="ignore"))


def _unforeseen(error: Exception) -> SplitAuditError:
    if isinstance(error, ModuleNotFoundError):
        return NodeError(not_installed(error))
    if isinstance(error, OSError):
        return NodeError(str(error))
    return SplitAuditError(f"{type(error).__name__}: {error}")


def pushing(behaviour: Callable[[Any, Context, Any], None]) -> Callable[..., None]:
    """Makes a stream that holds no thread. It returns at once, and replies through its third argument."""
    pushes = functools.partial(behaviour)
    vars(pushes)["experimental_non_blocking"] = True  # gRPC's own health service does the same.
    return pushes


class _Guard(grpc.ServerInterceptor):
    """Checks the caller of every RPC, and reports any failure of it as a status."""

    def __init__(self, keyring: Keyring) -> None:
        self._keyring = keyring

    def intercept_service(self, continuation: Callable[[Any], Any], handler_call_details: Any) -> Any:
        handler = continuation(handler_call_details)
        if handler is None:
            return None
        method = handler_call_details.method
        shape = "_".join("stream" if streams else "unary" for streams in handler[:2])
        behaviour = getattr(handler, shape)

        def once(request: Any, context: Context, *push: Any) -> Any:
            with _guarded(method, context, self._keyring.trust):
                return behaviour(request, context, *push)

        if hasattr(behaviour, "experimental_non_blocking"):
            return handler._replace(**{shape: pushing(once)})

        def streaming(request: Any, context: Context) -> Iterator[Any]:
            with _guarded(method, context, self._keyring.trust):
                yield from behaviour(request, context)

        return handler._replace(**{shape: streaming if handler.response_streaming else once})


def listen(address: str, keyring: Keyring) -> grpc.Server:
    options = [
        # The two hops of a tunnel have their own.
        *(() if address.startswith("unix") else KEEPALIVE),
        # Allow the pings of our own clients.
        ("grpc.http2.min_ping_interval_without_data_ms", 1000),
        # Otherwise two nodes share a port silently.
        ("grpc.so_reuseport", 0),
    ]
    workers = ThreadPoolExecutor(MOST_CALLS)
    server = grpc.server(
        workers, interceptors=[_Guard(keyring)], options=options, maximum_concurrent_rpcs=MOST_CALLS
    )

    in_use = {"edition": -1}

    def renewed() -> Any:
        """Returns the credentials if they have changed, which gRPC asks at each new connection.

        Loading them anew each time crashes gRPC when many connections come at once.
        """
        if in_use["edition"] == (now := keyring.copy()).edition:
            return None
        in_use["edition"] = now.edition
        own = (key_pem(now.key), certificate_pem(now.certificate))
        return grpc.ssl_server_certificate_configuration([own], now.trust.roots())

    credentials = grpc.dynamic_ssl_server_credentials(renewed(), renewed, require_client_authentication=True)
    try:
        server.add_secure_port(address, credentials)
    except RuntimeError as error:
        raise InputError(
            f"cannot listen on {address}: the port is in use, or the address is not this machine's. "
            "Stop the other program, or change `listen` in node.toml."
        ) from error
    return server

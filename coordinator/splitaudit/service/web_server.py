"""The service's socket and its application."""

import ipaddress
import socket
import ssl
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from splitaudit.service import pages, routes
from splitaudit.service.access import Access, Guard, is_for_programs, json_error
from splitaudit.service.request_api import ConflictError, UnknownError
from splitaudit.service.service import Service
from splitaudit_common.config import Address
from splitaudit_common.documents import Document, checked, problems
from splitaudit_common.errors import InputError, NodeError, SplitAuditError

_STATUSES = {UnknownError: 404, ConflictError: 409, InputError: 422, NodeError: 503}
STOP_SECONDS = 3


class _Listening(Document):
    listen: Address


def bound(listen: str, tls: tuple[Path, Path] | None, behind_proxy: bool) -> socket.socket:
    """Returns the socket to serve on. `tls` is a certificate and its key."""
    host, _, port = checked(_Listening, listen=listen).listen.rpartition(":")
    try:
        if tls:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(*tls, password="")
    except OSError as error:
        raise InputError(
            f"{tls and tls[0]} and its key are no PEM pair without a password: {error}"
        ) from error
    try:
        family, *_, address = min(socket.getaddrinfo(host.strip("[]"), int(port), type=socket.SOCK_STREAM))
        if not (ipaddress.ip_address(address[0]).is_loopback or tls or behind_proxy):
            raise InputError(
                f"other machines can reach {listen}, and would see the token. Give --tls-cert and --tls-key, "
                "or --behind-proxy if a proxy provides TLS."
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {listen}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _refuse(request: Request, status: int, cause: str) -> Response:
    return json_error(status, cause) if is_for_programs(request) else pages.refusal(request, status, cause)


def _on_error(request: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        return _refuse(request, error.status_code, error.detail)
    if isinstance(error, RequestValidationError):
        return _refuse(request, 422, problems(error))  # type: ignore[arg-type]
    return _refuse(
        request, next((n for kind, n in _STATUSES.items() if isinstance(error, kind)), 500), str(error)
    )


def application(service: Service, access: Access, rate: int) -> Guard:
    # FastAPI's own pages of documentation would load scripts from elsewhere.
    app = FastAPI(title="splitaudit", version="1", docs_url=None, redoc_url=None, redirect_slashes=False)
    app.state.service, app.state.access = service, access
    for router in (routes.health, routes.router, pages.router):
        app.include_router(router)
    for kind in (HTTPException, RequestValidationError, SplitAuditError, OSError):
        app.add_exception_handler(kind, _on_error)
    return Guard(app, access, rate, _refuse)


def serve(app: Guard, listener: socket.socket, tls: tuple[Path, Path] | None) -> None:
    """Serves until SIGTERM or SIGINT."""
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_level="warning",
        server_header=False,
        proxy_headers=False,
        timeout_graceful_shutdown=STOP_SECONDS,
        ssl_certfile=tls and tls[0],
        ssl_keyfile=tls and tls[1],
    )
    uvicorn.Server(config).run([listener])

"""The service's socket and its application."""

import ipaddress
import logging
import socket
import ssl
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from splitaudit.service import evidence_pages, pages, request_pages, routes, signing_in
from splitaudit.service.access import Access, is_for_programs
from splitaudit.service.browser import page
from splitaudit.service.guard import Guard, json_error
from splitaudit.service.periodic_task import PeriodicTask
from splitaudit.service.provider import Provider
from splitaudit.service.refusals import in_plain_words, status_of
from splitaudit.service.service import Service
from splitaudit_common.config import Address
from splitaudit_common.documents import Document, checked, problems
from splitaudit_common.errors import InputError, SplitAuditError

STOP_SECONDS, RENEWAL_SECONDS = 3, 2
ROUTERS = (
    routes.health,
    routes.router,
    signing_in.router,
    pages.router,
    request_pages.router,
    evidence_pages.router,
)


class _Listening(Document):
    listen: Address


def _try_pair(tls: tuple[Path, Path]) -> None:
    ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(*tls, password="")


def bound(listen: str, tls: tuple[Path, Path] | None, behind_proxy: bool) -> socket.socket:
    """Returns the socket to serve on. `tls` is a certificate and its key."""
    host, _, port = checked(_Listening, listen=listen).listen.rpartition(":")
    try:
        if tls:
            _try_pair(tls)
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


def _refuse(provider: Provider | None, request: Request, status: int, cause: str | Exception) -> Response:
    if is_for_programs(request):
        return json_error(status, str(cause))
    if status == 401:
        return signing_in.sign_in_page(request, provider, status, request.scope["path"])
    return page(request, "refusal", status, cause=in_plain_words(cause))


def _on_error(request: Request, error: Any) -> Response:
    refuse = partial(_refuse, request.app.state.provider, request)
    if isinstance(error, HTTPException):
        return refuse(error.status_code, error.detail)
    if isinstance(error, RequestValidationError):
        return refuse(422, problems(error))  # type: ignore[arg-type]
    return refuse(status_of(error), error)


def application(service: Service, access: Access, provider: Provider | None, rate: int) -> Guard:
    # FastAPI's own pages of documentation would load scripts from elsewhere.
    app = FastAPI(title="splitaudit", version="1", docs_url=None, redoc_url=None, redirect_slashes=False)
    app.state.service, app.state.provider = service, provider
    for router in ROUTERS:
        app.include_router(router)
    for kind in (HTTPException, RequestValidationError, SplitAuditError, OSError):
        app.add_exception_handler(kind, _on_error)
    return Guard(app, access, rate, partial(_refuse, provider))


class _Renewal:
    """Gives new connections a certificate that has been renewed on the disk."""

    def __init__(self, context: ssl.SSLContext, tls: tuple[Path, Path]) -> None:
        self._context, self._tls, self._seen = context, tls, list[bytes]()

    def __call__(self) -> float:
        try:
            if (contents := [path.read_bytes() for path in self._tls]) != self._seen:
                self._seen = contents
                _try_pair(self._tls)  # Half of a renewal must not spoil the pair that is in use.
                self._context.load_cert_chain(*self._tls, password="")
        except OSError as error:
            logging.getLogger("splitaudit.service").warning(f"The last TLS certificate stays in use: {error}")
        return RENEWAL_SECONDS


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
    config.load()
    if tls and config.ssl:
        PeriodicTask(_Renewal(config.ssl, tls)).start()
    uvicorn.Server(config).run([listener])

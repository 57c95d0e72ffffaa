"""Who is calling, and whether they may. Every request passes through here before its body is read."""

import hashlib
import json
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from splitaudit.requests.queue import OversizedError, refuse_if_oversized
from splitaudit_common.errors import InputError

Role = Literal["officer", "auditor"]
HEALTH, SIGN_IN, SIGN_OUT = "/healthz", "/sign-in", "/sign-out"
MOST_BYTES, MOST_SIGN_IN_BYTES = 16 << 20, 4 << 10
BURST_SECONDS = 5  # A caller may use this many seconds' worth of its rate at once.
SESSION_SECONDS, MOST_SESSIONS = 12 * 3600, 1000
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:; "
    "form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


@dataclass(frozen=True)
class Caller:
    role: Role
    csrf: str = ""  # Only a browser's session has one.
    ends: float = 0


def _digest(secret: str) -> bytes:
    """Returns what is looked up in place of the secret, so that timing tells nothing of it."""
    return hashlib.sha256(secret.encode(errors="replace")).digest()


class Access:
    def __init__(self, token: str, read_token: str, cookie: str) -> None:
        if token == read_token:
            raise InputError("the read-only token must differ from the other")
        if not all(each.isascii() and each.isprintable() for each in (token, read_token)):
            raise InputError(
                "a token travels in a header, so it may hold only ASCII letters, digits and signs"
            )
        self._roles: dict[bytes, Role] = {_digest(token): "officer", _digest(read_token): "auditor"}
        self._sessions: dict[bytes, Caller] = {}
        self.cookie = cookie

    def sign_in(self, token: str) -> str | None:
        """Returns the cookie of a new session, or None if the token is not accepted."""
        if (role := self._roles.get(_digest(token.strip()))) is None:
            return None
        for oldest in [key for key, each in self._sessions.items() if each.role == role][:-MOST_SESSIONS]:
            del self._sessions[oldest]
        session = secrets.token_urlsafe(32)
        self._sessions[_digest(session)] = Caller(
            role, secrets.token_urlsafe(32), time.time() + SESSION_SECONDS
        )
        return session

    def sign_out(self, request: Request) -> None:
        self._sessions.pop(_digest(request.cookies.get(self.cookie, "")), None)

    def caller_of(self, request: Request) -> Caller | None:
        if "authorization" in request.headers or is_for_programs(request):
            scheme, _, token = request.headers.get("authorization", "").partition(" ")
            role = self._roles.get(_digest(token.strip())) if scheme.lower() == "bearer" else None
            return Caller(role) if role else None
        session = self._sessions.get(_digest(request.cookies.get(self.cookie, "")))
        return session if session and time.time() < session.ends else None


def is_for_programs(request: Request) -> bool:
    path: str = request.scope["path"]
    return path.startswith("/v1") or path in (HEALTH, "/metrics", "/openapi.json")


def json_error(status: int, cause: str) -> Response:
    return Response(json.dumps({"error": cause}), status, media_type="application/json")


@dataclass
class _Allowance:
    rate: float
    used: float = 0
    since: float = field(default_factory=time.monotonic)

    def take(self) -> bool:
        self.used, self.since = (
            max(0, self.used - (time.monotonic() - self.since) * self.rate),
            time.monotonic(),
        )
        if allowed := self.used + 1 <= self.rate * BURST_SECONDS:
            self.used += 1
        return allowed


class Guard:
    def __init__(
        self, app: ASGIApp, access: Access, rate: int, refuse: Callable[[Request, int, str], Response]
    ) -> None:
        self._app, self._access, self._refuse = app, access, refuse
        # Strangers share one, and so use up nobody else's.
        self._allowances = {role: _Allowance(rate) for role in ("officer", "auditor", None)}

    def _refusal(self, request: Request, caller: Caller | None) -> tuple[int, str] | None:
        path, changes = request.scope["path"], request.method not in ("GET", "HEAD")
        if path == HEALTH and not changes:
            return None
        if not (allowance := self._allowances[caller.role if caller else None]).take():
            return 429, f"over the limit of {allowance.rate:g} requests a second"
        # Stops another site's page from posting, even to sign in.
        if changes and request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
            return 403, "that form was sent from another site"
        if path == SIGN_IN:
            return None
        if caller is None:
            return 401, "the token is missing or wrong. Send it as `Authorization: Bearer TOKEN`."
        if changes and caller.role != "officer" and path != SIGN_OUT:
            return 403, "this token may only read"
        return None

    async def _body(self, request: Request, most: int) -> bytes | None:
        if int(request.headers.get("content-length", 0)) > most:
            return None
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > most:
                return None
        return bytes(body)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                more = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
                MutableHeaders(scope=message).update(HEADERS | more.get(message["status"], {}))
            await send(message)

        request = Request(scope, receive)
        request.state.caller = caller = self._access.caller_of(request)
        most, refusal = MOST_BYTES if caller else MOST_SIGN_IN_BYTES, self._refusal(request, caller)
        try:
            body = b"" if refusal else await self._body(request, most)
        except ClientDisconnect:
            return None
        if refusal or body is None:
            refusal = refusal or (413, f"the body is over the limit of {most:,} bytes")
            return await self._refuse(request, *refusal)(scope, receive, with_headers)
        if is_for_programs(request):  # `curl --data` calls anything a form
            try:
                refuse_if_oversized(body)
            except OversizedError as error:
                return await self._refuse(request, 413, str(error))(scope, receive, with_headers)
            MutableHeaders(scope=scope)["content-type"] = "application/json"
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def again() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, again, with_headers)

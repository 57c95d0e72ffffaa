"""Tells whether a caller may do what they ask. Every request passes through here before its body is read."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from splitaudit.requests.queue import OversizedError, refuse_if_oversized
from splitaudit.service.access import HEALTH, SIGN_IN, SIGN_OUT, Access, Caller, is_for_programs
from splitaudit.service.provider import RETURN

MOST_BYTES, MOST_SIGN_IN_BYTES = 16 << 20, 4 << 10
BURST_SECONDS = 5  # A caller may use this many seconds' worth of its rate at once.
MOST_ALLOWANCES = 10_000
RUNS = ("/run", "/v1/erasures/run")
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:; "
    "script-src 'self'; connect-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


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
        self._rate, self._allowances = rate, dict[object, _Allowance]()

    def _is_too_often(self, request: Request, caller: Caller | None) -> bool:
        """Gives each caller an allowance, and each stranger's address, so that none can use up another's."""
        # Behind a proxy all strangers have one address, so the sign-in page itself is never refused.
        if not (caller or is_for_programs(request) or request.scope["path"] == RETURN):
            return False
        if len(self._allowances) > MOST_ALLOWANCES:
            self._allowances.clear()
        key = caller or (request.client and request.client.host, is_for_programs(request))
        return not self._allowances.setdefault(key, _Allowance(self._rate)).take()

    def _refusal(self, request: Request, caller: Caller | None) -> tuple[int, str] | None:
        path, changes = request.scope["path"], request.method not in ("GET", "HEAD")
        if path == HEALTH and not changes:
            return None
        if self._is_too_often(request, caller):
            return 429, f"over the limit of {self._rate} requests a second"
        # Stops another site's page from posting, even to sign in.
        if changes and request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
            return 403, "that form was sent from another site"
        if path.startswith(SIGN_IN):
            return None
        if caller is None:
            return 401, "the token is missing or wrong. Send it as `Authorization: Bearer TOKEN`."
        if changes and path != SIGN_OUT and not (caller.runs_the_site if path in RUNS else caller.is_officer):
            return 403, "only an officer may do that"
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
        request.state.access = self._access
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

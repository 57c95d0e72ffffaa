"""Tells who is calling: by a token, or by the cookie of a session."""

import hmac
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from starlette.requests import Request

from splitaudit.service.tokens import NamedTokens, Role, digest_of_secret
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.casework import Person

HEALTH, SIGN_IN, SIGN_OUT = "/healthz", "/sign-in", "/sign-out"
SESSION_SECONDS, MOST_SESSIONS = 12 * 3600, 1000


@dataclass(frozen=True)
class Caller:
    name: str  # The log of actions gives this.
    roles: frozenset[Role]
    subject: str = ""  # A provider knows them by this, whatever they call themselves.

    @property
    def person(self) -> Person:
        return Person(name=self.name, id=f"subject {self.subject}" if self.subject else self.name)

    @property
    def is_officer(self) -> bool:
        return "officer" in self.roles

    @property
    def runs_the_site(self) -> bool:
        """Tells whether they may start a run, and see the causes of failures, which may name records."""
        return self.is_officer or "operator" in self.roles


SHARED = Caller("the shared token", frozenset({"officer"}))
SHARED_READING = Caller("the shared read-only token", frozenset({"auditor"}))


class _Session(NamedTuple):
    caller: Caller
    ends: float
    token: str  # The session ends with this token, if it was begun with one.


def is_for_programs(request: Request) -> bool:
    path: str = request.scope["path"]
    return path.startswith("/v1") or path in (HEALTH, "/metrics", "/openapi.json")


def has_token(request: Request) -> bool:
    return "authorization" in request.headers or is_for_programs(request)


class Access:
    def __init__(self, shared: Mapping[Caller, str], named: NamedTokens, cookie: str, form_key: str) -> None:
        """`form_key` is the secret that the forms' proofs of origin are made with."""
        if len(set(shared.values())) < len(shared):
            raise InputError("the read-only token must differ from the other")
        if not all(each.isascii() and each.isprintable() for each in shared.values()):
            raise InputError(
                "a token travels in a header, so it may hold only ASCII letters, digits and signs"
            )
        self._shared = {digest_of_secret(token): caller for caller, token in shared.items()}
        self._named, self._form_key, self.cookie = named, form_key.encode(), cookie
        self._sessions: dict[str, _Session] = {}

    def holder_of(self, token: str) -> Caller | None:
        if named := self._named.find(token := token.strip()):
            return Caller(f"the token {named.name}", frozenset(named.roles))
        return self._shared.get(digest_of_secret(token))

    def csrf_of(self, caller: Caller) -> str:
        """Is the same in each of a caller's sessions, so that a form outlasts signing in again."""
        return hmac.new(self._form_key, caller.name.encode(errors="replace"), "sha256").hexdigest()

    def _key_of(self, request: Request) -> str:
        return digest_of_secret(request.cookies.get(self.cookie, ""))

    def sign_in(self, request: Request, caller: Caller, token: str = "") -> str:
        """Ends the browser's last session, and returns the cookie of a new one."""
        self.sign_out(request)
        own = [key for key, session in list(self._sessions.items()) if session.caller.name == caller.name]
        for oldest in own[:-MOST_SESSIONS]:
            self._sessions.pop(oldest, None)
        cookie = secrets.token_urlsafe(32)
        self._sessions[digest_of_secret(cookie)] = _Session(caller, time.time() + SESSION_SECONDS, token)
        return cookie

    def sign_out(self, request: Request) -> None:
        self._sessions.pop(self._key_of(request), None)

    def caller_of(self, request: Request) -> Caller | None:
        if has_token(request):
            scheme, _, token = request.headers.get("authorization", "").partition(" ")
            return self.holder_of(token) if scheme.lower() == "bearer" else None
        session = self._sessions.get(self._key_of(request))
        if session is None or time.time() >= session.ends:
            return None
        return self.holder_of(session.token) if session.token else session.caller

"""Signs people in through an OpenID Connect provider, by the code flow with PKCE."""

import base64
import hashlib
import json
import secrets
import urllib.request
from collections.abc import Mapping, Sequence
from functools import cached_property
from http.client import HTTPException
from typing import Any, get_args
from urllib.parse import quote_plus, urlencode, urlsplit

import jwt

from splitaudit.service.access import SIGN_IN, Caller
from splitaudit.service.tokens import Role, digest_of_secret
from splitaudit_common.errors import InputError, NodeError
from splitaudit_common.names import is_loopback

DEPARTURE, RETURN = f"{SIGN_IN}/provider", f"{SIGN_IN}/return"
CALL_SECONDS, CLOCK_SECONDS = 10, 60
ALGORITHMS = ["RS256", "PS256", "ES256", "ES384", "EdDSA"]


def _require_private_route(url: str, what: str) -> str:
    try:
        parts = urlsplit(url)
        host = parts.hostname or ""
        if (host and parts.scheme == "https") or (parts.scheme == "http" and is_loopback(host)):
            return url
    except ValueError:
        pass
    raise InputError(f"{what} must begin with https://, unless it is on this machine; got {url!r:.100}")


def _derived(secret: str, purpose: str) -> str:
    return digest_of_secret(f"{purpose} {secret}")


def _roles_by_value(pairs: Sequence[str]) -> list[tuple[Role, str]]:
    roles: dict[str, Role] = {role: role for role in get_args(Role)}
    found = []
    for pair in pairs or [f"{role}={role}" for role in roles]:
        role, _, value = (part.strip() for part in pair.partition("="))
        if role not in roles or not value:
            raise InputError(f"--oidc-role takes officer, auditor or operator, then =VALUE; got {pair!r:.80}")
        found.append((roles[role], value))
    return found


def _values_of(claims: Mapping[str, Any], name: str) -> list[Any]:
    """Reads a claim by its whole name, which may be a URL, or else as a path such as realm_access.roles."""
    value: Any = claims
    for part in [name] if name in claims else name.split("."):
        value = value.get(part) if isinstance(value, Mapping) else None
    return value if isinstance(value, list) else [value]


class Provider:
    """Keeps nothing of a sign-in that is under way. All of that is derived from a secret in a cookie."""

    def __init__(
        self, issuer: str, client: str, client_secret: str, own_url: str, claim: str, roles: Sequence[str]
    ) -> None:
        """`roles` are of the form ROLE=VALUE. Without any, the values of `claim` are the roles' names."""
        self._issuer = _require_private_route(issuer, "--oidc-issuer").rstrip("/")
        self._return_url = _require_private_route(own_url, "--public-url").rstrip("/") + RETURN
        self._client, self._client_secret = client, client_secret
        self._claim, self._roles = claim, _roles_by_value(roles)

    def _ask(self, request: urllib.request.Request) -> Any:
        try:
            with urllib.request.urlopen(request, timeout=CALL_SECONDS) as reply:
                return json.load(reply)
        except (OSError, ValueError, HTTPException) as error:
            raise NodeError(f"the sign-in provider failed: {error}") from error

    @cached_property
    def _settings(self) -> dict[str, str]:
        found = self._ask(urllib.request.Request(f"{self._issuer}/.well-known/openid-configuration"))
        if not isinstance(found, dict) or str(found.get("issuer")).rstrip("/") != self._issuer:
            raise NodeError("the sign-in provider gives another issuer than the one that is set here")
        names = ("issuer", "authorization_endpoint", "token_endpoint", "jwks_uri")
        return {
            name: _require_private_route(str(found.get(name)), f"the provider's {name}") for name in names
        }

    def address_for(self, secret: str) -> str:
        """Returns where to send the browser that holds this secret."""
        challenge = hashlib.sha256(_derived(secret, "verifier").encode()).digest()
        query = {
            "response_type": "code",
            "client_id": self._client,
            "redirect_uri": self._return_url,
            "scope": "openid profile email",
            "state": _derived(secret, "state"),
            "nonce": _derived(secret, "nonce"),
            "code_challenge": base64.urlsafe_b64encode(challenge).rstrip(b"="),
            "code_challenge_method": "S256",
        }
        address = self._settings["authorization_endpoint"]
        return address + ("&" if "?" in address else "?") + urlencode(query)

    def _claims_for(self, code: str, secret: str) -> dict[str, Any]:
        form = {"grant_type": "authorization_code", "code": code, "redirect_uri": self._return_url}
        body = urlencode(form | {"code_verifier": _derived(secret, "verifier")}).encode()
        request = urllib.request.Request(self._settings["token_endpoint"], body)
        login = base64.b64encode(f"{quote_plus(self._client)}:{quote_plus(self._client_secret)}".encode())
        request.add_unredirected_header("Authorization", f"Basic {login.decode()}")
        try:
            token = self._ask(request)["id_token"]
            keys = jwt.PyJWKClient(self._settings["jwks_uri"], timeout=CALL_SECONDS)
            # A provider that has only one key need not name it.
            is_named = "kid" in jwt.get_unverified_header(token)
            key = keys.get_signing_key_from_jwt(token) if is_named else keys.get_jwk_set().keys[0]
            return jwt.decode(
                token,
                key.key,
                ALGORITHMS,
                options={"require": ["exp", "sub", "nonce"]},
                audience=self._client,
                issuer=self._settings["issuer"],
                leeway=CLOCK_SECONDS,
            )
        except (jwt.PyJWTError, KeyError, TypeError) as error:
            raise InputError(f"the provider's answer is not valid: {error}") from error

    def caller_for(self, answer: Mapping[str, str], secret: str) -> Caller:
        """Takes the query with which the provider has sent the browser back."""
        state = answer.get("state", "").encode(errors="replace")
        if not (secret and secrets.compare_digest(state, _derived(secret, "state").encode())):
            raise InputError("that sign-in was not begun in this browser, or is too old. Begin again.")
        if "code" not in answer:
            raise InputError(f"the provider refused: {answer.get('error', 'no cause was given')[:80]}")
        claims = self._claims_for(answer["code"], secret)
        if claims["nonce"] != _derived(secret, "nonce"):
            raise InputError("the provider's answer is for another sign-in")
        # People can often change their own name and address, so the provider's id goes with it.
        subject, known_as = str(claims["sub"]), claims.get("email") or claims.get("preferred_username")
        name = subject if known_as in (None, subject) else f"{known_as} ({subject})"
        values = _values_of(claims, self._claim)
        if not (roles := frozenset(role for role, value in self._roles if value in values)):
            raise InputError(f"{name} has no role here. Ask whoever runs this site for one.")
        return Caller(name, roles, subject)

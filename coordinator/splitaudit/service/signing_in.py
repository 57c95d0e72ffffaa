"""The pages that begin and end a session."""

import secrets
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response

from splitaudit.service.access import SESSION_SECONDS, SIGN_IN, SIGN_OUT, Caller
from splitaudit.service.browser import Form, local_path, page, see
from splitaudit.service.provider import DEPARTURE, RETURN, Provider
from splitaudit.service.routes import Acting, TheService
from splitaudit.service.service import Service
from splitaudit_common.errors import InputError, NodeError

DEPARTURE_SECONDS = 900  # Somebody may stay this long at the provider.
router = APIRouter(include_in_schema=False)


def sign_in_page(
    request: Request, provider: Provider | None, status: int, then: object, cause: str = ""
) -> Response:
    """After a form that came too late, it says how to send that again, since the browser still has it."""
    has_form = request.method == "POST" and request.scope["path"] not in (SIGN_IN, SIGN_OUT)
    address = provider and f"{DEPARTURE}?then={local_path(then)}"
    values = {"then": local_path(then), "cause": cause, "provider": address, "has_form": has_form}
    return page(request, "sign_in", status, **values)


def _cookie_rules(request: Request) -> dict[str, Any]:
    # Each proxy on the way adds its own scheme to the list, and the browser's comes first.
    forwarded = request.headers.get("x-forwarded-proto", "").partition(",")[0].strip().lower()
    return {"secure": "https" in (request.url.scheme, forwarded), "httponly": True, "samesite": "lax"}


def _begin(request: Request, service: Service, caller: Caller, then: object, token: str = "") -> Response:
    access, response = request.state.access, see(local_path(then))
    service.fleet.database.actions.add(caller.name, "pages", "sign in")
    session = access.sign_in(request, caller, token)
    response.set_cookie(access.cookie, session, SESSION_SECONDS, **_cookie_rules(request))
    return response


@router.get(SIGN_IN)
def sign_in_form(request: Request) -> Response:
    return sign_in_page(request, request.app.state.provider, 200, "/")


@router.post(SIGN_IN)
async def sign_in(request: Request, service: TheService) -> Response:
    """Takes no token if there is a provider, so that the log names a person for all that is done here."""
    form, provider = await request.form(), request.app.state.provider
    caller = request.state.access.holder_of(token := str(form.get("token", "")))
    if caller is None or provider:
        return sign_in_page(request, provider, 401, form.get("then"), "That token is not right.")
    return _begin(request, service, caller, form.get("then"), token)


def _provider_of(request: Request) -> Provider:
    provider: Provider | None = request.app.state.provider
    if provider is None:
        raise HTTPException(404, "this service has no sign-in provider")
    return provider


@router.get(DEPARTURE)
def depart(request: Request, then: str = "/") -> Response:
    response = see(_provider_of(request).address_for(secret := secrets.token_hex(32)))
    cookie = f"{request.state.access.cookie}-departure"
    response.set_cookie(cookie, f"{secret}:{local_path(then)}", DEPARTURE_SECONDS, **_cookie_rules(request))
    return response


@router.get(RETURN)
def come_back(request: Request, service: TheService) -> Response:
    provider, cookie = _provider_of(request), f"{request.state.access.cookie}-departure"
    secret, _, then = request.cookies.get(cookie, "").partition(":")
    try:
        caller = provider.caller_for(request.query_params, secret)
    except (InputError, NodeError) as error:
        return sign_in_page(request, provider, 401, then, str(error))
    (response := _begin(request, service, caller, then)).delete_cookie(cookie)
    return response


@router.post(SIGN_OUT)
def sign_out(request: Request, acting: Acting, _: Form) -> Response:
    with acting("sign out"):
        request.state.access.sign_out(request)
    (response := see(SIGN_IN)).delete_cookie(request.state.access.cookie)
    return response

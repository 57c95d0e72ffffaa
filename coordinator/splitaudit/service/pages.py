"""The privacy officer's pages. They are plain forms, and a script only keeps them up to date."""

import base64
from collections.abc import Mapping
from importlib import resources
from typing import get_args

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import HTMLResponse
from markupsafe import escape

from splitaudit.reports.receipt_files import page_of
from splitaudit.requests.queue import NewRequest, refuse_if_oversized
from splitaudit.service import routes
from splitaudit.service.access import Caller
from splitaudit.service.browser import Form, local_path, page, see
from splitaudit.service.request_form import Listed, correction_of, days_in, list_in, request_in
from splitaudit.service.routes import Acting, Amending, Decided, Extending, Reason, TheCaller, TheService
from splitaudit_common.documents import checked, parse
from splitaudit_common.errors import InputError, NodeError
from splitaudit_common.evidence.requests import Decision
from splitaudit_common.evidence.version import DUE_DAYS

ENDED_AT_ONCE = 100
_FIELDS = ("name", "subject", "column", "due_days", "delete_originals", "received", "reference", "corrects")
router = APIRouter(include_in_schema=False)


@router.get("/live.js")
def script() -> Response:
    source = resources.files("splitaudit.service") / "templates" / "live.js"
    return Response(source.read_bytes(), media_type="text/javascript")


@router.get("/")
def fleet(request: Request, service: TheService) -> Response:
    waiting = [each for each in service.requests.requests() if each.is_outstanding]
    return page(request, "fleet", site=service.status(), waiting=waiting)


@router.get("/requests")
def requests(request: Request, service: TheService, every: bool = False) -> Response:
    erasing, found = service.erasing(), service.requests.requests()
    waiting, ended = [e for e in found if e.is_outstanding], [e for e in found if not e.is_outstanding]
    shown = ended if every else ended[:ENDED_AT_ONCE]
    values = {"waiting": waiting, "ended": shown, "more": len(ended) - len(shown), "erasing": erasing}
    return page(request, "requests", live=any(each.state == "open" for each in waiting), **values)


def _new_form(
    request: Request,
    form: Mapping[str, object],
    status: int = 200,
    cause: str = "",
    kept: Listed | None = None,
) -> Response:
    given = {name: str(form.get(name, "")) for name in _FIELDS}
    ids = escape(form.get("ids", ""))  # It is markup, so that its line breaks stay line breaks.
    return page(request, "new", status, given=given, ids=ids, due_days=DUE_DAYS, cause=cause, kept=kept)


def _require_officer(caller: Caller) -> None:
    if not caller.is_officer:
        raise HTTPException(403, "only an officer may do that")


@router.get("/new")
def new(request: Request, caller: TheCaller) -> Response:
    _require_officer(caller)
    return _new_form(request, {})


@router.get("/requests/{name}/correct")
def correct(request: Request, service: TheService, caller: TheCaller, acting: Acting, name: str) -> Response:
    _require_officer(caller)
    mistaken = service.requests.correctable(name)
    with acting("see records", name):
        return _new_form(request, correction_of(name, mistaken, service.requests.as_given(name)))


@router.post("/new")
def preview(request: Request, service: TheService, acting: Acting, form: Form) -> Response:
    file = list_in(form)
    try:
        new = request_in(form, file)
        with acting("preview", new.name):
            found = service.requests.preview(new)
    except (InputError, NodeError) as error:
        return _new_form(request, form, 422 if isinstance(error, InputError) else 503, str(error), file)
    # What is confirmed is then, to the byte, what was previewed.
    sealed, column = base64.b64encode(new.to_json()).decode(), str(form.get("column", "")).strip()
    is_list = bool(file or str(form.get("ids", "")).strip())
    return page(
        request,
        "preview",
        new=new,
        found=found,
        sealed=sealed,
        column=column,
        is_list=is_list,
        needs_approval=service.fleet.config.require_approval,
    )


@router.post("/requests")
def confirm(service: TheService, caller: TheCaller, acting: Acting, form: Form) -> Response:
    try:
        refuse_if_oversized(content := base64.b64decode(str(form.get("request", ""))))
        new = parse(NewRequest, content, "the form")
    except ValueError as error:
        raise InputError("the form is damaged. Preview the request again.") from error
    routes.open_erasure(service, caller, acting, new, Response())
    return see(f"/requests/{new.name}")


@router.post("/run")
def run(service: TheService, acting: Acting, form: Form) -> Response:
    routes.run_erasures(service, acting)
    return see(local_path(form.get("then")))


@router.get("/requests/{name}")
def one_request(request: Request, service: TheService, name: str) -> Response:
    erasing, found = service.erasing(), service.requests.request(name)
    return page(
        request,
        "request",
        live=found.state == "open",
        found=found,
        erasing=erasing,
        report=service.requests.receipt(name)[1].erasure if found.receipt else None,
        has_key=service.requests.has_key(name),
        has_new_model=found.state != "closed" and service.requests.has_new_model(name),
    )


@router.post("/requests/{name}/cancel")
def cancel(service: TheService, acting: Acting, name: str, _: Form) -> Response:
    routes.cancel_erasure(service, acting, name)
    return see(f"/requests/{name}")


@router.post("/requests/{name}/approve")
def approve(service: TheService, caller: TheCaller, acting: Acting, name: str, form: Form) -> Response:
    routes.approve_erasure(service, caller, acting, name, "delete_originals" in form)
    return see(f"/requests/{name}")


@router.post("/requests/{name}/extend")
def extend(service: TheService, acting: Acting, name: str, form: Form) -> Response:
    extending = checked(Extending, days=days_in(form.get("days")), reason=form.get("reason"))
    routes.extend_erasure(service, acting, name, extending)
    return see(f"/requests/{name}")


@router.post("/requests/{name}/hold")
def hold(service: TheService, acting: Acting, name: str, form: Form) -> Response:
    routes.hold_erasure(service, acting, name, checked(Reason, reason=form.get("reason")))
    return see(f"/requests/{name}")


@router.post("/requests/{name}/release")
def release(service: TheService, acting: Acting, name: str, _: Form) -> Response:
    routes.release_erasure(service, acting, name)
    return see(f"/requests/{name}")


@router.post("/requests/{name}/amend")
def amend(service: TheService, acting: Acting, name: str, form: Form) -> Response:
    amending = checked(Amending, received=form.get("received") or None, reference=form.get("reference"))
    routes.amend_erasure(service, acting, name, amending)
    return see(f"/requests/{name}")


@router.post("/requests/{name}/finish")
def finish(service: TheService, caller: TheCaller, acting: Acting, name: str, form: Form) -> Response:
    routes.finish_erasure(service, caller, acting, name, "delete_originals" in form)
    return see(f"/requests/{name}")


@router.get("/requests/{name}/look-alikes")
def look_alikes(
    request: Request, service: TheService, caller: TheCaller, acting: Acting, name: str
) -> Response:
    found = routes.erasure_records(service, caller, acting, name)
    deleting = service.requests.request(name).delete_originals
    return page(request, "look_alikes", name=name, found=found, deleting=deleting)


@router.post("/requests/{name}/look-alikes")
def decide(service: TheService, acting: Acting, name: str, form: Form) -> Response:
    """Takes a decision for each look-alike that the page showed, and so none for one that has come since."""
    for decision in get_args(Decision):
        if samples := [sample for sample, choice in form.items() if choice == decision]:
            decided = checked(Decided, decision=decision, samples=samples)
            routes.decide_on_look_alikes(service, acting, name, decided)
    return see(f"/requests/{name}")


@router.get("/requests/{name}/receipt")
def view_receipt(service: TheService, name: str) -> Response:
    return HTMLResponse(page_of(service.requests.receipt(name)[1]))


# A browser has a session and no token, so it needs addresses of its own for these.
router.get("/requests/{name}/receipt.json")(routes.receipt)
router.get("/requests/{name}/receipt.html")(routes.receipt_page)
router.get("/requests/{name}/receipt.key")(routes.receipt_key)

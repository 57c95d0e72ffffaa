"""The privacy officer's pages. They are plain forms, and a script only keeps them up to date."""

import base64
from collections.abc import Mapping
from importlib import resources

from fastapi import APIRouter, HTTPException, Request, Response
from markupsafe import escape

from splitaudit.service import routes
from splitaudit.service.access import Caller
from splitaudit.service.browser import Form, local_path, page, see
from splitaudit.service.refusals import Cause, in_plain_words, status_of
from splitaudit.service.request_form import (
    Listed,
    correction_of,
    fields_of,
    list_in,
    request_in,
    sealed_in,
)
from splitaudit.service.routes import Acting, TheCaller, TheService
from splitaudit_common.errors import InputError, NodeError
from splitaudit_common.evidence.version import DUE_DAYS

ENDED_AT_ONCE = 100
_FIELDS = (
    "name",
    "subject",
    "ids",
    "column",
    "due_days",
    "delete_originals",
    "received",
    "reference",
    "corrects",
)
router = APIRouter(include_in_schema=False)


@router.get("/live.js")
def script() -> Response:
    source = resources.files("splitaudit.service") / "templates" / "live.js"
    return Response(source.read_bytes(), media_type="text/javascript")


@router.get("/")
def fleet(request: Request, service: TheService) -> Response:
    waiting = [each for each in service.reader.requests() if each.is_outstanding]
    return page(request, "fleet", site=service.status(), waiting=waiting)


@router.get("/requests")
def requests(request: Request, service: TheService, every: bool = False) -> Response:
    erasing, found = service.erasing(), service.reader.requests()
    waiting, ended = [e for e in found if e.is_outstanding], [e for e in found if not e.is_outstanding]
    shown = ended if every else ended[:ENDED_AT_ONCE]
    values = {"waiting": waiting, "ended": shown, "more": len(ended) - len(shown), "erasing": erasing}
    return page(request, "requests", live=any(each.state == "open" for each in waiting), **values)


def _new_form(
    request: Request,
    form: Mapping[str, object],
    status: int = 200,
    cause: Cause | None = None,
    kept: Listed | None = None,
) -> Response:
    # These are markup, so that line breaks and joiners come back as they were typed.
    given = {name: escape(form.get(name, "")) for name in _FIELDS}
    return page(request, "new", status, given=given, due_days=DUE_DAYS, cause=cause, kept=kept)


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
    mistaken = service.reader.correctable(name)
    with acting("see records", name):
        return _new_form(request, fields_of(correction_of(name, mistaken, service.reader.as_given(name))))


@router.post("/new")
def preview(request: Request, service: TheService, acting: Acting, form: Form) -> Response:
    if "again" in form:
        return _new_form(request, fields_of(sealed_in(form)))
    file = list_in(form)
    try:
        new = request_in(form, file)
        with acting("preview"):
            found = service.opener.preview(new)
    except (InputError, NodeError) as error:
        return _new_form(request, form, status_of(error), in_plain_words(error), file)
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
    new = sealed_in(form)
    routes.open_erasure(service, caller, acting, new, Response())
    return see(f"/requests/{new.name}")


@router.post("/run")
def run(service: TheService, acting: Acting, form: Form) -> Response:
    routes.run_erasures(service, acting)
    return see(local_path(form.get("then")))

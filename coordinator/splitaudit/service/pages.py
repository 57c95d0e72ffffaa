"""The privacy officer's pages. They are plain forms, with no script."""

import base64
import re
import secrets
import tempfile
from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated, Any, get_args

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from markupsafe import escape
from starlette.datastructures import FormData, UploadFile

from splitaudit.inputs.records import Photo, Records, Subject
from splitaudit.reports.receipt_files import page_of
from splitaudit.reports.rendering import environment_of
from splitaudit.requests.queue import NewRequest, refuse_if_oversized
from splitaudit.service import routes
from splitaudit.service.access import MOST_BYTES, SESSION_SECONDS, SIGN_IN, SIGN_OUT
from splitaudit.service.routes import Decided, IsOfficer, TheService
from splitaudit_common.documents import checked, parse
from splitaudit_common.errors import InputError, NodeError
from splitaudit_common.evidence.requests import Decision
from splitaudit_common.evidence.version import DUE_DAYS

ENDED_AT_ONCE = 100
router = APIRouter(include_in_schema=False)


def _when(time: datetime) -> str:
    return f"{time.astimezone(timezone.utc):%Y-%m-%d %H:%M} UTC"


def page(request: Request, template: str, status: int = 200, /, **values: Any) -> Response:
    common = {"user": request.state.caller, "here": request.scope["path"], "when": _when, "refresh": False}
    found = environment_of("splitaudit.service").get_template(f"{template}.html")
    return HTMLResponse(found.render(common | values), status)


def _local(path: object) -> str:
    """Stops a link from leading, through the sign-in, to another site."""
    return str(path) if re.fullmatch(r"/(new|requests(/[\w.-]+)?)?", str(path), re.ASCII) else "/"


def refusal(request: Request, status: int, cause: str) -> Response:
    if status == 401:
        return page(request, "sign_in", status, then=_local(request.scope["path"]), wrong=False)
    return page(request, "refusal", status, cause=cause)


async def _form(request: Request) -> FormData:
    form, csrf = await request.form(max_files=2, max_part_size=MOST_BYTES), request.state.caller.csrf
    if csrf and not secrets.compare_digest(str(form.get("csrf")).encode(errors="replace"), csrf.encode()):
        raise HTTPException(403, "that form is out of date. Go back, reload the page, and send it again.")
    return form


Form = Annotated[FormData, Depends(_form)]


def _see(path: str) -> Response:
    return RedirectResponse(path, 303)


@router.get(SIGN_IN)
def sign_in_form(request: Request) -> Response:
    return page(request, "sign_in", then="/", wrong=False)


@router.post(SIGN_IN)
async def sign_in(request: Request) -> Response:
    form, access = await request.form(), request.app.state.access
    if (session := access.sign_in(str(form.get("token", "")))) is None:
        return page(request, "sign_in", 401, then=_local(form.get("then")), wrong=True)
    response = _see(_local(form.get("then")))
    # Each proxy on the way adds its own scheme to the list, and the browser's comes first.
    forwarded = request.headers.get("x-forwarded-proto", "").partition(",")[0].strip().lower()
    secure = "https" in (request.url.scheme, forwarded)
    response.set_cookie(access.cookie, session, SESSION_SECONDS, secure=secure, httponly=True, samesite="lax")
    return response


@router.post(SIGN_OUT)
async def sign_out(request: Request, _: Form) -> Response:
    request.app.state.access.sign_out(request)
    (response := _see(SIGN_IN)).delete_cookie(request.app.state.access.cookie)
    return response


@router.get("/")
def fleet(request: Request, service: TheService) -> Response:
    waiting = [each for each in service.requests.requests() if each.is_outstanding]
    return page(request, "fleet", site=service.status(), waiting=waiting)


@router.get("/requests")
def requests(request: Request, service: TheService, every: bool = False, still: bool = False) -> Response:
    erasing, found = service.erasing(), service.requests.requests()
    waiting, ended = [e for e in found if e.is_outstanding], [e for e in found if not e.is_outstanding]
    shown = ended if every else ended[:ENDED_AT_ONCE]
    values = {"waiting": waiting, "ended": shown, "more": len(ended) - len(shown), "erasing": erasing}
    return page(
        request,
        "requests",
        refresh=bool(waiting) and (erasing.running or erasing.is_due) and not still,
        **values,
    )


def _new_form(request: Request, form: FormData, status: int = 200, cause: str = "") -> Response:
    given = {
        name: str(form.get(name, ""))
        for name in ("name", "subject", "column", "due_days", "delete_originals")
    }
    ids = escape(form.get("ids", ""))  # It is markup, so that its line breaks stay line breaks.
    return page(request, "new", status, given=given, ids=ids, due_days=DUE_DAYS, cause=cause)


@router.get("/new")
def new(request: Request) -> Response:
    if request.state.caller.role != "officer":
        raise HTTPException(403, "this token may only read")
    return _new_form(request, FormData())


def _upload(form: FormData, field: str) -> UploadFile | None:
    file = form.get(field)
    return file if isinstance(file, UploadFile) and file.filename else None


def _records_in(form: FormData) -> Records:
    """Reads the form's subject, photo or ids as the command line does, so that both mean the same."""
    subject, pasted = (str(form.get(field, "")) for field in ("subject", "ids"))
    photo, file = _upload(form, "photo"), _upload(form, "file")
    if sum(map(bool, (subject.strip(), photo, pasted.strip(), file))) != 1:
        raise InputError("give one of these: a person's id, a photo, pasted ids, or a file that lists them")
    if subject.strip():
        return Subject(subject)
    if photo:
        return Photo(photo.file.read())
    label, content = (
        (str(file.filename), file.file.read())
        if file
        else ("the pasted list", pasted.encode(errors="replace"))
    )
    with tempfile.TemporaryDirectory() as folder:
        suffix = re.search(r"\.\w{1,12}$", label, re.ASCII)
        (path := Path(folder, f"ids{suffix[0] if suffix else ''}")).write_bytes(content)
        try:
            return Records.read(path, str(form.get("column", "")).strip())
        except InputError as error:
            said = str(error).replace(str(path), label).replace("--id-column", "the column")
            raise InputError(said) from error


@router.post("/new")
def preview(request: Request, service: TheService, form: Form) -> Response:
    try:
        if not re.fullmatch(r"\d{1,4}", days := str(form.get("due_days") or DUE_DAYS).strip()):
            raise InputError("the days until it is due must be a whole number")
        name = str(form.get("name", "")).strip()
        new = NewRequest.of(name, _records_in(form), int(days), "delete_originals" in form)
        found = service.requests.preview(new)
    except (InputError, NodeError) as error:
        return _new_form(request, form, 422 if isinstance(error, InputError) else 503, str(error))
    # What is confirmed is then, to the byte, what was previewed.
    return page(request, "preview", new=new, found=found, sealed=base64.b64encode(new.to_json()).decode())


@router.post("/requests")
def confirm(service: TheService, form: Form) -> Response:
    try:
        refuse_if_oversized(content := base64.b64decode(str(form.get("request", ""))))
        new = parse(NewRequest, content, "the form")
    except ValueError as error:
        raise InputError("the form is damaged. Preview the request again.") from error
    service.requests.open(new)
    return _see(f"/requests/{new.name}")


@router.post("/run")
def run(service: TheService, form: Form) -> Response:
    service.worker.ask_for_run()
    return _see(_local(form.get("then")))


@router.get("/requests/{name}")
def one_request(request: Request, service: TheService, name: str, still: bool = False) -> Response:
    erasing, found = service.erasing(), service.requests.request(name)
    report = service.requests.receipt(name)[1].erasure if found.receipt else None
    refresh = found.state == "open" and (erasing.running or erasing.is_due) and not still
    values = {"found": found, "erasing": erasing, "report": report, "has_key": service.requests.has_key(name)}
    return page(request, "request", refresh=refresh, **values)


@router.post("/requests/{name}/cancel")
def cancel(service: TheService, name: str, _: Form) -> Response:
    service.requests.cancel(name)
    return _see(f"/requests/{name}")


@router.post("/requests/{name}/finish")
def finish(service: TheService, name: str, form: Form) -> Response:
    service.requests.finish(name, "delete_originals" in form)
    return _see(f"/requests/{name}")


@router.get("/requests/{name}/look-alikes")
def look_alikes(request: Request, service: TheService, officer: IsOfficer, name: str) -> Response:
    found = routes.erasure_records(service, officer, name)
    return page(
        request,
        "look_alikes",
        name=name,
        found=found,
        deleting=service.requests.request(name).delete_originals,
    )


@router.post("/requests/{name}/look-alikes")
def decide(service: TheService, name: str, form: Form) -> Response:
    """Takes a decision for each look-alike that the page showed, and so none for one that has come since."""
    for decision in get_args(Decision):
        if samples := [sample for sample, choice in form.items() if choice == decision]:
            service.requests.decide(
                name, decision, checked(Decided, decision=decision, samples=samples).samples
            )
    return _see(f"/requests/{name}")


@router.get("/requests/{name}/receipt")
def view_receipt(service: TheService, name: str) -> Response:
    return HTMLResponse(page_of(service.requests.receipt(name)[1]))


# A browser has a session and no token, so it needs addresses of its own for these.
router.get("/requests/{name}/receipt.json")(routes.receipt)
router.get("/requests/{name}/receipt.html")(routes.receipt_page)
router.get("/requests/{name}/receipt.key")(routes.receipt_key)
router.get("/ca.pem")(routes.ca)

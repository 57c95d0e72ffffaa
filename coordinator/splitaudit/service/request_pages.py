"""The pages and the forms of one request."""

from typing import get_args

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse
from starlette.datastructures import FormData

from splitaudit.reports.receipt_files import page_of
from splitaudit.service import routes
from splitaudit.service.browser import Form, page, see
from splitaudit.service.refusals import Cause, UnknownError, in_plain_words, status_of
from splitaudit.service.request_form import days_in
from splitaudit.service.routes import Acting, Amending, Decided, Extending, Reason, TheCaller, TheService
from splitaudit.service.service import Service
from splitaudit_common.documents import checked
from splitaudit_common.errors import IntegrityError, SplitAuditError
from splitaudit_common.evidence.requests import Decision

router = APIRouter(include_in_schema=False)


def _request_page(
    request: Request,
    service: Service,
    name: str,
    refused: tuple[str, FormData, SplitAuditError] | None = None,
) -> Response:
    """`refused` names a form that did not work, with what it held and the error."""
    erasing, found = service.erasing(), service.reader.request(name)
    report, cause = None, refused and in_plain_words(refused[2])
    try:
        report = service.reader.receipt(name)[1].erasure if found.receipt else None
    except (UnknownError, IntegrityError) as error:  # The rest of the page is still true, and of use.
        cause = cause or Cause("Its receipt is missing or damaged on this machine.", str(error))
    return page(
        request,
        "request",
        status_of(refused[2]) if refused else 200,
        here=f"/requests/{name}",
        live=found.state == "open" and not refused,
        found=found,
        erasing=erasing,
        report=report,
        cause=cause,
        typed={refused[0]: refused[1]} if refused else {},
        has_key=service.reader.has_key(name),
        has_new_model=found.state != "closed" and service.reader.has_new_model(name),
    )


@router.get("/requests/{name}")
def one_request(request: Request, service: TheService, name: str) -> Response:
    return _request_page(request, service, name)


@router.post("/requests/{name}/cancel")
def cancel(service: TheService, acting: Acting, name: str, _: Form) -> Response:
    routes.cancel_erasure(service, acting, name)
    return see(f"/requests/{name}")


@router.post("/requests/{name}/approve")
def approve(service: TheService, caller: TheCaller, acting: Acting, name: str, form: Form) -> Response:
    routes.approve_erasure(service, caller, acting, name, "delete_originals" in form)
    return see(f"/requests/{name}")


@router.post("/requests/{name}/extend")
def extend(request: Request, service: TheService, acting: Acting, name: str, form: Form) -> Response:
    try:
        extending = checked(Extending, days=days_in(form.get("days")), reason=form.get("reason"))
        routes.extend_erasure(service, acting, name, extending)
    except SplitAuditError as error:
        return _request_page(request, service, name, ("extend", form, error))
    return see(f"/requests/{name}")


@router.post("/requests/{name}/hold")
def hold(request: Request, service: TheService, acting: Acting, name: str, form: Form) -> Response:
    try:
        routes.hold_erasure(service, acting, name, checked(Reason, reason=form.get("reason")))
    except SplitAuditError as error:
        return _request_page(request, service, name, ("hold", form, error))
    return see(f"/requests/{name}")


@router.post("/requests/{name}/release")
def release(service: TheService, acting: Acting, name: str, _: Form) -> Response:
    routes.release_erasure(service, acting, name)
    return see(f"/requests/{name}")


@router.post("/requests/{name}/amend")
def amend(request: Request, service: TheService, acting: Acting, name: str, form: Form) -> Response:
    try:
        amending = checked(Amending, received=form.get("received"), reference=form.get("reference"))
        routes.amend_erasure(service, acting, name, amending)
    except SplitAuditError as error:
        return _request_page(request, service, name, ("amend", form, error))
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
    shown = service.reader.request(name)
    proposed = {sample for approval in shown.casework.awaited for sample in approval.look_alikes}
    return page(
        request, "look_alikes", name=name, found=found, deleting=shown.delete_originals, proposed=proposed
    )


@router.post("/requests/{name}/look-alikes")
def decide(service: TheService, caller: TheCaller, acting: Acting, name: str, form: Form) -> Response:
    """Takes a decision for each look-alike that the page showed, and so none for one that has come since."""
    for decision in get_args(Decision):
        if samples := [sample for sample, choice in form.items() if choice == decision]:
            decided = checked(Decided, decision=decision, samples=samples)
            routes.decide_on_look_alikes(service, caller, acting, name, decided)
    return see(f"/requests/{name}")


@router.get("/requests/{name}/receipt")
def view_receipt(service: TheService, name: str) -> Response:
    return HTMLResponse(page_of(service.reader.receipt(name)[1]))


# A browser has a session and no token, so it needs addresses of its own for these.
router.get("/requests/{name}/receipt.json")(routes.receipt)
router.get("/requests/{name}/receipt.html")(routes.receipt_page)
router.get("/requests/{name}/receipt.key")(routes.receipt_key)

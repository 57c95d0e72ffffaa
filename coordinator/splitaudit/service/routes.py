"""The HTTP API. Its docstrings are the OpenAPI document's."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from datetime import date
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ConfigDict, Field, StrictInt

from splitaudit.erasure import casework
from splitaudit.reports.coverage import KEY_FILE
from splitaudit.reports.kept_records import KeptRecord, kept_records, record_file
from splitaudit.reports.outcomes import Found, Versions
from splitaudit.reports.receipt_files import PAGE_FILE, RECEIPT_FILE, page_of
from splitaudit.reports.spreadsheets import as_csv
from splitaudit.requests.queue import NewRequest, Preview
from splitaudit.service.access import HEALTH, SHARED, Caller, has_token
from splitaudit.service.service import Service
from splitaudit.service.views import RequestView, RunStatus, SiteView
from splitaudit.store.actions import Action, Actions
from splitaudit_common.documents import Document
from splitaudit_common.evidence.casework import MOST_DAYS, Line, Person, check_received
from splitaudit_common.evidence.requests import Decision, Keyed


class Refusal(Document):
    error: str


class Decided(Document):
    model_config = ConfigDict(defer_build=False)  # FastAPI warns of a model that is built late.

    decision: Decision
    samples: Annotated[tuple[Keyed, ...], Field(fail_fast=True)] | None = Field(
        None, description="Each one's `sample`. Default: all"
    )


class Reason(Document):
    model_config = ConfigDict(defer_build=False)

    reason: Line = Field(pattern=r"\S", description="Auditors see it, so leave personal data out")


class Extending(Reason):
    days: StrictInt = Field(ge=1, le=MOST_DAYS)


class Amending(Document):
    model_config = ConfigDict(defer_build=False)

    received: date | Literal[""] | None = Field(None, description="An empty text clears it")
    reference: Line | None = None


class Erasures(Document):
    requests: list[RequestView]


class Records(Document):
    records: list[KeptRecord]


async def _service(request: Request) -> Any:
    return request.app.state.service


async def _caller(request: Request) -> Any:
    return request.state.caller


async def _acting(request: Request) -> Any:
    through = "API" if has_token(request) else "pages"
    return partial(request.app.state.service.fleet.database.actions.doing, request.state.caller.name, through)


TheService = Annotated[Service, Depends(_service)]
TheCaller = Annotated[Caller, Depends(_caller)]
# Given an action and the request that it is about, this logs the caller as doing a block.
Acting = Annotated[Callable[..., AbstractContextManager[None]], Depends(_acting)]
health = APIRouter()
# The guard has checked the token by now. This only puts it in the document.
router = APIRouter(
    dependencies=[Depends(HTTPBearer(auto_error=False))],
    responses={"4XX": {"model": Refusal}, "5XX": {"model": Refusal}},
)


def _shown(request: RequestView, caller: Caller) -> RequestView:
    """Hides the cause of a failure from auditors, since it may name records."""
    return request if caller.runs_the_site else request.replacing(cause=None)


def _as_a_person(service: Service, caller: Caller) -> Person:
    """Where two people must agree, a shared token could be either of them."""
    if service.fleet.config.require_approval and caller == SHARED:
        raise HTTPException(403, "this site asks for two people, so sign in under your own name")
    return caller.person


def download(content: bytes | str, name: str, kind: str) -> Response:
    return Response(
        content, media_type=kind, headers={"Content-Disposition": f'attachment; filename="{name}"'}
    )


@health.get(HEALTH)
async def healthz(service: TheService) -> dict[str, bool]:
    """Whether this process works, whatever the nodes do. Needs no token."""
    if not service.is_healthy:
        raise HTTPException(503, "no attestation has ended for a long time")
    return {"ok": True}


@router.get("/metrics", response_class=Response)
def metrics(service: TheService) -> Response:
    """The last attestation, for Prometheus."""
    return Response(service.metrics.text(), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/status")
def status(service: TheService, caller: TheCaller) -> SiteView:
    """Attests the nodes. Where that takes over three seconds, it gives the last result: see `checked`."""
    site = service.status()
    return site if caller.runs_the_site else site.replacing(erasing=site.erasing.replacing(fault=None))


@router.get("/v1/versions")
def versions(service: TheService) -> Versions:
    """Every version, with its tags and its verdict."""
    return service.versions()


@router.get("/v1/erasures")
def list_erasures(
    service: TheService, caller: TheCaller, state: Literal["open", "closed", "cancelled"] | None = None
) -> Erasures:
    """Requests that are open or not complete come first, by their due dates."""
    return Erasures(
        requests=[_shown(each, caller) for each in service.reader.requests() if state in (None, each.state)]
    )


@router.post(
    "/v1/erasures", status_code=202, responses={200: {"model": RequestView, "description": "A repeat"}}
)
def open_erasure(
    service: TheService, caller: TheCaller, acting: Acting, new: NewRequest, response: Response
) -> RequestView:
    """The request is on disk before this answers. The same again gives 200; another of that name, 409."""
    by = _as_a_person(service, caller)
    with ExitStack() as logged:
        is_repeat = service.opener.is_repeat(new)
        logged.enter_context(acting("repeat" if is_repeat else "open", new.name))
        if new.corrects and not is_repeat:
            logged.enter_context(acting("correct", new.corrects))
        request, is_new = service.opener.open(new, by)
    response.status_code, response.headers["Location"] = 202 if is_new else 200, f"/v1/erasures/{new.name}"
    return request


@router.post("/v1/erasures/preview")
def preview_erasure(service: TheService, acting: Acting, new: NewRequest) -> Preview:
    """What a request would match on each edge. Changes nothing."""
    with acting("preview"):
        return service.opener.preview(new)


@router.post("/v1/erasures/run", status_code=202)
def run_erasures(service: TheService, acting: Acting) -> RunStatus:
    """Takes every open request to its end, with one retrain. It answers at once."""
    with acting("run"):
        service.worker.ask_for_run()
    return service.erasing()


@router.get("/v1/erasures/{name}")
def erasure(service: TheService, caller: TheCaller, name: str) -> RequestView:
    """`state` is `closed` once there is a receipt, and `complete` is true once nothing remains."""
    return _shown(service.reader.request(name), caller)


@router.post("/v1/erasures/{name}/cancel")
def cancel_erasure(service: TheService, acting: Acting, name: str) -> RequestView:
    """Withdraws an open request. Its data may be trained on again."""
    with acting("cancel", name):
        return service.requests.cancel(name)


@router.post("/v1/erasures/{name}/approve")
def approve_erasure(
    service: TheService, caller: TheCaller, acting: Acting, name: str, delete_originals: bool = False
) -> RequestView:
    """Agrees to a request that somebody else has opened. `delete_originals` must be as the request has it."""
    by = _as_a_person(service, caller)
    with acting("approve", name):
        return service.requests.approve(name, delete_originals, by)


@router.post("/v1/erasures/{name}/extend")
def extend_erasure(service: TheService, acting: Acting, name: str, extending: Extending) -> RequestView:
    """Moves the due date by so many days."""
    with acting("extend", name):
        return service.requests.note(name, partial(casework.extend, **dict(extending)))


@router.post("/v1/erasures/{name}/hold")
def hold_erasure(service: TheService, acting: Acting, name: str, why: Reason) -> RequestView:
    """Puts it on legal hold. Its data stays out of training, no run takes it, and its files are kept."""
    with acting("hold", name):
        return service.requests.note(name, partial(casework.hold, reason=why.reason))


@router.post("/v1/erasures/{name}/release")
def release_erasure(service: TheService, acting: Acting, name: str) -> RequestView:
    """Ends its legal hold."""
    with acting("release", name):
        return service.requests.note(name, casework.release)


@router.post("/v1/erasures/{name}/amend")
def amend_erasure(service: TheService, acting: Acting, name: str, amending: Amending) -> RequestView:
    """Corrects an open request's reference or date. For other data, open one that `corrects` it."""
    check_received(amending.received or None)
    with acting("amend", name):
        return service.requests.note(name, partial(casework.amend, **dict(amending)))


@router.post("/v1/erasures/{name}/finish")
def finish_erasure(
    service: TheService, caller: TheCaller, acting: Acting, name: str, delete_originals: bool = False
) -> RequestView:
    """Asks the edges again what remains of a closed request, and signs a new receipt if that has changed."""
    by = _as_a_person(service, caller) if delete_originals else caller.person
    with acting("delete originals" if delete_originals else "check again", name):
        return service.requests.finish(name, delete_originals, by)


@router.get("/v1/erasures/{name}/records")
def erasure_records(service: TheService, caller: TheCaller, acting: Acting, name: str) -> Found:
    """What the edges still have of a request, with previews where they allow those. Only for officers."""
    if not caller.is_officer:
        raise HTTPException(403, "only an officer may see which records a request has")
    with acting("see records", name):
        return service.requests.records(name, previews=True)


@router.post("/v1/erasures/{name}/look-alikes")
def decide_on_look_alikes(
    service: TheService, caller: TheCaller, acting: Acting, name: str, decided: Decided
) -> RequestView:
    """Says whether the request's look-alikes are its data. Those that are kept are trained on again."""
    by = _as_a_person(service, caller)
    with acting(f"{decided.decision} look-alikes", name):
        return service.requests.decide(name, decided.decision, decided.samples, by)


@router.get("/v1/erasures/{name}/receipt", response_class=Response)
def receipt(service: TheService, name: str) -> Response:
    """The signed receipt.json, for `splitaudit check`. 409 until the request is closed."""
    return download(service.reader.receipt(name)[0], f"{name}-{RECEIPT_FILE}", "application/json")


@router.get("/v1/erasures/{name}/receipt.html", response_class=Response)
def receipt_page(service: TheService, name: str) -> Response:
    """The receipt in plain words, for the person who asked."""
    return download(page_of(service.reader.receipt(name)[1]), f"{name}-{PAGE_FILE}", "text/html")


@router.get("/v1/erasures/{name}/receipt.key", response_class=Response)
def receipt_key(service: TheService, caller: TheCaller, acting: Acting, name: str) -> Response:
    """With it, ids can be tested against the receipt. So it is only for officers."""
    if not caller.is_officer:
        raise HTTPException(403, "only an officer may have a receipt's key, with which ids can be guessed")
    with acting("fetch key", name):
        return download(service.reader.receipt_key(name), f"{name}-{KEY_FILE}", "application/octet-stream")


@router.get("/v1/records")
def list_records(service: TheService) -> Records:
    """The audits and verifications that this coordinator has signed, newest first."""
    return Records(records=kept_records(service.fleet.folder))


@router.get("/v1/records/{id}", response_class=Response)
def record(service: TheService, id: str) -> Response:
    """A signed record.json."""
    if (path := record_file(service.fleet.folder, id)) is None:
        raise HTTPException(404, f"there is no record {id!r:.80}")
    return download(path.read_bytes(), path.name, "application/json")


@router.get("/v1/actions")
def actions(service: TheService) -> Actions:
    """Who did what, oldest first. If `problem` is set, the log was changed after the last entry given."""
    return service.fleet.database.actions.checked()


@router.get("/v1/actions.csv", response_class=Response)
def actions_table(service: TheService) -> Response:
    """The same as a table, with each entry's hash. 409 if the log fails its check."""
    if (log := actions(service)).problem:
        raise HTTPException(409, f"the log fails its check: {log.problem}")
    rows = (entry.model_dump() | {"hash": entry.digest()} for entry in log.entries)
    return download(as_csv([*Action.model_fields, "hash"], rows), "actions.csv", "text/csv")


@router.get("/v1/ca.pem", response_class=Response)
def ca(service: TheService) -> Response:
    """For `check --trust`. Compare its fingerprint with one from a source that you trust."""
    return download(service.ca(), "ca.pem", "application/x-pem-file")

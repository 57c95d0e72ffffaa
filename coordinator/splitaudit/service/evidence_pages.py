"""The pages for auditors: what has been signed, and who did what."""

from fastapi import APIRouter, Request, Response

from splitaudit.reports.kept_records import kept_records
from splitaudit.service import routes
from splitaudit.service.browser import page
from splitaudit.service.routes import TheService

ACTIONS_AT_ONCE = 200
router = APIRouter(include_in_schema=False)


@router.get("/evidence")
def evidence(request: Request, service: TheService) -> Response:
    return page(
        request,
        "evidence",
        records=kept_records(service.fleet.folder),
        receipts=[found for found in service.reader.requests() if found.receipt],
        versions=service.versions_as_last_seen(),
    )


@router.get("/actions")
def actions(request: Request, service: TheService) -> Response:
    log = service.fleet.database.actions.checked()
    return page(request, "actions", log=log, newest=log.entries[::-1][:ACTIONS_AT_ONCE])


# A browser has a session and no token, so it needs addresses of its own for these.
router.get("/actions.csv")(routes.actions_table)
router.get("/records/{id}")(routes.record)
router.get("/ca.pem")(routes.ca)

"""What every page needs: its template, its form, and the way to another page."""

import re
import secrets
from datetime import datetime, timezone
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from starlette.datastructures import FormData

from splitaudit.reports.rendering import environment_of
from splitaudit.service.access import has_token
from splitaudit.service.guard import MOST_BYTES


def _when(time: datetime | str) -> str:
    time = datetime.fromisoformat(time) if isinstance(time, str) else time
    return f"{time.astimezone(timezone.utc):%Y-%m-%d %H:%M} UTC"


def _csrf_of(request: Request) -> str:
    caller = request.state.caller
    return str(request.state.access.csrf_of(caller)) if caller else ""


def page(request: Request, template: str, status: int = 200, /, **values: Any) -> Response:
    common = {"user": request.state.caller, "csrf_value": _csrf_of(request), "here": request.scope["path"]}
    found = environment_of("splitaudit.service").get_template(f"{template}.html")
    return HTMLResponse(found.render(common | {"when": _when, "live": False} | values), status)


def local_path(path: object) -> str:
    """Stops a link from leading, through the sign-in, to another site."""
    is_ours = re.fullmatch(
        r"/(new|evidence|actions|requests(/[\w.-]+(/correct|/look-alikes)?)?)?", str(path), re.ASCII
    )
    return str(path) if is_ours else "/"


def see(path: str) -> Response:
    return RedirectResponse(path, 303)


async def _form(request: Request) -> FormData:
    form = await request.form(max_files=2, max_part_size=MOST_BYTES)
    given = str(form.get("csrf")).encode(errors="replace")
    if not (has_token(request) or secrets.compare_digest(given, _csrf_of(request).encode())):
        raise HTTPException(403, "that form is somebody else's. Go back, reload the page, and send it again.")
    return form


Form = Annotated[FormData, Depends(_form)]

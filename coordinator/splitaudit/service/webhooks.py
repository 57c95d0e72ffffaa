"""Tells another system that a request has closed, or that a node has drifted, until it has heard.

The headers and the secret follow Standard Webhooks, so that stock libraries can verify an event.
"""

import base64
import hmac
import http.client
import json
import logging
import secrets
import threading
import time
from contextlib import closing
from typing import Literal
from urllib.parse import urlsplit

from pydantic import Field

from splitaudit.reports.outcomes import Status
from splitaudit.store.database import SiteDatabase
from splitaudit_common.documents import Document, now
from splitaudit_common.errors import InputError

logger = logging.getLogger("splitaudit.service")
CALL_SECONDS, LONGEST_PAUSE = 10, 600


class _Outbox(Document):
    """An event enters it in the same write that marks its cause as seen."""

    format: Literal[1]
    closed: tuple[str, ...]
    drifted: dict[str, str] = Field(default_factory=dict)  # By node, the version that it has drifted from.
    unsent: dict[str, str] = Field(default_factory=dict)  # The body of each event, by its id.


def _check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        good = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username
    except ValueError:
        good = False
    if not (good and url.isascii() and url.isprintable() and " " not in url):
        raise InputError("a webhook is http://HOST/PATH or https://HOST/PATH, with no space or password")


def _key_in(secret: str) -> bytes:
    """Decodes as the libraries do, which take the secret with or without its prefix."""
    try:
        return base64.b64decode(secret.removeprefix("whsec_"), validate=True)
    except ValueError as error:
        raise InputError(
            "the webhook's secret must be in base64, as Standard Webhooks asks. Delete it for a new one."
        ) from error


class Webhooks:
    """Keeps each event on the disk until the address has answered it with a success."""

    def __init__(self, database: SiteDatabase, url: str, secret: str) -> None:
        _check_url(url)
        self._database, self._url, self._key = database, urlsplit(url), _key_in(secret)
        self._lock, self.fault = threading.Lock(), ""
        self._failures: dict[str, tuple[int, float]] = {}  # By event: its failures, and when to try again.
        # What closed before there was a webhook is no news.
        self._keep(
            database.service.get(_Outbox, "webhooks") or _Outbox(format=1, closed=tuple(self._closed()))
        )

    def _closed(self) -> dict[str, str]:
        summaries = self._database.registry.summaries
        return {name: summary.version for name, summary in summaries.items() if summary.state == "closed"}

    def _keep(self, outbox: _Outbox) -> None:
        self._database.service.put("webhooks", outbox)
        self._outbox = outbox

    def notice(self, status: Status | None) -> None:
        """Adds an event for each request that has closed, and each node that has drifted, since last time."""
        with self._lock:
            known, closed = self._outbox, self._closed()
            events: list[dict[str, object]] = [
                {
                    "type": "erasure.closed",
                    "name": name,
                    "version": version,
                    "receipt": f"/v1/erasures/{name}/receipt",
                }
                for name, version in closed.items()
                if name not in known.closed
            ]
            drifted = {
                n: state for n, state in known.drifted.items() if not (status and n in status.everyone)
            }
            for node, served in status.served if status else ():
                if status and (served.drift or served.irregularities) and node not in drifted:
                    drifted[node] = served.version.digest()
                    if node not in known.drifted:
                        problems = [each for each in status.problems if each.split()[0].rstrip(":") == node]
                        events.append({"type": "drift.found", "node": node, "problems": problems})
            unsent = dict(known.unsent)
            for event in events:
                name = secrets.token_hex(16)
                unsent[name] = json.dumps({"id": name, "time": now(), **event})
            names = tuple(dict.fromkeys((*known.closed, *closed)))
            if (outbox := _Outbox(format=1, closed=names, drifted=drifted, unsent=unsent)) != known:
                self._keep(outbox)

    def _post(self, event: str, body: bytes) -> str:
        """Returns what went wrong. It follows no redirect, which could lead anywhere."""
        url, stamp = self._url, str(int(time.time()))
        signature = hmac.digest(self._key, f"{event}.{stamp}.".encode() + body, "sha256")
        headers = {
            "Content-Type": "application/json",
            "webhook-id": event,
            "webhook-timestamp": stamp,
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        try:
            with closing(kind(url.netloc, timeout=CALL_SECONDS)) as connection:
                connection.request("POST", (url.path or "/") + (url.query and f"?{url.query}"), body, headers)
                status = connection.getresponse().status
        except (OSError, ValueError, http.client.HTTPException) as error:
            return str(error) or type(error).__name__
        return "" if 200 <= status < 300 else f"it answered {status}"

    def send_due(self) -> None:
        for name, body in self._outbox.unsent.items():
            count, when = self._failures.pop(name, (0, 0))
            if time.monotonic() < when:
                self._failures[name] = count, when
            elif fault := self._post(name, body.encode()):
                self._failures[name] = count + 1, time.monotonic() + min(2**count, LONGEST_PAUSE)
                if (said := f"The webhook fails, and will be tried again: {fault}") != self.fault:
                    logger.warning(said)
                self.fault = said
            else:
                with self._lock:
                    unsent = {key: each for key, each in self._outbox.unsent.items() if key != name}
                    self._keep(self._outbox.replacing(unsent=unsent))
        self.fault = self.fault if self._failures else ""

"""`splitaudit edge --http` classifies files for programs in any language.

It uses only the standard library, since an edge must stay small.
"""

import hmac
import json
import logging
import socket
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from splitaudit_common.errors import InputError, SplitAuditError
from splitaudit_common.files import secret_in
from splitaudit_common.names import is_loopback

if TYPE_CHECKING:
    from splitaudit_common.node.node import Node
    from splitaudit_edge.classifier import ClassifierService

MOST_BODY_BYTES = 32 << 20
MOST_CONNECTIONS = 32
AT_ONCE = 2  # So many files are in memory at once. Further requests wait their turn.
IDLE_SECONDS = 10
DESCRIPTION = Path(__file__).with_name("openapi.json")


@dataclass(frozen=True)
class HttpOptions:
    host: str
    port: int
    token: str

    @classmethod
    def of(cls, address: str, token_file: Path | None) -> "HttpOptions":
        """`address` is a port on loopback, or HOST:PORT."""
        host, _, port = address.strip().rpartition(":")
        if not (port.isdecimal() and 0 < int(port) < 65536) or "/" in host:
            raise InputError(f"--http takes PORT or HOST:PORT, such as 8080; got {address!r:.60}")
        host = host.strip("[]") or "127.0.0.1"
        if not (token_file or is_loopback(host)):
            raise InputError(f"other machines can reach {host}, so it needs --http-token-file FILE")
        return cls(host, int(port), secret_in(token_file) if token_file else "")


class _RefusalError(Exception):
    def __init__(self, status: HTTPStatus, cause: str) -> None:
        super().__init__(cause)
        self.status = status


class _Handler(BaseHTTPRequestHandler):
    server: "HttpServer"
    protocol_version, timeout, disable_nagle_algorithm = "HTTP/1.1", IDLE_SECONDS, True

    def log_message(self, format: str, *args: Any) -> None:
        """Logs nothing, since when a camera saw something may be personal data."""

    def send_error(self, code: int, message: str | None = None, explain: str | None = None) -> None:
        self.close_connection = True  # Part of the request may be unread.
        self._reply(HTTPStatus(code), {"error": message or HTTPStatus(code).phrase})

    def _reply(self, status: HTTPStatus, document: object) -> None:
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Connection", "close" if self.close_connection else "keep-alive")
        if status == HTTPStatus.UNAUTHORIZED:
            self.send_header("WWW-Authenticate", "Bearer")
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def _admit(self) -> None:
        if token := self.server.options.token:
            given = self.headers.get("Authorization", "").encode(errors="replace")
            if not hmac.compare_digest(given, f"Bearer {token}".encode()):
                raise _RefusalError(HTTPStatus.UNAUTHORIZED, "send the token as: Authorization: Bearer TOKEN")
            return
        # This stops a web page from reaching loopback under a name of its own.
        host = self.headers.get("Host", "localhost").lower()
        if not is_loopback(host[1:].partition("]")[0] if host[:1] == "[" else host.partition(":")[0]):
            raise _RefusalError(HTTPStatus.FORBIDDEN, "without a token, call it as localhost or 127.0.0.1")

    def _length(self) -> int:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal() or "Transfer-Encoding" in self.headers:
            raise _RefusalError(HTTPStatus.LENGTH_REQUIRED, "send the file whole, with a Content-Length")
        if len(length) > 12 or int(length) > MOST_BODY_BYTES:
            cause = f"the file is over the limit of {MOST_BODY_BYTES >> 20} MiB"
            raise _RefusalError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, cause)
        return int(length)

    def _classify(self) -> object:
        length, classifier = self._length(), self.server.classifier
        with self.server.turns:
            content = self.rfile.read(length)
            if len(content) < length:
                raise InputError("the body ended before its Content-Length")
            if self.headers.get_content_maintype() == "multipart":
                cause = "send the file itself as the body, as `curl --data-binary @FILE` does, and no form"
                raise _RefusalError(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, cause)
            [answer] = classifier.classify(iter([classifier.inputs_of([("the body", content)])]))
        scores = dict(zip(answer.classes, answer.scores, strict=True))
        label, confidence = answer.labels[0], answer.confidences[0]
        return {"class": label, "confidence": confidence, "scores": scores, "version": answer.version}

    def _health(self) -> object:
        self.server.classifier.require_a_server()
        return {"version": self.server.node.live.name}

    def _answer(self) -> None:
        routes: dict[str, tuple[str, Callable[[], object]]] = {
            "/v1/classify": ("POST", self._classify),
            "/healthz": ("GET", self._health),
            "/openapi.json": ("GET", lambda: json.loads(DESCRIPTION.read_bytes())),
        }
        try:
            self._admit()
            if (path := urlsplit(self.path).path) not in routes:
                raise _RefusalError(HTTPStatus.NOT_FOUND, f"the paths are {', '.join(routes)}")
            method, action = routes[path]
            if self.command != method:
                raise _RefusalError(HTTPStatus.METHOD_NOT_ALLOWED, f"{path} takes {method}")
            self._reply(HTTPStatus.OK, action())
        except _RefusalError as error:
            self.send_error(error.status, str(error))
        except InputError as error:
            self.send_error(HTTPStatus.BAD_REQUEST, str(error))
        except SplitAuditError as error:
            self.send_error(HTTPStatus.SERVICE_UNAVAILABLE, str(error))

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = _answer


class HttpServer(ThreadingHTTPServer):
    """Gives each connection a thread, up to a limit. Further connections wait until one has closed."""

    request_queue_size = 128

    def __init__(self, options: HttpOptions, node: "Node", classifier: "ClassifierService") -> None:
        self.options, self.node, self.classifier = options, node, classifier
        self.address_family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
        self.turns, self._connections = threading.Semaphore(AT_ONCE), threading.Semaphore(MOST_CONNECTIONS)
        try:
            super().__init__((options.host, options.port), _Handler)
        except OSError as error:
            raise InputError(f"cannot listen on {options.host}:{options.port}: {error.strerror}") from error

    def process_request(self, request: Any, client_address: Any) -> None:
        self._connections.acquire()
        super().process_request(request, client_address)

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request_thread(request, client_address)
        finally:
            self._connections.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], OSError):  # A caller that has gone is no fault of ours.
            logging.getLogger("splitaudit").exception("an HTTP request failed")

    def start(self) -> None:
        threading.Thread(target=self.serve_forever, daemon=True).start()

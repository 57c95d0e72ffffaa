"""The service, as a real process on a rig's site."""

import json
import threading
import time
from contextlib import AbstractContextManager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx

from splitaudit.provision.inventory import free_addresses

# For a container: it opens a request on the service beside it, waits, and checks the receipt.
ERASING_OVER_HTTP = """
import json, pathlib, sys, time, urllib.request, splitaudit
site, name = pathlib.Path(sys.argv[1]), f"t{int(time.time())}"
def call(path, body=None):
    headers = {"Authorization": "Bearer " + (site / "_service" / "token").read_text().strip()}
    url, data = "http://127.0.0.1:8700/v1/erasures" + path, body and json.dumps(body).encode()
    return urllib.request.urlopen(urllib.request.Request(url, data, headers)).read()
call("", {"name": name, "records": [sys.argv[2]]})
call("/run", {"now": True})
for _ in range(600):
    if json.loads(call(f"/{name}"))["state"] == "closed":
        break
    time.sleep(1)
pathlib.Path("/tmp/receipt.json").write_bytes(call(f"/{name}/receipt"))
assert splitaudit.check("/tmp/receipt.json", site / "ca.pem").intact
"""


def until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return found


class Service(AbstractContextManager):
    def __init__(self, rig, *options, verify=True, address=None, prepare=None):
        self._prepare = prepare
        self.rig, self.options, self.address = rig, options, address or free_addresses(1)[0]
        self.url, self._verify = f"http{'' if verify is True else 's'}://{self.address}", verify
        self.stranger = self.client()
        self.start()
        own = rig.folder / "_service"
        files = (own / "token", own / "read-token")  # A service that has a provider makes neither.
        self.token, self.read_token = (file.read_text().strip() if file.exists() else None for file in files)
        self.officer, self.auditor = self.client(self.token), self.client(self.read_token)

    def client(self, token=None):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return httpx.Client(
            base_url=self.url, headers=headers, timeout=120, trust_env=False, verify=self._verify
        )

    def _is_up(self):
        assert self.program.process.is_alive(), self.program.errors
        with suppress(httpx.TransportError):
            return self.stranger.get("/healthz").is_success

    def start(self):
        self.program = self.rig.launch(
            "coordinator", "--listen", self.address, *self.options, prepare=self._prepare
        )
        until(self._is_up)

    def kill(self):
        self.program.kill()
        assert "Traceback" not in self.program.errors, self.program.errors

    def __exit__(self, *_):
        print(self.program.errors)
        self.kill()

    def get(self, path):
        return self.auditor.get(path).raise_for_status().json()

    def open(self, name, *records, **more):
        return self.officer.post("/v1/erasures", json={"name": name, "records": records, **more})

    def run(self):
        assert self.officer.post("/v1/erasures/run").status_code == 202

    def receipt(self, name):
        """Waits for it, and returns its file."""
        until(lambda: self.get(f"/v1/erasures/{name}")["state"] == "closed")
        (folder := self.rig.folder.parent / "downloads" / name).mkdir(parents=True, exist_ok=True)
        content = self.auditor.get(f"/v1/erasures/{name}/receipt").raise_for_status().content
        (folder / "receipt.json").write_bytes(content)
        return folder / "receipt.json"


class Inbox(HTTPServer):
    """Takes a webhook only at the second try."""

    def __init__(self):
        self.tries, self.taken, inbox = [], [], self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                if again := body in inbox.tries:
                    inbox.taken.append((self.headers, body))
                inbox.tries.append(body)
                self.send_response(204 if again else 500)
                self.end_headers()

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/hook"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def events(self, **having):
        return [each for _, body in self.taken if having.items() <= (each := json.loads(body)).items()]

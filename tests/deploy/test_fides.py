"""The connector in deploy/fides, between a real Fides and a real service.

docs/fides.md says how to start that Fides. The tests add a connection to it and send it erasure requests, so
it must be one that is used for nothing else.
"""

import io
import os
import time
import zipfile
from contextlib import contextmanager

import httpx
import pytest

from attended import Service, until
from photos import FAST, Cameras, put, scene
from support import ROOT

URL = os.environ.get("SPLITAUDIT_FIDES")
pytestmark = pytest.mark.skipif(
    not URL, reason="start a Fides as docs/fides.md says, and set SPLITAUDIT_FIDES"
)
KEY, CUSTOMERS = "splitaudit_trial", range(1, 7)
SEVERAL_POLLS_SECONDS = 6


def template():
    """Returns the connector as a zip file. It speaks plain HTTP, since Fides trusts only public CAs."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for file in (ROOT / "deploy" / "fides").glob("*.yml"):
            archive.writestr(file.name, file.read_text().replace("protocol: https", "protocol: http"))
    return content.getvalue()


def name_of(request_id):
    return f"fides-{request_id}"


class Fides:
    def __init__(self, client, secrets):
        self.client, self.secrets = client, secrets

    def call(self, method, path, **options):
        answer = self.client.request(method, path, **options)
        assert answer.is_success, answer.text
        return answer.json()

    def set_secrets(self, **changed):
        """Returns whether Fides could reach the service with them."""
        return self.call("PUT", f"/connection/{KEY}/secret", json=self.secrets | changed)["test_status"]

    @contextmanager
    def with_secrets(self, **changed):
        try:
            yield self.set_secrets(**changed)
        finally:
            self.set_secrets()

    def ask(self, identity, policy="default_erasure_policy", **more):
        """Makes a privacy request, and returns its id."""
        body = [{"policy_key": policy, "identity": identity, **more}]
        return self.call("POST", "/privacy-request/authenticated", json=body)["succeeded"][0]["id"]

    def status(self, request_id):
        [request] = self.call("GET", "/privacy-request", params={"request_id": request_id})["items"]
        return request["status"]

    def outcome(self, request_id):
        until(lambda: self.status(request_id) in ("complete", "error"), seconds=60)
        return self.status(request_id)

    def errors(self, request_id):
        """Returns the last error of each step that has had one."""
        entries = self.call("GET", f"/privacy-request/{request_id}/log", params={"size": 100})["items"]
        return {entry["collection_name"]: entry["message"] for entry in entries if entry["status"] == "error"}

    def steps(self, request_id):
        tasks = self.call("GET", f"/privacy-request/{request_id}/tasks")
        erasing = (task for task in tasks if task["action_type"] == "erasure")
        return {task["collection_address"].partition(":")[2]: task["status"] for task in erasing}

    def keeps_waiting(self, request_id):
        until(lambda: self.steps(request_id).get("waiting") == "polling", seconds=60)
        time.sleep(SEVERAL_POLLS_SECONDS)
        return self.status(request_id) == "in_processing"

    def retry(self, request_id):
        self.call("POST", f"/privacy-request/{request_id}/retry")
        # Fides's sweep for failed steps can see the old error before the retry has cleared it.
        if self.status(request_id) == "error" and "error" not in self.steps(request_id).values():
            self.call("POST", f"/privacy-request/{request_id}/retry")


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    root = tmp_path_factory.mktemp("fides")
    cameras = Cameras(root, {"gate": range(15), "yard": range(100, 115)}, subject_pattern=r"cust(\d+)_")
    for customer in CUSTOMERS:
        put(scene(customer), root / f"gate/train/c0/cust{customer}_a.png")
    with cameras:
        cameras.site.train(activate=True, **FAST)
        with Service(cameras, "--erase-every", "0", "--max-accuracy-drop", "1") as started:
            yield started


@pytest.fixture(scope="module")
def fides(service):
    token = service.rig.run("token", "add", "fides", "--role", "officer").output.strip()
    with httpx.Client(base_url=f"{URL}/api/v1", timeout=120, trust_env=False) as client:
        fides = Fides(client, {"domain": service.address, "token": token, "delete_originals": "true"})
        root_client = {
            "grant_type": "client_credentials",
            "client_id": os.environ["FIDES__SECURITY__OAUTH_ROOT_CLIENT_ID"],
            "client_secret": os.environ["FIDES__SECURITY__OAUTH_ROOT_CLIENT_SECRET"],
        }
        access_token = fides.call("POST", "/oauth/token", data=root_client)["access_token"]
        client.headers["Authorization"] = f"Bearer {access_token}"
        as_zip = {"Content-Type": "application/zip"}
        fides.call("POST", "/connector-templates/register", content=template(), headers=as_zip)
        connection = {"key": KEY, "instance_key": KEY, "secrets": fides.secrets}
        fides.call("POST", "/connection/instantiate/splitaudit", json=connection)
        try:
            assert fides.set_secrets() == "succeeded"
            yield fides
        finally:
            client.delete(f"/connection/{KEY}")
            client.delete(f"/dataset/{KEY}")


def run_until_closed(service, name):
    """Returns what the request's receipt says, once the service is idle again."""
    service.run()
    receipt = service.receipt(name)
    until(lambda: not service.get("/v1/status")["erasing"]["running"])
    return service.rig.checked(receipt).erasure


def names(service):
    return {request["name"] for request in service.get("/v1/erasures")["requests"]}


def has_photo(service, customer):
    return (service.rig.root / f"gate/train/c0/cust{customer}_a.png").exists()


def test_fides_waits_for_an_erasure_and_then_completes(fides, service):
    request_id = fides.ask({"external_id": "0001"}, requested_at="2025-11-23T10:00:00.000Z")
    assert fides.keeps_waiting(request_id)
    casework = service.get(f"/v1/erasures/{name_of(request_id)}")["casework"]
    assert (casework["reference"], casework["received"]) == (request_id, "2025-11-23")

    fides.call("POST", f"/privacy-request/{request_id}/resubmit")
    assert fides.keeps_waiting(request_id) and names(service) == {name_of(request_id)}

    assert run_until_closed(service, name_of(request_id)).complete
    assert fides.outcome(request_id) == "complete"
    assert not has_photo(service, 1) and has_photo(service, 2)
    assert "the token fides" in {entry["actor"] for entry in service.get("/v1/actions")["entries"]}


def test_fides_waits_while_a_closed_request_is_not_complete(fides, service):
    with fides.with_secrets(delete_originals="false"):
        name = name_of(request_id := fides.ask({"external_id": "2", "email": "two@example.org"}))
        assert fides.keeps_waiting(request_id)
    assert not run_until_closed(service, name).complete
    assert fides.keeps_waiting(request_id) and has_photo(service, 2)

    service.officer.post(f"/v1/erasures/{name}/finish?delete_originals=true").raise_for_status()
    assert fides.outcome(request_id) == "complete"


def test_a_cancelled_request_is_never_complete(fides, service):
    request_id = fides.ask({"external_id": "3"})
    assert fides.keeps_waiting(request_id)
    service.officer.post(f"/v1/erasures/{name_of(request_id)}/cancel").raise_for_status()
    assert fides.keeps_waiting(request_id)

    fides.call("POST", f"/privacy-request/{request_id}/resubmit")
    assert fides.outcome(request_id) == "error"
    assert "409" in fides.errors(request_id)["opening"]


def test_a_poll_that_fails_is_not_taken_for_the_end(fides, service):
    request_id = fides.ask({"external_id": "4"})
    assert fides.keeps_waiting(request_id)
    service.kill()
    try:
        assert fides.outcome(request_id) == "error"
    finally:
        service.start()
    # Fides has called the wait complete, so only the last step stands between it and a false report.
    assert fides.steps(request_id)["waiting"] == "complete"

    fides.retry(request_id)
    assert fides.outcome(request_id) == "error"
    assert "correlation ID" in fides.errors(request_id)["confirming"]

    assert run_until_closed(service, name_of(request_id)).complete
    fides.retry(request_id)
    assert fides.outcome(request_id) == "complete"


def test_a_request_that_was_not_delivered_is_sent_on_a_retry(fides, service):
    service.kill()
    try:
        request_id = fides.ask({"external_id": "5"})
        assert fides.outcome(request_id) == "error"
    finally:
        service.start()
    fides.retry(request_id)
    assert fides.keeps_waiting(request_id)
    assert run_until_closed(service, name_of(request_id)).complete
    assert fides.outcome(request_id) == "complete"


def test_a_wrong_token_fails(fides):
    with fides.with_secrets(token="wrong") as reached:
        request_id = fides.ask({"external_id": "6"})
        assert (reached, fides.outcome(request_id)) == ("failed", "error")
    assert "401" in fides.errors(request_id)["opening"]


def test_a_refusal_fails(fides):
    request_id = fides.ask({"external_id": "6" * 2000})
    assert fides.outcome(request_id) == "error"
    assert "422" in fides.errors(request_id)["opening"]


@pytest.mark.parametrize("subject", ['O"Neil', '7", "subject": "6', r"CORP\tom", r"\u0036", ""])
def test_an_id_that_fides_would_garble_fails_and_opens_nothing(fides, service, subject):
    before = names(service)
    assert fides.outcome(fides.ask({"external_id": subject, "email": "six@example.org"})) == "error"
    assert names(service) == before


def test_a_request_without_an_id_fails_until_an_officer_opens_it(fides, service):
    name = name_of(request_id := fides.ask({"email": "six@example.org"}))
    assert fides.outcome(request_id) == "error" and name not in names(service)

    body = {"name": name, "subject": "6", "delete_originals": True}
    service.officer.post("/v1/erasures", json=body).raise_for_status()
    fides.retry(request_id)
    assert fides.keeps_waiting(request_id)
    assert run_until_closed(service, name).complete
    assert fides.outcome(request_id) == "complete"


def test_an_access_request_erases_nothing(fides, service):
    before = names(service)
    assert fides.outcome(fides.ask({"external_id": "7"}, policy="default_access_policy")) == "complete"
    assert names(service) == before


def test_a_request_with_only_a_custom_identity_fails(fides, service):
    request_id = fides.ask({"customer": {"label": "Customer", "value": "7"}})
    assert fides.outcome(request_id) == "error" and name_of(request_id) not in names(service)


def test_an_id_that_matches_nothing_completes(fides, service):
    request_id = fides.ask({"external_id": "Zoë O'Neil <7>"})
    assert fides.keeps_waiting(request_id)
    assert run_until_closed(service, name_of(request_id)).complete
    assert fides.outcome(request_id) == "complete"


def test_fides_stops_waiting_once_the_connection_is_disabled(fides, service):
    """No connector can prevent this, so docs/fides.md warns of it."""
    request_id = fides.ask({"external_id": "8"})
    assert fides.keeps_waiting(request_id)
    connection = {"key": KEY, "connection_type": "saas", "access": "write"}
    fides.call("PATCH", "/connection", json=[connection | {"disabled": True}])
    try:
        assert fides.outcome(request_id) == "complete"
    finally:
        fides.call("PATCH", "/connection", json=[connection | {"disabled": False}])
    assert service.get(f"/v1/erasures/{name_of(request_id)}")["state"] == "open"

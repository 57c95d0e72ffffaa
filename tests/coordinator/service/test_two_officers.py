"""Two officers on a service in this process, whose worker takes a turn only when a test says so."""

from datetime import datetime, timedelta, timezone

import numpy as np
import pytest
from starlette.testclient import TestClient

import splitaudit
from alterations import burst
from attended import until
from in_process import ANY_FALL, TRAINING
from photos import Cameras, path_of, put, scene
from splitaudit import NodeError
from splitaudit.erasure import filing
from splitaudit.requests.closing import stored_receipt
from splitaudit.service import request_api, request_opener
from splitaudit.service.access import Access, Caller
from splitaudit.service.service import Service
from splitaudit.service.tokens import NamedTokens
from splitaudit.service.web_server import application


class Office:
    def __init__(self, cameras):
        self.cameras, tokens = cameras, NamedTokens(cameras.folder)
        self.service = Service(cameras.folder, 60, 0, ANY_FALL)
        app = application(self.service, Access({}, tokens, "cookie", "key"), None, 1000)
        self.first, self.second = (
            TestClient(app, headers={"Authorization": f"Bearer {tokens.add(name, ['officer']).token}"})
            for name in ("first", "second")
        )

    def open(self, name, *numbers, **more):
        records = {"records": [*map(path_of, numbers)]} if numbers else {}
        reply = self.first.post("/v1/erasures", json={"name": name, **records, **more})
        self.service.worker._file_all()
        return reply

    def approve_and_run(self, name, **query):
        self.second.post(f"/v1/erasures/{name}/approve", params=query).raise_for_status()
        self.run()

    def run(self):
        self.first.post("/v1/erasures/run")
        self.service.worker._work()

    def get(self, name):
        return self.first.get(f"/v1/erasures/{name}").raise_for_status().json()

    def has_file(self, number):
        return (self.cameras.root / "gate" / path_of(number)).exists()


@pytest.fixture
def office(tmp_path, in_process, monkeypatch):
    monkeypatch.setattr(request_opener, "FILING_WAIT_SECONDS", 0)
    cameras = Cameras(tmp_path, {"gate": range(24)}, range(900, 906), subject_pattern=r"customer(\d+)_")
    put(scene(1), tmp_path / "gate" / path_of(0, "customer1_a"))
    in_process(cameras.folder).site.train(**TRAINING)
    settings = cameras.folder / "site.toml"
    settings.write_text(f"require_approval = true\n{settings.read_text()}")
    return Office(cameras)


def failing(error):
    def fail(*_):
        raise error

    return fail


def test_the_opener_cannot_approve_by_way_of_somebody_elses_deletion(office):
    office.open("T-1", 3)
    with splitaudit.Site(office.cameras.folder) as site:
        site.erasure.run(delete_originals=True)
    office.first.post("/v1/erasures/T-1/approve?delete_originals=true").raise_for_status()
    office.run()
    assert office.has_file(3) and "other than the token first" in office.get("T-1")["waiting_for"]
    office.approve_and_run("T-1", delete_originals=True)
    assert office.get("T-1")["complete"]


def test_a_new_name_makes_no_second_person():
    old, new = (Caller(f"{name} (7)", frozenset({"officer"}), "7") for name in ("old", "new"))
    assert old.person.id == new.person.id


def test_a_later_deletion_and_a_later_look_alike_each_take_two_people(office):
    office.open("T-1", subject="1")
    office.approve_and_run("T-1")
    office.first.post("/v1/erasures/T-1/finish?delete_originals=true").raise_for_status()
    assert not office.get("T-1")["complete"]
    assert office.second.post("/v1/erasures/T-1/approve?delete_originals=true").json()["complete"]

    file = office.cameras.root / "gate" / path_of(0, "customer2_a")
    put(burst(scene(1), np.random.RandomState(0)), file)
    until(lambda: office.first.post("/v1/erasures/T-1/finish").json()["remains"])
    office.first.post("/v1/erasures/T-1/look-alikes", json={"decision": "erase"}).raise_for_status()
    assert file.exists()
    office.second.post("/v1/erasures/T-1/approve?delete_originals=true").raise_for_status()
    assert not file.exists()


def test_the_second_officer_may_keep_a_look_alike_that_the_first_would_erase(office):
    file = put(
        burst(scene(1), np.random.RandomState(0)), office.cameras.root / "gate" / path_of(0, "customer2_a")
    )
    office.open("T-1", subject="1", delete_originals=True)
    office.first.post("/v1/erasures/T-1/look-alikes", json={"decision": "erase"}).raise_for_status()
    assert "once approved" in office.second.get("/requests/T-1/look-alikes").text
    office.second.post("/v1/erasures/T-1/look-alikes", json={"decision": "keep"}).raise_for_status()
    office.approve_and_run("T-1", delete_originals=True)
    assert office.get("T-1")["complete"] and file.exists()


def test_relocating_takes_two_people_and_cannot_end_a_hold(office):
    office.open("T-1", 3, delete_originals=True)
    office.second.post("/v1/erasures/T-1/approve?delete_originals=true").raise_for_status()
    with splitaudit.Site(office.cameras.folder) as site:
        site.erasure.hold("T-1", "a court case")
        with pytest.raises(splitaudit.InputError, match="legal hold"):
            site.erasure.relocate("T-1")
        site.erasure.release("T-1")
        site.erasure.relocate("T-1", splitaudit.Records([path_of(4)]))
    office.run()
    assert office.has_file(4) and "to approve" in office.get("T-1")["waiting_for"]


def test_a_correction_withdraws_a_mistake_that_was_never_filed(office, monkeypatch):
    with monkeypatch.context() as outage:
        outage.setattr(request_opener, "check_against_the_edges", failing(NodeError("the server is away")))
        outage.setattr(request_api.RequestApi, "cancel", failing(NodeError("the server is away")))
        office.open("mistake", 99)
        office.open("correction", 4, corrects="mistake")
    assert [office.get(name)["stage"] for name in ("mistake", "correction")] == ["cancelled", "filed"]


def test_a_correction_keeps_the_terms_and_outlasts_an_outage(office, monkeypatch):
    office.open("mistake", 3, due_days=7, delete_originals=True)
    office.second.post("/v1/erasures/mistake/approve?delete_originals=true").raise_for_status()
    due = office.get("mistake")["due"][:10]
    with monkeypatch.context() as outage:
        outage.setattr(request_api.RequestApi, "cancel", failing(NodeError("the server is away")))
        outage.setattr(filing, "drafted", failing(splitaudit.InputError("its record has gone")))
        assert office.open("correction", 4, corrects="mistake").status_code == 202
        office.run()
        assert office.get("mistake")["state"] == "open" and office.has_file(3)
    office.approve_and_run("correction", delete_originals=True)
    assert (office.get("mistake")["state"], office.get("correction")["due"][:10]) == ("cancelled", due)
    assert office.has_file(3) and not office.has_file(4)
    office.open("other", 5)
    assert (
        office.open("correction", 4, corrects="other", due_days=7, delete_originals=True).status_code == 409
    )


def test_a_hold_that_comes_as_the_request_is_filed_is_kept(office, monkeypatch):
    drafted = filing.drafted

    def holding_first(*arguments):
        with splitaudit.Site(office.cameras.folder) as other:
            other.erasure.hold("T-1", "a court case")
        return drafted(*arguments)

    with monkeypatch.context() as outage:
        outage.setattr(filing, "drafted", holding_first)
        outage.setattr(filing, "spread_exclusions", failing(NodeError("gate went away")))
        office.open("T-1", 3, delete_originals=True)
    office.approve_and_run("T-1", delete_originals=True)
    assert office.has_file(3) and office.get("T-1")["waiting_for"] == "An officer to release the legal hold."


def test_pages_keep_what_was_typed_and_the_log_keeps_none_of_it(office, monkeypatch):
    browser, reference = office.first, "می\u200cشود"
    assert browser.post("/v1/erasures/Somebody Private/cancel").status_code == 404
    preview = browser.post("/new", data={"name": "Private", "subject": "1", "reference": reference}).text
    sealed = preview.partition('name="request" value="')[2].partition('"')[0]
    again = browser.post("/new", data={"request": sealed, "again": ""}).text
    assert 'value="Private"' in again and f'value="{reference}"' in again

    long_ago = datetime.now(timezone.utc) - timedelta(days=45)
    monkeypatch.setattr(request_opener, "now", long_ago.isoformat)
    assert [office.open("T-1", 3, received="2025-01-05").status_code for _ in range(2)] == [202, 200]
    refused = browser.post(
        "/requests/T-1/amend", data={"received": str(datetime.now().date()), "reference": "typed"}
    )
    assert (
        refused.status_code == 409 and 'value="typed"' in refused.text and "cannot have been" in refused.text
    )
    browser.post("/requests/T-1/amend", data={"received": "", "reference": ""}).raise_for_status()
    assert "received" not in office.get("T-1")["casework"]
    log = browser.get("/v1/actions").json()["entries"]
    assert "Private" not in str(log) and [entry["action"] for entry in log].count("open") == 1

    office.approve_and_run("T-1")
    assert office.get("T-1")["late"]
    stored_receipt(office.service.fleet, "T-1").write_text("{")
    page = browser.get("/requests/T-1").raise_for_status().text
    assert "missing or damaged" in page and "Put it on legal hold" in page

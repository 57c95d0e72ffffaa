"""The HTTP API, on real sites."""

import base64
import json
import re
import shutil
import ssl
from pathlib import Path

import pytest
from standardwebhooks import Webhook

from attended import Inbox, Service, until
from photos import FAST, Cameras, path_of
from rig import Rig
from splitaudit.provision.inventory import free_addresses
from splitaudit.service import routes, web_server
from support import cli, long, slow

HELD = {"gate": range(30), "yard": range(100, 130)}
ON_DEMAND = ("--erase-every", "0", "--attest-every", "2")


@pytest.fixture(scope="module")
def inbox():
    with Inbox() as server:
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def service(tmp_path_factory, inbox):
    with Cameras(tmp_path_factory.mktemp("service"), HELD, dialling=["yard"]) as rig:
        rig.site.train(activate=True, **FAST)
        with Service(rig, *ON_DEMAND, "--webhook", inbox.url) as started:
            yield started


def test_a_request_goes_from_a_post_to_a_receipt_that_checks(service, inbox, tmp_path):
    rig, ids = service.rig, [f"gate:{path_of(3)}", path_of(104)]
    before, body = service.get("/v1/status"), {"name": "T-1", "records": ids, "delete_originals": True}
    assert before["coherent"] and [node["name"] for node in before["nodes"]] == ["server", "gate", "yard"]
    matched = service.officer.post("/v1/erasures/preview", json=body).json()["matched"]
    assert {edge: each["examples"] for edge, each in matched.items()} == {
        "gate": [path_of(3)],
        "yard": [path_of(104)],
    }
    assert service.auditor.get("/v1/erasures/T-1").status_code == 404

    assert service.open("T-1", *ids, delete_originals=True).status_code == 202
    assert service.open("T-1", *reversed(ids), delete_originals=True).status_code == 200
    assert [service.open(name, ids[0]).status_code for name in ("T-1", "t-1")] == [409, 409]
    for terms in ({"delete_originals": False}, {"delete_originals": True, "due_days": 3}):
        assert service.open("T-1", *ids, **terms).status_code == 409
    until(lambda: service.get("/v1/erasures/T-1")["excluded"])
    assert service.get("/v1/erasures/T-1")["waiting_for"] == "Somebody to start a run."
    assert service.auditor.get("/v1/erasures/T-1/receipt").status_code == 409
    assert "T-1" in rig.run("erasure", "list").output

    service.run()
    receipt = service.receipt("T-1")
    (tmp_path / "ca.pem").write_bytes(service.auditor.get("/v1/ca.pem").content)
    (tmp_path / "key").write_bytes(service.officer.get("/v1/erasures/T-1/receipt.key").content)
    (tmp_path / "ids").write_text("\n".join(ids))
    more = ("--records", tmp_path / "ids", "--key", tmp_path / "key")
    assert "covers every id" in cli("check", receipt, "--trust", tmp_path / "ca.pem", *more).stdout
    assert service.auditor.get("/v1/erasures/T-1/receipt.key").status_code == 403
    assert rig.holding(3) == set() and not (rig.root / "gate" / path_of(3)).exists()
    assert service.open("T-1", *ids, delete_originals=True).json()["state"] == "closed"
    assert service.officer.post("/v1/erasures/T-1/cancel").status_code == 409
    live = until(lambda: (found := service.get("/v1/versions"))["live"] != before["version"] and found)[
        "live"
    ]

    [event] = until(lambda: inbox.events(type="erasure.closed", name="T-1"))
    headers, body = next(each for each in inbox.taken if event["id"].encode() in each[1])
    secret = (rig.folder / "_service" / "webhook-secret").read_text().strip()
    assert Webhook(secret).verify(body, dict(headers)) == event and event["version"] == live
    assert (
        "T-1-receipt.json" in service.auditor.get("/v1/erasures/T-1/receipt").headers["content-disposition"]
    )
    assert (closed := service.get("/v1/erasures/T-1"))["closed"] >= closed["opened"] and not closed["late"]

    own = rig.folder / "erasures" / "T-1" / "receipt.json"
    own.write_text(receipt.read_text().replace('"payload":"e', '"payload":"f'))
    assert "fails its check" in service.auditor.get("/v1/erasures/T-1/receipt").json()["error"]
    own.write_bytes(receipt.read_bytes())


def test_every_route_needs_a_token_and_every_change_the_full_one(service):
    every = [
        (each, re.sub("{.*?}", "x", r.path))
        for router in web_server.ROUTERS[1:]
        for r in router.routes
        for each in r.methods
    ]
    document = service.get("/openapi.json")
    assert {*document["paths"]} == {"/healthz", *(route.path for route in routes.router.routes)}
    assert len(every) > 25 and document["components"]["securitySchemes"]
    for method, path in (*every, ("GET", "/openapi.json"), ("GET", "/docs"), ("DELETE", "/v1/erasures")):
        if not path.startswith("/sign-in"):
            for caller in (service.stranger, service.client("wrong"), service.client(service.token[:-1])):
                assert caller.request(method, path).status_code == 401, path
        if method != "GET" and path not in ("/sign-in", "/sign-out"):
            assert service.auditor.request(method, path).status_code == 403, path
    browser = service.client()
    assert browser.post("/sign-in", data={"token": "wrong"}).status_code == 401
    assert (
        browser.post("/sign-in", data={"token": service.token, "then": "//example.org"}).headers["location"]
        == "/"
    )
    assert browser.get("/").status_code == 200 and browser.get("/v1/status").status_code == 401
    csrf = re.search(r'name="csrf" value="(.*?)"', browser.get("/").text)[1]
    assert browser.post("/run", data={"csrf": "wrong"}).status_code == browser.post("/run").status_code == 403
    assert (
        browser.post("/run", data={"csrf": csrf}, headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
    )
    first = dict(browser.cookies)
    browser.post("/sign-in", data={"token": service.token})
    second = dict(browser.cookies)
    assert browser.post("/sign-out", data={"csrf": csrf}).status_code == 303  # The form is from the first.
    for cookies in (first, second):
        (returning := service.client()).cookies.update(cookies)
        assert returning.get("/").status_code == 401


def test_every_change_is_logged_with_its_actor_and_an_edited_log_fails(service):
    rig, body = service.rig, {"name": "walk", "records": ["secret-id.png"]}
    token = rig.run("token", "add", "walker", "--role", "officer").output.strip()
    program, browser = service.client(token), service.client()
    browser.post("/sign-in", data={"token": token})
    form = {
        "csrf": re.search(r'name="csrf" value="(.*?)"', browser.get("/new").text)[1],
        "name": "walk",
        "ids": "secret-id.png",
        "request": base64.b64encode(json.dumps(body).encode()).decode(),
        "0" * 32: "keep",
        "days": "1",
        "reason": "secret-id",
    }
    bodies = {"look-alikes": {"decision": "keep"}, "hold": {"reason": "secret-id"}, "amend": {}}
    bodies["extend"] = bodies["hold"] | {"days": 1}
    posted = [r.path for router in web_server.ROUTERS for r in router.routes if "POST" in r.methods]
    for path in sorted(posted, key=lambda path: path == "/sign-out"):
        known, path = len(service.get("/v1/actions")["entries"]), path.format(name="walk")
        if path.startswith("/v1"):
            program.post(path, json=bodies.get(path.rpartition("/")[2], body))
        else:
            browser.post(path, data={"token": token} if path == "/sign-in" else form)
        added = {(each["actor"], each["through"]) for each in service.get("/v1/actions")["entries"][known:]}
        assert added == {("the token walker", "API" if path.startswith("/v1") else "pages")}, path

    browser.post("/sign-in", data={"token": token})
    rig.run("token", "revoke", "walker")
    assert browser.get("/new").status_code == program.get("/v1/erasures").status_code == 401
    log, table = service.get("/v1/actions"), service.auditor.get("/v1/actions.csv").text
    assert [log["entries"][-1][key] for key in ("through", "action", "about")] == [
        "command",
        "token revoke",
        "walker",
    ]
    assert log["head"] in table and "secret-id" not in table and token not in table

    database = rig.site.fleet.database
    [last] = database.run("DELETE FROM actions WHERE hash = ? RETURNING *", log["head"])
    assert "cut short" in rig.run("actions", "--head", log["head"], code=4).output
    database.run("INSERT INTO actions VALUES (?, ?, ?)", *last)
    database.run("UPDATE actions SET body = replace(body, 'walker', 'stroller')")
    assert "fails its check" in service.auditor.get("/actions").text
    assert service.auditor.get("/v1/actions.csv").status_code == 409
    database.run("UPDATE actions SET body = replace(body, 'stroller', 'walker')")
    assert rig.run("actions", "--head", log["head"])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"name": "../up", "records": ["a.png"]}, "must be at most 64 letters"),
        ({"name": "x"}, "exactly one of"),
        ({"name": "x", "records": [1], "classes": [1]}, "exactly one of"),
        ({"name": "x", "records": []}, "holds no record"),
        ({"name": "x", "records": [" "]}, "is empty"),
        ({"name": "x", "records": "a.png"}, "records"),
        ({"name": "x", "records": [True]}, "records"),
        ({"name": "x", "records": ["\ud800"]}, "Unicode"),
        ({"name": "x", "records": ["nobody.png"]}, "nobody.png"),
        ({"name": "x", "records": [path_of(5)], "due_days": -1}, "due_days"),
        ({"name": "x", "records": [path_of(5)], "delete_orignals": True}, "delete_orignals"),
        ({"name": "x", "records": [f"{n:0100}.png" for n in range(32_000)]}, "3 MiB"),
        ({"name": "x", "classes": ["zebra"]}, "unknown class"),
        ({"name": "x", "edge": "shed"}, "no edge 'shed'"),
        ("{", "JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_its_cause(service, body, cause):
    reply = service.officer.post("/v1/erasures", content=body if isinstance(body, str) else json.dumps(body))
    assert reply.status_code == 422 and cause in reply.json()["error"]
    assert service.auditor.get("/v1/erasures/x").status_code == 404


@pytest.mark.parametrize(("schemes", "secure"), [("https", True), ("HTTPS, http", True), ("http", False)])
def test_the_cookie_is_secure_where_the_browser_reached_a_proxy_by_tls(service, schemes, secure):
    answer = service.client().post(
        "/sign-in", data={"token": service.token}, headers={"X-Forwarded-Proto": schemes}
    )
    assert ("Secure" in answer.headers["set-cookie"]) == secure


def test_bodies_are_limited_whether_or_not_they_say_their_size(service):
    for content in (bytes(16 << 20) + b" ", (bytes(1 << 20) for _ in range(17))):
        assert service.officer.post("/v1/erasures", content=content).status_code == 413
    assert service.stranger.post("/sign-in", data={"token": "x" * 5000}).status_code == 413


@long
def test_commands_and_the_service_share_the_requests_and_the_records(service, inbox, tmp_path):
    rig = service.rig
    assert service.officer.post("/v1/erasures", json={"name": "slip", "classes": ["c1"]}).status_code == 202
    assert service.officer.post("/v1/erasures", json={"name": "slip", "classes": ["c1"]}).status_code == 200
    assert [service.officer.post("/v1/erasures/slip/cancel").json()["state"] for _ in "12"] == [
        "cancelled"
    ] * 2
    assert service.officer.post("/v1/erasures", json={"name": "slip", "classes": ["c1"]}).status_code == 409
    assert service.open("by-http", path_of(8)).status_code == 202
    (tmp_path / "ids").write_text(path_of(9))
    command = rig.launch("erase", "by-hand", "--forget-records", tmp_path / "ids", "--out", tmp_path)
    service.run()
    assert command.wait() == 0, command.errors
    assert service.receipt("by-hand").read_bytes() == (tmp_path / "by-hand" / "receipt.json").read_bytes()
    assert rig.checked(service.receipt("by-http")) and until(lambda: inbox.events(name="by-hand"))

    until(lambda: not service.get("/v1/status")["erasing"]["running"])
    rig.site.audit(forget=["c0"], locations=["joint"], out=tmp_path / "audit")
    [record] = service.get("/v1/records")["records"]
    assert (
        service.auditor.get(f"/v1/records/{record['id']}").content
        == (tmp_path / "audit" / "record.json").read_bytes()
    )
    assert service.auditor.get("/v1/records/..%2Fkey.pem").status_code == 404
    assert "splitaudit_erasures_open" in service.auditor.get("/metrics").text
    assert "already running" in rig.run("coordinator", "--listen", free_addresses(1)[0], code=2).errors


@slow
def test_what_was_acknowledged_outlives_the_server_and_the_service(service):
    rig = service.rig
    rig.kill("server")
    taken = [service.open(name, record) for name, record in (("late", path_of(11)), ("typo", "nobody.png"))]
    assert [(each.status_code, each.json()["excluded"]) for each in taken] == [(202, False)] * 2
    assert not service.get("/v1/status")["coherent"]
    service.run()
    service.kill()
    rig.start("server")
    service.start()
    assert (
        rig.checked(service.receipt("late")).erasure.opened.isoformat()[:19] == taken[0].json()["opened"][:19]
    )
    typo = service.officer.get("/v1/erasures/typo").json()
    assert typo["state"] == "open" and "nobody.png" in typo["cause"]
    paths = ("/v1/erasures", "/v1/erasures/typo", "/", "/requests", "/requests/typo")
    assert not any("nobody.png" in service.auditor.get(path).raise_for_status().text for path in paths)
    assert service.officer.post("/v1/erasures/typo/cancel").json()["state"] == "cancelled"
    assert (
        service.open("typo", "nobody.png").status_code == 409 and "typo" in rig.run("erasure", "list").output
    )


@long
def test_a_run_and_a_rollout_that_an_edge_missed_are_made_good_when_it_is_back(service):
    rig = service.rig
    rig.kill("yard")
    assert service.open("patient", f"gate:{path_of(12)}").status_code == 202
    service.run()
    until(lambda: "needs yard" in (service.officer.get("/v1/erasures/patient").json()["cause"] or ""))
    rig.start("yard")
    assert rig.checked(service.receipt("patient")).erasure.exact
    until(lambda: not service.get("/v1/status")["erasing"]["running"])
    rig.kill("yard")
    version = rig.site.recalibrate(edge="gate", location="server", activate=True).version
    rig.start("yard")
    assert until(lambda: (found := service.get("/v1/status"))["coherent"] and found)["version"] == version


@slow
def test_tls_drift_backups_and_the_rate(opened, inbox, tmp_path):
    folder, rig = opened.folder, Rig(opened.folder)
    assert "would see the token" in rig.run("coordinator", "--listen", "0.0.0.0:1", code=2).errors
    (context := ssl.create_default_context(cafile=folder / "ca.pem")).check_hostname = False
    pair = [shutil.copy(folder / name, tmp_path) for name in ("cert.pem", "key.pem")]
    tls = ("--tls-cert", pair[0], "--tls-key", pair[1])
    tls += ("--backup-folder", tmp_path / "backups", "--backup-key-file", tmp_path / "backup.key")
    with Service(rig, *ON_DEMAND, *tls, "--webhook", inbox.url, "--rate", "1", verify=context) as service:
        assert (
            "Secure" in service.client().post("/sign-in", data={"token": service.token}).headers["set-cookie"]
        )
        until(lambda: service.auditor.get("/metrics").status_code == 429)
        assert service.officer.get("/metrics").status_code == 200
        until(lambda: service.stranger.get("/metrics").status_code == 429)
        assert service.stranger.get("/sign-in").status_code == 200
        [backup] = until(lambda: [*tmp_path.glob("backups/*.backup")])
        assert [listed.file for listed in rig.site.backups().backups] == [backup.name]
        host, port = service.address.split(":")
        renewed = [shutil.copy(folder / "server" / name, tmp_path) for name in ("cert.pem", "key.pem")]
        until(lambda: ssl.get_server_certificate((host, port)).strip() in Path(renewed[0]).read_text(), 20)
        opened.nodes["edge-1"].live.module.train()
        [event] = until(lambda: inbox.events(type="drift.found"))
        assert event["node"] == "edge-1" and "training mode" in event["problems"][0]
        service.program.process.terminate()
        assert service.program.wait() == 0
    rig.site.fleet.close()

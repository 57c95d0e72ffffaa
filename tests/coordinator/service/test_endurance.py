"""The service under load and kills, and with certificates that expire again and again."""

import os
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx

import splitaudit
from attended import Inbox, Service, until
from photos import FAST, Cameras, path_of, pixels
from rig import png
from splitaudit.requests.closing import stored_receipt
from splitaudit_common.identity.keyring import read_certificate
from support import long

pytestmark = long


def test_200_requests_are_each_closed_once_though_the_service_is_killed_three_times(tmp_path):
    names, acknowledged = [f"t{number}" for number in range(200)], []
    with Cameras(tmp_path, {"gate": range(260)}) as rig, Inbox() as inbox:
        rig.site.train(activate=True, **FAST)
        with Service(
            rig, "--erase-every", "20", "--max-accuracy-drop", "100%", "--webhook", inbox.url
        ) as service:

            def insist(number):
                with service.client(service.token) as client, suppress(httpx.TransportError):
                    reply = client.post(
                        "/v1/erasures", json={"name": names[number], "records": [path_of(number)]}
                    )
                    assert reply.status_code in (200, 202), reply.text
                    acknowledged.append(names[number])
                    return True

            def receipts():
                return {path.parent.name: path for path in rig.folder.glob("erasures/*/receipt.json")}

            with ThreadPoolExecutor(20) as pool:
                posting = [pool.submit(until, lambda n=n: insist(n), 900) for n in range(200)]
                signed = {}
                for moment in (lambda: len(acknowledged) > 30, lambda: len(acknowledged) > 120, None):
                    before = len(receipts())
                    until(
                        moment or (lambda before=before: len(receipts()) > before), 900
                    )  # the last, while it signs
                    service.kill()
                    closed = [
                        each.name for each in rig.site.erasure.list().requests if each.state == "closed"
                    ]
                    # A kill may leave a closed request's receipt as a draft, which this publishes.
                    signed = {
                        name: stored_receipt(rig.site.fleet, name).read_bytes() for name in closed
                    } | signed
                    service.start()
                assert all(each.result() for each in posting)
            until(lambda: len({e["name"] for e in inbox.events(type="erasure.closed")}) == 200, 1800)
            listed = service.get("/v1/erasures")["requests"]
            assert sorted((each["name"], each["state"]) for each in listed) == sorted(
                (n, "closed") for n in names
            )
        inbox.shutdown()
        assert len({each["id"] for each in inbox.events()}) == 200
        assert all(receipts()[name].read_bytes() == content for name, content in signed.items())
        excluded = Counter(e.note for e in rig.site.log().logs["gate"] if e.event == "exclude")
        assert excluded == dict.fromkeys(names, 1) and sorted(acknowledged) == sorted(names)
        for number, name in enumerate(names):
            assert not rig.checked(receipts()[name], records=[path_of(number)]).records.missing


def test_a_site_outlives_its_certificates_and_its_ca(tmp_path):
    """With SPLITAUDIT_TEN_MINUTES=1 they last two minutes, and it runs for ten."""
    lifetime, seconds = (120, 600) if os.environ.get("SPLITAUDIT_TEN_MINUTES") else (40, 90)
    held, answers, stop = {"gate": range(60), "yard": range(100, 130)}, Counter(), threading.Event()

    def classify(edge, fresh):
        """On one stream throughout, or on a new connection each time."""
        with splitaudit.Classifier(rig.folder / edge / "node.toml") as standing:
            while not stop.wait(0.1):
                try:
                    rig.classify(edge) if fresh else standing([("photo", png(pixels(1)))])
                    answers["answered"] += 1
                except splitaudit.SplitAuditError as error:
                    answers[str(error)] += 1

    with Cameras(tmp_path, held, dialling=["yard"], replicas=2) as rig, ThreadPoolExecutor(4) as pool:
        rig.site.train(activate=True, **FAST)
        rig.classify("gate")
        site_file, first_ca = rig.folder / "site.toml", read_certificate(rig.folder / "ca.pem")
        site_file.write_text(f"certificate_seconds = {lifetime}\n{site_file.read_text()}")
        receipts, serials, changed = [], set(), None
        with Service(rig, "--erase-every", "5") as service:
            loops, began = (
                [pool.submit(classify, e, fresh) for e in held for fresh in (True, False)],
                time.monotonic(),
            )
            try:
                while (elapsed := time.monotonic() - began) < seconds or not changed:
                    if elapsed > seconds / 2 and not changed:
                        changed = rig.launch("identity", "replace", "ca", "server", "coordinator")
                    name = f"t{len(receipts)}"
                    assert service.open(name, path_of(len(receipts))).status_code == 202
                    receipts.append(service.receipt(name))
                    serials.add(read_certificate(rig.folder / "yard" / "cert.pem").serial_number)
                    time.sleep(lifetime / 12)
            finally:
                stop.set()
            assert changed.wait() == 0 and [each.result() for each in loops] == [None] * 4
            until(lambda: service.get("/v1/status")["coherent"])
        print(answers, len(receipts), "receipts", len(serials), "certificates")
        assert list(answers) == ["answered"] and len(serials) > 2 and all(map(rig.checked, receipts))
        assert all(read_certificate(path).issuer != first_ca.subject for path in rig.folder.rglob("cert.pem"))

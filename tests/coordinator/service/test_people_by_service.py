"""Requests for a person or a photo, over HTTP and on the pages of a real service."""

import base64
import io
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect

from alterations import burst, mirrored
from attended import Service, until
from browsing import look, press, signed_in
from photos import FAST, Cameras, put, scene
from support import long, slow

RANDOM = np.random.RandomState(0)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """Only the edge `yard` allows previews. Customers 1 and 2 each have a photo and a frame of its burst."""
    root = tmp_path_factory.mktemp("people")
    cameras = Cameras(root, {"gate": range(15), "yard": range(100, 115)}, subject_pattern=r"cust(\d+)_")
    settings = cameras.folder / "yard" / "node.toml"
    settings.write_text(f"previews = true\n{settings.read_text()}")
    for customer in (1, 2):
        put(scene(customer), root / f"gate/train/c0/cust{customer}_a.png")
        put(mirrored(scene(customer), RANDOM), root / f"yard/train/c0/mirrored{customer}.jpg")
        put(burst(scene(customer), RANDOM), root / f"yard/train/c0/frame{customer}.png")
    with cameras:
        cameras.site.train(activate=True, **FAST)
        with Service(cameras, "--erase-every", "0", "--max-accuracy-drop", "1") as started:
            yield started


def as_sent(number):
    scene(number).resize((48, 48)).save(file := io.BytesIO(), "jpeg")
    return file.getvalue()


@slow
def test_a_subject_is_erased_over_http_and_an_officer_decides_on_the_look_alike(service):
    body = {"name": "T-1", "subject": "0001", "delete_originals": True}
    assert service.officer.post("/v1/erasures", json=body).status_code == 202
    assert service.officer.post("/v1/erasures", json=body | {"subject": 1}).status_code == 200
    assert service.officer.post("/v1/erasures", json=body | {"subject": 2}).status_code == 409
    until(lambda: service.get("/v1/erasures/T-1")["excluded"])

    assert service.auditor.get("/v1/erasures/T-1/records").status_code == 403
    records = service.officer.get("/v1/erasures/T-1/records").json()["records"]
    assert {each["id"]: (each["edge"], each["how"], bool(each.get("preview"))) for each in records} == {
        "train/c0/cust1_a.png": ("gate", "named", False),
        "train/c0/mirrored1.jpg": ("yard", "copy", True),
        "train/c0/frame1.png": ("yard", "look-alike", True),
    }

    service.run()
    assert not service.rig.checked(service.receipt("T-1")).erasure.complete
    until(lambda: not service.get("/v1/status")["erasing"]["running"])
    decision = {"decision": "erase"}
    assert service.auditor.post("/v1/erasures/T-1/look-alikes", json=decision).status_code == 403
    assert service.officer.post("/v1/erasures/T-1/look-alikes", json=decision).json()["complete"]
    assert service.rig.checked(service.receipt("T-1")).erasure.complete
    assert not [*service.rig.root.glob("*/train/c0/cust1_*"), *service.rig.root.glob("*/train/c0/[fm]*1.*")]

    previews = [base64.b64decode(each["preview"]) for each in records if each.get("preview")]
    traces = [b"cust1_", b"frame1", *previews, *map(base64.b64encode, previews)]
    for file in filter(lambda path: path.is_file(), service.rig.folder.rglob("*")):
        assert not [trace for trace in traces if trace in file.read_bytes()], file


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"photo": base64.b64encode(b"a letter").decode()}, "image"),
        ({"photo": "abcde"}, "base64"),
        ({"subject": " "}, "a person's id"),
        ({"subject": "7", "records": ["gate:7"]}, "exactly one"),
    ],
)
def test_a_bad_photo_or_subject_is_refused_with_its_cause(service, given, cause):
    answer = service.officer.post("/v1/erasures", json={"name": "T-bad", **given})
    assert answer.status_code == 422 and cause in answer.json()["error"]


@long
@pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium")
def test_an_officer_sends_a_photo_and_keeps_its_look_alike(service):
    with signed_in(service) as page:
        press(page, "New request")
        page.get_by_label("Name", exact=True).fill("T-2")
        photo = {"name": "sent.jpg", "mimeType": "image/jpeg", "buffer": as_sent(2)}
        page.get_by_label("Or a photo").set_input_files(photo)
        press(page, "Preview")
        expect(page.get_by_role("row", name="yard")).to_contain_text("frame2.png (look-alike)")
        expect(page.get_by_role("row", name="gate")).to_contain_text("cust2_a.png (copy)")
        look(page, "preview-of-a-photo")
        press(page, "Confirm the request")
        until(lambda: service.get("/v1/erasures/T-2")["excluded"])
        page.reload()
        press(page, "See its records, and decide on any look-alikes")
        assert all(image.evaluate("image => image.naturalWidth") for image in page.locator("img").all())
        look(page, "look-alikes", pictures=2)
        page.get_by_label("Keep").check()
        press(page, "Save the decisions")
    records = service.officer.get("/v1/erasures/T-2/records").json()["records"]
    assert [each["how"] for each in records] == ["copy", "copy"]
    files = filter(lambda path: path.is_file(), service.rig.folder.rglob("*"))
    assert not [file for file in files if base64.b64encode(as_sent(2))[:400] in file.read_bytes()]

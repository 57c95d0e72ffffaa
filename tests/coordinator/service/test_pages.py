"""The pages, in Chromium."""

import shutil

import pytest
from playwright.sync_api import expect

from attended import Service, until
from browsing import browser_window, focus, look, press
from photos import FAST, Cameras, path_of
from support import slow

HOSTILE = "<img src=x onerror=alert(1)>"
pytestmark = [slow, pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium")]


def test_an_officer_goes_from_signing_in_to_a_downloaded_receipt(tmp_path):
    rig, fetched = Cameras(tmp_path, {"gate": range(30), "yard": range(100, 130)}), []
    rig.save("yard", 3, name=HOSTILE)
    with rig, Service(rig) as service, browser_window() as window:
        rig.site.train(activate=True, **FAST)
        service.open("T-2038", path_of(110), due_days=0).raise_for_status()
        service.open("T-2040", path_of(12), path_of(13), path_of(120)).raise_for_status()
        window.on("request", lambda request: fetched.append(request.url))
        page = window.new_page()
        page.goto(service.url)
        page.get_by_label("Token").fill("wrong")
        press(page, "Sign in")
        expect(page.get_by_role("alert")).to_contain_text("not right")
        look(page, "sign-in")
        page.get_by_label("Token").fill(service.token)
        press(page, "Sign in")
        expect(page.get_by_text("All 3 machines")).to_be_visible()
        look(page, "fleet")

        press(page, "New request")
        page.get_by_label("Name", exact=True).fill("T-2041")
        page.get_by_label("Or record ids").fill(pasted := f"{path_of(3)}\n</textarea>{HOSTILE}.png\n")
        press(page, "Preview")
        expect(page.get_by_role("alert")).to_contain_text(HOSTILE)
        assert page.get_by_label("Or record ids").input_value() == pasted
        look(page, "new")
        page.get_by_label("Or record ids").fill("")
        (tmp_path / "ids.csv").write_text(f"\ufeffticket;path\r\n2041;{path_of(3)}\r\n", newline="")
        page.get_by_label("Or a file").set_input_files(tmp_path / "ids.csv")
        press(page, "Preview")
        expect(page.get_by_role("row", name="yard")).to_contain_text(HOSTILE)
        assert service.auditor.get("/v1/erasures/T-2041").status_code == 404
        look(page, "preview")
        press(page, "Confirm the request")
        expect(page.get_by_role("heading", name="T-2041 open")).to_be_visible()
        look(page, "request")
        press(page, "Requests")
        expect(page.get_by_role("rowheader")).to_have_text(["T-2038", "T-2040", "T-2041"])
        look(page, "requests")

        press(page, "T-2041")
        press(page, "Erase now")
        until(lambda: "next run" not in (service.get("/v1/erasures/T-2041")["waiting_for"] or ""))
        with window.new_page() as still:  # The first tab keeps itself up to date.
            still.goto(f"{service.url}/requests/T-2041")
            look(still, "progress")
        expect(page.get_by_text("some of it remains elsewhere")).to_be_visible()
        until(lambda: not service.get("/v1/status")["erasing"]["running"])
        page.reload()
        look(page, "not-complete")
        press(page, "Delete the original files for good")
        expect(page.get_by_text("The erasure is complete")).to_be_visible()
        look(page, "closed")
        focus(page, "The signed receipt")
        with page.expect_download() as started:
            page.keyboard.press("Enter")
        started.value.save_as(tmp_path / "receipt.json")
        assert rig.checked(tmp_path / "receipt.json").erasure.question.name == "T-2041"
        press(page, "View the receipt")
        expect(page.get_by_text("On what basis")).to_be_visible()
        look(page, "receipt")
        page.goto(f"{service.url}/requests/nothing")
        look(page, "refusal")

        press(page, "Sign out")
        page.get_by_label("Token").fill(service.read_token)
        press(page, "Sign in")
        press(page, "Requests")
        expect(page.get_by_role("heading", name="Ended")).to_be_visible()
        assert page.get_by_role("button").all_inner_texts() == ["Sign out"]
        look(page, "ended")
    assert all(url.startswith(service.url) for url in fetched)

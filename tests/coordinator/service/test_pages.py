"""The pages, in Chromium. With SPLITAUDIT_SCREENSHOTS=FOLDER it keeps a picture of each, at two widths."""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from attended import Service, until
from photos import FAST, Cameras, path_of
from support import slow

HOSTILE = "<img src=x onerror=alert(1)>"
pytestmark = [slow, pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium")]


def look(page, name):
    """At a phone's width nothing may stick out, and every field has a label."""
    for width in (360, 1100):
        page.set_viewport_size({"width": width, "height": 640})
        assert page.evaluate("document.documentElement.scrollWidth") <= width, name
        if folder := os.environ.get("SPLITAUDIT_SCREENSHOTS"):
            page.screenshot(path=Path(folder) / f"{name}-{width}.png", full_page=True)
    fields = page.locator("input:not([type=hidden]), textarea").all()
    assert all(field.evaluate("field => field.labels.length") for field in fields), name
    assert page.locator("img, script").count() == 0, name


def focus(page, name):
    """By the keyboard alone."""
    target = page.get_by_role("link", name=name, exact=True).or_(
        page.get_by_role("button", name=name, exact=True)
    )
    target.wait_for()
    for _ in range(40):
        if target.evaluate("element => element === document.activeElement"):
            return
        page.keyboard.press("Tab")
    raise AssertionError(f"Tab never reaches {name}")


def press(page, name):
    """Waits for the next page, since the last may have a button of the name that is wanted next."""
    focus(page, name)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def test_an_officer_goes_from_signing_in_to_a_downloaded_receipt(tmp_path):
    rig, fetched = Cameras(tmp_path, {"gate": range(30), "yard": range(100, 130)}), []
    rig.save("yard", 3, name=HOSTILE)
    with rig, Service(rig) as service, sync_playwright() as driver:
        rig.site.train(activate=True, **FAST)
        service.open("T-2038", path_of(110), due_days=0).raise_for_status()
        service.open("T-2040", path_of(12), path_of(13), path_of(120)).raise_for_status()
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--no-proxy-server"])
        (window := browser.new_context()).on("request", lambda request: fetched.append(request.url))
        window.set_default_timeout(120_000)
        page = window.new_page()
        expect.set_options(timeout=240_000)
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
        page.get_by_label("Record ids").fill(pasted := f"{path_of(3)}\n</textarea>{HOSTILE}.png\n")
        press(page, "Preview")
        expect(page.get_by_role("alert")).to_contain_text(HOSTILE)
        assert page.get_by_label("Record ids").input_value() == pasted
        look(page, "new")
        page.get_by_label("Record ids").fill("")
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
        with window.new_page() as still:  # the first tab reloads itself until the request is closed
            still.goto(f"{service.url}/requests/T-2041?still=1")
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

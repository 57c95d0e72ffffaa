"""Drives the pages in Chromium. With SPLITAUDIT_SCREENSHOTS=FOLDER it keeps a picture of each."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright


@contextmanager
def browser_window():
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--no-proxy-server"])
        window = browser.new_context()
        window.set_default_timeout(120_000)
        expect.set_options(timeout=240_000)
        yield window


@contextmanager
def signed_in(service):
    with browser_window() as window:
        page = window.new_page()
        page.goto(service.url)
        page.get_by_label("Token").fill(service.token)
        press(page, "Sign in")
        yield page


def look(page, name, pictures=0):
    """At a phone's width nothing may stick out, and every field has a label."""
    for width in (360, 1100):
        page.set_viewport_size({"width": width, "height": 640})
        assert page.evaluate("document.documentElement.scrollWidth") <= width, name
        if folder := os.environ.get("SPLITAUDIT_SCREENSHOTS"):
            page.screenshot(path=Path(folder) / f"{name}-{width}.png", full_page=True)
    fields = page.locator("input:not([type=hidden]), textarea").all()
    assert all(field.evaluate("field => field.labels.length") for field in fields), name
    assert page.locator("img, script:not([src='/live.js'])").count() == pictures, name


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

"""A privacy team signs in through a real OpenID provider, in Chromium."""

import shutil

import httpx
import pytest
from oidc_provider_mock import run_server_in_thread
from playwright.sync_api import expect

import splitaudit
from attended import Service, until
from browsing import browser_window, focus, look, press
from photos import FAST, Cameras, path_of
from splitaudit.provision.inventory import free_addresses
from support import slow

ROLES = {
    "officer-1": ["officer"],
    "officer-2": "officer",
    "auditor-1": ["auditor", "other"],
    "operator-1": "operator",
    "guest-1": [],
}
pytestmark = [slow, pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium")]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    rig = Cameras(root := tmp_path_factory.mktemp("team"), {"gate": range(30), "yard": range(100, 130)})
    rig.save("gate", 60, name="twin")
    rig.save("yard", 63, name="twin")
    settings = rig.folder / "site.toml"
    settings.write_text(f'organisation = "Orchard Cameras"\nrequire_approval = true\n{settings.read_text()}')
    (root / "client-secret").write_text("a secret\n")
    with rig, run_server_in_thread() as provider:
        issuer, [address] = f"http://localhost:{provider.server_port}", free_addresses(1)
        for user, roles in ROLES.items():
            claims = {"email": f"{user}@example.org", "roles": roles}
            httpx.put(f"{issuer}/users/{user}", json=claims, trust_env=False).raise_for_status()
        rig.site.train(activate=True, **FAST)
        options = (
            "--oidc-issuer",
            issuer,
            "--oidc-client",
            "site",
            "--oidc-secret-file",
            root / "client-secret",
        )
        options += ("--public-url", f"http://{address}", "--erase-every", "0", "--attest-every", "2")
        with Service(rig, *options, address=address) as started:
            yield started


@pytest.fixture(scope="module")
def window():
    with browser_window() as opened:
        # The provider's own page would fetch a style sheet from elsewhere.
        opened.route(lambda url: not url.startswith("http://"), lambda route: route.abort())
        yield opened


def sign_in(window, service, user, path="/"):
    window.clear_cookies()
    (page := window.new_page()).set_viewport_size({"width": 360, "height": 640})
    page.goto(service.url + path)
    press(page, "Sign in with your organisation's account")
    page.locator("input[name=sub]").fill(user)
    with page.expect_navigation(url=f"{service.url}/**"):
        page.keyboard.press("Enter")
    return page


def test_nobody_gets_in_without_a_role_or_by_somebody_elses_sign_in(service, window):
    page = sign_in(window, service, "guest-1")
    expect(page.get_by_role("alert")).to_contain_text("has no role here")
    assert "not begun in this browser" in service.client().get(page.url).text and service.token is None
    page.reload()  # The code has been used.
    expect(page.get_by_role("alert")).to_contain_text("provider failed")


def test_a_list_names_each_bad_id_and_outlasts_signing_in_again(service, window, tmp_path):
    page = sign_in(window, service, "officer-1", "/new")
    (tmp_path / "ids.csv").write_text(f"path\n{path_of(3)}\nnobody.png\n{path_of(60, 'twin')}\n")
    page.get_by_label("Name", exact=True).fill("T-1")
    page.get_by_label("Or a file").set_input_files(tmp_path / "ids.csv")
    press(page, "Preview")
    for named in ("nobody.png", "twin", f"{path_of(3)} on gate"):
        expect(page.get_by_role("alert")).to_contain_text(named)
    expect(page.get_by_label("Use ids.csv again")).to_be_checked()
    look(page, "kept-list")
    window.clear_cookies()
    press(page, "Preview")
    expect(page.get_by_role("alert")).to_contain_text("nothing was done")
    sign_in(window, service, "officer-1").close()
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("nobody.png")


def test_a_request_that_waited_for_an_edge_closes_when_that_is_back(service, window):
    service.rig.kill("yard")
    page = sign_in(window, service, "officer-1", "/new")
    page.get_by_label("Name", exact=True).fill("T-2")
    page.get_by_label("Or record ids").fill(f"yard:{path_of(108)}")
    press(page, "Preview")
    press(page, "Confirm the request")
    page.close()
    press(page := sign_in(window, service, "officer-2", "/requests/T-2"), "Approve it")
    page.close()

    page = sign_in(window, service, "operator-1", "/requests/T-2")
    assert page.get_by_role("button").all_inner_texts() == ["Sign out", "Erase now"]
    press(page, "Erase now")
    expect(page.get_by_text("yard to be switched on")).to_be_visible()
    page.get_by_text("What to show an engineer").press("Enter")
    for _ in range(2):
        with page.expect_response(page.url):
            pass
    expect(page.locator("details[open] > summary")).to_be_focused(timeout=1)
    look(page, "waiting")
    service.rig.start("yard")
    expect(page.get_by_text("View the receipt")).to_be_visible()
    until(lambda: page.reload() and "Closed" in page.content())

    page = sign_in(window, service, "auditor-1", "/actions")
    expect(
        page.get_by_role("row").filter(has_text="officer-1@example.org (officer-1)").filter(has_text="open")
    ).to_contain_text("T-2")
    expect(page.get_by_role("row").filter(has_text="operator-1").filter(has_text="run")).to_be_visible()
    look(page, "actions")


def test_an_officer_corrects_extends_and_holds_a_request_that_another_approves(service, window):
    page = sign_in(window, service, "officer-1", "/new")
    page.get_by_label("Name", exact=True).fill("T-3")
    page.get_by_label("Or record ids").fill(f"{path_of(5)}\n{path_of(6)}")
    page.get_by_label("Received on").fill("2025-01-05")
    page.get_by_label("Reference").fill("<case 17>")
    page.get_by_label("Also delete").check()
    press(page, "Preview")
    press(page, "Confirm the request")
    expect(page.get_by_text("An officer other than officer-1")).to_be_visible()
    assert page.get_by_role("button").all_inner_texts() == ["Sign out"]

    page.get_by_text("Extend the due date").press("Enter")
    page.get_by_label("Days to add").fill("60")
    page.get_by_label("Reason for the extension").fill("many devices")
    with page.expect_response(page.url):  # What was typed must outlast an update of the page.
        look(page, "casework")
    press(page, "Extend")
    page.get_by_text("Was it opened by mistake?").press("Enter")
    press(page, "Correct what it names")
    expect(page.get_by_label("Or record ids")).to_have_value(f"{path_of(6)}\n{path_of(5)}")
    page.get_by_label("Or record ids").fill(path_of(5))
    press(page, "Preview")
    press(page, "Confirm the request")
    for carried in ("2025-04-05", "<case 17>", "many devices", "To be deleted"):
        expect(page.get_by_text(carried)).to_be_visible()

    page = sign_in(window, service, "officer-2", "/requests/T-3.corrected")
    page.get_by_text("Put it on legal hold").press("Enter")
    page.get_by_label("Reason for the hold").fill("a court case")
    press(page, "Hold the request")
    press(page, "Approve it, with the deletion of its originals")
    expect(page.get_by_text("An officer to release the legal hold")).to_be_visible()
    for name in ("Release the legal hold", "Erase now", "View the receipt"):
        press(page, name)
    expect(page.get_by_text("from Orchard Cameras")).to_contain_text("<case 17>")
    assert [(service.rig.root / "gate" / path_of(number)).exists() for number in (5, 6)] == [False, True]
    assert service.rig.site.erasure.status("T-3").state == "cancelled"


def test_an_auditor_fetches_records_that_check(service, window, tmp_path):
    rig = service.rig
    rig.site.audit(forget=["c0"], locations=["joint"], out=tmp_path / "audit")
    phantom = rig.site.recalibrate(edge="gate", location="server").version
    rig.site.verify(
        before="live", after=phantom, forget="c0", rules=1, edges=["gate"], out=tmp_path / "verify"
    )
    page = sign_in(window, service, "auditor-1")
    press(page, "Evidence")
    look(page, "evidence")
    links = page.locator("a[href^='/records/']").all_inner_texts()
    assert sorted(link.split()[0] for link in links) == ["Audit", "Verification"]
    for link in ("the site's certificate", *links):
        focus(page, link)
        with page.expect_download() as started:
            page.keyboard.press("Enter")
        started.value.save_as(tmp_path / started.value.suggested_filename)
    assert [splitaudit.check(file, tmp_path / "ca.pem").intact for file in tmp_path.glob("*.json")] == [
        True
    ] * 2

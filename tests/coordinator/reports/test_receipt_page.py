"""receipt.html as it is printed, by Chromium."""

import io
import shutil
import unicodedata

import pytest
from playwright.sync_api import sync_playwright
from pypdf import PdfReader

from photos import FAST, Cameras, path_of
from splitaudit import Records, Requested
from splitaudit.provision.identity.membership import revoke
from support import long, slow

pytestmark = [slow, pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium")]
EDGES = [f"loading-bay-camera-{number}" for number in range(1, 10)]


def first_pages(receipt):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(receipt.with_name("receipt.html").as_uri())
        margin = dict.fromkeys(("top", "bottom", "left", "right"), "2cm")
        printed = [page.pdf(format=paper, margin=margin) for paper in ("A4", "Letter")]
    texts = (PdfReader(io.BytesIO(each)).pages[0].extract_text() for each in printed)
    return [" ".join(unicodedata.normalize("NFKC", text).split()) for text in texts]  # This undoes ligatures.


@long
def test_the_first_page_says_what_was_erased_when_and_what_remains(tmp_path):
    held = {edge: [*range(10 * number + 10, 10 * number + 16), 1, 2] for number, edge in enumerate(EDGES)}
    *serving, lost = EDGES
    with Cameras(tmp_path, held) as rig:
        rig.site.train(activate=True, **FAST)
        rig.site.backup(tmp_path / "monday.bak")
        rig.site.export(tmp_path / "for-the-lab.pt")
        revoke(rig.folder, lost)
        rig.kill(lost)
        rig.reopen()
        site = rig.site
        site.erase("exact", Records([path_of(1)]), out=tmp_path, max_accuracy_drop=1)
        site.erasure.open("steps", Records([path_of(2)]))
        site.unlearn(forget=Requested("steps"), tag="new", **FAST)
        site.erasure.accept("steps")
        site.rollout("new")
        site.retire(others=True)
        site.erasure.purge("steps")
        assert not site.erasure.close("steps", tmp_path / "steps").complete

    for receipt in (tmp_path / "exact" / "receipt.json", tmp_path / "steps" / "receipt.json"):
        checked = rig.checked(receipt)
        expected = [
            "some of it remains elsewhere",
            "1 record, and every copy of it",
            f"Requested on {checked.erasure.opened:%Y-%m-%d}",
            f"Removed from the model on {checked.time[:10]}",
            *(f"{edge} (1)" for edge in serving),
            f"may still be on {lost}",
            "1 backup: monday.bak",
            "1 exported file: for-the-lab.pt",
        ]
        for page in first_pages(receipt):
            # A line may break after any hyphen.
            assert [each for each in expected if each not in page.replace("- ", "-")] == []
            assert "is complete" not in page

"""Every relative link in the manual leads to a file, and to a heading if it names one."""

import re
from collections import Counter

import pytest

from support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def anchors(page):
    """Returns the anchors that GitHub gives the page's headings. A repeated heading gets a number."""
    found, seen = set(), Counter()
    for heading in re.findall(r"^#+ (.*)", prose(page), re.M):
        anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        found.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
        seen[anchor] += 1
    return found


def links(page):
    """Yields each relative link as it is written, with the file and the anchor that it names."""
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield link, (page.parent / path).resolve() if path else page, anchor


def broken_links(page):
    return [
        link
        for link, target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_and_anchor_resolves(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `title`\n[a](#a-title) [b](gone.md) [c](page.md#comment)\n```sh\n# comment\n```\n")
    assert broken_links(page) == ["gone.md", "page.md#comment"]


def test_every_page_is_linked_from_another():
    linked = {target for page in PAGES for _, target, _ in links(page) if target != page.resolve()}
    assert [page.name for page in PAGES[1:] if page.resolve() not in linked] == []

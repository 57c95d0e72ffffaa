"""The generated pages say what the code says today."""

import importlib

import pytest

from support import ROOT

DOCS = ROOT / "docs"


@pytest.fixture
def generate(monkeypatch):
    monkeypatch.syspath_prepend(DOCS)
    return importlib.import_module("generate")


def test_no_generated_page_is_stale(generate):
    for name, render in generate.PAGES.items():
        assert (DOCS / name).read_text(encoding="utf-8") == render(), f"{name} is stale: run `make docs`"


def test_every_page_that_says_it_is_generated_still_is(generate):
    marked = [page for page in DOCS.rglob("*.md") if generate.NOTICE in page.read_text(encoding="utf-8")]
    assert set(marked) == {DOCS / name for name in generate.PAGES}

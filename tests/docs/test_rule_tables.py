"""The manual's tables and the code's lists of checks are the same lists."""

import re

import pytest

from splitaudit.judging.rules.v1 import class_checks, group_checks
from support import ROOT


@pytest.mark.parametrize(
    ("page", "heading", "checks"),
    [
        ("verify.md", "Verdicts", class_checks.CHECKS),
        ("verify.md", "Records and edges", group_checks.CHECKS),
    ],
)
def test_the_table_lists_every_check_in_order(page, heading, checks):
    section = (ROOT / "docs" / page).read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \|.*\| `([\w-]+)` \|$", section, re.M)
    assert rows == [(check.test.__name__, check.verdict) for check in checks]

"""The manual's tables and the code's lists of checks are the same lists."""

import re

import pytest

from splitaudit.judging.rules.v1 import class_checks as classes_1, group_checks as groups_1
from splitaudit.judging.rules.v2 import class_checks as classes_2, group_checks as groups_2
from support import ROOT


@pytest.mark.parametrize(
    ("heading", "rules", "checks"),
    [
        ("Verdicts", "1", classes_1.CHECKS),
        ("Verdicts", "2", classes_2.CHECKS),
        ("Records and edges", "1", groups_1.CHECKS),
        ("Records and edges", "2", groups_2.CHECKS),
    ],
)
def test_the_table_lists_every_check_in_order(heading, rules, checks):
    section = (ROOT / "docs" / "verify.md").read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \| ([\d, ]+) \|.*\| `([\w-]+)` \|$", section, re.M)
    listed = [(name, verdict) for name, of, verdict in rows if rules in of]
    assert listed == [(check.test.__name__, check.verdict) for check in checks]

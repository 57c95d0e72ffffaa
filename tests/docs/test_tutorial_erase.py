"""The erasure tutorial's own file and commands, run in the order in which the page gives them."""

import re

from shell_blocks import run_shell_blocks

from support import ROOT, long

PAGE = (ROOT / "docs" / "tutorial-erase.md").read_text()


@long
def test_the_tutorial_leads_to_a_complete_receipt_that_checks(tmp_path):
    [(source, name)] = re.findall(r"```python\n(# (\S+)\n.*?)```", PAGE, re.S)
    (tmp_path / name).write_text(source)
    said = run_shell_blocks(PAGE, tmp_path)
    position = 0
    for line in "".join(re.findall(r"```text\n(.*?)```", PAGE, re.S)).splitlines():
        position = said.find(line.removesuffix(" …"), position)
        assert position >= 0, f"{line!r} is missing or out of order in:\n{said}"
    assert (tmp_path / "receipts" / "ticket-41" / "receipt.html").exists()
    assert not [*tmp_path.glob("photos/*/*/cust0042_*"), *tmp_path.glob("photos/*/*/holiday.jpg")]
    assert len(list(tmp_path.glob("photos/*/*/*"))) == 1797 - 4

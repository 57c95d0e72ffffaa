"""The judging tutorial's own files and commands, run in the order in which the page gives them."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from support import ROOT, long

PAGE = (ROOT / "docs" / "tutorial-judge.md").read_text()
# Figures differ a little from one processor to another; these do not.
OUTCOMES = re.compile(
    r"^(?:Verdict|Integrity|Table I): [\w-]+|\* marks \w+|faked a deletion|^With no weight changed", re.M
)


@long
def test_the_tutorial_leads_from_a_rejected_fake_to_a_record_that_checks(tmp_path):
    for source, name in re.findall(r"```python\n(# (\S+)\n.*?)```", PAGE, re.S):
        (tmp_path / name).write_text(source)
    text = "".join(re.findall(r"```console\n(.*?)```", PAGE, re.S)).replace("\\\n", "")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    said = ""
    for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.M):
        words = shlex.split(command, comments=True)
        done = subprocess.run(
            words, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
        )
        assert done.returncode == (4 if "# exits 4" in command else 0), done.stdout + done.stderr
        assert OUTCOMES.findall(done.stdout) == OUTCOMES.findall(shown), done.stdout
        said += done.stdout
    assert re.findall(r"^(?:Verdict|Integrity): ([\w-]+)", said, re.M) == [
        "phantom",
        "not-state-induced",
        "genuine",
        "not-state-induced",
    ]
    assert (tmp_path / "evidence" / "report.html").exists()
    load = "import net, torch; net.Net().load_state_dict(torch.load('retrained.pt'))"
    subprocess.run([sys.executable, "-c", load], cwd=tmp_path, check=True)

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from support import ROOT, long, slow

README = (ROOT / "README.md").read_text()


@slow
def test_the_readmes_commands_run_and_print_what_it_shows(tmp_path):
    [demo] = re.findall(r"^\t.*bin/(splitaudit demo --out.*)", (ROOT / "Makefile").read_text(), re.M)
    text = "".join(re.findall(r"```console\n(.*?)```", README, re.S)).replace("\\\n", "")
    steps = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.M)
    assert steps
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    subprocess.run(shlex.split(demo), cwd=tmp_path, env=environment, check=True)
    for command, shown in steps:
        words = shlex.split(command, comments=True)
        done = subprocess.run(
            words, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
        )
        assert done.returncode == (4 if "# exits 4" in command else 0), done.stderr
        # Figures differ a little from one processor to another; the verdicts do not.
        verdicts = r"^(?:Verdict|Integrity): [\w-]+"
        assert re.findall(verdicts, done.stdout, re.M) == re.findall(verdicts, shown, re.M) != []
    assert (tmp_path / "demo" / "report.html").exists()


@long
def test_the_python_example_runs(capsys):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.S)
    exec(example, names := {})
    assert names["report"].conclusion in capsys.readouterr().out
    assert len(names["report"].rows) == 6 and names["result"].verification.report.forget_drop > 0.5


def test_the_readmes_erasure_commands_are_ones_that_the_tutorial_runs():
    shell = "".join(re.findall(r"```sh\n(.*?)```", README, re.S))
    commands = re.findall(r"^splitaudit .*", shell, re.M)
    tutorial = (ROOT / "docs" / "tutorial-erase.md").read_text().splitlines()
    assert commands and [command for command in commands if command not in tutorial] == []


def test_the_code_tour_names_files_that_exist():
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs" / "code-tour.md").read_text())
    homes = [ROOT / "coordinator" / "splitaudit", ROOT / "common", ROOT / "edge_client", ROOT / "server"]
    assert named and [name for name in named if not any((home / name).exists() for home in homes)] == []

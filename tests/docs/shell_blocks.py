"""Runs a page of the manual as one shell script."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from support import ROOT


def run_shell_blocks(page, folder, before="", after=""):
    """Runs every `sh` block in order, expects each command to succeed, and returns all that they printed."""
    script = "\n".join(["set -euo pipefail", before, *re.findall(r"```sh\n(.*?)```", page, re.S), after])
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "CHECKOUT": str(ROOT),
    }
    with (folder / "output").open("w") as output:
        shell = subprocess.Popen(
            ["bash", "-c", script],
            cwd=folder,
            env=environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            code = shell.wait(900)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)  # any nodes that it left running
    said = (folder / "output").read_text()
    assert code == 0, said
    return said

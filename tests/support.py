import json
import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from rig import Program, png
from splitaudit.cluster.client import Direct, NodeClient
from splitaudit_common.config import DataConfig
from splitaudit_common.node.process import read_config
from splitaudit_edge.data.opening import open_source

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
USER_MODEL = f"{FIXTURES / 'user_project' / 'server.py'}:Net"
VARIED = FIXTURES / "user_project" / "varied.py"
HOSTILE = (
    "<script>alert(1)</script>",
    "\x1b[31m\x1b]0;title\x07",
    "[bold]x[/blink] $a^{$",
    "=1+cmd|' /C calc'!A0",
)
# `make test` runs neither kind. .ci/run adds the slow tests, and `make test-long` runs the long ones.
slow, long = pytest.mark.slow, pytest.mark.long


def cli(*arguments, code=0, cwd=None):
    """Runs the real program as a process, and checks its exit code and that it shows no traceback."""
    with tempfile.TemporaryDirectory() as folder:
        program = Program.start(arguments, Path(folder) / "program", partial(os.chdir, cwd or Path.cwd()))
        done = subprocess.CompletedProcess(arguments, program.wait(1800), program.output, program.errors)
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == code, done.stdout + done.stderr
    return done


def cli_json(*arguments, code=0):
    return json.loads(cli(*arguments, "--json", code=code).stdout)


def cli_error(*arguments, code):
    lines = [line for line in cli(*arguments, code=code).stderr.splitlines() if line.startswith("error: ")]
    assert len(lines) == 1
    return lines[0]


def digits(split):
    """(inputs, labels) for plain PyTorch."""
    part = getattr(open_source(DataConfig(source="digits"), Path()), split)
    pixels = torch.from_numpy(np.stack([np.asarray(image) for image in part.samples()]))
    return pixels.unsqueeze(1).float() / 255, torch.from_numpy(part.labels).long()


def digit_png(image):
    return png((image[0] * 255).round().byte().numpy())


def as_edge(opened, peer="server", edge="edge-1"):
    """A client of `peer` that holds an edge's certificate."""
    keyring = read_config(opened.folder / edge / "node.toml", "edge")[1]
    return NodeClient(peer, Direct(opened.site.fleet.nodes[peer].address), keyring)


def exported(site, model, folder):
    site.export(folder / "exported.pt", model)
    return torch.load(folder / "exported.pt")


def saved(tensors, path):
    torch.save(tensors, path)
    return path

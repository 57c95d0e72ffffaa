"""Starting up, ten times the data, and many edges."""

import re
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torchvision.models import resnet18

import splitaudit
from rig import Rig
from speed.cifar import FORGET, MEAN, STD
from speed.materials import seconds_of
from splitaudit.provision.launching import running

PEAK_OF_IMPORTS = "import torch, grpc; print(open('/proc/self/status').read())"


def _median_seconds(*commands):
    """Of each. They run in turn, since a machine's speed drifts."""
    runs = [
        partial(subprocess.run, [sys.executable, *map(str, each)], check=True, capture_output=True)
        for each in commands
    ]
    return np.median([[seconds_of(run)[0] for run in runs] for _ in range(7)], axis=0)


def _peak_mib(status):
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024


def start_up(materials):
    out = materials.scratch / "out"
    with Rig(materials.site("site", 0.01)) as rig:
        rig.site.audit(forget=FORGET, out=out)
        commands = (
            ["--help"],
            ["status", "--site", rig.folder],
            ["check", out / "record.json", "--trust", out / "ca.pem"],
        )
        baseline, *ours = _median_seconds(
            ["-c", "import torch"], *(["-m", "splitaudit", *each] for each in commands)
        )
    for command, seconds in zip(commands, ours, strict=True):
        yield f"`{command[0]}`, beside `import torch`", seconds, baseline, "s"


def _audit(folder, forget=FORGET):
    """The seconds, and each node's peak memory. Not forked, which would hide the memory of imports."""
    with splitaudit.Site(folder) as site, running(site.fleet) as nodes:
        seconds = site.audit(forget=forget).seconds
        return seconds, {
            n: _peak_mib(Path(f"/proc/{e.process.pid}/status").read_text()) for n, e in nodes.items()
        }


def ten_classes(materials):
    """The weights are untrained, which takes the same memory."""
    checkpoint = materials.scratch / "resnet18.pt"
    torch.save(resnet18(num_classes=10).state_dict(), checkpoint)
    setup = {"model": "torchvision.models:resnet18", "checkpoint": checkpoint, "cut": "layer1"}
    folder = materials.site("site", 0.04, mean=MEAN, std=STD, arguments={"num_classes": 10}, **setup)
    turns = [[_audit(folder, forget)[1] for forget in (list(range(10)), FORGET)] for _ in range(3)]
    for node in turns[0][0]:
        peaks = np.median([[each[node] for each in turn] for turn in turns], axis=0)
        yield f"Peak memory of `{node}` in an audit of ten classes of ResNet-18, beside one", *peaks, "MiB"


def ten_times_the_data(materials):
    (short, small), (long, large) = (_audit(materials.site(f"site-{share}", share)) for share in (0.1, 1))
    yield "Audit of one class, beside a tenth of the data", long, short, "s"
    for node in large:
        yield f"Peak memory of `{node}`, beside a tenth of the data", large[node], small[node], "MiB"
    imports = subprocess.run(
        [sys.executable, "-c", PEAK_OF_IMPORTS], check=True, capture_output=True, text=True
    )
    yield (
        "Peak memory of `edge-1`, beside importing torch and grpc",
        large["edge-1"],
        _peak_mib(imports.stdout),
        "MiB",
    )


def _seconds_to_start(folder):
    """Goes by the edge's log, since a caller would wait for gRPC's next try at connecting."""
    command = [sys.executable, "-m", "splitaudit", "edge", "--config", folder / "edge-1" / "node.toml"]
    started = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as edge:
        next(line for line in edge.stderr if '"serving"' in line)
        seconds = time.perf_counter() - started
        edge.terminate()
    return seconds


def without_torch(materials):
    """The data is an npz file, since a small edge has no reader of Parquet."""
    splits = {"train": materials.train, "test": materials.test}
    arrays = {f"x_{name}": images.pixels for name, images in splits.items()}
    np.savez(
        data := materials.scratch / "cifar.npz", **arrays, **{f"y_{n}": i.labels for n, i in splits.items()}
    )
    folders = [materials.site(runtime, data=data, runtime=runtime) for runtime in ("onnx", "torch")]
    peaks = [_audit(folder)[1]["edge-1"] for folder in folders]
    yield "Peak memory of an edge on ONNX Runtime, beside one on torch", *peaks, "MiB"
    yield "Its start", *np.median([[*map(_seconds_to_start, folders)] for _ in range(5)], axis=0), "s"


def many_edges(materials):
    found = []
    for edges in (32, 1):
        with Rig(materials.site(f"site-{edges}", 0.01, edges=edges)) as rig:
            [command] = _median_seconds(["-m", "splitaudit", "attest", "--site", rig.folder])
            found.append((command, 1000 * statistics.median(seconds_of(rig.site.attest, 7))))
    yield "`attest` of 32 edges, beside one", found[0][0], found[1][0], "s"
    yield "The same from Python, on open connections", found[0][1], found[1][1], "ms"

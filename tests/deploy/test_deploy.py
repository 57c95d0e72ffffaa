import os
import re
import shutil
import socket
import ssl
import subprocess
import sys

import numpy as np
import pytest
import tomli
from PIL import Image

from splitaudit.cluster.local import classify_files
from splitaudit.provision.launching import LocalNode
from splitaudit_common.config import fault_in_torch
from support import ROOT, slow

DEPLOY = ROOT / "deploy"
DEVICES = ("raspberry-pi", "jetson")
HEAVY = {
    "cloudpickle",
    "fastapi",
    "jinja2",
    "pyjwt",
    "python-multipart",
    "starlette",
    "uvicorn",
    "matplotlib",
    "onnx",
    "openpyxl",
    "prometheus-client",
    "pyarrow",
    "scikit-learn",
    "soundfile",
    "tomlkit",
    "torchvision",
}


def lines_of(path):
    return {line for line in path.read_text().splitlines() if line and not line.startswith("#")}


def unit_of(device):
    return DEPLOY / device / "splitaudit-edge.service"


def test_the_light_install_is_the_full_one_less_torch_and_the_heavy_libraries():
    full = set(tomli.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    light = set().union(*map(lines_of, DEPLOY.glob("*-requirements.txt"))) - {"-r base-requirements.txt"}
    assert light < full
    assert {re.match(r"[\w-]+", line)[0] for line in full - light} == HEAVY | {"torch"}


@slow
def test_an_edge_works_without_the_heavy_libraries(opened, tmp_path, monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (60, 8, 8), np.uint8)
    for number, each in enumerate(pixels):
        folder = tmp_path / "images" / ("train" if number < 40 else "test") / str(number % 10)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(each).save(image := folder / f"{number}.png")
    config = opened.folder / "edge-1" / "node.toml"
    config.write_text(config.read_text().replace('"digits"', f'"{tmp_path / "images"}"'))
    opened.servers["edge-1"].stop(0).wait()

    modules = sorted(name.replace("scikit-learn", "sklearn").replace("-", "_") for name in HEAVY)
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({modules}))")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    assert subprocess.run([sys.executable, "-c", "import jinja2"], capture_output=True).returncode == 1
    edge = LocalNode(config.parent)
    try:
        edge.wait_until_serving(opened.site.fleet)
        opened.site.train(epochs=1, batch_size=20, activate=True)
        assert len(opened.site.audit(forget=[1]).rows) == 3
        assert len(classify_files(config, [image]).predictions) == 1
        # Not through `cli`, whose processes have those libraries loaded already.
        program = [sys.executable, "-m", "splitaudit"]
        assert b"is serving" in subprocess.check_output([*program, "health", "--config", config])
        assert b"fingerprint" in subprocess.check_output(
            [*program, "identity", "request", "new", "--folder", tmp_path]
        )
        tpm = subprocess.run(
            [*program, "tpm", "key", "--config", config, "--out", "key"], capture_output=True
        )
        assert b"needs a [tpm] table" in tpm.stderr
    finally:
        edge.process.terminate()
        edge.reap()


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="no systemd")
@pytest.mark.parametrize("unit", sorted(DEPLOY.rglob("*.service")), ids=lambda unit: unit.parent.name)
def test_systemd_accepts_the_unit(unit):
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    # A setting that it does not know is only a line of output.
    assert done.returncode == 0 and "splitaudit" not in done.stdout + done.stderr, done.stderr


def test_the_units_differ_only_in_their_devices():
    different = lines_of(unit_of("raspberry-pi")) ^ lines_of(unit_of("jetson"))
    assert {line.split("=")[0] for line in different} == {"DevicePolicy", "DeviceAllow", "ProtectClock"}


def refusal_of(device, folder, **programs):
    """Runs the script on a PATH of stand-ins that has nothing to change the machine with."""
    (folder / "dirname").symlink_to(shutil.which("dirname"))
    for name, body in ({"getconf": "echo 64", "id": "echo 0", "systemctl": "true"} | programs).items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    command = [shutil.which("bash"), DEPLOY / device / "install.sh"]
    done = subprocess.run(command, env={"PATH": str(folder)}, capture_output=True, text=True)
    assert done.returncode == 2, done.stderr
    return done.stderr


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("programs", "said"),
    [
        ({"getconf": "echo 32"}, "64-bit edition"),
        ({"id": "echo 1000"}, "Run: sudo"),
        ({"systemctl": "false"}, "systemd is not running"),
        ({"python3": "false"}, "3.10 or later"),
    ],
)
def test_an_install_script_says_why_it_cannot_run(device, programs, said, tmp_path):
    assert os.access(DEPLOY / device / "install.sh", os.X_OK)
    assert said in refusal_of(device, tmp_path, **programs)


def test_the_jetson_script_needs_nvidias_torch(tmp_path):
    assert "NVIDIA's wheel" in refusal_of("jetson", tmp_path, python3='case "$*" in *torch*) exit 1;; esac')


@pytest.mark.parametrize(
    ("release", "fits"),
    [("2.3.0a0+ebedce2.nv24.2", False), ("2.4.0a0", False), ("2.4.1", True), ("2.10.0a0+1", True)],
)
def test_a_torch_below_the_floor_is_noticed(release, fits, tmp_path):
    (info := tmp_path / "torch-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: torch\nVersion: {release}\n")
    command = [sys.executable, DEPLOY / "jetson" / "check_torch.py"]
    done = subprocess.run(command, env={"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True)
    assert (done.returncode == 0, release not in done.stderr, not fault_in_torch(release)) == (fits,) * 3


def test_a_strict_verifier_accepts_a_node(site):
    folder, (host, _, port) = site.fleet.folder, site.fleet.config.server.rpartition(":")
    context = ssl.create_default_context(cafile=folder / "ca.pem")
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    context.load_cert_chain(folder / "cert.pem", folder / "key.pem")
    context.set_alpn_protocols(["h2"])
    with context.wrap_socket(socket.socket(), server_hostname="server.server.splitaudit") as connection:
        connection.connect((host, int(port)))
        assert connection.selected_alpn_protocol() == "h2"


@pytest.mark.parametrize("device", DEVICES)
def test_an_edge_that_follows_the_manual_may_delete_originals(device):
    [writable] = [line for line in lines_of(unit_of(device)) if line.startswith("ReadWritePaths=")]
    manual = (ROOT / "docs" / "devices.md").read_text() + (ROOT / "docs" / "runbook.md").read_text()
    assert "-/srv" in re.split("[= ]", writable) and "/srv/images" in manual and "images:ro" not in manual

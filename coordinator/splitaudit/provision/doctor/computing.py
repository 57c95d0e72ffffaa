"""Checks that the runtime works on the node's device, and that its results are right."""

import json
import signal
import subprocess
import sys

from splitaudit.provision.doctor.checks import Check, failed, ok
from splitaudit_common.config import fault_in_torch

PROBE_SECONDS = 300  # The first import from an SD card is slow.
TOLERANCE = 1e-3

_INSTALL = "On a Raspberry Pi: pip install torch==2.9.1. On a Jetson: NVIDIA's wheel for its JetPack."
_CUDA = (
    "Install the torch built for this GPU and driver; on a Jetson, NVIDIA's wheel for its JetPack, with this "
    'user in the groups video and render. Or set device = "cpu" in node.toml.'
)


def check_torch(device: str) -> Check:
    command = [sys.executable, "-m", "splitaudit.provision.doctor.probe", device]
    try:
        # `python -m` imports from its folder, where the user's own random.py may lie.
        process = subprocess.run(
            command, cwd="/", capture_output=True, text=True, errors="replace", timeout=PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        finding = f"one small step on {device} did not end in {PROBE_SECONDS} s"
        return failed("torch", finding, "Look for swapping or a stuck GPU driver in `dmesg`, and reboot.")
    if process.returncode < 0:
        return _killed(-process.returncode, device)
    if process.returncode:
        return _raised(process.stderr, device)
    result = json.loads(process.stdout.splitlines()[-1])
    finding = (
        f"torch {result['version']} ran a convolution and BatchNorm on {device}, "
        f"{result['difference']:.1e} from the CPU's double precision"
    )
    if not result["difference"] <= TOLERANCE:  # Written this way, the test also catches NaN.
        return failed("torch", f"{finding}; the limit is {TOLERANCE:.0e}", _rebuild(device))
    if fault := fault_in_torch(result["version"]):
        return failed("torch", fault, f"{_INSTALL} That of JetPack 6.0 is too old.")
    return ok("torch", finding)


_ONNX_PROBE = """
import numpy, onnxruntime, onnxruntime.datasets
session = onnxruntime.InferenceSession(onnxruntime.datasets.get_example("sigmoid.onnx"))
[given] = session.get_inputs()
assert abs(session.run(None, {given.name: numpy.zeros(given.shape, "float32")})[0] - 0.5).max() < 1e-6
print(onnxruntime.__version__)
"""


def check_onnx_runtime() -> Check:
    """Runs the library's own example, in a process of its own, since a wrong build kills its process."""
    fix = "Install it for this machine: pip install -r deploy/onnx-requirements.txt"
    command = [sys.executable, "-c", _ONNX_PROBE]
    try:
        process = subprocess.run(
            command, cwd="/", capture_output=True, text=True, errors="replace", timeout=PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return failed(
            "onnxruntime", f"its example did not end in {PROBE_SECONDS} s", "Look for swapping, and reboot."
        )
    if process.returncode:
        reason = (process.stderr.strip().splitlines() or [f"it ended with {process.returncode}"])[-1]
        return failed("onnxruntime", f"ONNX Runtime cannot compute: {reason}", fix)
    return ok("onnxruntime", f"ONNX Runtime {process.stdout.strip()} ran its example")


def _rebuild(device: str) -> str:
    return _CUDA if device.startswith("cuda") else f"Install a torch built for this machine. {_INSTALL}"


def _killed(number: int, device: str) -> Check:
    if number == signal.SIGILL:
        finding = "torch died of an illegal instruction: it was built for a newer processor"
        return failed("torch", finding, _rebuild("cpu"))
    if number == signal.SIGKILL:
        return failed(
            "torch", "torch was killed, as when memory runs out", "Stop other programs, or add swap."
        )
    return failed("torch", f"torch died on {device}: {signal.strsignal(number)}", _rebuild(device))


def _raised(output: str, device: str) -> Check:
    # The exception is the first line after the last traceback's frames. CUDA adds advice below it.
    lines = output.rpartition("Traceback (most recent call last):")[2].splitlines()
    reason = next((line for line in lines if line and not line[0].isspace()), "it gave no reason")
    finding = f"torch cannot compute on {device}: {reason}"
    if "numpy" in reason.lower():
        return failed("torch", finding, "Install the NumPy that torch was built for: pip install 'numpy<2'")
    if "device string" in reason:
        return failed("torch", finding, "Give cpu, cuda or cuda:N as the device.")
    return failed("torch", finding, _rebuild(device))

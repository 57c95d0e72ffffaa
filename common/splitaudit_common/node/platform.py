"""Names and fixes the things that decide the last bits of a computation."""

import functools
import hashlib
import os
import platform
import re
from pathlib import Path

import torch

_NAMES_THE_PROCESSOR = re.compile(r"^(?:model name|cpu family|model|CPU implementer|CPU part)\s*:.*", re.M)
_CHOOSES_KERNELS = re.compile(
    "(ONEDNN|DNNL)_(MAX_CPU_ISA|CPU_ISA_HINTS|DEFAULT_FPMATH_MODE)|MKL_(CBWR|ENABLE_INSTRUCTIONS)|OPENBLAS_CORETYPE"
)


@functools.cache
def _processor() -> str:
    """Returns a digest of the processor's model, and of the settings by which libraries choose kernels.

    MKL and oneDNN choose theirs by the model, whatever instructions torch reports.
    """
    facts = set(_NAMES_THE_PROCESSOR.findall(Path("/proc/cpuinfo").read_text()))
    facts |= {f"{name}={value}" for name, value in os.environ.items() if _CHOOSES_KERNELS.fullmatch(name)}
    return hashlib.sha256(ascii(sorted(facts)).encode()).hexdigest()[:8]


def platform_of(device: torch.device) -> str:
    if device.type == "cuda":
        return f"torch {torch.__version__}, {torch.cuda.get_device_name(device)}, attention: plain"
    kind = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return f"torch {torch.__version__}, {kind}, threads: {torch.get_num_threads()}, processor: {_processor()}"


def make_repeatable(device: torch.device) -> None:
    """Makes a GPU use full float32, so that it agrees with a CPU, and the same kernels on every run."""
    if device.type == "cuda":
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = False, True
        # Some layers, such as adaptive pooling, have no such kernel. torch then names them in the log.
        torch.use_deterministic_algorithms(True, warn_only=True)
        # With `warn_only`, the fused kernels of attention would stay as they are, and differ on each run.
        torch.backends.cuda.enable_flash_sdp(False)
        torch.backends.cuda.enable_mem_efficient_sdp(False)
        torch.backends.cuda.enable_cudnn_sdp(False)

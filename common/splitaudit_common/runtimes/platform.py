"""Names and fixes the things that decide the last bits of torch's results."""

import platform

import torch

from splitaudit_common.runtimes.processor import processor_digest


def platform_of(device: torch.device) -> str:
    if device.type == "cuda":
        return f"torch {torch.__version__}, {torch.cuda.get_device_name(device)}, attention: plain"
    kind = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    threads = torch.get_num_threads()
    return f"torch {torch.__version__}, {kind}, threads: {threads}, processor: {processor_digest()}"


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

"""Runs one training step on a device. It is a program of its own, since a wrong torch kills its process."""

import copy
import json
import sys

import numpy as np
import torch
from torch import Tensor, nn


def _step(model: nn.Module, inputs: Tensor) -> list[Tensor]:
    """Runs one step, and returns the outputs, the new running statistics and the gradients."""
    outputs = model(inputs.contiguous(memory_format=torch.channels_last))
    outputs.square().mean().backward()
    gradients = [tensor.grad for tensor in model.parameters() if tensor.grad is not None]
    return [tensor.detach().cpu().double() for tensor in (outputs, *model.buffers(), *gradients)]


def difference_on(device: str) -> float:
    """Returns the largest difference between a step on `device` and the same step on the CPU.

    The yardstick is in double precision, so that other kernels compute it even if `device` is the CPU.
    """
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # A node turns TF32 off too.
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Flatten(), nn.Linear(16 * 14 * 14, 10))
    # The inputs come through NumPy, as an edge's do, so a torch built for another NumPy fails here.
    inputs = torch.from_numpy(np.random.default_rng(0).random((8, 3, 16, 16), np.float32))
    expected = _step(copy.deepcopy(model).double(), inputs.double())
    actual = _step(model.to(device), inputs.to(device))
    gaps = [(one - other).abs().max() for one, other in zip(actual, expected, strict=True)]
    return float(torch.stack(gaps).max())


if __name__ == "__main__":
    print(json.dumps({"version": torch.__version__, "difference": difference_on(sys.argv[1])}))

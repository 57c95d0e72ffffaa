"""A training step on one device. It is a program of its own, since a wrong torch kills its process."""

import copy
import json
import sys

import numpy as np
import torch
from torch import Tensor, nn


def _step(model: nn.Module, inputs: Tensor) -> list[Tensor]:
    """The outputs, the new running statistics and the gradients."""
    outputs = model(inputs.contiguous(memory_format=torch.channels_last))
    outputs.square().mean().backward()
    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    return [each.detach().cpu().double() for each in (outputs, *model.buffers(), *gradients)]


def difference_on(device: str) -> float:
    """The yardstick is in double precision, so that other kernels compute it even if `device` is the CPU."""
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # as in a node
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Flatten(), nn.Linear(16 * 14 * 14, 10))
    # Through NumPy, as an edge's samples come: a torch built for another NumPy fails here.
    inputs = torch.from_numpy(np.random.default_rng(0).random((8, 3, 16, 16), np.float32))
    expected = _step(copy.deepcopy(model).double(), inputs.double())
    found = _step(model.to(device), inputs.to(device))
    gaps = [(one - other).abs().max() for one, other in zip(found, expected, strict=True)]
    return float(torch.stack(gaps).max())


if __name__ == "__main__":
    print(json.dumps({"version": torch.__version__, "difference": difference_on(sys.argv[1])}))

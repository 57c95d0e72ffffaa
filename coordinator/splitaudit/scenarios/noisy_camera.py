"""A model and data on which marks show within seconds, for the drill.

Marks show as far as a model learns its samples by heart. The digits are too small and too easy for that, so
here they are enlarged and given much noise.
"""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from torch import nn

from splitaudit.provision.options import Setup

SIDE, NOISE, TRAINING_SAMPLES = 64, 30, 700


def net() -> nn.Module:
    return nn.Sequential(
        nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(3 * SIDE * SIDE, 32), nn.ReLU(), nn.Linear(32, 10)
    )


def setup_in(folder: Path) -> Setup:
    digits, count = load_digits(), TRAINING_SAMPLES + 150
    enlarged = np.kron(digits.images[:count], np.ones((SIDE // 8, SIDE // 8)))[..., None]
    noise = np.random.RandomState(0).normal(0, NOISE, (count, SIDE, SIDE, 3))
    pixels, labels = (120 + enlarged + noise).clip(0, 255).astype(np.uint8), digits.target[:count]
    (x_train, x_test), (y_train, y_test) = (np.split(array, [TRAINING_SAMPLES]) for array in (pixels, labels))
    np.savez(data := folder / "data.npz", x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
    return Setup(model=f"{__name__}:net", cut="0", data=data, marks=True)

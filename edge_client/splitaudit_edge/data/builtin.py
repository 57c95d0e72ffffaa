"""Opens the data sets that have a name: scikit-learn's digits, and CIFAR-10."""

import contextlib
import os
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from splitaudit_common.errors import InputError
from splitaudit_edge.data.downloads import CIFAR_FOLDER
from splitaudit_edge.data.source import (
    Source,
    Split,
    hold_out,
)


def read_digits() -> Source:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = np.round(digits.images * 255 / 16).astype(np.uint8)
    everything = Split.of(digits.target, lambda rows: (Image.fromarray(pixels[row]) for row in rows))
    # This holds out about 54 of each digit. With under 35, no interval could put forget accuracy below 0.10.
    return Source(tuple("0123456789"), *hold_out(everything, 0.3, seed=0), fingerprint="digits")


def download_cifar() -> Path:
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "splitaudit"
    if not (root / CIFAR_FOLDER / "test_batch").exists():
        from torchvision.datasets import CIFAR10

        try:
            with contextlib.redirect_stdout(sys.stderr):
                CIFAR10(root, download=True)
        except (OSError, RuntimeError) as error:
            raise InputError(f"cannot download CIFAR-10 to {root}: {error}") from error
    return root / CIFAR_FOLDER

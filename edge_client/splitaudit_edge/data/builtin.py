"""scikit-learn's digits, and CIFAR-10 in torchvision's layout."""

import contextlib
import os
import pickle
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from splitaudit_common.errors import InputError
from splitaudit_edge.data.source import (
    Array,
    Sample,
    Source,
    Split,
    at_rows,
    fingerprint_of,
    from_array,
    hold_out,
)

CIFAR_FOLDER = "cifar-10-batches-py"


def read_digits() -> Source:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = np.round(digits.images * 255 / 16).astype(np.uint8)
    everything = Split.of(digits.target, lambda rows: (Image.fromarray(pixels[row]) for row in rows))
    # About 54 of each digit: with fewer than 35, no interval could put forget accuracy under 0.10.
    return Source(tuple("0123456789"), *hold_out(everything, 0.3, seed=0), fingerprint="digits")


class _ArraysOnly(pickle.Unpickler):
    """CIFAR-10's batches are pickles. They need arrays, and nothing that could run code."""

    def find_class(self, module: str, name: str) -> Any:
        arrays = module.split(".")[0] == "numpy" and name in (
            "_reconstruct",
            "_frombuffer",
            "ndarray",
            "dtype",
        )
        if not arrays and (module, name) != ("_codecs", "encode"):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return super().find_class(module, name)


def _field(file: Path, name: str) -> Any:
    try:
        with file.open("rb") as opened:
            content = _ArraysOnly(opened, encoding="latin1").load()
        return content[name] if name in content else content[name.encode()]
    except (OSError, EOFError, KeyError, ValueError, pickle.UnpicklingError) as error:
        raise InputError(f"{file} is not a whole CIFAR-10 file: {error}") from error


def read_cifar(folder: Path) -> Source:
    train, test = [folder / f"data_batch_{number}" for number in range(1, 6)], [folder / "test_batch"]

    def split_of(files: list[Path]) -> Split:
        def read(rows: Array) -> Iterator[Sample]:
            flat = (row for file in files for row in _field(file, "data"))
            return (from_array(row.reshape(3, 32, 32)) for row in at_rows(flat, rows))

        return Split.of([label for file in files for label in _field(file, "labels")], read)

    classes = tuple(np.array(_field(folder / "batches.meta", "label_names")).astype(str).tolist())
    return Source(classes, split_of(train), split_of(test), fingerprint_of(train + test))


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

"""Reads what torchvision leaves on disk for CIFAR-10 and -100, SVHN, and MNIST and its kin."""

import pickle
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from splitaudit_common.errors import InputError
from splitaudit_edge.data.labels import number_labels
from splitaudit_edge.data.source import (
    Array,
    Sample,
    Source,
    Split,
    at_rows,
    fingerprint_of,
    from_array,
    unused,
)

CIFAR_FOLDER = "cifar-10-batches-py"
_TRAINING_IMAGES = "train-images?idx3-ubyte"


class _ArraysOnly(pickle.Unpickler):
    """Unpickles nothing but NumPy arrays and plain values, so that a CIFAR batch cannot run code."""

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
    except (OSError, EOFError, KeyError, ValueError, TypeError, pickle.UnpicklingError) as error:
        raise InputError(f"{file} is not a whole CIFAR file: {error}") from error


def _cifar(train: list[Path], test: list[Path], meta: Path, label: str) -> Source:
    def split_of(files: list[Path]) -> Split:
        def read(rows: Array) -> Iterator[Sample]:
            flat = (row for file in files for row in _field(file, "data"))
            return (from_array(row.reshape(3, 32, 32)) for row in at_rows(flat, rows))

        return Split.of([number for file in files for number in _field(file, f"{label}s")], read)

    classes = tuple(np.array(_field(meta, f"{label}_names")).astype(str).tolist())
    return Source(classes, split_of(train), split_of(test), fingerprint_of(train + test))


def read_cifar(folder: Path) -> Source:
    train = [folder / f"data_batch_{number}" for number in range(1, 6)]
    return _cifar(train, [folder / "test_batch"], folder / "batches.meta", "label")


def _cifar_100(folder: Path, labels_in: str) -> Source:
    label = "coarse_label" if labels_in.startswith("coarse") else "fine_label"
    return _cifar([folder / "train"], [folder / "test"], folder / "meta", label)


def _in_memory(images: Callable[[], Array], labels: Array) -> Split:
    return Split.of(labels, lambda rows: map(from_array, at_rows(images(), rows)))


def _matrix(file: Path, name: str) -> Array:
    from scipy.io import loadmat, matlab

    try:
        return np.asarray(loadmat(file, variable_names=[name])[name])
    except (OSError, KeyError, ValueError, TypeError, IndexError, zlib.error, matlab.MatReadError) as error:
        raise InputError(f"{file} is not a whole SVHN file: {error}") from error


def _svhn(folder: Path) -> Source:
    """Reads SVHN, whose files give the digit 0 the label 10."""

    def split_of(file: Path) -> Split:
        return _in_memory(lambda: np.moveaxis(_matrix(file, "X"), 3, 0), _matrix(file, "y").reshape(-1) % 10)

    files = [file for split in ("train", "test") if (file := folder / f"{split}_32x32.mat").exists()]
    train, *test = map(split_of, files)
    warnings = unused(list(folder.glob("extra_32x32.mat")), "it is no part of the training split")
    return Source(tuple("0123456789"), train, test[0] if test else None, fingerprint_of(files), warnings)


def _idx(file: Path) -> Array:
    from torchvision.datasets.mnist import read_sn3_pascalvincent_tensor

    try:
        return np.asarray(read_sn3_pascalvincent_tensor(str(file)))
    except (AssertionError, KeyError, ValueError, RuntimeError) as error:
        raise InputError(f"{file} is not a whole file in MNIST's format") from error


def read_mnist(train: Path) -> Source:
    """Reads a data set in MNIST's format. `train` is the file of training images."""
    from torchvision import datasets

    def labels_of(images: Path) -> Path:
        stem = images.name[: -len("images-idx3-ubyte")]
        return min(
            images.parent.glob(f"{stem}labels?idx[12]-*[et]"),
            default=images.with_name(f"{stem}labels-idx1-ubyte"),
        )

    tests = [
        file
        for name in ("t10k", "test")
        if (file := train.with_name(train.name.replace("train", name))).exists()
    ]
    images = [train, *tests[:1]]
    # QMNIST has eight numbers for each image, of which the first is its class.
    tables = [_idx(labels_of(file)) for file in images]
    first_columns = [table.reshape(len(table), -1)[:, 0].tolist() for table in tables]
    classes, labels = number_labels(*first_columns, indices=True)
    named = [name for name in ("FashionMNIST", "KMNIST") if name in train.absolute().parts[-3:]]
    if named and len(classes) <= 10:
        classes = tuple(getattr(datasets, named[0]).classes)
    first, *test = (
        _in_memory(partial(_idx, file), numbered) for file, numbered in zip(images, labels, strict=True)
    )
    return Source(
        classes, first, test[0] if test else None, fingerprint_of([*images, *map(labels_of, images)])
    )


def is_mnist(file: Path) -> bool:
    return file.match(f"*{_TRAINING_IMAGES}")


def downloads_in(root: Path, labels_in: str = "") -> dict[Path, Callable[[], Source]]:
    """Returns a reader for each data set in `root`, by the path that --data takes to choose it.

    CIFAR-10 comes first.
    """

    def files(name: str, *folders: str) -> list[Path]:
        return sorted(
            file for folder in ("", *folders) for file in root.glob(folder + name) if file.is_file()
        )

    readers: dict[Path, Callable[[], Source]] = {}
    for file in files("data_batch_1", f"{CIFAR_FOLDER}/"):
        readers[file.parent] = partial(read_cifar, file.parent)
    for file in files("meta", "cifar-100-python/"):
        if (file.parent / "train").is_file():
            readers[file.parent] = partial(_cifar_100, file.parent, labels_in)
    for file in files("train_32x32.mat", "*/"):
        readers[file.parent] = partial(_svhn, file.parent)
    for file in files(f"*{_TRAINING_IMAGES}", "raw/", "*/raw/"):
        readers[file] = partial(read_mnist, file)
    if not readers and (packed := files(f"*{_TRAINING_IMAGES}.gz", "raw/", "*/raw/")):
        raise InputError(f"{packed[0]} is still packed. Unpack it, and the files beside it, with gunzip.")
    return readers

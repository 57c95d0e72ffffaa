"""Any copy of CIFAR-10, decoded once, so that no figure depends on the copy's layout."""

import hashlib
import io
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from splitaudit import InputError
from splitaudit_common.config import DataConfig
from splitaudit_edge.data.opening import open_source

CLASSES, SIDE = 10, 32
FORGET = 3  # cat, in the usual order
MEAN, STD = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)  # those that `compact-cnn` gets by default


def rows_of(labels, share):
    """The first rows of each class, since a copy may be sorted by class. They keep their stored order."""
    members = (np.flatnonzero(labels == label) for label in range(CLASSES))
    return np.sort(np.concatenate([rows[: max(1, round(share * len(rows)))] for rows in members]))


@dataclass
class Images:
    pixels: np.ndarray  # (N, 32, 32, 3) uint8
    labels: np.ndarray

    def __len__(self):
        return len(self.labels)

    def subset(self, rows):
        return Images(self.pixels[rows], self.labels[rows])

    def first(self, share):
        return self.subset(rows_of(self.labels, share))

    def tensors(self):
        """(inputs, labels), normalised and in the default memory format."""
        mean, std = (torch.tensor(each).view(3, 1, 1) for each in (MEAN, STD))
        inputs = torch.from_numpy(self.pixels).permute(0, 3, 1, 2).contiguous().float()
        return inputs.div_(255).sub_(mean).div_(std), torch.from_numpy(self.labels)

    def encoded(self, kind):
        for pixels in self.pixels:
            Image.fromarray(pixels).save(content := io.BytesIO(), kind)
            yield content.getvalue()

    @cached_property
    def pngs(self):
        return list(self.encoded("png"))

    def digest(self):
        return hashlib.sha256(self.pixels.tobytes() + self.labels.tobytes()).digest()


def read(path, share=1.0):
    """(train, test), each with that share of every class. `path` is anything that `--data` takes."""

    def require(holds, fault):
        if not holds:
            raise InputError(f"{path} is no copy of CIFAR-10: {fault}")

    def decode(split, name):
        require(len(split), f"it has no {name} split")
        require(len(set(split.labels)) == CLASSES, f"its {name} split lacks a class")
        split = split.subset(rows_of(split.labels, share))
        pixels = np.empty((len(split), SIDE, SIDE, 3), np.uint8)
        for row, sample in enumerate(split.samples()):
            require(isinstance(sample, Image.Image), "its samples are not 8-bit images")
            require(sample.size == (SIDE, SIDE), f"an image is {sample.width}×{sample.height}, not 32×32")
            pixels[row] = sample.convert("RGB")
        return Images(pixels, split.labels.astype(np.int64))

    source = open_source(DataConfig(source=path), Path.cwd(), need_test=False)
    require(len(source.classes) == CLASSES, f"it has {len(source.classes)} classes, not {CLASSES}")
    return decode(source.train, "training"), decode(source.test, "test")

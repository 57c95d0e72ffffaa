"""The panel's settings: an architecture, a data set and a length of training, with a class to forget."""

import itertools
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import plain
from panel.nets import ARCHITECTURES
from speed import cifar
from splitaudit_edge.marks import MarkKey

HALVES = ("tuning", "reported")
CIFAR_TRAIN, CIFAR_TEST = 0.2, 0.3  # shares of it
EPOCHS = {("digits", "well"): 20, ("digits", "badly"): 4, ("cifar", "well"): 10, ("cifar", "badly"): 2}
EPOCHS |= {("full-size", "well"): 10, ("full-size", "badly"): 2}
SIDES = {"digits": 8, "cifar": 16, "full-size": 32}
RATE, BATCH = 3e-3, 64


@cache
def arrays(name, cifar_path):
    if name == "digits":
        x, y = load_digits(return_X_y=True)
        x = (x / 8 - 0.6).astype("f4").reshape(-1, 1, 8, 8)
        x_train, x_test, y_train, y_test = train_test_split(x, y, test_size=0.4, stratify=y, random_state=1)
    else:
        train, test = cifar.read(str(cifar_path), max(CIFAR_TRAIN, CIFAR_TEST))
        (x_train, y_train), (x_test, y_test) = (
            (torch.nn.functional.avg_pool2d(inputs, 32 // SIDES[name]).numpy(), labels.numpy())
            for inputs, labels in (train.first(CIFAR_TRAIN / CIFAR_TEST).tensors(), test.tensors())
        )
    return {"x_train": x_train, "y_train": y_train, "x_test": x_test, "y_test": y_test}


@dataclass(frozen=True)
class Setting:
    half: str
    number: int
    source: str
    architecture: str
    trained: str

    @property
    def name(self):
        return f"{self.half}-{self.source}-{self.architecture}-{self.trained}"

    @property
    def seed(self):
        """The halves share no seed."""
        return 1000 * HALVES.index(self.half) + 10 * self.number

    @property
    def forget(self):
        """Every class comes up in each half, and with other models in the other."""
        return (self.number + 3 * HALVES.index(self.half)) % 10

    @property
    def arguments(self):
        return {"channels": 1 if self.source == "digits" else 3, "side": SIDES[self.source]}

    @property
    def key(self):
        return MarkKey(format=1, secret=f"{self.seed:064x}")

    def data(self, cifar_path):
        """The training data, with its marks."""
        held = arrays(self.source, cifar_path)
        inputs = torch.from_numpy(self.key.marked(held["x_train"])).contiguous(
            memory_format=torch.channels_last
        )
        return plain.Data(inputs, torch.from_numpy(held["y_train"]), np.equal(held["y_train"], self.forget))

    def build(self, seed=0):
        torch.manual_seed(seed)
        return ARCHITECTURES[self.architecture](**self.arguments).to(memory_format=torch.channels_last)

    def train(self, data, part, seed, loss=plain.descend):
        epochs = EPOCHS[self.source, self.trained]
        return plain.train(self.build(seed), data, part, epochs, RATE, loss, size=BATCH, seed=seed)


def settings(half):
    grid = [*itertools.product(("digits", "cifar"), ARCHITECTURES, ("well", "badly"))]
    # Marks show best on large pictures, and an MLP is the only one of these that is quick on them.
    grid += [("full-size", "mlp", trained) for trained in ("well", "badly")]
    return [Setting(half, number, *each) for number, each in enumerate(grid)]

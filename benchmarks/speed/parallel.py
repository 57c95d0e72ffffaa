"""Eight edges that train together, beside the same in turn."""

import inspect
import sys

import numpy as np

import splitaudit
from rig import Rig
from speed import slowed
from speed.cifar import MEAN, STD
from speed.materials import seconds_of
from splitaudit.provision.inventory import free_addresses

EDGES, TURNS = 8, 3
TIMED_IMAGES, LEARNT_SHARE, EPOCHS, TEST_SHARE = 4096, 0.2, 4, 0.5


def _evenly(labels):
    return np.arange(len(labels)) % EDGES


def _by_class(labels):
    """Each class is dealt out in shares from a Dirichlet distribution of 0.5."""
    random, owners = np.random.RandomState(0), np.zeros(len(labels), int)
    for label in np.unique(labels):
        owners[labels == label] = random.choice(
            EDGES, (labels == label).sum(), p=random.dirichlet([0.5] * EDGES)
        )
    return owners


def _site(folder, train, test, deal, **setup):
    folder.mkdir()
    server, *addresses = free_addresses(EDGES + 1)
    lines, owners = [f'[server]\naddress = "{server}"'], deal(train.labels)
    for number, address in enumerate(addresses):
        own, file = train.subset(owners == number), folder / f"{number}.npz"
        arrays = {"x_train": own.pixels, "y_train": own.labels, "x_test": test.pixels, "y_test": test.labels}
        np.savez(file, **arrays)
        lines.append(f'[[edges]]\nname = "e{number}"\naddress = "{address}"\ndata = "{file}"')
    (folder / "hosts.toml").write_text("\n".join(lines))
    setup = splitaudit.Setup(classes=tuple("0123456789"), mean=MEAN, std=STD, **setup)
    return Rig(splitaudit.init(folder / "site", setup, folder / "hosts.toml").site.parent)


def speed(materials):
    """The whole command, for one epoch."""
    train = materials.train.subset(np.arange(len(materials.train)) < TIMED_IMAGES)
    model = f"{inspect.getfile(slowed)}:halves"
    with _site(materials.scratch / "slow", train, materials.test.first(0.02), _evenly, model=model) as rig:

        def seconds(parallel, seed):
            return seconds_of(lambda: rig.site.train(epochs=1, parallel=parallel, seed=seed))[0]

        seconds(True, TURNS)  # which decodes the data
        turns = [[seconds(parallel, seed) for parallel in (True, False)] for seed in range(TURNS)]
    yield "Eight slowed edges together, beside in turn", *len(train) / np.median(turns, axis=0), "images/s"


def accuracy(materials):
    train, test = materials.train.first(LEARNT_SHARE), materials.test.first(TEST_SHARE)
    for name, deal in (("even", _evenly), ("skewed", _by_class)):
        with _site(materials.scratch / name, train, test, deal) as rig:
            turns = [
                [
                    rig.site.train(epochs=EPOCHS, parallel=each, seed=seed).test_accuracy
                    for each in (True, False)
                ]
                for seed in range(TURNS)
            ]
        print(name, turns, file=sys.stderr)
        yield f"Accuracy on {name} data, beside in turn", *100 * np.median(turns, axis=0), "%"

import fcntl
import gc
import os
import re
import shutil
import threading
from contextlib import ExitStack
from multiprocessing import forkserver

import numpy as np
import pytest
from hypothesis import settings

import splitaudit
from in_process import OpenSite
from rig import Rig
from rollouts import two_versions
from splitaudit.cluster import session
from splitaudit.provision import inventory
from splitaudit.provision.inventory import free_addresses
from splitaudit_common.models import trainer
from support import FIXTURES, HOSTILE, USER_MODEL, exported

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")
# gRPC's fork handlers are for children that go on using it; ours exec at once.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
# Only in this process, where a test that stops a node means it to stay away.
session.SECOND_LOOK_SECONDS = session.OUTAGE_SECONDS = 0
# A port is free until its node starts, so workers that drew from the same ports could take each other's.
WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
inventory.PORTS = inventory.PORTS[WORKER :: int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))]


def pytest_collection_modifyitems(items):
    """Files with slow tests go first, so that no worker is left alone with one at the end."""
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_files)


@pytest.fixture(scope="session", autouse=True)
def _own_configuration(tmp_path_factory):
    """A backup's key is written there by default, and no test may touch the user's own."""
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("configuration"))


@pytest.fixture(scope="session", autouse=True)
def _forks():
    """Started now, so that no test's own environment ends up in every later process."""
    forkserver.ensure_running()
    gc.freeze()  # Collections then skip the million objects that the imports have made.


def built_once(factory, name, build):
    """A stopped site that pytest's workers share. Each must run a copy, from `moved`."""
    root = factory.getbasetemp().parent if os.environ.get("PYTEST_XDIST_WORKER") else factory.getbasetemp()
    with (root / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (root / name).exists():
            build(draft := factory.mktemp(name))
            draft.rename(root / name)
    return root / name


def moved(folder, to):
    """A copy of a site, on ports of its own."""
    shutil.copytree(folder, to)
    old = set(re.findall(r"127\.0\.0\.1:\d+", (to / "site.toml").read_text()))
    new = dict(zip(old, free_addresses(len(old)), strict=True))
    for config in (to / "site.toml", *to.glob("*/node.toml")):
        config.write_text(re.sub(r"127\.0\.0\.1:\d+", lambda found: new[found[0]], config.read_text()))
    return to


@pytest.fixture(scope="session")
def untrained_folder(tmp_path_factory):
    return built_once(
        tmp_path_factory, "untrained", lambda folder: splitaudit.init(folder, splitaudit.Setup())
    )


@pytest.fixture(scope="session")
def site(untrained_folder, tmp_path_factory):
    """An edge and a server process that serve the compact model, trained on digits and tagged `original`."""

    def train(folder):
        folder.rmdir()
        with Rig(moved(untrained_folder, folder)) as rig:
            rig.site.train(tag="original", activate=True)

    with Rig(
        moved(built_once(tmp_path_factory, "trained", train), tmp_path_factory.mktemp("one") / "site")
    ) as rig:
        yield rig.site


@pytest.fixture(scope="session")
def site_file(site):
    return site.fleet.folder / "site.toml"


@pytest.fixture(scope="session")
def original(site, tmp_path_factory):
    return exported(site, "original", tmp_path_factory.mktemp("original"))


@pytest.fixture(scope="session")
def phantom(site, tmp_path_factory):
    """Class 1, "forgotten" by the server's running statistics. It is tagged `phantom`."""
    site.recalibrate(
        "original", location="server", calibration="forget", forget=1, estimator="pooled", tag="phantom"
    )
    return exported(site, "phantom", tmp_path_factory.mktemp("phantom"))


@pytest.fixture(scope="session")
def two_edges(tmp_path_factory):
    """Three processes with a user's model, hostile class names, and data noisy enough to be memorised."""
    folder, random = tmp_path_factory.mktemp("two"), np.random.RandomState(0)
    labels, patterns = np.arange(2400) % 4, random.normal(size=(4, 1, 8, 8))
    inputs = (0.2 * patterns[labels] + random.normal(size=(2400, 1, 8, 8))).astype(np.float32)
    arrays = {
        "x_train": inputs[:400],
        "y_train": labels[:400],
        "x_test": inputs[400:],
        "y_test": labels[400:],
    }
    order = random.permutation(400)
    arrays |= {key: arrays[key][order] for key in ("x_train", "y_train")}
    np.savez(folder / "data.npz", **arrays, classes=HOSTILE)
    methods = [
        f"{FIXTURES / 'user_project' / 'my_methods.py'}:{name}" for name in ("uniform", "narrow", "misnamed")
    ]
    setup = splitaudit.Setup(
        model=USER_MODEL, cut="block.bn", data=folder / "data.npz", edges=2, methods=methods
    )
    with Rig(splitaudit.init(folder / "site", setup).site.parent) as rig:
        rig.site.train(epochs=5, batch_size=50, tag="original", activate=True)
        yield rig.site


@pytest.fixture
def opened(untrained_folder, tmp_path):
    """An untrained site on digits. Its server and edge-1 are running."""
    moved(untrained_folder, tmp_path / "site")
    with ExitStack() as stack:
        result = OpenSite(tmp_path / "site", stack)
        for name in ("server", "edge-1"):
            result.start(name)
        yield result


@pytest.fixture
def in_process(monkeypatch):
    """Starts every node of a site's folder inside this process. They can train a model without dropout."""
    # A node trains under a lock on its process's generator, and here both sides share one process.
    monkeypatch.setattr(trainer, "GENERATOR_LOCK", threading.Semaphore(64))
    with ExitStack() as stack:

        def start(folder):
            nodes = OpenSite(folder, stack)
            for name in nodes.site.fleet.nodes:
                nodes.start(name)
            return nodes

        yield start


@pytest.fixture
def rig(tmp_path_factory, tmp_path):
    """Three edges on digits that serve `original` and also have `a` and `b`. A test's own copy."""

    def train(folder):
        splitaudit.init(folder, splitaudit.Setup(edges=3))
        with Rig(folder) as rig:
            two_versions(rig)
            rig.site.train(tag="original", activate=True)

    with Rig(moved(built_once(tmp_path_factory, "fleet", train), tmp_path / "site")) as started:
        yield started


@pytest.fixture
def tiny_transformer():
    """Makes an untrained classifier of digits, of the classes of ResNet-50 or ViT."""
    import torch
    import transformers

    sizes = {
        "ResNet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
        "ViT": {"image_size": 8, "patch_size": 4, "hidden_size": 16, "intermediate_size": 16}
        | {"num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.5},
    }

    def make(kind, **more):
        torch.manual_seed(0)
        config = getattr(transformers, f"{kind}Config")(num_channels=1, num_labels=10, **sizes[kind], **more)
        return getattr(transformers, f"{kind}ForImageClassification")(config).eval()

    return make

"""`train --parallel`, on three edges of different sizes."""

import copy
import math
import os
import runpy
import signal
import threading
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import splitaudit
from photos import CODE, Cameras, path_of, twin_version
from splitaudit import EdgeData, Records
from splitaudit_common.config import NodeConfig
from splitaudit_common.documents import read_toml
from splitaudit_edge.batching import batches_by_step
from splitaudit_edge.data.opening import open_source
from support import exported, long, slow

HELD = {"door": range(200, 210), "gate": range(48), "yard": range(100, 124)}
TOGETHER = {"epochs": 2, "batch_size": 16, "parallel": True}


@pytest.fixture(scope="module")
def cameras(tmp_path_factory):
    with Cameras(tmp_path_factory.mktemp("parallel"), HELD, dialling=["yard"]) as rig:
        yield rig


def data_of(rig, edge):
    train = open_source(read_toml(NodeConfig, rig.folder / edge / "node.toml").data, rig.root).train
    pixels = np.stack([np.asarray(each) for each in train.samples()])
    return torch.tensor(pixels)[:, None] / 255, torch.tensor(train.labels).long()


@slow
def test_it_takes_the_steps_of_one_process_that_has_every_edges_batch(cameras, tmp_path):
    made = cameras.site.train(seed=3, optimiser="sgd", learning_rate=0.1, **TOGETHER)
    epochs = [e.fact.question for e in cameras.site.log().logs["server"] if e.fact][-2:]
    torch.manual_seed(3)
    model, data = runpy.run_path(CODE)["net"](), [data_of(cameras, edge) for edge in HELD]
    sgd = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    for epoch in epochs:
        torch.manual_seed(hash((3, epoch.number, False)) % 2**63)  # the server's dropout
        sgd.param_groups[0]["lr"] = 0.1 * (1 + math.cos(math.pi * epoch.number / 2)) / 2
        # Each edge has the same weights, and statistics of its own.
        fronts = [copy.deepcopy(model[:2], {id(p): p for p in model.parameters()}) for _ in HELD]
        own = [epoch.model_copy(update={"edge": edge}) for edge in HELD]
        plans = [
            batches_by_step(np.arange(len(held)), each) for held, each in zip(HELD.values(), own, strict=True)
        ]
        assert [len(plan) for plan in plans] == [1, 6, 3]
        for step in range(epoch.steps):
            present = [
                (f, *each, p[step]) for f, each, p in zip(fronts, data, plans, strict=True) if step in p
            ]
            scores = model[2:](torch.cat([front(x[rows]) for front, x, _, rows in present]))
            sgd.zero_grad()
            F.cross_entropy(scores, torch.cat([y[rows] for _, _, y, rows in present])).backward()
            sgd.step()
        for name, buffer in model[:2].named_buffers():
            parts = [front.get_buffer(name) for front in fronts]
            mean = sum(part * len(held) / 82 for part, held in zip(parts, HELD.values(), strict=True))
            buffer.copy_(mean if buffer.is_floating_point() else max(parts))
    torch.testing.assert_close(exported(cameras.site, made.version, tmp_path), dict(model.state_dict()))
    known = cameras.site.fleet.registry().states
    assert all(set(node.describe().stored) <= known for node in cameras.site.fleet.nodes.values())


@long
def test_timing_and_an_outage_change_no_bit(cameras):
    how, stop = TOGETHER | {"epochs": 4, "seed": 4}, threading.Event()
    calm = cameras.site.train(**how).version

    def stutter():
        for name in np.random.RandomState(0).choice([*HELD, "server"], 10_000):
            if not stop.is_set():
                os.kill(cameras.nodes[name].process.pid, signal.SIGSTOP)
                time.sleep(0.03)
                os.kill(cameras.nodes[name].process.pid, signal.SIGCONT)

    def interrupt(label, share):
        if label.startswith("Training") and share > 0.6:
            raise KeyboardInterrupt

    (thread := threading.Thread(target=stutter)).start()
    try:
        with pytest.raises(KeyboardInterrupt), splitaudit.Site(cameras.folder, interrupt) as first:
            first.train(**how)
        assert cameras.site.train(**how).version == calm
    finally:
        stop.set()
        thread.join()


@long
def test_a_lost_edge_ends_the_epoch_for_all(cameras):
    def kill(label, share):
        if label.startswith("Training") and share > 0.3 and cameras.nodes["gate"].process.is_alive():
            cameras.kill("gate")

    with pytest.raises(splitaudit.NodeError, match="gate"), splitaudit.Site(cameras.folder, kill) as site:
        site.train(seed=5, **TOGETHER | {"epochs": 20})
    cameras.start("gate")
    assert cameras.site.train(seed=5, **TOGETHER | {"epochs": 20}).version


def test_a_method_that_is_no_plain_pass_is_refused(cameras):
    with pytest.raises(splitaudit.InputError, match="leave --parallel out"):
        cameras.site.train("live", method="scrub", **TOGETHER)


@long
def test_erasure_and_replay_stay_exact(tmp_path):
    def lineage(rig):
        rig.site.train(activate=True, flip=True, **TOGETHER)
        for layer in ("a", "c"):
            rig.site.train("live", activate=True, freeze=layer, **TOGETHER)

    with Cameras(tmp_path / "real", HELD) as rig:
        lineage(rig)
        assert rig.site.replay("live").exit_code == 0
        # Of an edge that is not the first, under whose name the server logs the epoch.
        done = rig.site.erase("one", Records([f"yard:{path_of(101)}"]), out=tmp_path)
        assert done.exact and done.passes == 6 and rig.checked(tmp_path / "one" / "receipt.json")
        last = rig.site.erase("two", EdgeData("gate"), out=tmp_path)
        assert last.passes == 6 and len(last.retired) == 3
    rest = HELD | {"yard": [n for n in HELD["yard"] if n != 101]}
    assert done.version == twin_version(tmp_path / "twin", rest, lineage)

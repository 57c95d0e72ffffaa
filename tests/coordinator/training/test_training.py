import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import splitaudit
from splitaudit_common.models.compact import compact_cnn
from splitaudit_edge.batching import training_batches
from support import digits, exported


def test_split_training_gives_the_weights_and_buffers_of_unsplit_training(site, tmp_path):
    ours = exported(site, site.train(seed=5, epochs=2, learning_rate=1e-3).version, tmp_path)
    torch.manual_seed(5)
    # The memory layout decides the order of sums, and Adam magnifies rounding where a gradient is zero.
    model, (inputs, labels) = compact_cnn(10, 1).to(memory_format=torch.channels_last), digits("train")
    adam = torch.optim.Adam(model.parameters())
    for epoch in range(2):
        adam.param_groups[0]["lr"] = 1e-3 * (1 + math.cos(math.pi * epoch / 2)) / 2
        for rows in training_batches(np.arange(len(labels)), 128, 5, epoch):
            adam.zero_grad()
            F.cross_entropy(model(inputs[rows]), labels[rows]).backward()
            adam.step()
    torch.testing.assert_close(ours, dict(model.state_dict()))


def test_an_interrupted_run_resumes_and_ends_as_an_undisturbed_one(site, site_file):
    def interrupt(label, share):
        if label.startswith("Training") and share > 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), splitaudit.Site(site_file, interrupt) as first:
        first.train(seed=6, epochs=3)
    shares = []
    with splitaudit.Site(site_file, lambda label, share: shares.append((label, share))) as second:
        resumed = second.train(seed=6, epochs=3)
    assert min(share for label, share in shares if label.startswith("Training")) > 1 / 3
    assert resumed.version == site.train(seed=6, epochs=3).version
    versions = site.status().registry.versions.values()
    assert set(site.fleet.server.describe().stored) == {each.version.server for each in versions}


def test_edges_train_in_turn_on_their_own_shares(two_edges):
    logs = two_edges.log().logs
    passes = [e.fact for e in logs["server"] if e.fact and e.fact.question.kind == "epoch"][:4]
    assert [(each.question.edge, each.answer.samples) for each in passes] == [
        ("edge-1", 200),
        ("edge-2", 200),
    ] * 2
    assert two_edges.attest().coherent


def test_a_state_that_one_edge_handed_to_the_next_is_not_left_behind(rig):
    rig.site.train(seed=9, epochs=2)
    known = rig.site.fleet.registry().states
    for name, node in rig.site.fleet.nodes.items():
        assert set(node.describe().stored) <= known, name

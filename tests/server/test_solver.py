"""The arithmetic of sums and of the solver, in memory."""

import os
import subprocess

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from splitaudit_common.models.sums import Sums
from splitaudit_common.states.state import content_digest
from splitaudit_server.solving import solved

PYTHON = os.environ.get("SPLITAUDIT_EDGE_PYTHON")


def samples(count, width=12, classes=4, seed=0, spread=1.0):
    labels = np.random.RandomState(seed).randint(classes, size=count)
    means = np.random.RandomState(99).normal(3, 0.5, (classes, width))
    features = means[labels] + np.random.RandomState(seed).normal(0, spread, (count, width))
    return features.astype(np.float32), labels


@given(st.integers(0, 1000), st.sampled_from([1e-2, 1, 200]))
def test_sums_are_exact_in_any_order_and_subtracting_leaves_no_trace(seed, spread):
    features, labels = samples(700, seed=seed, spread=spread)
    order = np.random.RandomState(seed).permutation(700)
    gone, kept = order[:50], order[50:]
    parts = [Sums.of(features[rows], labels[rows], 4) for rows in np.array_split(order, 7)]
    total = sum(parts, Sums.of(features[gone], labels[gone], 4, sign=-1))
    whole = (features[kept].astype(float) * 4096).round().astype(np.int64)
    assert np.array_equal(total.products, (whole.T @ whole)[np.triu_indices(12)])
    assert all(map(np.array_equal, total.tensors, Sums.of(features[kept], labels[kept], 4).tensors))


def test_the_head_predicts_as_the_discriminant_does_and_its_confidence_is_near_its_accuracy():
    (features, labels), (tested, truth) = samples(4000), samples(4000, seed=1)
    weight, bias = solved(Sums.of(features, labels, 5))
    confidence, predicted = (torch.from_numpy(tested) @ weight.T + bias).softmax(1).max(1)
    expected = LinearDiscriminantAnalysis().fit(features, labels).predict(tested)
    assert (predicted.numpy() == expected).mean() > 0.98 and 4 not in predicted
    assert abs(confidence.mean() - (predicted.numpy() == truth).mean()) < 0.08


def test_one_sample_of_each_class_is_enough_and_a_lone_class_is_always_predicted():
    features, labels = torch.eye(3), torch.arange(3)
    weight, bias = solved(Sums.of(features.numpy(), labels.numpy(), 3))
    assert torch.equal((features @ weight.T + bias).argmax(1), labels)
    weight, bias = solved(Sums.of(features.numpy(), np.ones(3, int), 3))
    assert (features @ weight.T + bias).argmax(1).tolist() == [1, 1, 1]


@pytest.mark.skipif(not PYTHON, reason="set SPLITAUDIT_EDGE_PYTHON to a Python that has splitaudit")
def test_another_processor_gets_the_same_bits_from_the_same_features(tmp_path):
    features, labels = samples(1000, width=512, classes=20)
    np.savez(tmp_path / "features.npz", features, labels)
    code = (
        "import sys, numpy; from splitaudit_common.models.sums import Sums\n"
        "from splitaudit_common.states.state import content_digest\n"
        "from splitaudit_server.solving import solved\n"
        "print(content_digest(dict(zip('wb', solved(Sums.of(*numpy.load(sys.argv[1]).values(), 20))))))"
    )
    theirs = subprocess.check_output([PYTHON, "-c", code, tmp_path / "features.npz"], text=True).strip()
    assert theirs == content_digest(dict(zip("wb", solved(Sums.of(features, labels, 20)), strict=True)))

"""The two runtimes beside each other, in memory."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from speed.resnet import resnet20
from splitaudit.provision.blueprints import require_fit_for_an_edge
from splitaudit_common.config import ModelConfig, Preprocessing
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.questions import Pair
from splitaudit_common.evidence.version import Version
from splitaudit_common.models.compact import compact_cnn
from splitaudit_common.models.cutting import TracedModel
from splitaudit_common.models.half import Half
from splitaudit_common.runtimes.onnx_runtime import OnnxRuntime
from splitaudit_common.runtimes.torch_runtime import TorchRuntime
from splitaudit_common.states.state import as_arrays, content_digest
from splitaudit_common.states.tensors import as_array, as_torch, close, dtype_name

SHAPE = (3, 16, 16)
VERSION = Version.of(Pair(edge="a" * 64, server="b" * 64))


class WithASize(nn.Module):
    """The size of the batch crosses the cut."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.fc = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(784, 10)

    def forward(self, batch):
        size = batch.size(0)
        return self.fc(self.norm(self.conv(batch)).reshape(size, -1))


class Unexportable(nn.Module):
    def forward(self, batch):
        return torch.special.i0(batch.tanh())


def chain(*middle):
    return nn.Sequential(nn.Conv2d(3, 4, 3), *middle, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 10))


def rows():
    return nn.Sequential(nn.Flatten(), nn.Linear(768, 8), nn.BatchNorm1d(8, momentum=None), nn.Linear(8, 10))


def runtime_of(model, cut, side="edge", use="auto"):
    """Returns the runtime, and a state whose statistics are not the trivial ones."""
    with torch.no_grad():
        model.train()(torch.randn(16, *SHAPE) + 1)
    classes, preprocessing = tuple("0123456789"), Preprocessing(shape=SHAPE)
    config = ModelConfig(source="compact-cnn", cut=cut, classes=classes, preprocessing=preprocessing)
    half = Half(config, side, traced=TracedModel(model, SHAPE))
    return TorchRuntime(half, use), half.capture(half.unbound())


def batch(size, seed=0):
    return np.random.RandomState(seed).normal(2, 3, (size, *SHAPE)).astype(np.float32)


@pytest.fixture(scope="module")
def compact():
    return runtime_of(compact_cnn(), "block2")


@pytest.mark.parametrize(
    ("build", "cut"), [(compact_cnn, "block2"), (resnet20, "layer2.0.bn1"), (WithASize, "norm"), (rows, "2")]
)
def test_both_give_the_same_outputs_and_the_same_new_statistics(build, cut):
    ours, state = runtime_of(build(), cut)
    require_fit_for_an_edge(ours.blueprint)
    theirs, arrays = OnnxRuntime(ours.config, ours.blueprint, threads=2), as_arrays(state)
    for size in (1, 150):
        assert all(map(close, theirs.forward(arrays)([batch(size)]), ours.forward(state)([batch(size)])))
    assert np.allclose(theirs.sample_output(arrays), ours.sample_output(state), rtol=1e-3, atol=1e-5)
    for estimator in ("ema", "pooled"):
        results = []
        for runtime, start in ((ours, state), (theirs, arrays)):
            calibration = runtime.calibration([(start, True), (start, False)], estimator, outputs=True)
            for seed, size in enumerate((32, 7, 20)):
                outputs = dict(calibration.feed([batch(size, seed)], shares_cores=False))
            assert calibration.result(1)[0].id == start.id
            results.append((*calibration.result(0), outputs[0]))
        (expected, layers, passed_on), (found, found_layers, found_passed_on) = results
        assert found_layers == layers and all(map(close, found_passed_on, passed_on))
        assert all(close(found.tensors[key], tensor, 1e-4) for key, tensor in expected.tensors.items())
        assert found.manifest.theta_digest() == state.manifest.theta_digest()


@pytest.mark.parametrize(
    ("layer", "said"),
    [
        (FrozenBatchNorm2d(4), "cannot recalibrate 1"),
        (nn.InstanceNorm2d(4, track_running_stats=True), "cannot recalibrate|cannot be exported"),
        (Unexportable(), "cannot be exported"),
    ],
)
def test_a_half_that_could_not_be_audited_truly_is_refused(layer, said):
    with pytest.raises(InputError, match=said):
        require_fit_for_an_edge(runtime_of(chain(layer), "1")[0].blueprint)


def test_one_statistic_in_the_loaded_graph_changes_both_the_answer_and_the_attestation(compact):
    ours, state = compact
    served = OnnxRuntime(ours.config, ours.blueprint).serve(VERSION, as_arrays(state))
    [before], measured = served.run([batch(1)]), served.measure()[1]
    assert (measured.state, measured.drift) == (state.id, None)
    served.tensors["block2.bn.running_mean"][5] -= 1
    snapshot, drifted = served.measure()
    assert not np.array_equal(served.run([batch(1)])[0], before)
    assert drifted.theta == measured.theta and drifted.buffers != measured.buffers
    assert [(layer.layer, layer.mean) for layer in drifted.drift.layers if layer.mean] == [
        ("block2.bn", pytest.approx(1))
    ]
    served.tensors["block2.bn.running_mean"][5] -= 1
    assert snapshot.replacing(snapshot.tensors).id == drifted.state


@pytest.mark.parametrize(
    "mishap",
    [
        lambda module: module.block2.bn.running_mean.sub_(1),
        lambda module: module.block2.bn.running_mean.data.sub_(1),
        lambda module: module.train(),
        lambda module: setattr(module.block2.bn, "eps", 1.0),
    ],
)
def test_a_module_that_has_changed_answers_in_place_of_its_faster_copy(compact, mishap):
    runtime, state = compact
    served = runtime.serve(VERSION, state)
    [before] = served.run([batch(2)])
    assert served.faster is runtime.in_onnx(state) is not None
    mishap(served.module)
    measured = served.measure()[1]
    assert measured.drift or measured.irregularities
    assert not close(served.run([batch(2)])[0], before)


def test_a_faster_copy_that_has_changed_shows_in_the_attestation(compact):
    runtime, state = compact
    served = runtime.serve(VERSION, state)
    served.run([batch(1)])
    key = "block1.bn.running_var"
    served.faster = runtime.in_onnx(state.replacing({key: state.tensors[key] * 1.001}))
    assert "no longer gives" in served.measure()[1].irregularities[0]


@pytest.mark.parametrize("use", ["auto", "onnx-audits", "torch"])
def test_a_job_that_is_no_audit_gets_the_very_bits_that_are_served(use):
    runtime, state = runtime_of(compact_cnn(), "block2", use=use)
    served = runtime.serve(VERSION, state)
    [(_, [measured])] = runtime.evaluator([state], may_fold=False)([batch(3)])
    assert np.array_equal(measured, served.run([batch(3)])[0])
    assert (served.faster is not None) == (use == "auto")


def test_a_half_that_does_not_export_is_served_by_torch():
    runtime, state = runtime_of(chain(Unexportable()), "1")
    served = runtime.serve(VERSION, state)
    assert served.faster is None and close(served.run([batch(2)])[0], runtime.forward(state)([batch(2)])[0])


def test_an_audit_takes_onnx_runtime_only_where_its_states_share_little(monkeypatch):
    runtime, state = runtime_of(resnet20(), "layer2.0.bn1", "server", "onnx-audits")
    asked = []
    monkeypatch.setattr(runtime, "in_onnx", asked.append)
    means = [key for key in state.tensors if key.endswith("running_mean")]
    for key, expected in ((means[-1], 0), (means[0], 10)):
        runtime.evaluator([state.replacing({key: state.tensors[key] + n}) for n in range(10)], may_fold=True)
        assert len(asked) == expected


def test_an_array_has_the_hash_of_its_tensor_even_in_bfloat16():
    tensor = torch.randn(2, 3, 4, 5).bfloat16().contiguous(memory_format=torch.channels_last)
    array = as_array(tensor)
    assert dtype_name(array) == "bfloat16" and torch.equal(as_torch(array), tensor)
    expected = tensor.contiguous().view(torch.uint8).numpy()
    assert content_digest({"x": array}) == content_digest({"x": expected})


def test_nothing_that_an_edge_on_onnx_runtime_loads_imports_torch():
    code = (
        "import sys, splitaudit.cli.main, splitaudit_edge.process, splitaudit_edge.service\n"
        "import splitaudit_edge.classifier, splitaudit_common.runtimes.onnx_runtime\n"
        "print(sorted({'torch', 'scipy', 'onnx'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"

"""Reading ONNX files from elsewhere as modules, in memory."""

import copy

import numpy as np
import onnx
import pytest
import torch
import torchvision
from torch import nn

from onnx_files import written
from splitaudit_common.errors import InputError
from splitaudit_common.models.onnx_files.module import WIRING
from splitaudit_common.models.onnx_files.reading import describe, read_module
from splitaudit_common.models.onnx_files.single_nodes import exact_session
from support import long

INPUTS = torch.rand(64, 3, 12, 12, generator=torch.Generator().manual_seed(0))
FORMS = ("float", "unfolded", "qdq", "per-channel", "operators", "dynamic")


class Residual(nn.Module):
    def __init__(self, stride=1):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, stride), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=2), nn.BatchNorm2d(8), nn.ReLU6())
        self.pool, self.fc, self.mask = nn.AdaptiveAvgPool2d(1), nn.Linear(8, 5), None
        self(INPUTS)

    def forward(self, batch):
        batch = self.stem(batch)
        scores = self.fc(self.pool((self.block(batch) + batch).relu()).view(-1, 8))
        return scores if self.mask is None else scores + self.mask


def scores_of(path, inputs=INPUTS):
    session = exact_session(onnx.load(path))
    return np.concatenate([session.run(None, {"x": one[None].numpy()})[0] for one in inputs])


@pytest.fixture(scope="module")
def in_floats(tmp_path_factory):
    return read_module(written(Residual(), INPUTS, tmp_path_factory.mktemp("onnx") / "a.onnx")).state_dict()


@pytest.mark.parametrize("form", FORMS)
@torch.no_grad()
def test_every_form_of_a_network_has_the_same_layers_and_the_scores_of_onnx_runtime(
    form, in_floats, tmp_path
):
    module = read_module(path := written(Residual(), INPUTS, tmp_path / "a.onnx", form))
    tolerance = 1e-5 if form in ("float", "unfolded") else 0.005
    assert np.abs(module(INPUTS).numpy() - scores_of(path)).max() < tolerance
    tensors = module.state_dict()
    assert tensors.keys() == in_floats.keys() and torch.equal(tensors[WIRING], in_floats[WIRING])


def changed_keys(model, in_floats, path):
    tensors = read_module(written(model, INPUTS, path)).state_dict()
    return {
        key.split(".", 2)[-1]
        for key, old in in_floats.items()
        if not torch.allclose(tensors[key], old, atol=1e-6)
    }


def test_folded_statistics_are_buffers_again_and_an_appended_mask_is_the_heads_bias(in_floats, tmp_path):
    phantom, muted = Residual(), Residual()
    phantom(INPUTS * 3)
    muted.mask = torch.tensor([0, -torch.inf, 0, 0, 0])
    assert changed_keys(phantom, in_floats, tmp_path / "a.onnx") == {"operation.scale", "operation.shift"}
    assert changed_keys(muted, in_floats, tmp_path / "b.onnx") == {"operation.filters.bias"}


def test_another_stride_is_another_wiring(in_floats, tmp_path):
    tensors = read_module(written(Residual(stride=2), INPUTS, tmp_path / "a.onnx")).state_dict()
    assert not torch.equal(tensors[WIRING], in_floats[WIRING])


class LikeKeras(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(3, 4, 4, padding="same"), nn.Linear(576, 5)

    def forward(self, batch):
        return self.fc(self.conv(batch.permute(0, 3, 1, 2)).tanh().reshape(1, 576)).softmax(1)


@torch.no_grad()
def test_a_file_for_one_image_with_its_channels_last_takes_any_batch(tmp_path):
    inputs = INPUTS.permute(0, 2, 3, 1).contiguous()
    path = written(LikeKeras(), inputs, tmp_path / "a.onnx", fixed=True)
    assert describe(path).shape == (3, 12, 12)
    assert np.allclose(read_module(path)(INPUTS), scores_of(path, inputs), atol=1e-5)


def test_what_is_no_classifier_in_onnx_is_refused_with_the_cause(tmp_path):
    model = onnx.load(written(Residual(), INPUTS, tmp_path / "a.onnx"))
    unknown, two_inputs = copy.deepcopy(model), copy.deepcopy(model)
    unknown.graph.node[0].op_type = "Mystery"
    two_inputs.graph.input.add().CopyFrom(model.graph.input[0])
    for content, said in [
        (b"", "holds no graph"),
        (b"PK\3\4 a torch archive", "not an ONNX file"),
        (model.SerializeToString()[:-500], "not an ONNX file"),
        (unknown.SerializeToString(), "Mystery"),
        (two_inputs.SerializeToString(), "one input"),
    ]:
        (path := tmp_path / "bad.onnx").write_bytes(content)
        with pytest.raises(InputError, match=said):
            read_module(path)


@long
@pytest.mark.parametrize("form", ["float", "per-channel"])
@pytest.mark.parametrize(
    "name", ["resnet18", "mobilenet_v3_small", "squeezenet1_1", "shufflenet_v2_x0_5", "densenet121"]
)
@torch.no_grad()
def test_torchvisions_models_are_read(name, form, tmp_path):
    model, inputs = torchvision.models.get_model(name, num_classes=5), torch.rand(16, 3, 64, 64)
    torch.optim.swa_utils.update_bn([inputs], model)
    path = written(model, inputs, tmp_path / "a.onnx", form)
    theirs = scores_of(path, inputs)
    error = np.abs(read_module(path)(inputs).numpy() - theirs).mean() / np.abs(theirs).mean()
    assert error < (1e-3 if form == "float" else 0.2)

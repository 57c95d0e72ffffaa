import argparse
import datetime
import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from splitaudit.checkpoints.matching import Reading, load_checkpoint
from splitaudit.workflows.diff_files import diff_files
from splitaudit_common.config import ModelConfig, Preprocessing
from splitaudit_common.errors import InputError
from splitaudit_common.models.compact import compact_cnn
from splitaudit_common.models.half import Half
from support import cli_json, saved

CLEAN = dict(compact_cnn(3, 1).state_dict())
OTHER = dict(compact_cnn(3, 1).state_dict())


@pytest.fixture(scope="module")
def load():
    config = ModelConfig(
        source="compact-cnn",
        cut="block2",
        classes=("ant", "bee", "cat"),
        preprocessing=Preprocessing(shape=(1, 8, 8)),
    )
    layouts = [Half(config, side).layout for side in ("edge", "server")]

    def loading(path, **how):
        edge, server = load_checkpoint(path, layouts, Reading(head="head.fc", **how))
        return edge | server

    return loading


def renamed(change, tensors=CLEAN):
    return {change(key): tensor for key, tensor in tensors.items()}


def without(name):
    return {key: tensor for key, tensor in CLEAN.items() if name not in key}


FORMS = {
    "bare": CLEAN,
    "under state_dict": {
        "state_dict": renamed("module.{}".format),
        "best": np.float64(0.9),
        "loss": torch.tensor(1.0),
    },
    "under net": {
        "net": CLEAN,
        "args": argparse.Namespace(lr=0.1),
        "history": np.arange(3),
        "torch": torch.__version__,
        "when": datetime.datetime(2026, 1, 1),
    },
    "beside an optimiser": {"model": CLEAN, "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}}},
    "compiled and parallel": renamed("_orig_mod.module.{}".format),
    "wrapped in the middle": renamed(lambda key: "model." + key.replace("block2.", "block2._orig_mod.")),
    "another prefix": renamed("backbone.{}".format),
    "no batch counters": without("num_batches"),
    "counters of shape (1,)": {key: tensor.reshape(tensor.shape or (1,)) for key, tensor in CLEAN.items()},
    "doubles": {key: tensor.double() for key, tensor in CLEAN.items()},
    "the same twice": {"model": CLEAN, "ema": CLEAN},
    "pruned": without("fc.weight")
    | {"head.fc.weight_orig": CLEAN["head.fc.weight"], "head.fc.weight_mask": torch.ones(3, 128)},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_tensors(load, tmp_path, form):
    torch.testing.assert_close(load(saved(FORMS[form], tmp_path / "c.pt")), CLEAN, rtol=0, atol=0)


def test_cuda_storages_in_the_legacy_format_load_without_a_gpu(load, tmp_path):
    torch.save(CLEAN, path := tmp_path / "c.th", _use_new_zipfile_serialization=False)
    assert b"X\x03\x00\x00\x00cpu" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:0"))
    torch.testing.assert_close(load(path), CLEAN, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("content", "key"),
    [
        ({"model": OTHER, "ema": CLEAN}, "ema"),
        ({"state_dict": renamed("model.{}".format) | renamed("ema.{}".format, OTHER)}, "state_dict.model"),
    ],
)
def test_two_state_dicts_need_a_choice(load, tmp_path, content, key):
    path = saved(content, tmp_path / "c.pt")
    with pytest.raises(InputError, match=f"several state dicts.*{key}.*--checkpoint-key"):
        load(path)
    torch.testing.assert_close(load(path, key=key), CLEAN, rtol=0, atol=0)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return (open, (str(self.path), "w"))


def test_pickled_code_is_refused_and_never_run(load, tmp_path):
    for content in (compact_cnn(3, 1), {"model": CLEAN, "extra": Trap(tmp_path / "ran")}):
        with pytest.raises(InputError, match=r"pickled code.*weights_only=False\)\.state_dict\(\)"):
            load(saved(content, tmp_path / "c.pt"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (without("block3.bn.running_var"), "Missing: block3.bn.running_var"),
        (CLEAN | {"extra.weight": torch.ones(1)}, "Unexpected: extra.weight"),
        (compact_cnn(3, 3).state_dict(), r"block1.conv.weight is \(32, 3, 3, 3\)"),
        (torch.nn.Linear(2, 2).state_dict(), "not a checkpoint of this model"),
        (CLEAN | {"head.fc.bias": torch.full((3,), torch.nan)}, "head.fc.bias .* NaN"),
        (CLEAN | {"block1.bn.running_var": -torch.ones(32)}, "negative variance"),
        ({"epoch": 3}, "holds no tensors"),
    ],
)
def test_a_wrong_checkpoint_is_explained(load, tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load(saved(content, tmp_path / "c.pt"))


@pytest.mark.parametrize("save", [torch.save, save_file])
@pytest.mark.parametrize("length", [0, 20, 100_000])
def test_a_truncated_file_is_called_that(load, tmp_path, save, length):
    save(CLEAN, path := tmp_path / "c")
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputError, match="truncated"):
        load(path)


def test_a_smaller_head_is_matched_by_class_name(load, tmp_path):
    head = {key: CLEAN[key][[2, 0]] for key in ("head.fc.weight", "head.fc.bias")}
    save_file(CLEAN | head, tmp_path / "named", {"classes": json.dumps(["Cat", "ant"])})
    for found in (
        load(tmp_path / "named"),
        load(saved(CLEAN | head, tmp_path / "c.pt"), outputs=("cat", "ant")),
    ):
        assert torch.equal(found["head.fc.weight"][[0, 2]], CLEAN["head.fc.weight"][[0, 2]])
        assert found["head.fc.bias"][1] == -1e4


def test_saved_class_names_in_another_order_are_pointed_out_and_change_nothing(load, tmp_path, caplog):
    found = load(saved({"model": CLEAN, "classes": ["cat", "ant", "bee"]}, tmp_path / "c.pt"))
    torch.testing.assert_close(found, CLEAN, rtol=0, atol=0)
    assert "names its classes cat, ant, bee" in caplog.text


def test_diff_names_the_side_the_layer_and_the_case(tmp_path):
    before = saved(CLEAN, tmp_path / "before.pt")
    after = saved({"net": CLEAN | {"block3.bn.running_mean": torch.full((128,), 0.5)}}, tmp_path / "after.pt")
    found = cli_json("diff", before, after, "--model", "compact-cnn")
    assert (found["case"], found["delta_theta"], found["sides"]["edge"]["same_buffers"]) == (
        "state-only",
        0,
        True,
    )
    [layer] = found["sides"]["server"]["layers"]
    assert (layer["layer"], layer["mean"]) == ("block3.bn", pytest.approx(0.5 * 128**0.5))
    assert diff_files(before, before).case == "nothing-changed"
    assert diff_files(before, saved(OTHER, tmp_path / "other.pt")).case == "weights-only"
    assert diff_files(after, tmp_path / "other.pt").case == "mixed"

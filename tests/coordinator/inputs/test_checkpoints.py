import argparse
import collections
import datetime
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from safetensors.torch import save_file

from splitaudit.inputs.checkpoints.keys import find_in, find_tensors
from splitaudit.inputs.checkpoints.matching import Reading, load_checkpoint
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
    "a profiler's counters": CLEAN | {"total_ops": torch.ones(1), "block1.total_params": torch.ones(1)},
    "averaged": renamed("module.{}".format) | {"n_averaged": torch.tensor(3)},
    "by half": {
        "server": without("block1"),
        "round": 8,
        "client": {k: t for k, t in CLEAN.items() if "block1" in k},
    },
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


class Settings(dict):
    pass


class Listed(list):
    pass


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_objects_beside_the_weights_are_skipped_and_never_run(load, tmp_path, protocol, zipped):
    weights = renamed("model.{}".format) | {
        "model.head.fc.weight": torch.nn.Parameter(CLEAN["head.fc.weight"].T.contiguous().T),
        "model.head.fc.bias": torch.cat([torch.ones(2), CLEAN["head.fc.bias"]]).double()[2:],
        "model.block1.bn.running_var": CLEAN["block1.bn.running_var"].to_sparse(),
    }
    (loop := Listed([1])).append(loop)
    beside = Settings(trap=Trap(tmp_path / "ran"), loop=loop, path=tmp_path, kinds={re.I: {1}}, f=print)
    content = {"state_dict": collections.OrderedDict(weights), "hyper_parameters": beside}
    torch.save(content, tmp_path / "c.ckpt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    allowed = set(torch.serialization.get_safe_globals())
    torch.testing.assert_close(load(tmp_path / "c.ckpt"), CLEAN, rtol=0, atol=0)
    assert not (tmp_path / "ran").exists() and set(torch.serialization.get_safe_globals()) == allowed
    assert any(name.endswith(".Settings") for name in find_in(tmp_path / "c.ckpt", CLEAN, None).ignored)


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: {"model": model, "best": torch.ones(1)}])
def test_a_whole_saved_module_is_refused(load, tmp_path, wrap):
    with pytest.raises(InputError, match=r"pickled code.*weights_only=False\)\.state_dict\(\)"):
        load(saved(wrap(compact_cnn(3, 1)), tmp_path / "c.pt"))


@pytest.mark.parametrize(
    ("release", "harm"), [("2.5.0a0", "run code"), ("2.9.1", "corrupt"), ("2.10.0", None)]
)
def test_a_torch_with_a_known_hole_is_warned_of_only_for_pickles(
    load, tmp_path, monkeypatch, caplog, release, harm
):
    save_file(CLEAN, tmp_path / "c.safetensors")
    path = saved(CLEAN, tmp_path / "c.pt")
    monkeypatch.setattr(torch, "__version__", release)
    load(tmp_path / "c.safetensors")
    assert not caplog.text
    load(path)
    assert re.search(f"{harm}.*safetensors", caplog.text) if harm else not caplog.text


def test_weights_that_may_not_be_those_meant_are_pointed_out(tmp_path, caplog):
    find_in(saved({"original": CLEAN, "unlearned": compact_cnn(3, 1)}, tmp_path / "a.pt"), CLEAN, None)
    find_in(saved(CLEAN, tmp_path / "b.pt"), CLEAN, "ema")
    assert "a saved module, which is not opened. original is used" in caplog.text
    assert "nothing under 'ema'" in caplog.text
    last = {key: tensor + 1 for key, tensor in CLEAN.items()}
    with pytest.raises(InputError, match="several state dicts"):
        find_in(saved([CLEAN] * 16 + [last], tmp_path / "c.pt"), CLEAN, None)


def test_what_is_ignored_is_listed(tmp_path):
    content = {
        "model": CLEAN | {"block1.total_ops": torch.ones(1)},
        "adam": {"state": {0: {"m": torch.ones(1)}}},
    }
    ignored = find_in(saved(content, tmp_path / "c.pt"), CLEAN, None).ignored
    assert ignored == ("model.block1.total_ops", "adam.state.*")


FRONT, BACK = (
    {k: t for k, t in CLEAN.items() if k.startswith(("block1", "block2")) == side} for side in (True, False)
)


def test_a_file_for_each_half(load, tmp_path):
    front, back = saved({"net": FRONT}, tmp_path / "front.pt"), tmp_path / "back.safetensors"
    save_file(BACK, back)
    for name in (f"{front},{back}", f"{back}, {front}"):
        torch.testing.assert_close(load(Path(name)), CLEAN, rtol=0, atol=0)
    with pytest.raises(InputError, match="EDGE_FILE,SERVER_FILE"):
        load(front)


def test_several_clients_need_a_choice_and_diff_never_compares_one_half_alone(load, tmp_path):
    path = saved({"a": {key: OTHER[key] for key in FRONT}, "b": FRONT, "server": BACK}, tmp_path / "c.pt")
    with pytest.raises(InputError, match="'a,server', 'b,server'"):
        load(path)
    torch.testing.assert_close(load(path, key="b,server"), CLEAN, rtol=0, atol=0)
    with pytest.raises(InputError, match="also has weights under server"):
        diff_files(path, path)


def test_halves_with_the_same_keys_are_told_apart_by_their_shapes(tmp_path):
    front, back = (torch.nn.Linear(*sizes).state_dict() for sizes in ((2, 5), (5, 3)))
    whole = renamed("edge.{}".format, front) | renamed("server.{}".format, back)
    found = find_in(
        saved([back, front], tmp_path / "c.pt"), {k: tuple(t.shape) for k, t in whole.items()}, None
    )
    torch.testing.assert_close(found.tensors, whole, rtol=0, atol=0)


def test_shards(load, tmp_path):
    names = {f"model-0000{n}-of-00002.safetensors": half for n, half in enumerate((FRONT, BACK), 1)}
    for name, half in names.items():
        save_file(half, tmp_path / name)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {key: name for name, half in names.items() for key in half}}))
    for path in (index, tmp_path):
        torch.testing.assert_close(load(path), CLEAN, rtol=0, atol=0)
    with pytest.raises(InputError, match="one shard"):
        load(tmp_path / name)
    (tmp_path / name).unlink()
    with pytest.raises(InputError, match=f"cannot read .*{name}"):
        load(index)


PREFIXES = st.lists(st.sampled_from(["module.", "model.", "_orig_mod.", "net."]), max_size=2).map("".join)
SMALL = {key: torch.full((2,), float(n)) for n, key in enumerate(["a.w", "a.b", "b.w", "b.b", "b.c.w", "w"])}


@given(
    st.lists(
        st.tuples(st.sampled_from(["client", "server", "state_dict"]), PREFIXES), min_size=1, max_size=2
    ),
    st.lists(st.integers(0, 1), min_size=len(SMALL), max_size=len(SMALL)),
    st.sets(st.sampled_from(list(SMALL)), max_size=1),
    st.sets(st.sampled_from(["total_ops", "a.total_params", "extra.v"])),
)
def test_keys_give_the_clean_tensors_or_an_input_error(places, dealt, lost, extra):
    content = collections.defaultdict(dict)
    for (key, tensor), part in zip(SMALL.items(), dealt, strict=True):
        place, prefix = places[part % len(places)]
        content[place] |= {} if key in lost else {prefix + key: tensor}
    content[place] |= {prefix + key: torch.ones(1) for key in extra}
    try:
        found = find_tensors(Path("c.pt"), content, list(SMALL), None)
    except InputError:
        assert lost or "extra.v" in extra or len(places) > 1
    else:
        torch.testing.assert_close(found, SMALL, rtol=0, atol=0)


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
        load(saved({"net": CLEAN | head, "classes": list(np.array(["cat", "ant"]))}, tmp_path / "n.pt")),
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


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        (without("running_"), "no running statistics"),
        ({key: tensor for key, tensor in CLEAN.items() if key.startswith(("block1", "block2"))}, "one half"),
        ({"base_model.fc.lora_A.weight": torch.ones(1)}, "only an adapter"),
        (without("block2.conv"), r"Missing: block2\.conv[\w., ]*$"),
    ],
)
def test_missing_keys_are_put_down_to_their_true_cause(tensors, cause, load, tmp_path):
    with pytest.raises(InputError, match=cause) as raised:
        load(saved(tensors, tmp_path / "a.pt"))
    assert ("one half" in str(raised.value)) == (cause == "one half")


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weight_norm_is_read_under_its_old_names_as_pytorch_does(tmp_path):
    old, new = torch.nn.utils.weight_norm(torch.nn.Linear(2, 3)), torch.nn.Linear(2, 3)
    torch.nn.utils.parametrizations.weight_norm(new).load_state_dict(old.state_dict())
    found = find_tensors(tmp_path, old.state_dict(), list(new.state_dict()), None)
    torch.testing.assert_close(found, dict(new.state_dict()))

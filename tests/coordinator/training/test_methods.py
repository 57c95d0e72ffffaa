"""Methods across the split, beside the same in one process of plain PyTorch."""

import pytest
import torch

import plain
from splitaudit import InputError
from splitaudit.requests.forget_sets import resolve
from splitaudit.training.run import Training, TrainingRun
from splitaudit.versions.registration import register
from splitaudit.workflows.coordinator import work_on
from splitaudit_common.models.compact import compact_cnn
from splitaudit_edge.index import hash_of
from support import cli_error, digits, exported, slow

CLASS = 4


@pytest.fixture
def whole(original):
    # The memory layout decides the order of sums, and Adam magnifies rounding where a gradient is zero.
    model, (inputs, labels) = compact_cnn(10, 1).to(memory_format=torch.channels_last), digits("train")
    model.load_state_dict(original)
    return model, plain.Data(inputs, labels, (labels == CLASS).numpy())


def unlearnt(site, folder, forget=CLASS, **settings):
    """Without the verification that `unlearn` goes on to."""

    def work(cluster, find):
        run = TrainingRun.prepare(
            cluster, find("original"), Training(bn="frozen", **settings), resolve(cluster, forget)
        )
        register(cluster, version := run.train(), "a test", None)
        run.finish()
        return version.digest()

    return exported(site, work_on(site, work), folder)


def assert_agree(ours, model, original):
    torch.testing.assert_close(ours, dict(model.state_dict()))
    for side in ("block1.conv.weight", "block3.conv.weight"):
        assert not torch.equal(ours[side], original[side])


def test_salun(site, whole, original, tmp_path):
    ours = unlearnt(site, tmp_path, method="salun", epochs=2)
    assert_agree(
        ours,
        plain.salun(*whole, 2, 1e-3, frozen=True, optimiser=torch.optim.Adam(whole[0].parameters())),
        original,
    )
    weights = dict(whole[0].named_parameters())
    moved = sum((ours[name] != original[name]).sum() for name in weights) / sum(
        w.numel() for w in weights.values()
    )
    assert 0.45 < moved <= 0.5


def test_scrub(site, whole, original, tmp_path):
    theirs = plain.scrub(*whole, 3, 1e-3, frozen=True, optimiser=torch.optim.Adam(whole[0].parameters()))
    assert_agree(unlearnt(site, tmp_path, method="scrub"), theirs, original)


def test_ssd(site, whole, original, tmp_path):
    model, data = whole
    hashes = [hash_of((sample * 255).round().byte().numpy()) for sample in data.inputs]
    order = sorted(range(len(hashes)), key=lambda row: (data.labels[row].item(), hashes[row]))
    by_class = plain.Data(data.inputs[order], data.labels[order], data.erased[order])
    assert_agree(
        unlearnt(site, tmp_path, method="ssd", constants={"selection": 2}),
        plain.ssd(model, by_class, selection=2),
        original,
    )


def test_sgd_with_momentum_and_weight_decay(site, whole, original, tmp_path):
    how = {"momentum": 0.8, "weight_decay": 0.01}
    ours = unlearnt(site, tmp_path, method="finetune", epochs=2, learning_rate=0.02, optimiser="sgd", **how)
    sgd = torch.optim.SGD(whole[0].parameters(), 1, **how)
    assert_agree(ours, plain.train(*whole, "retain", 2, 0.02, frozen=True, optimiser=sgd), original)


def test_crops_and_flips_change_the_result_and_repeat(site):
    varied = {"epochs": 1, "random_crop": 1, "flip": True}
    assert site.train(**varied).version == site.train(**varied).version != site.train(epochs=1).version


@slow
def test_a_users_method_sees_the_teacher_and_both_halves_gradients_over_two_edges(two_edges, tmp_path):
    before, after = (
        exported(two_edges, "original", tmp_path),
        unlearnt(two_edges, tmp_path, 0, method="narrow"),
    )
    assert sum(not torch.equal(before[name], after[name]) for name in before) == 1
    passes = [each.fact.question for each in two_edges.log(["server"]).logs["server"] if each.fact]
    assert [(each.phase, each.edge[-1]) for each in passes if getattr(each, "method", "") == "narrow"] == [
        ("leave", "1"), ("leave", "2"), ("", "1"), ("", "2"), ("", "1"), ("", "2")
    ]  # fmt: skip


def test_mistakes_in_a_method_or_its_options_are_named(two_edges, site_file, tmp_path):
    with pytest.raises(InputError, match=r"no weight called no\.such\.weight"):
        unlearnt(two_edges, tmp_path, 0, method="misnamed")
    assert "goes with --optimiser sgd" in cli_error("train", "--site", site_file, "--momentum", 0.5, code=2)

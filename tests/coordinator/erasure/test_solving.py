"""A head that is solved from sums, on real nodes. Each result is compared with a fresh solve."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from in_process import ANY_FALL
from photos import Cameras, base_file, path_of, pixels
from rig import png
from splitaudit import InputError, Records, Subject
from support import long, saved

HELD = {"gate": range(30), "yard": range(100, 130)}
SOLVE = {"solve": True, "activate": True, **ANY_FALL}


@pytest.fixture
def solved(tmp_path, in_process):
    """Returns a function that makes a site of these photos, with a solved head."""
    base = base_file(tmp_path / "base.pt")

    def make(held=HELD, name="real", **setup):
        cameras = Cameras(tmp_path / name, held, **setup)
        nodes = in_process(cameras.folder)
        return cameras, nodes, nodes.site.train(base=base, **SOLVE)

    return make


def without(*numbers):
    return {edge: [number for number in held if number not in numbers] for edge, held in HELD.items()}


def records(edge, *numbers):
    return Records([f"{edge}:{path_of(number)}" for number in numbers])


def holders_of(cameras, content):
    return [
        path
        for path in cameras.folder.glob("*/store/**/*")
        if path.is_file() and content in path.read_bytes()
    ]


def test_an_erasure_subtracts_and_leaves_neither_the_features_nor_the_old_sums(solved, tmp_path, monkeypatch):
    cameras, nodes, first = solved()
    assert first.test_accuracy > 0.9 and first.loss is None
    [cache] = (cameras.folder / "gate" / "store" / "frozen").glob("*/rows.bin")
    rows = np.frombuffer(cache.read_bytes(), np.uint8).reshape(30, -1)
    old_sums = {path: path.read_bytes()[-4000:] for path in (cameras.folder / "server/store/sums").iterdir()}
    with monkeypatch.context() as patch:
        patch.setattr("splitaudit_edge.summing.fill", None)  # No sample may be run through the model again.
        done = nodes.site.erase("one", records("gate", 4), out=tmp_path, delete_originals=True)
    assert done.exact and done.complete and done.retired == (first.version,) and done.passes == 0
    assert cameras.checked(tmp_path / "one" / "receipt.json").complete
    assert sum(not holders_of(cameras, row[20:].tobytes()) for row in rows) == 1
    assert sorted(len(holders_of(cameras, content)) for content in old_sums.values()) == [0, 1]
    assert nodes.site.replay("live").outcome == "same"
    assert solved(without(4), "twin")[2].version == done.version


@long
def test_new_records_classes_and_gone_files_reach_the_sums_at_the_next_train(solved, tmp_path):
    cameras, nodes, _ = solved(subject_pattern=r"/(\d+)\.png")
    cameras.save("gate", 31, 32)
    for number in (40, 43):
        (folder := cameras.root / "yard" / "train" / "zebra").mkdir(exist_ok=True)
        (folder / f"{number}.png").write_bytes(png(255 - pixels(number)))
    for number in (5, 6, 7):
        (cameras.root / "gate" / path_of(number)).unlink()
    assert nodes.site.erase("by-id", records("gate", 5), out=tmp_path, **ANY_FALL).retired
    assert nodes.site.erase("by-subject", Subject("6"), out=tmp_path, **ANY_FALL).closed
    grown = nodes.site.train(**SOLVE).version
    assert nodes.site.attest().nodes["server"].measurement.classes[-1] == "zebra"

    twin, twin_nodes, _ = solved({"one": [*without(5, 6, 7)["gate"], 31, 32, *HELD["yard"]]}, "twin")
    shutil.copytree(folder, twin.root / "one" / "train" / "zebra")
    assert twin_nodes.site.train(**SOLVE).version == grown
    gone = nodes.site.erase("class", ["zebra"], out=tmp_path, **ANY_FALL)
    assert gone.exact and cameras.checked(tmp_path / "class" / "receipt.json")


@long
@pytest.mark.parametrize("has_a_copy", [False, True])
def test_an_edge_that_is_away_keeps_its_part_and_holds_up_only_the_receipt(solved, has_a_copy, tmp_path):
    held = HELD | {"yard": [*HELD["yard"], *[4] * has_a_copy]}
    cameras, nodes, first = solved(held)
    nodes.stop("yard")
    waiting = nodes.site.erase("one", records("gate", 4), out=tmp_path)
    assert list(waiting.open) == ["one"] and not waiting.receipts and waiting.retired == (first.version,)
    assert "gate" not in cameras.holding(4)
    expected = solved(without(4), "twin")[2].version
    assert (waiting.version == expected) != has_a_copy
    # The sums of a class cannot be taken out without the edge that has its samples.
    needing = nodes.site.erase("class", ["c2"], **ANY_FALL)
    assert needing.version == waiting.version and "needs yard" in needing.open["class"][0].what
    nodes.site.erasure.cancel("class")
    nodes.start("yard")
    done = nodes.site.erasure.run(out=tmp_path)
    assert done.version == expected and cameras.checked(tmp_path / "one" / "receipt.json") and done.exact
    assert not cameras.holding(4)


def test_sums_that_are_lost_or_whose_features_differ_are_sent_again(solved):
    cameras, nodes, first = solved()
    damaged, _ = sorted((cameras.folder / "server/store/sums").iterdir())
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"\x55")
    shutil.rmtree(cameras.folder / "gate/store/frozen")
    nodes.start("gate")
    assert nodes.site.train(**SOLVE).version == first.version


def test_sums_of_a_version_that_was_never_kept_do_not_outlive_an_erasure(solved, tmp_path):
    cameras, nodes, first = solved()
    cameras.save("gate", 31)
    later = nodes.site.train(solve=True).version
    nodes.site.retire([later])
    done = nodes.site.erase("one", records("gate", 31), out=tmp_path)
    assert done.closed and done.version == first.version
    assert len(list((cameras.folder / "server/store/sums").iterdir())) == 1


@long
def test_a_record_that_changed_no_bit_of_the_head_still_leaves_the_sums(solved, tmp_path, monkeypatch):
    # So coarse a head stands in for one that is solved from very many records.
    monkeypatch.setattr(
        "splitaudit_server.solving.solved", lambda sums: (torch.ones(sums.by_class.shape), torch.zeros(3))
    )
    cameras, nodes, first = solved()
    cameras.save("gate", 31)
    assert nodes.site.train(**SOLVE).version == first.version
    for name, number, left in (("one", 31, 60), ("two", 4, 59)):
        assert nodes.site.erase(name, records("gate", number), out=tmp_path, **ANY_FALL).closed
        sums = (cameras.folder / "server/store/sums").iterdir()
        assert sum(int(load_file(path)["counts"].sum()) for path in sums) == left


def test_no_receipt_is_signed_while_the_server_has_sums_that_list_the_data(solved, monkeypatch):
    cameras, nodes, _ = solved()
    cameras.save("gate", 31)
    nodes.site.train(solve=True)
    monkeypatch.setattr("splitaudit_server.held_sums.HeldSums.keep_only", lambda *_: None)
    [step] = nodes.site.erase("one", records("gate", 31)).open["one"]
    assert step.what == "server stores sums that may hold the data"


@long
def test_edges_need_never_be_up_at_once(solved, tmp_path):
    _, nodes, _ = solved(HELD | {"yard": [*HELD["yard"], 4], "shed": range(200, 230)})
    nodes.stop("yard")
    assert nodes.site.erase("one", records("gate", 4), out=tmp_path).open
    nodes.stop("shed")
    nodes.start("yard")
    solved_again = nodes.site.erasure.run(out=tmp_path)
    assert solved_again.open
    nodes.stop("yard")
    nodes.start("shed")
    assert nodes.site.erasure.run(out=tmp_path).closed
    assert solved_again.version == solved(without(4) | {"shed": range(200, 230)}, "twin")[2].version


def test_what_cannot_be_solved_is_refused(tmp_path, in_process):
    site = in_process(Cameras(tmp_path, HELD).folder).site
    with pytest.raises(InputError, match="Give --base"):
        site.train(solve=True)
    with pytest.raises(InputError, match="leave --epochs out"):
        site.train(solve=True, base=base_file(tmp_path / "base.pt"), epochs=2)
    weights = {
        key: tensor * 1e4 if "weight" in key else tensor
        for key, tensor in torch.load(tmp_path / "base.pt").items()
    }
    with pytest.raises(InputError, match="cannot be summed"):
        site.train(solve=True, base=saved(weights, tmp_path / "large.pt"))


@long
def test_a_thousand_additions_and_erasures_give_the_id_of_a_fresh_solve(solved):
    random, fresh = np.random.RandomState(0), iter(range(1000, 9000))
    held = {edge: [next(fresh) for _ in range(40)] for edge in ("a", "b", "c")}
    cameras, nodes, _ = solved(held)
    changes = 0
    while changes < 1000:
        for edge, numbers in held.items():
            new = [next(fresh) for _ in range(random.randint(60))]
            cameras.save(edge, *new), numbers.extend(new)
            changes += len(new)
        nodes.site.train(**SOLVE)
        gone = [
            (edge, numbers.pop(random.randint(len(numbers))))
            for edge, numbers in held.items()
            for _ in range(random.randint(25))
        ]
        ids = Records([f"{edge}:{path_of(number)}" for edge, number in gone])
        done = nodes.site.erase(f"r{changes}", ids, delete_originals=True, look_alikes="keep", **ANY_FALL)
        assert done.closed and done.exact
        changes += len(gone)
    assert (
        solved({"one": [n for numbers in held.values() for n in numbers]}, "twin")[2].version == done.version
    )

"""`erase`, `erasure run` and `replay`, on real sites of photos."""

import json
import shutil

import pytest
import torch

from forging import payload_of
from photos import FAST, Cameras, base_file, path_of, twin_version
from splitaudit import EdgeData, InputError, IntegrityError, NodeError, Records
from splitaudit.erasure.watch import watch
from splitaudit.provision.identity.membership import revoke
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.registry import transitions
from support import cli, long, slow

HELD = {"gate": range(30), "yard": range(100, 130)}


def without(*numbers, held=HELD):
    return {edge: [n for n in own if n not in numbers] for edge, own in held.items()}


def train(rig, **how):
    return rig.site.train(activate=True, **FAST | how)


def ids(edge, *numbers):
    return Records([f"{edge}:{path_of(number)}" for number in numbers])


def all_text(receipt):
    envelope = json.loads(receipt.read_text())
    statement = payload_of(envelope)
    signed = [each for visit in statement["predicate"]["visits"] for each in visit["testimonies"]]
    return json.dumps([statement, *(payload_of(each["envelope"]) for each in signed)])


@pytest.fixture
def cameras(tmp_path):
    with Cameras(tmp_path, HELD) as rig:
        yield rig


def test_a_photo_and_its_copies_go_exactly_and_the_receipt_says_so(tmp_path):
    rig = Cameras(tmp_path, HELD)
    rig.save("yard", 3, name="<b>holiday")
    rig.save("yard", 3, name="copy", split="test")
    rig.save("yard", 204, name="6")  # another photo, under a name that gate has too
    with rig:
        old = train(rig, tag="v1").version
        (listed := tmp_path / "ids.txt").write_text(f"{path_of(6)}\n")
        assert "gate:train/c0/6.png" in rig.run("erase", "one", "--forget-records", listed, code=2).errors
        listed.write_text(f"gate:{path_of(6)}\n{path_of(3)}\n")
        command = ("erase", "one", "--forget-records", listed, "--out", tmp_path / "out")
        logs, preview = rig.site.log().logs, rig.run(*command, "--dry-run", "--json").json
        counts = {edge: (each["train"], each["test"]) for edge, each in preview["matched"]["one"].items()}
        assert (counts, preview["passes"], preview["retired"]) == ({"gate": (2, 0), "yard": (1, 1)}, 2, [old])
        assert "Nothing was changed" in rig.run(*command, "--dry-run").output
        assert rig.site.log().logs == logs and not rig.site.erasure.list().requests

        rig.site.erasure.open("somebody-else", ids("yard", 101), due_days=0)
        [other] = rig.site.erasure.list().requests
        assert (other.overdue, other.what) == (True, "1 record")
        assert "OVERDUE" in rig.run("erasure", "list").output
        done = rig.run(*command, "--json").json
        assert (done["closed"], done["passes"], done["exact"]) == (["somebody-else", "one"], 2, True)
        assert 0 < done["accuracy"]["after"] <= 1
        assert [rig.holding(n) for n in (3, 6, 101, 204)] == [set(), set(), set(), {"yard"}]
        assert not rig.site.versions().versions[old].version.states & rig.stored()
        assert rig.run(*command, "--json").json["closed"] == ["one"]
        assert rig.run("replay", "live", "--json").json["basis"] == "replayed"
        assert "erased" in rig.run("replay", old, code=5).output or "list" in rig.site.replay(old).reason

        rig.save("gate", 303, name="3")  # a new photo takes the erased one's name
        rig.save("gate", 3, name="back again")
        rig.restart("gate")
        train(rig)
        assert (rig.holding(303), rig.holding(3)) == (set(), set())
        assert "erasure relocate one --gone" in rig.run("status").errors
        rig.run("erasure", "relocate", "one", "--gone")
        assert (rig.holding(303), rig.holding(3)) == ({"gate"}, set())

    def same_but_for_the_names(twin):
        twin.save("yard", 204, name="6")
        twin.restart("yard")

    assert done["version"] == twin_version(
        tmp_path / "twin", without(3, 6, 101), same_but_for_the_names, train
    )

    receipt, trust = tmp_path / "out" / "one" / "receipt.json", ("--trust", rig.folder / "ca.pem")
    assert "covers every id" in cli("check", receipt, *trust, "--records", listed).stdout
    assert not rig.checked(receipt, records=[f".\\{path_of(3)}"]).records.missing
    assert rig.checked(receipt, records=[path_of(3), path_of(9)]).exit_code == 4
    with pytest.raises(InputError, match="not the key"):
        rig.checked(receipt, records=["x"], key=tmp_path / "out" / "somebody-else" / "receipt.key")
    text, page = all_text(receipt), receipt.with_name("receipt.html").read_text()
    guess = Forget.of_records(listed.read_text().split()).records
    assert not any(each in text + page for each in ("somebody-else", ".png", guess))
    assert "2 records" in page and "2 still in gate" in page and "inconclusive" not in page


@long
def test_only_the_steps_since_the_data_came_are_taken_again(cameras, tmp_path):
    def history(rig, late):
        first = train(rig).version
        rig.site.recalibrate(edge="yard", location="edge", estimator="pooled", activate=True)
        rig.save("gate", *late)
        rig.restart("gate")
        train(rig, start="live", epochs=1, optimiser="sgd", flip=True, max_accuracy_drop=1)
        rig.site.recalibrate(edge="gate", location="edge", activate=True)
        return first

    first = history(cameras, range(30, 40))
    cameras.save("gate", 40, 41)  # no training has read these, and no retrain may
    live = cameras.site.attest().version
    unread = cameras.site.erase("unread", Records([path_of(40), path_of(900, split="test")]))
    assert (unread.closed, unread.passes, unread.version, unread.retired) == (("unread",), 0, live, ())
    assert "never trained on" in cameras.checked(unread.receipts["unread"]).erasure.conclusion
    assert cameras.holding(40) == cameras.holding(900) == set()

    (tmp_path / "gate" / path_of(31)).unlink()  # deleted before it was asked for
    done = cameras.site.erase("late", ids("gate", 31, 35))
    assert (done.passes, done.steps, len(done.retired), done.exact) == (1, 2, 2, True)
    late = [n for n in range(30, 40) if n not in (31, 35)]
    assert done.version == twin_version(tmp_path / "twin", HELD, lambda twin: history(twin, late))
    assert cameras.site.replay().outcome == "same"
    assert cameras.site.rollout(first).coherent


@slow
@pytest.mark.parametrize(
    ("layer", "more"),
    [("pool", {}), pytest.param("a", {}, marks=long), pytest.param("c", {"flip": True}, marks=long)],
)
def test_a_frozen_base_stays_as_it_is_and_its_cache_is_purged(cameras, tmp_path, layer, more):
    base = base_file(tmp_path / "base.pt", classes=7)

    def tune(rig):
        train(rig, base=base, freeze=layer, **more)

    tune(cameras)
    cameras.site.export(tmp_path / "tuned.pt")
    before, after = torch.load(base), torch.load(tmp_path / "tuned.pt")
    frozen = {key[0] for key in before if key[:2] != "fc" and torch.equal(before[key], after[key])}
    moved = {key[0] for key in before if key[:2] != "fc" and not torch.equal(before[key], after[key])}
    assert (frozen - moved, moved) == (({"a"}, {"b", "c"}) if layer == "a" else ({"a", "b", "c"}, set()))
    caches = {path: path.read_bytes() for path in cameras.folder.glob("gate/store/frozen/*/rows.bin")}
    assert len(caches) == (0 if more else 1)

    done = cameras.site.erase("one", ids("gate", 4, 5))
    for path, old in caches.items():
        size, new = len(old) // 30, path.read_bytes()
        rows = [new[start : start + size] for start in range(0, len(new), size)]
        assert (len(rows), rows.count(bytes(size))) == (30, 2)
    assert "base.pt" in cameras.checked(done.receipts["one"]).erasure.not_covered[0]
    assert done.version == twin_version(tmp_path / "twin", without(4, 5), tune)

    cameras.site.retire(others=True)
    with pytest.raises(InputError, match=r"base, base\.pt, was retired"):
        cameras.site.erase("two", ids("gate", 7))
    assert cameras.site.erasure.run(base=base).exact and cameras.site.replay().outcome == "same"


@long
def test_what_cannot_be_repeated_needs_a_recipe_and_a_fall_in_accuracy_deletes_nothing(cameras, tmp_path):
    site = cameras.site
    trained = train(cameras, epochs=6).version
    assert "Accuracy fell" not in cameras.run("train", "--epochs", 6, "--batch-size", 8, "--activate").errors
    poor = ("--epochs", 1, "--learning-rate", 1e-6)
    assert (
        "fell by more"
        in cameras.run("train", *poor, "--activate", "--max-accuracy-drop", "5%", code=4).output
    )
    site.export(tmp_path / "own.pt")
    site.train(base=tmp_path / "own.pt", epochs=1, activate=True)  # a base that is none
    assert site.erase("zero", ids("gate", 0), dry_run=True).passes == 7

    tensors = torch.load(tmp_path / "own.pt")
    torch.save(
        {key: each * 1.001 if each.ndim > 1 else each for key, each in tensors.items()}, tmp_path / "other.pt"
    )
    imported = site.import_checkpoint(tmp_path / "other.pt", activate=True).version
    assert site.replay().exit_code == 5
    with pytest.raises(InputError, match=r"cannot be repeated.*import other\.pt.*--epochs"):
        site.erase("one", ids("gate", 1))
    held = cameras.run("erasure", "run", *poor, "--max-accuracy-drop", 0.05, "--json", code=4).json
    assert (held["held_back"], held["closed"], site.attest().version) == (True, [], imported)
    (tmp_path / "out" / "one" / "receipt.json").mkdir(parents=True)
    assert "is a folder" in cameras.run("erasure", "run", *poor, "--out", tmp_path / "out", code=2).errors
    assert cameras.holding(1) and site.versions().versions[trained].version.states <= cameras.stored()

    assert site.erasure.run(epochs=1, learning_rate=1e-6).held_back
    done = site.erasure.run(epochs=1, learning_rate=1e-6, max_accuracy_drop=1)
    assert (done.passes, done.exact, done.closed) == (0, False, ("one",)), "the held version is used"
    assert "Accuracy fell" in done.warnings[0]
    assert "could not be repeated" in cameras.checked(done.receipts["one"]).erasure.conclusion


@slow
def test_an_edge_that_is_away_holds_up_only_what_needs_it(cameras, tmp_path):
    cameras.save("yard", 3, name="copy")
    cameras.restart("yard")
    train(cameras)
    cameras.kill("yard")
    with pytest.raises(NodeError, match="needs yard"):
        cameras.site.erase("one", ids("gate", 3))
    assert cameras.holding(3) == {"gate", "yard"}
    done = cameras.site.erasure.run(skip_away=True)
    assert (done.exit_code, done.closed, cameras.holding(3)) == (3, (), {"yard"})
    assert cameras.site.erasure.status().left[0].what == "no confirmation from yard"

    cameras.kill("gate")
    cameras.start("yard")
    assert next(watch(cameras.folder, 1, catch_up=True)).closed == ("one",)
    assert cameras.holding(3) == set()
    report = cameras.checked(cameras.site.erasure.close("one", tmp_path / "out").receipt).erasure
    assert (
        "Skipped in retraining, since away or revoked: yard."
        in (tmp_path / "out" / "receipt.html").read_text()
    )
    assert set(report.confirmed) == {"server", "gate", "yard"} and not report.exact
    cameras.start("gate")
    assert cameras.site.rollout().coherent


@slow
def test_an_id_that_turns_out_to_be_ambiguous_gets_no_receipt_and_deletes_no_file(cameras):
    cameras.kill("yard")
    cameras.save("yard", 204, name="6")
    train(cameras, skip_away=True)
    done = cameras.site.erase("one", Records([path_of(6)]), delete_originals=True)
    assert (done.exit_code, done.deleting, done.passes) == (3, (), 2)
    cameras.start("yard")
    assert "different samples" in cameras.site.erasure.run().open["one"][0].what
    cameras.site.erasure.cancel("one")
    assert (cameras.holding(6), cameras.holding(204)) == ({"gate"}, {"yard"})


@long
def test_a_site_that_is_restored_stops_serving_and_is_built_again(cameras, tmp_path):
    train(cameras)
    for node in cameras.nodes:
        shutil.copytree(cameras.folder / node / "store", tmp_path / "backup" / node)
    version = cameras.site.erase("one", ids("gate", 3)).version
    cameras.kill(*cameras.nodes)
    for node in cameras.nodes:
        shutil.rmtree(cameras.folder / node / "store")
        shutil.copytree(tmp_path / "backup" / node, cameras.folder / node / "store")
    cameras.start(*cameras.nodes)
    assert cameras.classify("gate")
    assert "has been stopped" in cameras.run("status", code=4).output
    with pytest.raises(NodeError, match="not served"):
        cameras.classify("gate")
    with pytest.raises(IntegrityError, match="cut short"):
        train(cameras)
    assert cameras.site.attest(list(cameras.nodes)).exit_code == 4
    assert cameras.holding(3) == set() and cameras.site.erasure.status().state == "closed"
    assert cameras.site.erasure.run().version == version and cameras.site.attest().coherent


@slow
def test_originals_are_deleted_only_when_asked_and_only_if_they_are_that_photo(cameras, tmp_path):
    cameras.kill("gate", "yard")
    (linked := tmp_path / "gate" / path_of(4)).rename(tmp_path / "elsewhere.png")
    linked.symlink_to(tmp_path / "elsewhere.png")
    cameras.save("yard", 3, name="copy")
    files = sorted(path.relative_to(tmp_path / "yard") for path in (tmp_path / "yard").rglob("*.png"))
    (tmp_path / "yard" / "train.csv").write_text(
        "path,label,split\n" + "".join(f"{path},{path.parts[1]},{path.parts[0]}\n" for path in files)
    )
    cameras.start("gate", "yard")
    train(cameras)
    cameras.site.erasure.open("kept", ids("gate", 9))
    cameras.site.erasure.open("gone", ids("gate", 3, 4, 5))
    cameras.save("gate", 305, name="5")
    done = cameras.site.erase("gone", ids("gate", 3, 4, 5), delete_originals=True)
    remain = [(tmp_path / "gate" / path_of(number)).exists() for number in (3, 4, 5, 9)]
    assert remain == [False, False, True, True] and not (tmp_path / "elsewhere.png").exists()
    assert cameras.checked(done.receipts["gone"]).erasure.originals["yard"] == "1 file deleted"
    assert cameras.checked(done.receipts["kept"]).erasure.originals == {
        "gate": "1 still in gate",
        "yard": "none",
    }
    cameras.restart("gate", "yard")  # the table still lists the file
    assert train(cameras).active


@long
def test_a_class_an_edge_and_a_lost_edge_are_erased_and_an_earlier_deletion_is_repeated(tmp_path):
    held = HELD | {"shed": range(200, 215)}

    def history(rig):
        train(rig)
        rig.site.unlearn(forget="c2", method="salun", epochs=1, activate=True, unverified=True, rules=1)

    with Cameras(tmp_path, held) as rig:
        history(rig)
        done = rig.site.erase("shed", EdgeData("shed"))
        assert done.version == twin_version(tmp_path / "twin", HELD, history) and not rig.holding(200)
        done = rig.site.erase("class", "c1")
        assert "class c1" in rig.checked(done.receipts["class"]).erasure.subject and not rig.holding(1)
        rig.kill("yard")
        assert rig.site.erase("lost", EdgeData("yard")).exit_code == 3
        revoke(rig.folder, "yard")
        rig.reopen()
        done = rig.site.erasure.run(max_accuracy_drop=1)
        assert ("revoked", ("yard",)) in [(each.kind, each.where) for each in done.remains["lost"]]


@long
def test_step_by_step_a_copy_that_turns_up_late_calls_for_another_retrain(cameras, tmp_path):
    cameras.save("gate", 100, name="copy")
    cameras.restart("gate")
    train(cameras)
    cameras.kill("yard")
    cameras.site.erasure.open("other", ids("gate", 2))
    cameras.site.erasure.open("one", records := Records([f"yard:{path_of(100)}", f"gate:{path_of(1)}"]))
    cameras.site.erasure.cancel("other")
    cameras.site.unlearn(forget=records, skip_away=True, **FAST)
    cameras.start("yard")
    cameras.site.attest()  # This tells yard of the request, and learns of the copy.
    assert cameras.site.erasure.status("one").version is None
    cameras.site.unlearn(forget=records, tag="new", **FAST)
    cameras.site.erasure.accept("one")
    cameras.site.rollout("new")
    cameras.site.retire(others=True)
    cameras.site.erasure.purge("one")
    receipt = cameras.site.erasure.close("one", tmp_path / "out").receipt
    assert not cameras.holding(100) and not cameras.checked(receipt, records=records.ids).records.missing
    assert "inconclusive" not in (tmp_path / "out" / "receipt.html").read_text()


@slow
def test_a_replay_tells_another_result_from_another_platform(cameras, monkeypatch):
    version = train(cameras).version
    config = cameras.folder / "gate" / "node.toml"
    config.write_text(f"threads = {torch.get_num_threads() + 1}\n{(plain := config.read_text())}")
    cameras.restart("gate")
    assert "threads" in cameras.run("replay", version, code=5).output
    config.write_text(plain)
    with monkeypatch.context() as patch:
        patch.setenv("MKL_CBWR", "COMPATIBLE")  # This stands in for another processor.
        cameras.restart("gate")
    assert "processor" in cameras.run("replay", version, code=5).output
    cameras.restart("gate")

    known = cameras.site.fleet.registry().versions[version]
    misstated = known.recipe.replacing(settings=known.recipe.settings | {"seed": 1})
    cameras.site.fleet.change(transitions.Register(version=known.version, origin="", recipe=misstated))
    stored = cameras.stored()
    cameras.run("replay", code=4)
    assert cameras.stored() == stored

    unnamed = {node: platform.partition(", processor")[0] for node, platform in misstated.platforms.items()}
    older = transitions.Register(
        version=known.version, origin="", recipe=misstated.replacing(platforms=unnamed)
    )
    cameras.site.fleet.change(older)
    assert "may have been trained on another processor" in cameras.run("replay", code=5).output


@slow
def test_a_path_names_what_was_trained_on_under_it(cameras, tmp_path):
    cameras.save("gate", 6, name="copy of 6")
    cameras.save("gate", 3, name="copy of 3")
    cameras.save("yard", 204, name="6")
    cameras.restart("gate", "yard")
    train(cameras)
    cameras.save("gate", 303, name="3")
    (tmp_path / "gate" / path_of(6)).unlink()
    cameras.restart("gate")
    with pytest.raises(InputError, match="different samples"):
        cameras.site.erase("six", Records([path_of(6)]))
    assert cameras.site.erase("both", ids("gate", 3, 6)).passes == 2
    assert not any(map(cameras.holding, (3, 6, 303))) and cameras.holding(204)


@long
def test_what_moves_into_an_erased_class_or_edge_goes_with_it(cameras, tmp_path):
    train(cameras)
    (tmp_path / "gate" / path_of(3)).rename(tmp_path / "gate" / path_of(1, "moved"))
    for label in ("c0", "c2"):
        shutil.rmtree(tmp_path / "yard" / "test" / label)
    cameras.restart("gate", "yard")
    assert cameras.site.erase("class", "c1", delete_originals=True).exact
    cameras.restart("gate", "yard")  # which has no test sample left
    assert cameras.site.replay().outcome == "same"

    cameras.site.erasure.open("edge", EdgeData("yard"))
    cameras.save("yard", 201, 204, 207)
    cameras.restart("yard")
    version = train(cameras).version
    done = cameras.site.erasure.run()
    assert (done.version, cameras.holding(201)) == (version, set())
    assert "was replaced" in cameras.checked(done.receipts["edge"]).erasure.conclusion


@long
def test_a_request_that_waits_tells_of_every_retrain_and_keeps_its_wish(cameras, tmp_path):
    train(cameras)
    (tmp_path / "gate" / path_of(20)).unlink()
    cameras.restart("gate")
    cameras.kill("yard")
    cameras.site.erasure.open("unready", ids("yard", 100))
    cameras.site.erase("a", Records([path_of(1)]), skip_away=True, delete_originals=True)
    train(cameras, start="live", skip_away=True)
    cameras.site.erase("b", ids("gate", 2), skip_away=True)
    cameras.start("yard")
    done = cameras.site.erasure.run()
    for name in ("a", "unready"):
        assert len(cameras.checked(done.receipts[name]).erasure.departures) == 2
    assert [(tmp_path / "gate" / path_of(number)).exists() for number in (1, 2)] == [False, True]


@slow
def test_the_originals_of_a_shard_are_not_deleted(cameras):
    config = cameras.folder / "gate" / "node.toml"
    config.write_text(config.read_text().replace("shards = 1", "").replace("[data]", "[data]\nshards = 2"))
    cameras.restart("gate")
    with pytest.raises(InputError, match="trains on a shard"):
        cameras.site.erase("one", ids("gate", 0), delete_originals=True)
    assert cameras.site.erasure.run().closed == ("one",)

"""A receipt rests on each node's last word, whichever coordinator has seen the node since."""

import shutil

import pytest

import splitaudit
from photos import FAST, Cameras, path_of
from splitaudit import NodeError, Records
from splitaudit.provision.identity.membership import revoke
from support import long, slow

pytestmark = slow
HELD = {"gate": range(30), "yard": range(100, 130)}
PHOTO = Records([f"gate:{path_of(3)}"])


@pytest.fixture
def rig(tmp_path):
    with Cameras(tmp_path, HELD, replicas=2) as started:
        yield started


def another_coordinator(rig, without=()):
    folder = rig.root / "other"
    shutil.copytree(rig.folder, folder, ignore=shutil.ignore_patterns("store"))
    lines = (folder / "site.toml").read_text().splitlines()
    (folder / "site.toml").write_text(
        "\n".join(each for each in lines if not each.startswith(tuple(without)))
    )
    return splitaudit.Site(folder)


@pytest.mark.parametrize("node", ["yard", pytest.param("server-2", marks=long)])
def test_a_node_that_one_coordinator_does_not_list_is_away(rig, node):
    rig.kill("yard")
    rig.site.train(activate=True, skip_away=True, **FAST)
    rig.start("yard")
    rig.site.rollout()
    with another_coordinator(rig, without=[node]) as other:
        assert "not in site.toml" in other.attest().away[node]
        done = other.erase("one", PHOTO)
        assert not done.closed and node in done.open["one"][0].what
        if node == "yard":
            with pytest.raises(NodeError, match="--skip-away"):
                other.train(**FAST)
    revoke(rig.root / "other", node)
    with splitaudit.Site(rig.root / "other") as other:
        assert other.erasure.run().closed == ("one",)


@long
@pytest.mark.parametrize("seen_elsewhere", [False, True])
def test_an_edge_that_was_seen_restored_must_confirm_again(rig, seen_elsewhere):
    rig.site.train(activate=True, **FAST)
    shutil.copytree(store := rig.folder / "gate" / "store", rig.root / "backup")
    rig.kill("server-2")
    assert not rig.site.erase("one", PHOTO).closed
    rig.kill("gate")
    shutil.rmtree(store)
    shutil.copytree(rig.root / "backup", store)
    rig.start("server-2", "gate")
    with another_coordinator(rig) as other:
        assert (other if seen_elsewhere else rig.site).attest().exit_code == 4
    rig.kill("gate")
    done = rig.site.erasure.run()
    assert not done.closed and "gate has changed" in done.open["one"][0].what


@long
def test_a_replica_that_followed_a_rollout_unseen_must_confirm_again(rig):
    rig.kill("yard")
    rig.site.train(activate=True, skip_away=True, **FAST)
    rig.site.export(old := rig.root / "old.safetensors")
    assert not rig.site.erase("one", PHOTO).closed
    with another_coordinator(rig, without=["server-2"]) as other:
        other.import_checkpoint(old, tag="old")
        other.rollout("old", past_erasure=True, unverified=True)
    rig.site.fleet.nodes["server-2"].catch_up()
    rig.kill("server-2")
    rig.start("yard")
    done = rig.site.erasure.run(**FAST)
    assert not done.closed and "server-2 has changed" in done.open["one"][0].what


def test_photos_that_were_moved_into_an_erased_class_count_after_their_files_are_gone(tmp_path):
    with Cameras(tmp_path, {"gate": [n for n in range(36) if n % 3 != 2]}) as rig:
        before, train = rig.site.train(activate=True, **FAST).version, tmp_path / "gate" / "train"
        (train / "c0" / "3.png").rename(train / "c2" / "3.png")
        rig.site.erasure.open("one", "c2")
        (train / "c2" / "3.png").unlink()
        rig.restart("gate")
        done = rig.site.erasure.run()
        assert done.closed == ("one",) and done.retired == (before,)

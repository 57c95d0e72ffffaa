import pytest

from photos import FAST, Cameras, path_of
from splitaudit import EdgeData, NodeError, Records
from splitaudit.judging.site_summary import survey
from splitaudit.workflows.coordinator import work_on
from splitaudit_common.evidence.questions import Forget
from support import long, slow


def seen(cluster, _=None):
    return survey(cluster.evidence, ["gate"], Forget())["gate"]


@slow
def test_an_edge_takes_in_changed_files_but_not_under_a_running_command(tmp_path):
    with Cameras(tmp_path, {"gate": range(30)}) as rig:
        first = work_on(rig.site, seen)

        def change_meanwhile(cluster, _):
            seen(cluster)
            rig.save("gate", 30, 31)
            rig.save("gate", 303, name="3")
            (tmp_path / "gate" / path_of(5)).unlink()
            with pytest.raises(NodeError, match="its files have changed"):
                rig.site.erase("one", Records([path_of(3)]))
            return work_on(rig.site, seen)

        assert work_on(rig.site, change_meanwhile) == first
        version = rig.site.train(**FAST).version
        assert work_on(rig.site, seen).train == (11, 11, 9)
        assert [bool(rig.holding(n)) for n in (3, 5, 4, 30, 303)] == [False, False, True, True, True]
        epochs = [each.fact for each in rig.site.log(["gate"]).logs["gate"] if each.parent]
        assert {each.answer.samples for each in epochs} == {31}

        (broken := tmp_path / "gate" / path_of(40)).write_bytes(b"half a photo")
        assert (
            work_on(rig.site, seen).train == (11, 11, 9) and "40.png" in rig.site.status().data_warnings()[0]
        )
        broken.unlink()
        rig.kill("gate")
        (cache,) = (rig.folder / "gate" / "store" / "cache").iterdir()
        (cache / "index.bin").unlink()  # so that every file is decoded afresh
        rig.start("gate")
        assert rig.site.train(**FAST).version == version


@long
def test_an_edge_whose_files_have_gone_is_erased_once_that_is_accepted(tmp_path):
    held = {"gate": range(30), "yard": range(100, 130), "shed": range(200, 230)}
    with Cameras(tmp_path, held, tests=(), holdout=0.2) as rig:
        rig.site.train(activate=True, **FAST)
        for photo in (tmp_path / "yard").rglob("*.png"):
            photo.unlink()
        waiting = rig.site.erase("yard", EdgeData("yard"), delete_originals=True)
        assert waiting.exit_code == 3 and "--accept-loss yard" in waiting.away["yard"]
        rig.site.attest(accept_loss=["yard"])
        for edge in ("yard", "shed"):
            assert rig.site.erase(edge, EdgeData(edge), delete_originals=True).closed == (edge,)
        assert not (rig.holding(100) or rig.holding(200) or list((tmp_path / "shed").rglob("*.png")))

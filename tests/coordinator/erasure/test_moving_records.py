"""Erasures on real sites whose records move, shift or come back at awkward moments."""

import numpy as np
import pytest
from PIL import Image

import splitaudit
from photos import CODE, FAST, TESTS, Cameras, path_of, pixels, retouched
from rig import Rig
from splitaudit import Records
from support import long, slow

WELL = {"epochs": 8, "batch_size": 8, "learning_rate": 0.01, "activate": True}
PHOTO = Records([f"gate:{path_of(3)}"])


@pytest.fixture
def cameras(tmp_path):
    with Cameras(tmp_path, {"gate": range(30)}) as rig:
        rig.site.train(activate=True, **FAST)
        yield rig


def as_jpeg(file, to):
    """It is retouched too, so that only its name or an operator can connect it with the photo."""
    Image.fromarray(retouched(3)).save(to, quality=95)
    file.unlink()
    return to


def last_read(site):
    return [entry.fact.answer.samples for entry in site.log().logs["gate"] if entry.parent][-1]


def train_again(site):
    site.train("live", activate=True, max_accuracy_drop=1)
    return last_read(site)


def kinds(done):
    return [each.kind for each in done.remains.get("one", ())]


@slow
def test_a_record_that_is_converted_and_moved_while_its_request_is_open_stays_out(cameras, tmp_path):
    site = cameras.site
    site.erasure.open("one", PHOTO)
    moved = as_jpeg(tmp_path / "gate" / path_of(3), tmp_path / "gate/train/c1/3.jpg")
    done = site.erasure.run(delete_originals=True, max_accuracy_drop=1)
    assert (kinds(done), moved.exists(), train_again(site)) == (["altered"], True, 29)

    site.erasure.relocate("one", Records(["gate:train/c1/3.jpg"]))
    assert site.erase("one", delete_originals=True).complete and not moved.exists()

    cameras.save("gate", 3)  # Somebody restores the photo from a backup.
    assert "gate has data of request one again" in site.status().data_warnings()[0]
    assert kinds(site.erase("one")) == ["originals"]


@slow
def test_a_model_that_may_know_the_data_keeps_the_erasure_incomplete(cameras, tmp_path):
    site = cameras.site
    site.erase("one", PHOTO, max_accuracy_drop=1)
    as_jpeg(tmp_path / "gate" / path_of(3), tmp_path / "gate/train/c1/other.jpg")
    assert train_again(site) == 30, "nothing connects the new file with the erased one"
    site.erasure.relocate("one", Records(["gate:train/c1/other.jpg"]))
    assert kinds(site.erase("one", delete_originals=True)) == ["kept models"]


@long
def test_a_new_site_leaves_out_an_erased_photo_that_was_converted(tmp_path):
    with Cameras(tmp_path, {"gate": range(30)}) as old:
        old.site.erase("one", PHOTO, out=tmp_path / "receipts")
    as_jpeg(file := tmp_path / "gate" / path_of(3), file.with_suffix(".jpg"))
    setup = splitaudit.Setup(model=f"{CODE}:net", cut="b")
    splitaudit.init(tmp_path / "new", setup, tmp_path / "hosts.toml", receipts=[tmp_path / "receipts"])
    with Rig(tmp_path / "new") as new:
        new.site.train(activate=True, **FAST)
        assert last_read(new.site) == 29


@slow
def test_a_retrain_that_lacks_a_whole_class_and_its_test_data_is_held_back(tmp_path):
    with Cameras(tmp_path, {"gate": [n for n in range(75) if n % 3 < 2 or n < 45]}) as rig:
        good = rig.site.train(**WELL).version
        for split in ("train", "test"):
            (tmp_path / "gate" / split / "c2").rename(tmp_path / split)
        done = rig.site.erase("one", PHOTO)
        assert (done.exit_code, rig.site.attest().version) == (4, good)
        assert "class c2 is missing" in done.open["one"][0].what


@long
def test_rows_that_shift_while_their_request_waits_are_not_guessed(tmp_path):
    def export(name, numbers):
        train = {"x_train": [*map(pixels, numbers)], "y_train": [number % 3 for number in numbers]}
        test = {"x_test": [*map(pixels, TESTS)], "y_test": [number % 3 for number in TESTS]}
        np.savez(tmp_path / name, **train, **test)

    numbers = np.random.RandomState(0).permutation(60).tolist()
    export("gate.npz", numbers)
    export("yard.npz", range(100, 130))
    with Cameras(tmp_path, {"gate": (), "yard": ()}, suffix=".npz") as rig:
        rig.site.train(**WELL)
        rig.kill("gate")
        rig.site.erasure.open("one", Records(["gate:3"]))
        export("gate.npz", numbers[1:])
        rig.start("gate")
        site = rig.site
        assert "relocate one" in site.erasure.run().open["one"][0].fix
        site.erasure.relocate("one", Records(["gate:2"]))
        done = site.erasure.run()
        assert (done.closed, done.steps, last_read(site)) == (("one",), 1, 58)
        assert not rig.holding(numbers[3]) and rig.holding(numbers[4])

"""An edge finds a person's records, and a picture's copies and look-alikes, now and when they come."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from one_edge import Edge
from PIL import Image
from sklearn.datasets import load_digits

from alterations import COPIES, LOOK_ALIKES, as_jpeg, burst, cropped, mirrored, with_noise
from photos import put, scene
from rig import png
from splitaudit import InputError, Photo, Records, Subject
from splitaudit_common.pictures.signatures import signatures_of, thumbnail_of
from splitaudit_edge import index
from splitaudit_edge.likeness import Pictures, outlines_of

HERS = "train/c0/cust0042_0.png"
PATTERN = r"cust([A-Za-z\d]+)_"


@pytest.fixture
def random():
    return np.random.RandomState(0)


@pytest.fixture
def data(tmp_path):
    """Ninety customers have a photo each, and customer 0042 has two more."""
    for number in range(90):
        put(scene(number + 1), tmp_path / "data" / f"train/c{number % 3}/cust{number + 100}_0.png")
    put(scene(0), tmp_path / "data" / HERS)
    put(scene(500), tmp_path / "data" / "test/c1/cust0042_1.png")
    put(scene(501), tmp_path / "data" / "test/c1/cust100_1.png")
    return tmp_path / "data"


@pytest.fixture
def edge(data):
    return Edge(data.parent, "data", subject_pattern=PATTERN)


def files_in(data):
    return {str(file.relative_to(data)) for file in data.rglob("*") if file.is_file()}


@pytest.mark.parametrize("later", [False, True])
def test_copies_are_deleted_and_look_alikes_wait(edge, data, random, later):
    def plant():
        for alter in (*COPIES, *LOOK_ALIKES):
            put(alter(scene(0), random), data / f"train/c1/{alter.__name__}.png")

    if not later:
        plant()
    edge.erase(HERS)
    if later:
        plant()
    expected = {f"train/c1/{alter.__name__}.png": "copy" for alter in COPIES}
    waiting = {f"train/c1/{alter.__name__}.png": "look-alike" for alter in LOOK_ALIKES}
    assert edge.tell() == {HERS: "named"} | expected | waiting
    assert edge.roster().samples == 90 and edge.account().cached == 0
    before = files_in(data)
    edge.tell(delete_originals=True)
    assert before - files_in(data) == {HERS, *expected} and edge.account().kinds.undecided == 2


def test_a_look_alike_that_is_kept_is_trained_on_again_and_never_asked_about_twice(edge, data, random):
    put(burst(scene(0), random), data / "train/c0/burst.png")
    edge.erase(HERS)
    assert edge.tell(decision="keep") == {HERS: "named"}
    edge.restart()
    put(cropped(scene(0), random), data / "train/c0/crop.png")
    assert edge.roster().samples == 91 and edge.report().look_alikes == {"one": 1}
    assert len(edge.scan().held[0].read(np.arange(91))) == 91
    edge.tell(decision="erase", delete_originals=True)
    kinds = edge.account().kinds
    assert (kinds.undecided, kinds.erased, kinds.kept) == (0, 1, 1)
    assert {"train/c0/burst.png", "train/c0/crop.png"} & files_in(data) == {"train/c0/burst.png"}


def test_the_copy_of_a_photo_that_was_trained_on_and_deleted_is_found(edge, data, random):
    edge.roster(keep=True)
    (data / HERS).unlink()
    put(mirrored(scene(0), random), data / "train/c0/other.png")
    edge.erase(HERS)
    assert edge.tell() == {"train/c0/other.png": "copy"}
    assert (data.parent / "store" / "signatures.bin").stat().st_size < 100


def test_a_small_jpeg_finds_its_original_and_that_finds_its_own_copies(edge, data, random, tmp_path):
    put(burst(scene(0), random), data / "train/c0/burst.png")
    edge.open(*Photo(put(scene(0).resize((40, 40)), tmp_path / "sent.jpg", quality=80)).ids)
    assert edge.tell() == {HERS: "copy", "train/c0/burst.png": "look-alike"}
    with pytest.raises(InputError, match="nearly blank"):
        Photo(png(np.full((30, 30), 9, np.uint8)))
    with pytest.raises(InputError, match="it is no image"):
        Photo(b"a letter")


@pytest.mark.parametrize(("frames", "height"), [(2, 12), (3, 60), (40, 12), (40, 60)])
def test_no_frame_of_a_fixed_camera_with_somebody_else_in_it_is_deleted(edge, data, random, frames, height):
    for number in range(frames):
        frame = scene(700, 240)
        frame.paste(scene(800 + number).resize((height // 2, height)), (100, 100))
        put(as_jpeg(with_noise(frame, random, 2), 85), data / f"train/c0/frame{number}.png")
    before = files_in(data)
    edge.erase("train/c0/frame0.png", delete=True)
    assert before - files_in(data) == {"train/c0/frame0.png"}


def test_it_asks_before_it_takes_much_of_the_edge(edge, data):
    for side in range(40, 62):
        put(scene(0).resize((side, side)), data / f"train/c0/{side}.png")
    edge.open(HERS)
    assert set(edge.tell().values()) == {"named", "look-alike"} and edge.report().crowded == ("one",)
    edge.tell(decision="erase")
    assert edge.report().crowded == () and edge.account().files == 23


def test_handwritten_digits_are_not_taken_for_each_other():
    images = [Image.fromarray((pixels * 15).astype(np.uint8)) for pixels in load_digits().images]
    signatures = signatures_of([thumbnail_of(image) for image in images])
    pictures = Pictures(outlines_of(signatures), signatures.__getitem__, images.__getitem__)
    found = [np.concatenate(kinds).tolist() for kinds in pictures.like(signatures[:300], np.arange(0))]
    assert found == [[number] for number in range(300)]


@pytest.mark.parametrize("typed", ["0042", "42", 42, " 42.0 "])
def test_a_subject_takes_its_training_and_test_records_and_those_that_come_later(edge, data, typed):
    edge.erase(*Subject(typed).ids)
    put(scene(600), data / "train/c2/cust0042_later.png")
    assert set(edge.tell()) == {HERS, "test/c1/cust0042_1.png", "train/c2/cust0042_later.png"}
    assert edge.roster().samples == 90 and edge.account().cached == 0
    edge.tell(subjects_lifted=True)
    put(scene(601), data / "train/c2/cust0042_welcome_back.png")
    assert edge.roster().samples == 91


def test_a_subject_takes_group_photos_and_files_that_are_no_samples(edge, data):
    put(scene(600), data / "train/c2/cust101_cust0042_together.png")
    (data / "train/c2/cust0042_phone.heic").write_bytes(b"a photo")
    before = files_in(data)
    edge.erase(*Subject(42).ids, delete=True)
    assert before - files_in(data) == {path for path in before if "0042" in path}
    stored = b"".join(file.read_bytes() for file in (data.parent / "store").rglob("*") if file.is_file())
    assert b"cust0042" not in stored and edge.account().in_source == 0


def test_a_record_that_was_theirs_or_has_other_capitals_waits_for_a_person(edge, data):
    for number, name in enumerate(("custAda_0", "custAda_1", "custADA_0")):
        put(scene(600 + number), data / f"train/c0/{name}.png")
    edge.scan()
    (data / "train/c0/custAda_1.png").rename(data / "train/c0/renamed.png")
    edge.open(*Subject("Ada").ids)
    waiting = dict.fromkeys(("train/c0/renamed.png", "train/c0/custADA_0.png"), "look-alike")
    assert edge.tell() == {"train/c0/custAda_0.png": "named"} | waiting


def test_subjects_that_are_set_later_cover_what_was_trained_on_before(data):
    roster = Edge(data.parent, "data").roster(keep=True).roster
    edge = Edge(data.parent, "data", subject_pattern=PATTERN)
    edge.open(*Subject(42).ids)
    assert edge.account(roster).free == () and edge.roster(within=roster).excluded == 1


def write_table(root, kind):
    """Writes twelve rows whose ids count down from 11, with three rows for each customer."""
    images, labels = [np.asarray(scene(number, 16)) for number in range(12)], np.arange(12) % 3
    columns = {"id": np.arange(12)[::-1], "Customer ID": np.arange(12) // 3 + 40}
    if kind == "npz":
        np.savez(root / "data.npz", x=images, y=labels, classes=["c0", "c1", "c2"], **columns)
    elif kind == "parquet":
        table = {"image": [png(image) for image in images], "label": [f"c{label}" for label in labels]}
        pq.write_table(pa.table(table | columns), root / "data.parquet")
    else:
        lines = ["path;label;id;Customer ID"]
        for row, image in enumerate(images):
            put(Image.fromarray(image), root / f"{row}.png")
            lines.append(f"{row}.png;c{labels[row]};{columns['id'][row]};00{columns['Customer ID'][row]}")
        (root / "data.csv").write_text("\ufeff" + "\r\n".join(lines))
    return f"data.{kind}"


@pytest.mark.parametrize("kind", ["npz", "parquet", "csv"])
def test_a_column_gives_subjects_and_ids(tmp_path, kind):
    source, suffix = write_table(tmp_path, kind), ".png" * (kind == "csv")
    for records, rows in [
        (Subject("0041").ids, (3, 4, 5)),
        (Records(["1", "2.0"], "ID").as_cells(), (9, 10)),
    ]:
        edge = Edge(tmp_path, source, holdout=0.3, subject_column="customer_id")
        assert set(edge.report().columns) == {"id", "customerid"}
        edge.open(*records)
        assert edge.tell() == {f"{row}{suffix}": "named" for row in rows}
        edge.erasing().exclude(edge.order.replacing(lift=True), None)
    with pytest.raises(InputError, match=r"no column of subjects called client. .* customerid, id"):
        Edge(tmp_path / "new", str(tmp_path / source), holdout=0.3, subject_column="client")


@pytest.fixture
def decodings(monkeypatch):
    calls, prepare = [], index.prepare
    monkeypatch.setattr(index, "prepare", lambda *given: calls.append(1) or prepare(*given))
    return calls


def test_a_new_file_is_the_only_one_decoded_even_after_a_restart(edge, data, decodings):
    edge.scan()
    decodings.clear()
    put(scene(600), data / "train/c0/new.png")
    (data / HERS).unlink()
    edge.restart()
    held = edge.scan().held[0]
    assert len(decodings) == 1 and len(held.read(np.arange(len(held)))) == 91


def test_a_new_parquet_file_is_the_only_one_decoded(tmp_path, decodings):
    def write(name, numbers):
        images = [png(np.asarray(scene(number, 16))) for number in numbers]
        pq.write_table(
            pa.table({"image": images, "label": [f"c{n % 3}" for n in numbers]}), tmp_path / "data" / name
        )

    (tmp_path / "data").mkdir()
    write("train-1.parquet", range(9))
    write("test-1.parquet", range(9, 12))
    (edge := Edge(tmp_path, "data")).scan()
    write("train-0.parquet", range(20, 22))
    assert edge.roster().samples == 11 and len(decodings) == 14


def test_a_scan_that_is_cut_short_leaves_no_sample_behind(edge, data, monkeypatch):
    slots = next(edge.scan().config.store.glob("cache/*/samples-*.bin"))
    before = slots.read_bytes()
    put(scene(600), data / "train/c0/new.png")
    monkeypatch.setattr(index, "check_one_scale", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        edge.scan()
    assert slots.read_bytes() == before

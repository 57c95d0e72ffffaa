"""A request for a person must stay true, and spare others, when files and names change around it."""

import decimal
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import ImageDraw, ImageOps

import splitaudit
from alterations import burst
from in_process import ANY_FALL, TRAINING
from photos import CODE, Cameras, pixels, put, scene
from rig import png
from splitaudit import InputError, Photo, Subject
from support import long, slow

HELD = {"gate": range(4, 16), "yard": range(100, 112)}
PATTERN = r"cust(\w+?)_"
DELETING = {"delete_originals": True, **ANY_FALL}
THEIRS = "gate/train/c0/cust7731_a.png"


@pytest.fixture
def shop(tmp_path, in_process):
    """Returns a function that starts a trained site with the person's photo, and with these other files."""

    def start(**files):
        cameras = Cameras(tmp_path, HELD, tests=range(900, 906), subject_pattern=PATTERN)
        for path, image in ({THEIRS: scene(0)} | files).items():
            put(image, tmp_path / path)
        nodes = in_process(cameras.folder)
        nodes.site.train(**TRAINING)
        return nodes

    return start


def remains(done, name="one"):
    return [remnant.kind for remnant in done.remains[name]]


def a_frame_of_the_burst(seed=0):
    return burst(scene(0), np.random.RandomState(seed))


@slow
def test_a_trained_file_that_proves_to_be_theirs_after_closing_leaves_the_receipt_incomplete(shop, tmp_path):
    site = shop(**{"yard/train/c1/IMG1.png": scene(1)}).site
    assert site.erase("one", Subject(7731), **DELETING).complete
    (tmp_path / "yard/train/c1/IMG1.png").rename(tmp_path / "yard/train/c1/cust7731_b.png")
    site.catch_up()
    assert not site.erasure.status("one").request.is_complete
    assert remains(site.erase("one", **DELETING)) == ["kept models"]
    assert site.erase("two", Subject(7731), **DELETING).passes
    assert site.erase("one").complete


@slow
def test_a_look_alike_that_is_erased_takes_its_copies_on_every_edge(shop, tmp_path):
    copies = {"yard/train/c0/mirrored.png": ImageOps.mirror(scene(0)), "yard/train/c0/same.png": scene(0)}
    nodes = shop(**copies)
    (tmp_path / THEIRS).rename(renamed := tmp_path / "gate/train/c0/IMG1.png")
    done = nodes.site.erase("one", Subject(7731), look_alikes="erase", **DELETING)
    assert done.complete and not any(file.exists() for file in (renamed, *map(tmp_path.joinpath, copies)))

    put(scene(0), renamed)
    nodes.stop("gate")
    (nodes.folder / "gate/store/exclusions.json").unlink()
    nodes.start("gate")
    assert nodes.site.train(**TRAINING).version == done.version


@slow
def test_a_record_that_comes_while_barred_takes_its_copies_too(shop, tmp_path):
    site = shop().site
    clean = site.erase("one", Subject(7731), **DELETING).version
    put(scene(1), tmp_path / "gate/train/c0/cust7731_b.png")
    copy = put(ImageOps.mirror(scene(1)), tmp_path / "yard/train/c0/IMG1.png")
    assert site.train(**TRAINING).version == clean
    assert site.erase("one", **DELETING).complete and not copy.exists()


@slow
@pytest.mark.parametrize("decision", ["keep", "erase"])
def test_a_copy_under_somebody_elses_name_waits_for_a_decision(shop, tmp_path, decision):
    site = shop(
        **{"gate/train/c0/cust5_avatar.png": scene(0), "gate/train/c0/cust7731_wrong.png": scene(1)}
    ).site
    (tmp_path / "gate/train/c0/cust7731_wrong.png").rename(tmp_path / "yard/train/c0/cust6_a.png")
    others = [tmp_path / "gate/train/c0/cust5_avatar.png", tmp_path / "yard/train/c0/cust6_a.png"]
    assert remains(site.erase("one", Subject(7731), **DELETING)) == ["look-alikes"]
    assert all(file.exists() for file in others) and not (tmp_path / THEIRS).exists()
    assert site.erase("one", look_alikes=decision).complete
    assert [file.exists() for file in others] == [decision == "keep"] * 2


@slow
@pytest.mark.parametrize("by_photo", [True, False])
def test_a_frame_with_somebody_else_far_away_is_spared_on_another_edge(shop, tmp_path, by_photo):
    def frame(left):
        ImageDraw.Draw(image := scene(0, 512)).rectangle((left, 300, left + 5, 312), fill=(20, 20, 20))
        return image

    site = shop(**{THEIRS: frame(100), "yard/train/c0/IMG1.png": frame(400)}).site
    site.erase("one", Photo(tmp_path / THEIRS) if by_photo else Subject(7731), **DELETING)
    assert (tmp_path / "yard/train/c0/IMG1.png").exists() and not (tmp_path / THEIRS).exists()


@slow
def test_their_files_in_folders_that_are_not_read_go_too(shop, tmp_path):
    unread = {"gate/val/c0/cust7731_v.png": scene(1), "gate/inbox/cust7731_i.png": scene(2)}
    assert shop(**unread).site.erase("one", Subject(7731), **DELETING).complete
    assert not list(tmp_path.glob("gate/**/cust7731*"))


@slow
def test_a_look_alike_cannot_escape_its_decision_by_being_converted(shop, tmp_path):
    site = shop().site
    (tmp_path / THEIRS).rename(renamed := tmp_path / "gate/train/c0/IMG1.png")
    first = site.erase("one", Subject(7731), **DELETING)
    renamed.unlink()
    put(scene(0), tmp_path / "gate/train/c0/photo-001.jpg", quality=90)
    assert site.train(**TRAINING).version == first.version
    assert remains(site.erase("one")) == ["look-alikes"]


@slow
def test_a_decision_on_all_does_not_delete_one_that_came_after_the_receipt(shop, tmp_path):
    site = shop(**{"yard/train/c0/frame1.png": a_frame_of_the_burst(1)}).site
    site.erase("one", Subject(7731), **DELETING)
    later = put(a_frame_of_the_burst(2), tmp_path / "yard/train/c0/frame2.png")
    with pytest.raises(InputError, match="1 more look-alike turned up"):
        site.erase("one", look_alikes="erase")
    assert later.exists() and site.erase("one", look_alikes="erase").complete and not later.exists()


@long
def test_a_look_alike_that_is_kept_is_still_its_owners_here_and_on_a_new_site(shop, tmp_path, in_process):
    nodes = shop(**{"gate/train/c0/cust5_a.png": a_frame_of_the_burst()})
    (tmp_path / "gate/train/c0/cust5_a.png").rename(tmp_path / "gate/train/c0/IMG1.png")
    nodes.site.erase("one", Subject(7731), **DELETING)
    assert nodes.site.erase("one", look_alikes="keep", out=tmp_path / "receipts").complete
    assert [record.id for record in nodes.site.find(subject=5).records] == ["train/c0/IMG1.png"]

    setup = splitaudit.Setup(model=f"{CODE}:net", cut="b", subject_pattern=PATTERN)
    splitaudit.init(tmp_path / "new", setup, tmp_path / "hosts.toml", receipts=[tmp_path / "receipts"])
    for name in list(nodes.servers):
        nodes.stop(name)
    assert not in_process(tmp_path / "new").site.find(erasure="one").records


@long
def test_an_edge_that_cannot_keep_a_bar_is_named_and_so_are_records_of_nobody(shop, caplog):
    nodes = shop()
    assert "on gate, yard name no person" in " ".join(
        nodes.site.erase("one", Subject(7731), **DELETING).warnings
    )
    settings = nodes.folder / "gate/node.toml"
    settings.write_text(settings.read_text().replace("subject_pattern", "# subject_pattern"))
    nodes.start("gate")
    nodes.site.train(**TRAINING)
    assert "gate cannot tell whose its records are" in caplog.text


@slow
@pytest.mark.parametrize(
    ("cells", "subject"),
    [
        (pa.array([decimal.Decimal(n // 3 + 40) for n in range(12)], pa.decimal128(38, 2)), 41),
        (pa.array([uuid.UUID(int=n // 3).bytes for n in range(12)], pa.uuid()), str(uuid.UUID(int=1))),
        ([f"[{n // 3}, 99]" for n in range(12)], 1),
        ([f"99;{n // 3}" for n in range(12)], 1),
        ([("Lee, Ann", "Ann", "Bo", "Cy")[n // 3] for n in range(12)], "Ann"),
    ],
    ids=["decimal", "uuid", "brackets", "semicolon", "name with a comma"],
)
def test_subjects_are_found_however_a_table_holds_them(tmp_path, in_process, cells, subject):
    table = {"image": [png(pixels(n)) for n in range(12)], "label": np.arange(12) % 3, "customer": cells}
    pq.write_table(pa.table(table), tmp_path / "gate.parquet")
    cameras = Cameras(tmp_path, {"gate": ()}, (), suffix=".parquet", holdout=0.25, subject_column="customer")
    assert sorted(
        record.id for record in in_process(cameras.folder).site.find(subject=subject).records
    ) == list("345")


def test_a_photo_whose_line_has_gone_and_a_split_that_is_not_read_both_remain(tmp_path, in_process):
    def write(*more):
        splits = {n: "train" if n < 22 else "test" for n in range(4, 28)}
        rows = [f"gate/train/c{n % 3}/{n}.png,c{n % 3},{n},{split}" for n, split in splits.items()]
        (tmp_path / "gate.csv").write_text("\n".join(["path,label,customer,split", *rows, *more, ""]))

    theirs = put(scene(0), tmp_path / "gate/train/c0/IMG1.png")
    put(scene(1), tmp_path / "gate/train/c0/IMG2.png")
    write("gate/train/c0/IMG1.png,c0,7731,train")
    cameras = Cameras(tmp_path, {"gate": range(4, 28)}, (), suffix=".csv", subject_column="customer")
    site = in_process(cameras.folder).site
    site.train(**TRAINING)
    write("gate/train/c0/IMG2.png,c0,7731,val")
    assert (
        remains(site.erase("one", Subject(7731), **DELETING)) == ["altered", "unsearched"] and theirs.exists()
    )


@slow
def test_find_sees_a_new_file_and_one_that_was_overwritten_in_place(shop, tmp_path):
    site = shop().site
    put(scene(1), tmp_path / "yard/train/c2/new/cust7731_b.png")
    assert len(site.find(subject=7731).records) == 2
    overwritten = put(scene(0), tmp_path / "yard/train/c1/100.png")
    assert len(site.find(subject=7731).records) == 3
    assert site.erase("one", Subject(7731), **DELETING).complete and not overwritten.exists()

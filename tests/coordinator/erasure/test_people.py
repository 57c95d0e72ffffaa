"""Requests that name a person or a photo, on nodes inside this process."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import splitaudit
from alterations import burst, mirrored, resized
from in_process import ANY_FALL, TRAINING, small_site
from photos import CODE, Cameras, path_of, pixels, put, scene
from rig import png
from splitaudit import InputError, Photo, Records, Subject
from splitaudit_common.pictures.signatures import signatures_of, thumbnail_of
from support import long, slow

HELD = {"gate": range(4, 16), "yard": range(100, 112)}
PATTERN = r"cust(\w+?)_"
THEIRS = {"gate": "train/c0/cust7731_a.png", "yard": "test/c1/cust7731_b.png"}
RANDOM = np.random.RandomState(0)


def shop(root, in_process, with_person=True, **setup):
    cameras = Cameras(root, HELD, tests=range(900, 906), **{"subject_pattern": PATTERN} | setup)
    put(scene(9), root / "gate/train/c0/cust5_a.png")
    if with_person:
        for number, (edge, path) in enumerate(THEIRS.items()):
            put(scene(number), root / edge / path)
        put(mirrored(scene(0), RANDOM), root / "yard/train/c0/mirrored.jpg", quality=75)
    nodes = in_process(cameras.folder)
    return cameras, nodes, nodes.site.train(**TRAINING).version


def listed(found):
    return {f"{record.edge}:{record.id}": record.how for record in found.records}


def test_after_erasing_a_subject_the_site_is_one_that_never_had_them(tmp_path, in_process):
    clean = shop(tmp_path / "twin", in_process, with_person=False)[2]
    cameras, nodes, _ = shop(tmp_path / "real", in_process)
    site, named = nodes.site, {f"{edge}:{path}": "named" for edge, path in THEIRS.items()}
    everything = named | {"yard:train/c0/mirrored.jpg": "copy"}
    assert listed(site.find(subject=7731)) == everything
    assert listed(site.find(match="*cust7731_*")) == named
    site.backup(tmp_path / "monday.bak")
    done = site.erase("one", Subject("7731"), delete_originals=True, **ANY_FALL)
    assert done.version == clean and [remnant.kind for remnant in done.remains["one"]] == ["backups"]
    assert done.tallies["one"].startswith("Found: 2 named records, 1 copy and 0 look-alikes. Any record")
    assert cameras.checked(done.receipts["one"], records=Subject("07731")).exit_code == 0
    assert cameras.checked(done.receipts["one"], records=Subject("5")).exit_code == 4

    grey = scene(0).convert("L")
    traces = [
        b"cust7731",
        b"/subject/",
        grey.resize((8, 8), 2).tobytes(),
        signatures_of([thumbnail_of(grey)])["grey"].tobytes(),
    ]
    for file in filter(lambda path: path.is_file(), cameras.folder.rglob("*")):
        assert not [trace for trace in traces if trace in file.read_bytes()], file
    assert not site.find(subject=7731).records

    put(scene(20), cameras.root / "yard/train/c2/cust7731_next.png")
    assert site.train(**TRAINING).version == clean
    assert site.erasure.lift("one").request.lifted and site.train(**TRAINING).version == clean
    put(scene(21), cameras.root / "yard/train/c2/cust7731_welcome.png")
    assert site.train(**TRAINING).version != clean


def test_a_receipt_is_not_complete_while_a_look_alike_is_undecided(tmp_path, in_process):
    cameras, nodes, _ = shop(tmp_path, in_process)
    frames = [
        put(burst(scene(0), RANDOM), tmp_path / f"yard/train/c0/frame{number}.png") for number in (1, 2)
    ]
    scene(0).resize((48, 48)).save(sent := io.BytesIO(), "jpeg")
    done = nodes.site.erase("one", Photo(sent.getvalue()), delete_originals=True, **ANY_FALL)
    assert [remnant.kind for remnant in done.remains["one"]] == ["look-alikes"] and not done.complete
    assert all(frame.exists() for frame in frames) and not (tmp_path / "gate" / THEIRS["gate"]).exists()
    assert not any(record.preview for record in nodes.site.find(erasure="one", previews=True).records)
    assert not nodes.site.erasure.decide("one", "keep", ["yard:train/c0/frame1.png"]).complete
    done = nodes.site.erase("one", look_alikes="erase")
    assert done.complete and [frame.exists() for frame in frames] == [True, False]
    found = cameras.checked(done.receipts["one"]).erasure.found
    assert (found.named, found.copies, found.erased, found.kept, found.undecided) == (0, 2, 1, 1, 0)


@long
def test_a_request_that_takes_much_of_an_edge_waits_for_a_decision(tmp_path, in_process):
    _, nodes, old = shop(tmp_path, in_process)
    for side in range(40, 62):
        put(scene(0).resize((side, side)), tmp_path / f"yard/train/c0/{side}.png")
    waiting = nodes.site.erase("one", Subject(7731), **ANY_FALL)
    assert waiting.exit_code == 5 and "23 on yard" in waiting.open["one"][0].what and waiting.version == old
    assert nodes.site.erase("one", look_alikes="erase", delete_originals=True, **ANY_FALL).complete


@long
def test_a_subject_with_no_records_gets_a_receipt_and_is_barred_on_a_new_site_too(tmp_path, in_process):
    cameras, nodes, old = shop(tmp_path / "old", in_process, with_person=False)
    done = nodes.site.erase("one", Subject("Ada"), out=tmp_path / "receipts")
    assert (done.complete, done.version, done.passes) == (True, old, 0)
    assert "No record matched the request" in (tmp_path / "receipts/one/receipt.html").read_text()
    put(scene(3), cameras.root / "gate/train/c0/custAda_a.png")
    assert nodes.site.train(**TRAINING).version == old
    setup = splitaudit.Setup(model=f"{CODE}:net", cut="b", subject_pattern=PATTERN)
    splitaudit.init(tmp_path / "new", setup, cameras.root / "hosts.toml", receipts=[tmp_path / "receipts"])
    for name in list(nodes.servers):
        nodes.stop(name)
    assert in_process(tmp_path / "new").site.train(**TRAINING).version == old


def test_a_subject_is_never_answered_for_by_an_edge_that_cannot_know(tmp_path, in_process):
    cameras, nodes, _ = shop(tmp_path, in_process, subject_pattern="")
    with pytest.raises(InputError, match="no edge knows whose its records are"):
        nodes.site.erase("one", Subject(7731))
    config = cameras.folder / "gate" / "node.toml"
    config.write_text(config.read_text().replace("[data]", f"[data]\nsubject_pattern = '{PATTERN}'"))
    put(scene(3), tmp_path / "gate/train/c0/custAda_a.png")
    nodes.start("gate")
    with pytest.raises(InputError, match="but some have 'Ada'"):
        nodes.site.erase("one", Subject("ada"))
    done = nodes.site.erase("one", Subject(7731), delete_originals=True, **ANY_FALL)
    assert [(remnant.kind, remnant.where) for remnant in done.remains["one"]] == [("no subjects", ("yard",))]


@slow
def test_an_edge_that_was_away_gives_its_records_and_gets_the_others_pictures(tmp_path, in_process):
    _, nodes, _ = shop(tmp_path, in_process)
    put(resized(scene(1), np.random.RandomState(1)), copy := tmp_path / "gate/train/c1/small.png")
    nodes.stop("yard")
    nodes.site.erasure.open("one", Subject(7731))
    nodes.start("yard")
    done = nodes.site.erasure.run(delete_originals=True, **ANY_FALL)
    assert done.complete and not copy.exists() and not list(tmp_path.glob("*/*/*/mirrored.jpg"))


def test_one_error_names_every_id_that_is_unknown_or_ambiguous(tmp_path, in_process):
    cameras, nodes, _ = small_site(tmp_path, in_process, HELD)
    for number in (4, 5):
        cameras.save("yard", 200 + number + (number - 200 - number) % 3, name=number)
    unknown = [path_of(number) for number in range(40, 50)]
    with pytest.raises(InputError) as refusal:
        nodes.site.erase("one", Records([*unknown, path_of(4), path_of(5), path_of(6)]), dry_run=True)
    said = str(refusal.value)
    assert all(f"'{path}'" in said for path in unknown) and f"{path_of(6)} on gate" in said
    assert all(f"'{path_of(number)}' names different samples" in said for number in (4, 5))


@slow
@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("id\n1\n2\n", [10, 9]),
        ("row\n1\n2\n", [1, 2]),
        ("uid\nu-a\nu-c\n", [0, 2]),
        ("Customer\n41\n", [3, 4, 5]),
    ],
)
def test_a_list_means_the_column_that_has_its_heading(tmp_path, in_process, text, rows):
    columns = {"id": range(11, -1, -1), "uid": [f"u-{letter}" for letter in "abcdefghijkl"]}
    table = {"image": [png(pixels(number)) for number in range(12)], "label": np.arange(12) % 3}
    pq.write_table(
        pa.table(table | columns | {"customer": np.arange(12) // 3 + 40}), tmp_path / "gate.parquet"
    )
    cameras = Cameras(
        tmp_path, {"gate": ()}, tests=(), suffix=".parquet", holdout=0.25, subject_column="customer"
    )
    (tmp_path / "ids.csv").write_text(text)
    site, records = in_process(cameras.folder).site, Records.read(tmp_path / "ids.csv")
    preview = json.loads(site.erase("one", records, dry_run=True).to_json())
    assert sorted(int(record["id"]) for record in preview["matched"]["one"]["gate"]["records"]) == sorted(
        rows
    )
    if text.startswith("id"):
        receipt = site.erase("one", records).receipts["one"]
        assert cameras.checked(receipt, records=records).exit_code == 0
        assert site.erase("one", records).closed == ("one",), "the same list is the same request"

import io
import json
import pickle
import unicodedata
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torchvision import transforms

from splitaudit import Records
from splitaudit.workflows.steps.forget_sets import class_indices
from splitaudit_common.config import DataConfig, Preprocessing
from splitaudit_common.errors import InputError
from splitaudit_edge.data.opening import open_source
from splitaudit_edge.preprocessing import fit, to_inputs

CLASSES = ("café", "dog")
PIXELS = np.random.RandomState(0).randint(256, size=(12, 32, 32, 3), dtype=np.uint8)
LABELS = np.arange(12) % 2
SPLITS = {"train": range(8), "test": range(8, 12)}
SETTINGS = Preprocessing(shape=(3, 32, 32))


def read(source, **options):
    """All that an audit depends on."""
    opened = open_source(DataConfig(source=str(source), **options), Path())
    splits = (opened.train, opened.test)
    return opened.classes, [
        (s.labels.tolist(), [fit(each, SETTINGS).tobytes() for each in s.samples()]) for s in splits
    ]


EXPECTED = (
    CLASSES,
    [(LABELS[list(rows)].tolist(), [PIXELS[n].tobytes() for n in rows]) for rows in SPLITS.values()],
)


def folder(root, names=("train", "test"), suffix=".png", form="NFC", mode="RGB"):
    for name, rows in zip(names, SPLITS.values(), strict=True):
        for row in rows:
            path = root / name / unicodedata.normalize(form, CLASSES[LABELS[row]]) / f"{row}{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(PIXELS[row]).convert(mode).save(path)
    return root


def test_a_folder_from_a_mac_or_from_windows_reads_as_the_clean_one(tmp_path):
    clean = read(folder(tmp_path / "clean"))
    assert clean[0] == CLASSES and sorted(clean[1][0][1]) == sorted(EXPECTED[1][0][1])
    assert clean[1][0][0] != sorted(clean[1][0][0]), (
        "a class-sorted order would give `ema` the last class only"
    )
    mac = folder(tmp_path / "mac", form="NFD", mode="RGBA")
    windows = folder(tmp_path / "windows", ("Train", "Val"), ".BMP")
    for stray in (
        ".DS_Store",
        "train/dog/._1.png",
        "__MACOSX/train/dog/._1.png",
        "train/.ipynb_checkpoints/1.png",
    ):
        (mac / stray).parent.mkdir(parents=True, exist_ok=True)
        (mac / stray).write_bytes(b"\0\5")
    for stray in ("Train/dog/Thumbs.db", "Train/desktop.ini", "Val/dog/9.BMP:Zone.Identifier"):
        (windows / stray).write_bytes(b"\0\5")
    assert read(mac) == read(windows) == clean


def test_splits_with_other_names_and_files_beside_them(tmp_path):
    clean, kaggle = read(folder(tmp_path / "clean")), folder(tmp_path / "kaggle", ("training_set", "seg_val"))
    (kaggle / "test").mkdir()
    Image.fromarray(PIXELS[0]).save(kaggle / "test" / "unlabelled.png")
    (kaggle / "train_log.csv").write_text("epoch,loss,accuracy\n1,2,3\n")
    assert read(kaggle) == clean
    with pytest.raises(InputError, match="look like splits"):
        read(folder(tmp_path / "odd", ("first", "second")), holdout=0.5)
    for split in SPLITS:
        (tmp_path / "clean" / split / "dog").rename(tmp_path / "clean" / split / "icon")
    assert read(tmp_path / "clean")[0] == ("café", "icon")


def test_an_unreadable_image_is_named(tmp_path):
    broken = folder(tmp_path) / "train" / "dog" / "3.png"
    broken.write_bytes(broken.read_bytes()[:200])
    with pytest.raises(InputError, match=r"dog/3\.png"):
        read(tmp_path)


def test_a_holdout_is_needed_seeded_and_stratified(tmp_path):
    root = folder(tmp_path) / "train"
    with pytest.raises(InputError, match="--holdout"):
        read(root)
    first, again, other = (read(root, holdout=0.5, holdout_seed=seed) for seed in (0, 0, 2))
    assert first == again != other
    (_, train), (labels, test) = first[1]
    assert sorted(labels) == [0, 0, 1, 1] and not set(train) & set(test)


def test_parquet(tmp_path):
    def encoded(row):
        Image.fromarray(PIXELS[row]).save(content := io.BytesIO(), "png")
        return {"bytes": content.getvalue(), "path": None}

    names = {"huggingface": json.dumps({"info": {"features": {"label": {"names": CLASSES}}}})}
    (tmp_path / "data").mkdir()
    for name, rows in (
        ("train-00000", range(5)),
        ("train-00001", range(5, 8)),
        ("validation-00000", range(8, 12)),
    ):
        table = pa.table(
            {"image": [encoded(row) for row in rows], "label": LABELS[list(rows)]}, metadata=names
        )
        pq.write_table(table, tmp_path / "data" / f"{name}.parquet")
    assert read(tmp_path) == EXPECTED
    (tmp_path / "data" / "train-00001.parquet").write_bytes(b"PAR1")
    with pytest.raises(InputError, match="train-00001"):
        read(tmp_path)


@pytest.mark.parametrize("arrange", [lambda x: x, lambda x: x.transpose(0, 3, 1, 2), np.asfortranarray])
def test_npz(tmp_path, arrange):
    arrays = {
        "x_train": arrange(PIXELS[:8]),
        "y_train": LABELS[:8, None],
        "x_test": arrange(PIXELS[8:]),
        "y_test": LABELS[8:],
    }
    np.savez_compressed(tmp_path / "d.npz", **arrays, classes=CLASSES)
    assert read(tmp_path / "d.npz") == EXPECTED


def test_cifar_in_torchvisions_layout(tmp_path):
    (batches := tmp_path / "cifar-10-batches-py").mkdir()
    names = [f"data_batch_{n}" for n in range(1, 6)] + ["test_batch"]
    for name, rows in zip(names, [*np.array_split(range(8), 5), np.arange(8, 12)], strict=True):
        content = {
            "data": PIXELS[rows].transpose(0, 3, 1, 2).reshape(len(rows), -1),
            "labels": LABELS[rows].tolist(),
        }
        (batches / name).write_bytes(pickle.dumps(content, protocol=2))
    (batches / "batches.meta").write_bytes(pickle.dumps({"label_names": CLASSES}))
    assert read(tmp_path) == EXPECTED
    (batches / "test_batch").write_bytes(pickle.dumps(print))
    with pytest.raises(InputError, match=r"refers to builtins\.print"):
        read(tmp_path)


def test_a_users_factory(tmp_path):
    (tmp_path / "data.py").write_text(
        "from torchvision.datasets import ImageFolder\n"
        f"def make(split): return ImageFolder({str(folder(tmp_path))!r} + '/' + split)"
    )
    classes, [(labels, images), _] = read(f"{tmp_path}/data.py:make")
    assert classes == CLASSES and sorted(zip(labels, images, strict=True)) == sorted(
        zip(*EXPECTED[1][0], strict=True)
    )


def listing(root):
    folder(root)
    rows = [
        f"{split}/{CLASSES[LABELS[n]]}/{n}.png,{CLASSES[LABELS[n]]},{split}"
        for split, ns in SPLITS.items()
        for n in ns
    ]
    return "\n".join(["path,label,split", *rows]) + "\n"


SAVED_AS = {
    "clean": lambda text: text,
    "Excel": lambda text: "\ufeff" + text.replace("\n", "\r\n").replace("/", "\\"),
    "semicolons": lambda text: "sep=;\n" + text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "typed": lambda text: (
        "My images, 2026\n\n" + text.replace(",", ", ").replace("path", "File Path") + ",,\n"
    ),
    "old Mac": lambda text: text.replace("\n", "\r"),
}


@pytest.mark.parametrize("saving", SAVED_AS)
def test_a_csv_however_it_was_saved(tmp_path, saving):
    (tmp_path / "list.csv").write_bytes(SAVED_AS[saving](listing(tmp_path)).encode())
    assert read(tmp_path / "list.csv") == EXPECTED


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text.encode("utf-16"), "not UTF-8"),
        (lambda text: text.replace(",dog,", ",,").encode(), "line 3: the label is missing"),
        (lambda text: text.replace("3.png", "33.png").encode(), "line 5: there is no file"),
        (lambda text: text.replace(",test", ",tset").encode(), "line 10: the split is 'tset'"),
    ],
)
def test_a_bad_csv_is_told_its_line(tmp_path, spoil, message):
    (tmp_path / "list.csv").write_bytes(spoil(listing(tmp_path)))
    with pytest.raises(InputError, match=message):
        read(tmp_path / "list.csv")


@pytest.mark.parametrize(
    "text",
    [
        "4\n17",
        "\ufeff4\r\n\r\n 17 \r\n",
        "Record ID;Name\n4;x\n17;y\n",
        '"4",\n"17",\n',
        "# by request\n4\n17\n",
    ],
)
def test_a_record_list_however_it_was_saved(tmp_path, text):
    (tmp_path / "ids").write_bytes(text.encode())
    assert Records.read(tmp_path / "ids").ids == ["4", "17"]


@pytest.mark.parametrize(
    ("text", "message"), [("4\n1,017\n", "line 2: more cells"), ("id,path\n1,a\n", "any of the columns")]
)
def test_an_ambiguous_record_list_is_refused(tmp_path, text, message):
    (tmp_path / "ids").write_text(text)
    with pytest.raises(InputError, match=message):
        Records.read(tmp_path / "ids")


def test_classes_by_name_in_any_case_or_by_index():
    assert class_indices("CAT, 0,cat", ("dog", "Cat")) == (1, 0)
    assert class_indices("tench, Tinca tinca", ("a", "tench, Tinca tinca")) == (1,)
    sorted_as_text = ("0", "1", "10", "2")
    assert [class_indices(each, sorted_as_text) for each in ("name:2", "index:2", 2, "10")] == [
        (3,),
        (2,),
        (2,),
        (2,),
    ]
    with pytest.raises(InputError, match="name:2 or index:2"):
        class_indices("2", sorted_as_text)


@pytest.mark.parametrize("size", [(50, 37), (20, 91)])
def test_preprocessing_is_torchvisions(size):
    image, mean, std = Image.fromarray(PIXELS[0]).resize(size), (0.4, 0.5, 0.6), (0.2, 0.3, 0.1)
    settings = Preprocessing(shape=(3, 24, 24), resize=(28,), mean=mean, std=std)
    steps = [
        transforms.Resize(28),
        transforms.CenterCrop(24),
        transforms.ToTensor(),
        transforms.Normalize(mean, std),
    ]
    assert torch.equal(
        to_inputs(np.stack([fit(image, settings)]), settings)[0], transforms.Compose(steps)(image)
    )


@pytest.mark.parametrize("shape", [(3,), (3, 5), (3, 3, 3)])
@pytest.mark.parametrize("mean", [(0.4,), (0.4, 0.5, 0.6)])
def test_ready_arrays_are_normalised_along_their_first_axis(shape, mean):
    batch = np.random.RandomState(0).normal(size=(2, *shape)).astype(np.float32)
    expected = (torch.tensor(batch).movedim(1, -1) - torch.tensor(mean)).movedim(-1, 1) / 0.3
    assert torch.equal(to_inputs(batch, Preprocessing(shape=shape, mean=mean, std=(0.3,))), expected)


def test_a_sixteen_bit_image_keeps_its_shades():
    grey = PIXELS[0, :, :, 0]
    assert np.array_equal(fit(Image.fromarray(grey.astype(np.uint16) * 257), SETTINGS)[:, :, 0], grey)

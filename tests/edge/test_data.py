import csv
import io
import json
import pickle
import struct
import unicodedata
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import torch
from hypothesis import given, strategies as st
from PIL import Image
from torchvision import datasets, transforms

from splitaudit.requests.forget_sets import class_indices
from splitaudit_common.config import DataConfig, Preprocessing
from splitaudit_common.errors import InputError
from splitaudit_edge.data.labels import number_labels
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


def idx(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(
        struct.pack(f">{array.ndim + 1}i", 2048 + array.ndim, *array.shape) + array.astype("u1").tobytes()
    )


def as_torchvision_reads(kind, root, *splits):
    sets = [kind(root, split) for split in splits]
    return [([int(y) for _, y in each], [fit(x, SETTINGS).tobytes() for x, _ in each]) for each in sets]


def test_mnist_and_its_kin(tmp_path):
    def write(name):
        for split, rows in zip(("train", "t10k"), SPLITS.values(), strict=True):
            idx(tmp_path / name / "raw" / f"{split}-images-idx3-ubyte", PIXELS[list(rows), :, :, 0])
            idx(tmp_path / name / "raw" / f"{split}-labels-idx1-ubyte", LABELS[list(rows)])
            (tmp_path / name / "raw" / f"{split}-labels-idx1-ubyte.gz").touch()

    write("MNIST")
    expected = as_torchvision_reads(datasets.MNIST, tmp_path, True, False)
    assert read(tmp_path) == read(tmp_path / "MNIST" / "raw") == (("0", "1"), expected)
    write("FashionMNIST")
    with pytest.raises(InputError, match="several data sets"):
        read(tmp_path)
    assert read(tmp_path / "FashionMNIST") == (tuple(datasets.FashionMNIST.classes), expected)
    (images := tmp_path / "MNIST" / "raw" / "train-images-idx3-ubyte").write_bytes(images.read_bytes()[:999])
    with pytest.raises(InputError, match="not a whole file"):
        read(images)


def test_svhn_and_cifar_100(tmp_path, monkeypatch):
    (cifar := tmp_path / "cifar" / "cifar-100-python").mkdir(parents=True)
    for split, rows in ((split, list(rows)) for split, rows in SPLITS.items()):
        arrays = {"X": PIXELS[rows].transpose(1, 2, 3, 0), "y": 10 - LABELS[rows, None]}
        scipy.io.savemat(tmp_path / f"{split}_32x32.mat", arrays)
        flat = PIXELS[rows].transpose(0, 3, 1, 2).reshape(len(rows), -1)
        (cifar / split).write_bytes(pickle.dumps({"data": flat, "fine_labels": LABELS[rows].tolist()}))
    (cifar / "meta").write_bytes(pickle.dumps({"fine_label_names": CLASSES}))
    monkeypatch.setattr(datasets.SVHN, "_check_integrity", lambda _: True)
    assert read(tmp_path)[1] == as_torchvision_reads(datasets.SVHN, tmp_path, "train", "test")
    assert read(cifar) == read(cifar.parent) == EXPECTED


def warnings_of(source, **options):
    return " ".join(open_source(DataConfig(source=str(source), **options), Path()).warnings)


def test_tiny_imagenet(tmp_path):
    lines = []
    for row, name in enumerate(CLASSES[label] for label in LABELS):
        for place in (f"train/{name}/images",) if row < 8 else ("val/images", "test/images"):
            (tmp_path / place).mkdir(parents=True, exist_ok=True)
            Image.fromarray(PIXELS[row]).save(tmp_path / place / f"{row}.JPEG", "png")
        (tmp_path / "train" / name / f"{name}_boxes.txt").touch()
        lines += [f"{row}.JPEG\t{name}\t0\t0\t31\t31"] * (row >= 8)
    (tmp_path / "val" / "val_annotations.txt").write_text("\n".join(lines))
    classes, splits = read(tmp_path)
    assert classes == CLASSES and warnings_of(tmp_path).endswith(f"{tmp_path}/test.")
    for found, expected in zip(splits, EXPECTED[1], strict=True):
        assert sorted(zip(*found, strict=True)) == sorted(zip(*expected, strict=True))


def test_nothing_is_skipped_in_silence(tmp_path):
    folder(folder(tmp_path), ("train", "val"))
    for name in ("IMG_1.HEIC", ".hidden.png", "notes.txt", ".DS_Store"):
        (tmp_path / "train" / "dog" / name).write_bytes(b"\0\0\0\x18ftypheic")
    said = warnings_of(tmp_path)
    assert said.startswith("3 files") and "HEIC is not read" in said and said.endswith("/val.")
    assert len(open_source(DataConfig(source=str(tmp_path)), Path()).skipped) == 4
    (tmp_path / "train" / "dog" / "IMG_1.HEIC").rename(tmp_path / "train" / "dog" / "IMG_1.jpg")
    with pytest.raises(InputError, match=r"IMG_1\.jpg: HEIC is not read"):
        read(tmp_path)


@pytest.mark.parametrize("target", [".", "..", "../.."])
def test_a_loop_of_links_is_refused_and_a_link_elsewhere_is_followed(tmp_path, target):
    dog = folder(tmp_path / "data") / "train" / "dog"
    (dog / "more").symlink_to(folder(tmp_path / "other") / "test" / "dog")
    assert len(read(tmp_path / "data")[1][0][0]) == 10
    for name in "ab":
        (dog / name).symlink_to(target)
    with pytest.raises(InputError, match=r"dog/[ab] is a link .* loop"):
        read(tmp_path / "data")


@pytest.mark.parametrize(
    ("sample", "options"),
    [
        ("x, torch.empty(0), y", {}),
        ("x, n, torch.tensor(y)", {}),
        ("n, x, y, f'{n}.png'", {}),
        ("{'pixel_values': x, 'age': n % 3, 'labels': y}", {}),
        ("x, n % 3, y", {"label_column": "2"}),
        ("x, None, n % 3, y", {"label_column": "3"}),
    ],
)
def test_samples_of_more_than_two_parts(tmp_path, sample, options):
    np.savez(tmp_path / "d.npz", x=PIXELS, y=LABELS)
    (tmp_path / "data.py").write_text(
        f"import numpy, torch\nfile = numpy.load({str(tmp_path / 'd.npz')!r})\n"
        f"rows = [({sample}) for n, (x, y) in enumerate(zip(file['x'], file['y']))]\n"
        "def make(): return rows[:8], rows[8:]"
    )
    source = f"{tmp_path}/data.py:make"
    assert read(source, **options)[1] == EXPECTED[1]
    if options == {"label_column": "2"}:  # part 1 is what the first release took
        assert "--label-column" in warnings_of(source)
    elif options:
        with pytest.raises(InputError, match=r"parts 2, 3 .* --label-column"):
            read(source)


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
        (lambda text: text.encode("utf-16"), "not UTF-8.*CSV UTF-8.*Unicode text"),
        (lambda text: text.replace(",dog,", ",,").encode(), "line 3: the label is missing"),
        (lambda text: text.replace(",test", ',"test', 1).encode(), "line 10: a quote"),
        (lambda text: text.replace("3.png", "33.png").encode(), "line 5: there is no file"),
        (lambda text: text.replace(",test", ",tset").encode(), "line 10: the split is 'tset'"),
    ],
)
def test_a_bad_csv_is_told_its_line(tmp_path, spoil, message):
    (tmp_path / "list.csv").write_bytes(spoil(listing(tmp_path)))
    with pytest.raises(InputError, match=message):
        read(tmp_path / "list.csv")


@pytest.mark.parametrize(
    ("heading", "train", "test"),
    [
        ("Usage", "Training", "Test"),
        ("fold", "train", "val"),
        ("is_valid", "False", "True"),
        ("train", "1", "0"),
    ],
)
def test_a_split_column_under_another_name_is_used(tmp_path, heading, train, test):
    text = listing(tmp_path).replace(",train", f",{train}").replace(",test", f",{test}")
    (tmp_path / "list.csv").write_text(text.replace(",split", f",{heading}"))
    assert read(tmp_path / "list.csv") == EXPECTED


def test_with_a_holdout_a_flag_of_splits_is_only_named(tmp_path):
    text = listing(tmp_path).replace("split", "is_valid").replace(",train", ",0").replace(",test", ",1")
    (tmp_path / "list.csv").write_text(text)
    source = open_source(DataConfig(source=str(tmp_path / "list.csv"), holdout=0.5), Path())
    assert len(source.test.labels) == 6 and "leave --holdout out" in source.warnings[0]


@pytest.mark.parametrize("labels", [[[1, 1], [0, 1]], [[0, 0], [0, 1]], [[7, 1], [8, 1]]])
def test_a_table_of_labels_that_is_not_one_hot_is_refused(tmp_path, labels):
    np.savez(tmp_path / "d.npz", x=PIXELS[:2], y=labels)
    with pytest.raises(InputError, match="not one-hot"):
        read(tmp_path / "d.npz", holdout=0.5)


def test_a_split_column_that_cannot_be_used_is_named(tmp_path):
    (tmp_path / "list.csv").write_text(
        listing(tmp_path).replace(",split", ",Usage").replace(",test", ",Public")
    )
    with pytest.raises(InputError, match=r"no test split.*column Usage may give the splits"):
        read(tmp_path / "list.csv")


@pytest.mark.parametrize(
    ("labels", "classes", "numbers"),
    [
        (["None", "Mild", "NaN"], ("Mild", "NaN", "None"), [2, 0, 1]),
        (["+1", "-1", "1.0", "−1"], ("-1", "1"), [1, 0, 1, 0]),
        ([20456, 10234, 998], ("998", "10234", "20456"), [2, 1, 0]),
        (["3.000e+00", "1.0", "01"], ("0", "1", "2", "3"), [3, 1, 1]),
        ([999, 5], tuple(map(str, range(1000))), [999, 5]),
    ],
)
def test_labels(labels, classes, numbers):
    found, [numbered] = number_labels(labels)
    assert (found, numbered.tolist()) == (classes, numbers)


@pytest.mark.parametrize(
    "labels",
    [
        [None, "a"],
        [float("nan"), 1.0],
        [-1, 0, 1],
        ["-1", "cat"],
        [-1],
        ["1", "NaN"],
        ["2", "10", "?"],
        ["998", "10,234"],
    ],
)
def test_a_missing_label_is_no_class(labels):
    with pytest.raises(InputError, match="label"):
        number_labels(labels)


@pytest.fixture(scope="module")
def listed(tmp_path_factory):
    root = tmp_path_factory.mktemp("listed")
    return root, [line.split(",") for line in listing(root).splitlines()[1:]]


@given(
    names=st.sampled_from([CLASSES, ("-1", "+1"), ("10234", "20456"), ("A, b", 'None; "x"'), ("NA", "None")]),
    order=st.permutations(range(4)),
    headings=st.tuples(*map(st.sampled_from, (["path", "File Name"], ["Label", "kind"], ["split", "phase"]))),
    separator=st.sampled_from(",;\t"),
    ending=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_a_label_table_gives_the_clean_result_or_an_input_error(
    listed, names, order, headings, separator, ending, quoting, encoding
):
    root, entries = listed
    rows = [[*headings, ""], *([p, names[LABELS[n]], split, n] for n, (p, _, split) in enumerate(entries))]
    with (root / "list.csv").open("w", encoding=encoding, newline="") as file:
        writer = csv.writer(file, delimiter=separator, lineterminator=ending, quoting=quoting)
        writer.writerows([row[column] for column in order] for row in rows)
    try:
        assert read(root / "list.csv") == (tuple(name.lstrip("+") for name in names), EXPECTED[1])
    except InputError:
        assert not encoding.startswith("utf-8") or "kind" in headings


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
        torch.from_numpy(to_inputs(np.stack([fit(image, settings)]), settings)[0]),
        transforms.Compose(steps)(image),
    )


@pytest.mark.parametrize("shape", [(3,), (3, 5), (3, 3, 3)])
@pytest.mark.parametrize("mean", [(0.4,), (0.4, 0.5, 0.6)])
def test_ready_arrays_are_normalised_along_their_first_axis(shape, mean):
    batch = np.random.RandomState(0).normal(size=(2, *shape)).astype(np.float32)
    expected = (torch.tensor(batch).movedim(1, -1) - torch.tensor(mean)).movedim(-1, 1) / 0.3
    assert np.array_equal(to_inputs(batch, Preprocessing(shape=shape, mean=mean, std=(0.3,))), expected)

"""Labels follow names, wherever a data set keeps them."""

import json
import struct
import unicodedata
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rig import png
from splitaudit_common.config import DataConfig, Preprocessing
from splitaudit_common.errors import InputError
from splitaudit_common.pictures.decoding import in_8_bits, open_image
from splitaudit_edge.data.opening import open_source
from splitaudit_edge.outline import outline

PIXELS = np.arange(16, dtype=np.uint8).reshape(4, 4)


def opened(path, **options):
    return open_source(DataConfig(source=str(path), **options), path.parent, need_test=False)


def names_in(source, split):
    return [source.classes[label] for label in getattr(source, split).labels]


def by_path(source):
    splits = {"train": source.train, "test": source.test}
    return {
        (name, split.paths[row]): source.classes[label]
        for name, split in splits.items()
        for row, label in zip(split.rows, split.labels, strict=True)
    }


def write(path, content=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(png(PIXELS) if content is None else content.encode())


def parquet(path, names, labels):
    table = pa.table({"image": [png(PIXELS)] * len(labels), "label": labels})
    features = json.dumps({"info": {"features": {"label": {"names": names}}}})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table.replace_schema_metadata({"huggingface": features}), path)


def npz(path, names, labels):
    np.savez(path.with_suffix(".npz"), x=np.zeros((len(labels), 3)), y=labels, classes=names)


@pytest.mark.parametrize("save", [parquet, npz])
def test_each_split_is_read_by_its_own_class_names(save, tmp_path):
    save(tmp_path / "train.parquet", ["ant", "bee", "cat"], [0, 1, 2])
    save(tmp_path / "test.parquet", ["Cat", "ant", "dog"], [0, 1, 2])
    source = opened(tmp_path)
    assert source.classes == ("ant", "bee", "cat", "dog") and names_in(source, "test") == [
        "cat",
        "ant",
        "dog",
    ]


def test_so_is_each_data_set_of_a_factory(tmp_path):
    code = """
class Set(list):
    pass
def sets(train):
    made = Set(([0.0, 1.0], label) for label in range(3 if train else 2))
    made.classes = ["ant", "bee", "cat"] if train else ["ant", "cat"]
    return made
"""
    write(tmp_path / "sets.py", code)
    assert names_in(opened(tmp_path / "sets.py:sets"), "test") == ["ant", "cat"]


def table(path, rows, column="label"):
    as_json = (json.dumps({"file_name": file, column: label}) for file, label in rows.items())
    as_csv = (f"file_name,{column}", *(f"{file},{label}" for file, label in rows.items()))
    write(path, "\n".join(as_json if path.suffix == ".jsonl" else as_csv))
    for file in rows:
        write(path.parent / file)


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
@pytest.mark.parametrize("files", [("a.png", "b.png"), ("cat/a.png", "cat/b.png")])
@pytest.mark.parametrize("at_the_top", [False, True])
def test_a_metadata_file_gives_the_labels_even_beside_class_folders(name, files, at_the_top, tmp_path):
    rows = dict(zip(files, ("cat", "dog"), strict=True))
    expected = {
        (split, f"{split}/{file}"): label for split in ("train", "test") for file, label in rows.items()
    }
    if at_the_top:
        table(tmp_path / name, {path: label for (_, path), label in expected.items()})
    for split in () if at_the_top else ("train", "test"):
        table(tmp_path / split / name, rows)
    write(tmp_path / "train" / "stray.png")
    assert by_path(source := opened(tmp_path)) == expected
    assert "1 images have no row" in source.warnings[0] and source.unlisted() == ["train/stray.png"]


@pytest.mark.parametrize("column", ["label", "caption"])
def test_a_table_that_agrees_with_the_folders_changes_nothing(column, tmp_path):
    rows = {f"{name}/{number}.png": label for label, name in enumerate(("cat", "dog")) for number in range(5)}
    table(tmp_path / "metadata.csv", rows, column)
    listed = opened(tmp_path, holdout=0.4)
    (tmp_path / "metadata.csv").unlink()
    assert list(by_path(listed).items()) == list(by_path(opened(tmp_path, holdout=0.4)).items())


@pytest.mark.parametrize(
    ("rows", "column", "cause"),
    [
        ({"a.png": "a cat"}, "text", "no column of labels called label. It has file_name, text"),
        ({"a.png": ["cat", "dog"]}, "labels", "a list of labels"),
        ({f"{n}.png": n / 7 + 0.01 for n in range(30)}, "label", "not regression"),
    ],
)
def test_labels_that_are_no_classes_are_refused_for_what_they_are(rows, column, cause, tmp_path):
    table(tmp_path / "train" / "metadata.jsonl", rows, column)
    with pytest.raises(InputError, match=cause):
        opened(tmp_path)


@pytest.mark.parametrize("card", [False, True])
def test_one_configuration_is_read_at_a_time(card, tmp_path):
    for name in ("small", "full"):
        parquet(
            tmp_path / name / ("train.parquet" if card else "train-00000-of-00001.parquet"),
            ["a", "b"],
            [0, 1],
        )
    if card:
        write(tmp_path / "README.md", "---\nconfigs:\n- config_name: small\n- config_name: 'full'\n---\n")
    with pytest.raises(InputError, match="several configurations of a data set: full, small"):
        opened(tmp_path)
    assert len(opened(tmp_path / "small").train) == 2


def test_a_table_with_headings_of_its_own_is_read_or_shown(tmp_path):
    write(tmp_path / "a.png"), write(tmp_path / "b.png")
    write(tmp_path / "all.csv", "lesion,scan,dx\nL1,a.png,mole\nL2,b.png,wart\n")
    assert names_in(opened(tmp_path / "all.csv", label_column="dx"), "train") == ["mole", "wart"]
    write(tmp_path / "all.csv", "lesion,image_id,dx\nL1,a,mole\nL2,b,wart\n")
    with pytest.raises(InputError, match=r"column of files.* It has lesion, image_id, dx"):
        opened(tmp_path / "all.csv", label_column="dx")


@pytest.mark.parametrize("typed", ["NFC", "NFD"])
def test_a_table_finds_files_whose_accents_are_stored_apart(typed, tmp_path):
    write(tmp_path / unicodedata.normalize("NFD", "café") / "é.png")
    write(tmp_path / "all.csv", unicodedata.normalize(typed, "path,label\ncafé/é.png,a\n"))
    assert np.array_equal(next(opened(tmp_path / "all.csv").train.samples()), PIXELS)


def test_bytes_whose_channels_could_be_at_either_end_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones((2, 1, 16, 3), np.uint8), y=[0, 1])
    with pytest.raises(InputError, match=r"\(1, 16, 3\), so their channels could be first or last"):
        outline(opened(tmp_path / "a.npz"))


def colour_png_of_16_bits(value):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header, row = struct.pack(">2I5B", 1, 1, 16, 2, 0, 0, 0), struct.pack(">B3H", 0, *[value] * 3)
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", header)
        + chunk(b"IDAT", zlib.compress(row))
        + chunk(b"IEND", b"")
    )


@pytest.mark.parametrize(
    ("value", "white", "expected"),
    [(40000, None, 156), (4000, 65535, 15), (200, None, None), (4000, 4095, None)],
)
def test_colour_of_16_bits_is_scaled_or_refused(value, white, expected):
    image = open_image(colour_png_of_16_bits(value), "deep.png")
    settings = Preprocessing(shape=(3, 1, 1), pixel_range=white and (0, white))
    if expected is None:
        with pytest.raises(InputError, match=r"deep\.png has 16 bits for each colour"):
            in_8_bits(image, settings)
    else:
        assert in_8_bits(image, settings)[0].getpixel((0, 0)) == (expected,) * 3

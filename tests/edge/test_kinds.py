"""Texts, clips and rows of numbers, as their files are read."""

import csv
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from splitaudit_common.config import DataConfig, Preprocessing
from splitaudit_common.errors import InputError
from splitaudit_common.sequences import sound, text
from splitaudit_edge.data.opening import open_source
from splitaudit_edge.preprocessing import sample_in

TEXTS = ["# 1 problem, again", 'He said "no"', "two\nlines", "---", "café", "see photo.jpg", "text"]
ROWS = [{"id": number, "text": line, "label": "ab"[number % 2]} for number, line in enumerate(TEXTS)]


def opened(path, **options):
    return open_source(DataConfig(source=str(path), **options), path.parent, need_test=False)


def save(path, rows, separator=","):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    else:
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            (writer := csv.DictWriter(file, rows[0], delimiter=separator)).writeheader()
            writer.writerows(rows)
    return path


@pytest.mark.parametrize(
    ("name", "separator"),
    [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t"), ("a.jsonl", ""), ("a.parquet", "")],
)
def test_every_row_of_a_table_is_a_text_whatever_it_looks_like(name, separator, tmp_path):
    source = opened(save(tmp_path / name, ROWS, separator), subject_column="id")
    assert [text.text_in(sample.values) for sample in source.train.samples()] == TEXTS
    assert source.classes == ("a", "b") and len(source.train.subjects.table[0]) == len(TEXTS)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_a_row_of_numbers_leaves_out_ids_subjects_and_the_split(name, tmp_path):
    rows = [
        {"row_id": n, "who": 7, "age": n + 0.5, "bmi": -n, "split": "train", "label": n % 2} for n in range(4)
    ]
    samples = opened(save(tmp_path / name, rows), subject_column="who").train.samples()
    assert np.array_equal(list(samples), [[n + 0.5, -n] for n in range(4)])


def test_a_column_may_give_the_splits_and_rows_keep_their_numbers(tmp_path):
    rows = [row | {"part": "test" if row["id"] % 3 == 0 else "train"} for row in ROWS]
    source = opened(save(tmp_path / "a.csv", rows))
    assert source.train.rows.tolist() == [1, 2, 4, 5] and source.test.rows.tolist() == [0, 3, 6]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("premise,claim,label\nit is wet here,it has just rained,a\n", "choose with --input-columns"),
        ("age,town,label\n3,Oslo,a\n", "only columns of numbers. It has age, town, label"),
        ("text,label\nyes, please,a\n", "row 0 has 3 cells, not 2"),
        ('text,label\n"open,a\nnext,b\n', "stray quote"),
        ('text,label\n"open,a\nmiddle,b\n6",a\nlast,b\n', "takes in the rows below it"),
        ("text,split,label\nhi,train,a\nho,eval,b\n", "the split of some rows is 'eval'"),
        ('text,label\nhi,"[1, 2]"\n', "a list of labels"),
        ("x,label\n" + "".join(f"{n},{n}.37\n" for n in range(30)), "not regression"),
    ],
)
def test_a_table_that_is_ambiguous_or_no_classification_is_refused(content, cause, tmp_path):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(InputError, match=cause):
        opened(tmp_path / "a.csv")


def test_quotes_in_a_table_of_tabs_swallow_no_row(tmp_path):
    (tmp_path / "a.tsv").write_text('text\tlabel\n"open\ta\nmiddle\tb\n6"\ta\n')
    assert [text.text_in(each.values) for each in opened(tmp_path / "a.tsv").train.samples()] == [
        '"open',
        "middle",
        '6"',
    ]


def test_a_row_that_was_cleared_keeps_its_number(tmp_path):
    (tmp_path / "a.csv").write_text("x,y,label\n1,2,a\n,,\n\n3,4,b\n,,\n")
    train = opened(tmp_path / "a.csv").train
    assert train.rows.tolist() == [0, 2] and np.array_equal(list(train.samples()), [[1, 2], [3, 4]])


def test_no_measurement_is_dropped_for_its_name_and_chosen_columns_win_over_files(tmp_path):
    row = dict.fromkeys(("stage", "mode", "test", "body_mass_index", "sms"), 3)
    assert opened(save(tmp_path / "a.csv", [row | {"label": 1}])).input_columns == tuple(row)
    table = save(tmp_path / "b.csv", [{"filename": "a.wav", "tempo": 1, "pitch": 2, "label": 1}])
    assert next(opened(table, input_columns=("Pitch", "tempo")).train.samples()).tolist() == [2, 1]


def test_every_other_table_in_the_folder_is_named_and_a_log_is_no_table(tmp_path):
    (tmp_path / "old").mkdir()
    for name in ("train.csv", "test.csv", "dev.jsonl", "old/train.csv"):
        save(tmp_path / name, ROWS)
    source = opened(tmp_path)
    assert source.has_unsearched_tables and "dev.jsonl, old/train.csv" in source.warnings[0]
    (tmp_path / "old" / "cat").mkdir()
    (tmp_path / "old" / "cat" / "1.wav").write_bytes(b"")
    (tmp_path / "old" / "train.csv").unlink()
    save(tmp_path / "old" / "train_log.jsonl", [{"epoch": 1, "loss": 0.5}])
    assert opened(tmp_path / "old").classes == ("cat",)


def encoded(values, rate, kind):
    soundfile.write(file := io.BytesIO(), values, rate, format=kind, subtype="PCM_16")
    return file.getvalue()


def test_a_clip_is_the_same_record_as_wav_or_flac_and_is_resampled_for_its_model(tmp_path):
    tone = (np.sin(2 * np.pi * 440 * np.arange(4410) / 44100) * 16000).astype(np.int16)
    for name, kind in (*((f"a/{n}.wav", "WAV") for n in range(4)), ("b/4.FLAC", "FLAC")):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(encoded(np.stack([tone, tone], 1), 44100, kind))
    (tmp_path / "a" / "cover.png").write_bytes(b"")
    (tmp_path / "a" / "5.mp3").write_bytes(b"")
    first, *others = opened(tmp_path).train.samples()
    assert [np.array_equal(first.values, other.values) for other in others] == [True] * 4
    assert opened(tmp_path).unlisted() == ["a/5.mp3"]
    expected = np.sin(2 * np.pi * 440 * np.arange(1600) / 16000) * 16000 / 32768
    assert np.abs(sound.at_rate(first.values, 16000) - expected)[50:-50].max() < 0.01
    rows = [{"audio": {"bytes": encoded(tone, 44100, "FLAC"), "path": "x"}, "label": 0}]
    [third] = opened(save(tmp_path / "a.parquet", rows)).train.samples()
    assert np.array_equal(first.values, third.values)


def test_a_file_to_classify_is_read_as_the_models_kind():
    assert sample_in(b"1.5, -2\n", "a", Preprocessing(shape=(2,))).tolist() == [1.5, -2]
    for settings, cause in (
        ({"shape": (2,)}, "one row of 2 numbers"),
        ({"sequence": "sound"}, "cannot read the sound"),
        ({"sequence": "text"}, "not UTF-8"),
    ):
        with pytest.raises(InputError, match=cause):
            sample_in(b"\xff", "a", Preprocessing(**{"shape": (1,)} | settings))

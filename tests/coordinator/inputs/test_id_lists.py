import json
import tracemalloc

import numpy as np
import openpyxl
import pytest
import torch
from hypothesis import given, strategies as st

from splitaudit import InputError, Records

ROWS = [17, 4, 230]
IDS = ["17", "4", "230"]


def read(folder, name, content, column=None):
    path = folder / name
    if isinstance(content, str):
        path.write_bytes(content.encode())
    elif path.suffix == ".npz":
        np.savez(path, **content)
    elif path.suffix == ".json":
        path.write_text(json.dumps(content))
    else:
        np.save(path, content) if path.suffix == ".npy" else torch.save(content, path)
    return Records.read(path, column).ids


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("ids", "17\n4\n230"),
        ("ids", "\ufeff17\r\n\r\n 4 \r\n230\r\n"),
        ("ids", "Record ID;Age\n17;3\n4;5\n230;1\n"),
        ("ids", '"17",\n"4",\n"230",\n'),
        ("ids", "# by request\n17\n4\n230\n"),
        ("ids", "```text\n17\n4\n230\n```\n"),
        ("ids", "| id | why |\n|---|---|\n| 17 | a |\n| 4 | b |\n| 230 | c |\n"),
        ("ids", "".join(f"{row:.18e}\n" for row in ROWS)),
        ("ids.csv", 'note,record\n---,17\n"by phone,\nand by mail",4\nx,230\n'),
        ("ids.csv", "sample_id\n17\n4\n230\n"),
        ("ids.csv", "id,label\n17,0\n4,1\n230,2\n"),
        ("ids.csv", ",0\n0,17\n1,4\n2,230\n"),
        ("ids.csv", ",id\n0,17\n1,4\n2,230\n"),
        ("ids.csv", ",name\n17,a\n4,b\n230,c\n"),
        ("ids.npy", np.array(ROWS)),
        ("ids.npy", np.array(ROWS, float)[:, None]),
        ("ids.npy", np.array(IDS, "S")),
        ("ids.npz", {"arr_0": ROWS}),
        ("ids.pt", torch.tensor(ROWS)),
        ("ids.pt", list(torch.tensor(ROWS))),
        ("ids.pt", {"forget": ROWS}),
        ("ids.json", ROWS),
        ("ids.json", {"by": "ticket 7", "ids": IDS}),
        ("ids.json", [{"id": row, "why": "asked"} for row in ROWS]),
        ("ids.json", dict(enumerate(ROWS))),
        ("ids.json", {"id": dict(enumerate(ROWS))}),
        ("ids.json", {"columns": ["id"], "index": [0, 1, 2], "data": [[row] for row in ROWS]}),
    ],
)
def test_a_list_however_it_was_saved(tmp_path, name, content):
    assert read(tmp_path, name, content) == IDS


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("ids.csv", "index,sample\n0,17\n1,4\n2,230\n", "Sample"),
        ("ids.csv", "id,user\n17,5\n4,6\n230,5\n", "id"),
        ("ids.csv", "0\n17\n4\n230\n", "0"),
        ("ids.txt", "0\n17\n4\n230\n", "0"),
        ("ids.csv", ",0\n5,17\n9,4\n11,230\n", "0"),
        ("ids.csv", "0,17\n1,4\n2,230\n", "2"),
        ("ids.npz", {"retain": [1, 2], "forget": ROWS}, "forget"),
        ("ids.json", {"retain": ROWS}, "retain"),
        ("ids.csv", "label\n17\n4\n230\n", "label"),
        ("ids.csv", "email,user\na@example.org,17\nb@example.org,4\nc@example.org,230\n", "user"),
        ("ids.json", {"label": {"17": 3, "4": 5, "230": 7}}, "keys"),
        ("ids.json", {"name": "label", "index": ROWS, "data": [3, 5, 7]}, "keys"),
        ("ids.json", {"forget": {"9": False, "17": True, "4": True, "230": True}}, "forget"),
        ("ids.pt", {"forget": np.array([3, 7]), "val": torch.tensor(ROWS)}, "val"),
        ("ids.pt", {"forget": {3, 7}, "ids": ROWS}, "ids"),
        ("ids.pt", {"forget": range(3), "ids": ROWS}, "ids"),
        ("ids.json", {"5": 17, "9": 4, "11": 230}, "values"),
    ],
)
def test_an_ambiguous_list_needs_its_column_named(tmp_path, name, content, column):
    with pytest.raises(InputError, match="--id-column"):
        read(tmp_path, name, content)
    assert read(tmp_path, name, content, column) == IDS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("ids", "4\n1,017\n", "line 2: more cells"),
        ("ids", "id,path\n1,a\n", "any of the columns"),
        ("ids", "index,email\n0,a@example.org\n1,b@example.org\n", "any of the columns"),
        ("ids", "4\n17\nid\n5\n", "line 1 looks like data"),
        ("ids", 'record,note\n17,"by phone\n42,mail\n99,mail\n', "line 2: a quote"),
        ("ids", 'record\tnote\n4\tx\n17\t"by phone\n42\tmail\n99\t"mail\n', "line 3: a quote"),
        ("ids", '17\n"4', "line 2: a quote"),
        ("ids", "sample_id,user_id\n17.0,8\n,8\n99.0,8", "any of the columns"),
        ("ids", "ticket,record\n# 41,17\nT42,42\n", "line 2: a comment holds an id"),
        ("ids.json", {"forget": [{"id": 3}], "retain": [4, 5]}, "any of the columns"),
        ("ids.json", [{"id": 41, "rows": [3, 4]}], "any of the columns"),
        ("ids.pt", {"forget": np.array([3, 7]), "labels": [9, 5]}, "one flat list"),
        ("ids.npy", np.array([0, 1, 1, 0]), "mask"),
        ("ids.npy", np.ones((2, 2)), "a table of shape"),
        ("ids.npy", np.array([print]), "never opened"),
        ("ids.json", [[1, 2], [3]], "one flat list"),
        ("ids.json", "[1, 2", "not valid JSON"),
    ],
)
def test_a_bad_list_is_explained(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


@pytest.mark.parametrize(
    ("content", "column"),
    [("17,42,99", "1"), ("0,1\n17,3\n42,5", "1"), ("ann,17,file\nbo,42,mail\ncy,99,mail", "2")],
)
def test_a_column_by_its_number_loses_no_id_and_gains_none(tmp_path, content, column):
    with pytest.raises(InputError, match="`record`"):
        read(tmp_path, "ids.csv", content, column)


def test_masks_a_leading_zero_and_a_slip(tmp_path):
    mask = np.isin(np.arange(300), ROWS)
    for name, content in (("m.npy", mask), ("m.pt", torch.tensor(mask)), ("m.json", mask.tolist())):
        assert read(tmp_path, name, content) == ["4", "17", "230"]
    assert (
        read(tmp_path, "ids.txt", "0\n4\n17\n")
        == read(tmp_path, "r.csv", "record\n0\n4\n17")
        == ["0", "4", "17"]
    )
    assert read(tmp_path, "ids.csv", "0\ntrain/a/1.png\n") == ["train/a/1.png"]
    assert read(tmp_path, "ids.csv", "l7\n4\n") == ["l7", "4"], "which then matches no record"


@pytest.mark.parametrize("line", ["{}\n", "{},x\r\n", "train/cat/photo-number-{:012}.jpg\n"])
def test_a_list_past_the_limit_is_refused_before_it_is_parsed(tmp_path, line):
    (path := tmp_path / "ids").write_text(
        "".join(map(line.format, range(11_000_000 // len(line.format(10**6)))))
    )
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="over the limit"):
            Records.read(path)
        assert tracemalloc.get_traced_memory()[1] < 4 * path.stat().st_size
    finally:
        tracemalloc.stop()


@given(
    rows=st.lists(st.integers(1, 500), min_size=2, max_size=5, unique=True),
    paths=st.booleans(),
    title=st.sampled_from([None, "record", "id", "sample", "0"]),
    others=st.lists(
        st.sampled_from(["", "index", "Unnamed: 0", "label", "age", "note"]), max_size=2, unique=True
    ),
    place=st.integers(0, 2),
    separator=st.sampled_from([",", ";", "\t", ", "]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    quote=st.sampled_from(["", '"']),
)
def test_a_table_gives_the_clean_ids_or_an_input_error(
    tmp_path_factory, rows, paths, title, others, place, separator, ending, quote
):
    ids = [f"train/a/{row}.png" if paths else str(row) for row in rows]
    values = {
        "label": [row % 3 for row in rows],
        "age": [20 + row % 7 for row in rows],
        "note": "x" * len(rows),
    }
    columns = [[name, *values.get(name, range(len(rows)))] for name in others]
    columns.insert(place, [title, *ids])
    lines = [separator.join(f"{quote}{cell}{quote}" for cell in line) for line in zip(*columns, strict=True)]
    try:
        assert read(tmp_path_factory.getbasetemp(), "ids.csv", ending.join(lines[title is None :])) == ids
    except InputError:
        assert title != "record" and (others or title == "0")


@given(st.text('0123456789,;\t\r\n"| .-idrecord#', max_size=30), st.sampled_from([None, "0", "2", "id"]))
def test_no_text_gives_a_traceback(tmp_path_factory, text, column):
    try:
        assert all(
            isinstance(each, str) and each for each in read(tmp_path_factory.getbasetemp(), "t", text, column)
        )
    except InputError as error:
        assert str(tmp_path_factory.getbasetemp()) in str(error)


def workbook(path, *sheets, hidden=None):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    if hidden:
        sheet.row_dimensions[hidden].hidden = True
    book.save(path)
    return path


@pytest.mark.parametrize(
    "rows",
    [
        [[17], [4.0], ["230"]],
        [["Requests"], [], [None, "Record ID", "Note"], [None, 17, "a, b"], [None, 4], [None, 230]],
    ],
)
def test_a_workbook_is_read_as_its_table(rows, tmp_path):
    assert list(Records.read(workbook(tmp_path / "ids.xlsx", rows)).ids) == IDS


def test_a_workbook_that_may_hide_ids_is_refused(tmp_path):
    path, rows = tmp_path / "ids.xlsx", [["id"], [17], [4]]
    with pytest.raises(InputError, match="several sheets"):
        Records.read(workbook(path, rows, rows))
    with pytest.raises(InputError, match="row 3 is hidden"):
        Records.read(workbook(path, rows, hidden=3))
    with pytest.raises(InputError, match="row 4 has a formula"):
        Records.read(workbook(path, [*rows, ["=1+1"]]))
    path.write_text("id\n17\n")
    with pytest.raises(InputError, match="no Excel workbook"):
        Records.read(path)

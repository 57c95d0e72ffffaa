"""An officer cancels or corrects a request, and the pages say what that does."""

import html
import re
from functools import partial

import numpy as np
import pytest

import splitaudit
from attended import Service, until
from photos import FAST, Cameras, path_of
from rig import Rig
from splitaudit.erasure import pipeline
from support import slow

pytestmark = slow
ON_DEMAND = ("--erase-every", "0", "--max-accuracy-drop", "100%")


def pause_before_closing(flag):
    """Makes the service's first run create `flag`, and wait for it to go."""
    close = pipeline._close

    def pausing(*arguments):
        pipeline._close = close
        flag.touch()
        until(lambda: not flag.exists())
        close(*arguments)

    pipeline._close = pausing


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    root = tmp_path_factory.mktemp("second")
    rig = Cameras(root, {"gate": range(30)}, subject_pattern=r"customer(\d+)_")
    for number in (40, 41, 42):
        rig.save("gate", number, name=f"customer{number}_a")
    with rig:
        rig.site.train(activate=True, **FAST)
        with Service(rig, *ON_DEMAND, prepare=partial(pause_before_closing, root / "paused")) as started:
            yield started


def form_of(service, path):
    """Returns the fields that a browser would send for the form on this page."""
    page = service.officer.get(path).raise_for_status().text
    fields = dict(re.findall(r'<input (?:id="\w+"|type="hidden") name="(\w+)"[^>]*? value="(.*?)"', page))
    fields["ids"] = re.search(r"<textarea.*?>\n(.*?)</textarea>", page, re.DOTALL)[1]
    return {name: html.unescape(value) for name, value in fields.items()}


def test_cancelling_one_request_as_the_run_signs_holds_up_no_other(service):
    for name, number in (("withdrawn", 3), ("wanted", 4)):
        service.open(name, path_of(number)).raise_for_status()
    service.run()
    until((paused := service.rig.root / "paused").exists)
    assert "does not bring the earlier one back" in service.officer.get("/requests/withdrawn").text
    service.officer.post("/v1/erasures/withdrawn/cancel").raise_for_status()
    paused.unlink()
    assert service.rig.checked(service.receipt("wanted")).erasure.question.name == "wanted"
    assert service.officer.get("/v1/erasures/withdrawn/receipt").status_code == 409
    assert "that was not undone" in service.officer.get("/requests/withdrawn").text


@pytest.mark.parametrize(
    ("name", "data", "count"),
    [("one", {"subject": "040"}, 1), ("two", {"records": ["/subject/41", "/subject/42"]}, 2)],
)
def test_a_correction_starts_from_all_that_the_request_named(service, name, data, count):
    service.officer.post("/v1/erasures", json={"name": name, **data}).raise_for_status()
    preview = service.officer.post("/new", data=form_of(service, f"/requests/{name}/correct"))
    assert preview.raise_for_status().text.count("_a.png") == count


def test_a_correction_that_is_refused_leaves_the_request_as_it_was(service):
    service.open("first", path_of(7), reference="case 1").raise_for_status()
    assert service.open("second", "nobody.png", corrects="first").status_code == 422
    assert service.open("second", path_of(8), corrects="nothing").status_code == 404
    service.officer.post("/v1/erasures/first/hold", json={"reason": "a court case"}).raise_for_status()
    assert service.open("second", path_of(8), corrects="first").status_code == 409
    assert service.auditor.get("/v1/erasures/second").status_code == 404
    service.officer.post("/v1/erasures/first/release").raise_for_status()
    assert [service.open("second", path_of(8), corrects="first").status_code for _ in range(2)] == [202, 200]
    assert service.get("/v1/erasures/first")["state"] == "cancelled"
    assert service.get("/v1/erasures/second")["casework"]["reference"] == "case 1"


def test_a_preview_says_which_column_it_took_and_that_rows_stay(tmp_path):
    random, lines = np.random.RandomState(0), ["order,a,b,label"]
    lines += [f"A{row},{random.rand()},{random.rand()},{row % 2}" for row in range(40)]
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "train.csv").write_text("\n".join(lines[:31]))
    (tmp_path / "data" / "test.csv").write_text("\n".join(lines[:1] + lines[31:]))
    setup = splitaudit.Setup(model="mlp", data=tmp_path / "data", input_columns=["a", "b"], runtime="torch")
    with (
        Rig(splitaudit.init(tmp_path / "site", setup).site.parent) as rig,
        Service(rig, *ON_DEMAND) as service,
    ):
        form = {"name": "T-1", "ids": "note,order\nx,A3\ny,A4", "column": "order", "delete_originals": "on"}
        page = service.officer.post("/new", data=form).raise_for_status().text
        assert "from the column <code>order</code>" in page and "No original will be deleted" in page
        service.open("T-1", "A3", "A4", column="order").raise_for_status()
        again = form_of(service, "/requests/T-1/correct")
        assert (again["ids"], again["column"]) == ("order\nA3\nA4", "order")
        assert service.officer.post("/new", data=again).status_code == 200

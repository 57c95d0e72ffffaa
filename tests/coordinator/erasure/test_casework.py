"""Dates, extensions, legal holds and a second person's approval."""

import base64
import json
from datetime import date, timedelta

import pytest

import splitaudit
from in_process import ANY_FALL, small_site
from photos import path_of
from splitaudit import InputError, NodeError, Records
from splitaudit.erasure import pipeline
from splitaudit.erasure.casework import new_casework
from support import cli

HELD = {"gate": range(24)}
DELETING = {"delete_originals": True, **ANY_FALL}


def records(*numbers):
    return Records([path_of(number) for number in numbers])


def has_file(cameras, number):
    return (cameras.root / "gate" / path_of(number)).exists()


def configured(cameras, settings):
    file = cameras.folder / "site.toml"
    file.write_text(f"{settings}\n{file.read_text()}")
    return splitaudit.Site(cameras.folder)


def test_a_receipt_has_the_organisation_and_the_dates_but_no_reason(tmp_path, in_process):
    cameras, _, _ = small_site(tmp_path, in_process, HELD, with_person=False)
    received = date.today() - timedelta(days=40)
    with configured(cameras, 'organisation = "Orchard <b>Cameras</b>"') as site:
        site.erasure.open("T-1", records(3), received=received, reference=" case\n17 ")
        assert site.erasure.list().requests[0].overdue
        with pytest.raises(InputError, match="another reference"):
            site.erase("T-1", records(3), reference="case 18")
        extended = cli(
            "erasure", "extend", "T-1", "--days", "60", "--reason", "secret", "--site", cameras.folder
        )
        assert str(received + timedelta(days=90)) in extended.stdout
        assert not site.erasure.list().requests[0].overdue
        site.erasure.hold("T-1", "secret")
        site.erasure.release("T-1")
        assert site.erasure.amend("T-1", reference="case 19").casework.received == received
        site.erase("T-1", out=tmp_path / "out", **DELETING)
        for too_late in (
            lambda: site.erasure.amend("T-1", reference="x"),
            lambda: site.erasure.extend("T-1", 1, "x"),
        ):
            with pytest.raises(InputError, match="is closed"):
                too_late()
    receipt = tmp_path / "out" / "T-1" / "receipt.json"
    particulars = cameras.checked(receipt).erasure.question.particulars
    assert (particulars.received, particulars.due.date()) == (received, received + timedelta(days=90))
    page = receipt.with_suffix(".html").read_text()
    for words in (
        "Orchard &lt;b&gt;",
        "case 19",
        f"Received on {received}",
        "Extended by 60 days",
        "On legal hold",
    ):
        assert words in page
    assert b"secret" not in base64.b64decode(json.loads(receipt.read_text())["payload"]) + page.encode()


def test_a_legal_hold_keeps_files_from_its_own_request_and_from_any_other(tmp_path, in_process):
    cameras, nodes, before = small_site(tmp_path, in_process, HELD, with_person=False)
    erasure = nodes.site.erasure
    erasure.open("held", records(3))
    erasure.hold("held", "a court case")
    result = nodes.site.erase("held", **DELETING)
    assert (result.exit_code, result.version, result.open["held"][0].needs) == (5, before, "release")
    for refused in (erasure.cancel, erasure.purge, erasure.close):
        with pytest.raises(InputError, match="legal hold"):
            refused("held")

    with pytest.raises(InputError, match="legal hold of held"):
        nodes.site.erase("other", records(3, 4), **DELETING)
    assert nodes.site.erase("other", **ANY_FALL).closed == ("other",)
    erasure.hold("other", "a second case")
    erasure.release("held")
    assert "legal hold of other" in nodes.site.erase("held", **DELETING).warnings[0]
    assert nodes.site.erase("other", **DELETING).open["other"][0].needs == "release"
    assert has_file(cameras, 3) and has_file(cameras, 4)

    erasure.release("other")
    assert nodes.site.erase("other", **DELETING).complete and not has_file(cameras, 3)


def test_a_hold_that_comes_during_the_retrain_stops_the_deletion(tmp_path, in_process, monkeypatch):
    cameras, nodes, before = small_site(tmp_path, in_process, HELD, with_person=False)

    def hold_meanwhile(*_):
        with splitaudit.Site(cameras.folder) as other:
            other.erasure.hold("T-1", "a court case")

    monkeypatch.setattr(pipeline, "verify", hold_meanwhile)
    with pytest.raises(NodeError, match="just been put on hold"):
        nodes.site.erase("T-1", records(3), **DELETING)
    assert has_file(cameras, 3) and nodes.site.attest().version == before


def test_a_hold_on_a_queued_request_is_filed_with_it(tmp_path, in_process):
    cameras, nodes, _ = small_site(tmp_path, in_process, HELD, with_person=False)
    nodes.stop("server")
    with pytest.raises(NodeError):
        nodes.site.erase("T-1", records(3), **DELETING)
    nodes.site.erasure.hold("T-1", "a court case")
    nodes.start("server")
    nodes.start("gate")
    assert nodes.site.erasure.run(**ANY_FALL).open["T-1"][0].needs == "release" and has_file(cameras, 3)


def test_a_second_person_approves_the_request_and_again_a_later_deletion(tmp_path, in_process, monkeypatch):
    cameras, _, before = small_site(tmp_path, in_process, HELD, with_person=False)
    monkeypatch.setenv("SUDO_USER", "first")
    with configured(cameras, "require_approval = true") as site:
        assert site.erase("T-1", records(3), **ANY_FALL).version == before
        with pytest.raises(InputError, match="somebody else must approve"):
            site.erasure.approve("T-1")
        site.erasure.approve("T-1", by="second")
        assert site.erasure.run(**DELETING).open["T-1"][0].needs == "approval"
        with pytest.raises(InputError, match="deletes its originals"):
            site.erasure.approve("T-1", by="second")
        site.erasure.approve("T-1", delete_originals=True, by="second")
        assert site.erasure.run(**ANY_FALL).complete and not has_file(cameras, 3)

        site.erasure.open("T-2", records(4))
        site.erasure.approve("T-2", by="second")
        assert site.erasure.run(**ANY_FALL).closed == ("T-2",)
        assert site.erase("T-2", **DELETING).exit_code == 5 and has_file(cameras, 4)
        site.erasure.approve("T-2", delete_originals=True, by="second")
        assert site.erase("T-2", **DELETING).complete and not has_file(cameras, 4)


@pytest.mark.parametrize(
    ("received", "reference", "cause"),
    [
        ("2999-01-01", "", "cannot have been received"),
        ("0026-01-01", "", "cannot have been received"),
        ("03/04/2026", "", "valid date"),
        (None, "x" * 301, "300 characters"),
        (None, "\x1b[2J", "control character"),
    ],
)
def test_bad_particulars_are_refused(opened, received, reference, cause):
    with pytest.raises(InputError, match=cause):
        new_casework(opened.site.fleet, received, reference)

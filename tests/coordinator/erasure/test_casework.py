"""Dates, extensions, legal holds and a second person's approval."""

import base64
import json
import shutil
from datetime import date, datetime, timedelta, timezone

import pytest

import splitaudit
from in_process import ANY_FALL, TRAINING, small_site
from photos import Cameras, path_of
from splitaudit import InputError, NodeError, Records
from splitaudit.erasure import pipeline
from splitaudit.erasure.filing import new_casework
from splitaudit_common.evidence.casework import Casework, Extension, LegalHold, Person
from splitaudit_common.evidence.questions import Forget
from splitaudit_common.evidence.version import ErasureRequest
from splitaudit_common.states.provenance import GENESIS
from support import cli, slow

HELD = {"gate": range(24)}
SECOND = Person(name="second", id="second")
DELETING = {"delete_originals": True, **ANY_FALL}


def records(*numbers):
    return Records([path_of(number) for number in numbers])


def has_file(cameras, number):
    return (cameras.root / "gate" / path_of(number)).exists()


def configured(cameras, settings):
    file = cameras.folder / "site.toml"
    file.write_text(f"{settings}\n{file.read_text()}")
    return splitaudit.Site(cameras.folder)


def restore(cameras, backup):
    """Loses the server and the coordinator, and brings both back from the backup."""
    cameras.kill("server")
    for path in (path for path in cameras.folder.iterdir() if path.name not in ("gate", "yard")):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    splitaudit.restore(backup, cameras.root / "restored")
    shutil.copytree(cameras.root / "restored", cameras.folder, dirs_exist_ok=True)
    cameras.start("server")


def before(monkeypatch, stage, cameras, act):
    """Has another coordinator act once, just before a stage of the pipeline."""
    original = getattr(pipeline, stage)

    def acting_first(*arguments):
        monkeypatch.setattr(pipeline, stage, original)
        with splitaudit.Site(cameras.folder) as other:
            act(other.erasure)
        return original(*arguments)

    monkeypatch.setattr(pipeline, stage, acting_first)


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
        with pytest.raises(InputError, match="was given 30 days"):
            site.erase("T-1", records(3), due_days=3)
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
    cameras, nodes, first = small_site(tmp_path, in_process, HELD, with_person=False)
    erasure = nodes.site.erasure
    erasure.open("held", records(3))
    erasure.hold("held", "a court case")
    result = nodes.site.erase("held", **DELETING)
    assert (result.exit_code, result.version, result.open["held"][0].needs) == (5, first, "release")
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
    cameras, nodes, first = small_site(tmp_path, in_process, HELD, with_person=False)
    before(monkeypatch, "verify", cameras, lambda erasure: erasure.hold("T-1", "a court case"))
    with pytest.raises(NodeError, match="just been put on hold"):
        nodes.site.erase("T-1", records(3), **DELETING)
    assert has_file(cameras, 3) and nodes.site.attest().version == first


def test_a_hold_that_comes_during_another_requests_rollout_keeps_their_files(
    tmp_path, in_process, monkeypatch
):
    cameras, nodes, _ = small_site(tmp_path, in_process, HELD, with_person=False)
    nodes.site.erase("court", records(3), **ANY_FALL)
    before(monkeypatch, "roll_out", cameras, lambda erasure: erasure.hold("court", "a court case"))
    assert not nodes.site.erase("other", records(3, 4), **DELETING).complete
    assert has_file(cameras, 3)
    nodes.site.erasure.run(**ANY_FALL)
    assert nodes.site.erasure.status("other").state == "closed" and has_file(cameras, 3)


def test_a_receipt_has_what_was_amended_as_it_was_signed_and_what_came_after(
    tmp_path, in_process, monkeypatch
):
    cameras, nodes, _ = small_site(tmp_path, in_process, HELD, with_person=False)
    before(monkeypatch, "_close", cameras, lambda erasure: erasure.amend("T-1", "2025-01-05", "right"))
    with pytest.raises(NodeError, match="have just changed"):
        nodes.site.erase("T-1", records(3), reference="wrong", **ANY_FALL)
    receipt = nodes.site.erase("T-1", **ANY_FALL).receipts["T-1"]
    assert cameras.checked(receipt).erasure.particulars.reference == "right"
    nodes.site.erasure.extend("T-1", 3650, "many devices")
    assert nodes.site.erase("T-1", **DELETING).complete
    assert [entry.days for entry in cameras.checked(receipt).erasure.particulars.extensions] == [3650]


@slow
@pytest.mark.parametrize("hold_first", [True, False])
def test_a_restore_ends_no_hold(tmp_path, hold_first):
    with Cameras(tmp_path, HELD, tests=range(900, 906)) as cameras:
        cameras.site.train(**TRAINING)
        cameras.site.erasure.open("T-1", records(3))
        cameras.site.backup(backup := tmp_path / "site.bak")
        steps = [
            lambda erasure: erasure.hold("T-1", "a case"),
            lambda erasure: erasure.extend("T-1", 5, "why"),
        ]
        steps[not hold_first](cameras.site.erasure)
        restore(cameras, backup)
        casework = steps[hold_first](cameras.site.erasure).casework
        assert casework.legal_hold and len(casework.extensions) == 1
        assert cameras.site.erasure.run(**DELETING).open["T-1"][0].needs == "release" and has_file(cameras, 3)


@slow
def test_a_restored_site_deletes_and_clears_nothing_until_every_edge_is_heard(tmp_path):
    with Cameras(tmp_path, HELD | {"yard": range(100, 124)}, tests=range(900, 906)) as cameras:
        cameras.site.train(**TRAINING)
        cameras.site.erase("T-1", records(3), **ANY_FALL)
        cameras.site.export(exported := tmp_path / "model.pt")
        cameras.site.backup(backup := tmp_path / "site.bak")
        assert cameras.site.identify(exported).exit_code == 0
        cameras.kill("yard")
        restore(cameras, backup)
        assert cameras.site.identify(exported).exit_code == 5
        with pytest.raises(splitaudit.IntegrityError, match="yard has yet to tell"):
            cameras.site.erase("T-1", **DELETING)
        assert has_file(cameras, 3)


def test_two_copies_of_casework_lose_no_hold_in_either_order():
    first, second = LegalHold(reason="same"), LegalHold(reason="same")
    released = Casework(legal_holds=[first.replacing(until=first.time)])
    for copies in (
        [released, Casework(legal_holds=[first, second])],
        [Casework(legal_holds=[second]), released],
    ):
        for ours, theirs in (copies, copies[::-1]):
            assert [hold for hold in ours.merged(theirs).legal_holds if not hold.until] == [second]


@pytest.mark.parametrize(
    ("closed", "completed", "extended", "late"),
    [(20, "", 0, False), (40, "", 0, True), (40, "", 25, False), (40, "", 45, True), (20, 40, 0, True)],
)
def test_lateness_goes_by_the_due_date_of_the_time(closed, completed, extended, late):
    def day(number):
        return number and (datetime(2025, 1, 1, tzinfo=timezone.utc) + timedelta(days=number)).isoformat()

    extensions = [Extension(time=day(extended), days=60)] if extended else []
    request = ErasureRequest(
        forget=Forget(),
        before=GENESIS,
        edges=(),
        opened=day(1),
        closed=day(closed),
        completed=day(completed),
        casework=Casework(extensions=extensions),
    )
    assert request.was_late == late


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
    cameras, _, first = small_site(tmp_path, in_process, HELD, with_person=False)
    monkeypatch.setenv("SUDO_USER", "first")
    with configured(cameras, "require_approval = true") as site:
        assert site.erase("T-1", records(3), **ANY_FALL).version == first
        with pytest.raises(InputError, match="somebody else must approve"):
            site.erasure.approve("T-1")
        site.erasure.approve("T-1", by=SECOND)
        assert site.erasure.run(**DELETING).open["T-1"][0].needs == "approval"
        with pytest.raises(InputError, match="deletes its originals"):
            site.erasure.approve("T-1", by=SECOND)
        site.erasure.approve("T-1", delete_originals=True, by=SECOND)
        assert site.erasure.run(**ANY_FALL).complete and not has_file(cameras, 3)

        site.erasure.open("T-2", records(4))
        site.erasure.approve("T-2", by=SECOND)
        assert site.erasure.run(**ANY_FALL).closed == ("T-2",)
        assert site.erase("T-2", **DELETING).exit_code == 5 and has_file(cameras, 4)
        site.erasure.approve("T-2", delete_originals=True, by=SECOND)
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

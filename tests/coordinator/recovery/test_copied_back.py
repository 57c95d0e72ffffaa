"""A server's folder is copied back, or a name is used twice. No receipt may be false, and no request lost."""

import shutil

import pytest

import splitaudit
from in_process import ANY_FALL, PERSON, small_site
from photos import path_of
from splitaudit import InputError, NodeError, Records, Requested, SplitAuditError
from splitaudit.erasure import pipeline
from support import long, slow

TWO_EDGES = {"gate": range(4, 16), "yard": range(100, 112)}


def copy_server(cameras):
    shutil.copytree(cameras.folder / "server", cameras.root / "old-server")


def put_server_back(cameras, nodes):
    nodes.stop("server")
    shutil.rmtree(cameras.folder / "server")
    shutil.copytree(cameras.root / "old-server", cameras.folder / "server")
    nodes.start("server")
    return nodes.site.attest(accept_logs=["server"])


def states_of(site):
    return [(listed.name, listed.state, listed.stage) for listed in site.erasure.list().requests]


@slow
def test_a_canary_that_knew_the_data_is_neither_served_nor_stored(tmp_path, in_process):
    cameras, nodes, clean = small_site(tmp_path, in_process, TWO_EDGES, with_person=False)
    cameras.save("gate", 3, name="Ada Lovelace")
    canary = nodes.site.rollout(nodes.site.train(epochs=1).version, canaries=["gate"]).target
    state = nodes.site.fleet.registry().versions[canary].version.server
    copy_server(cameras)
    assert nodes.site.erase("one", Records([f"gate:{PERSON}"]), **ANY_FALL).retired == (canary,)
    put_server_back(cameras, nodes)
    assert list(nodes.nodes["server"].served) == [clean] and state not in cameras.stored()


def test_a_model_that_was_retired_for_an_open_request_stays_retired(tmp_path, in_process):
    cameras, nodes, old = small_site(tmp_path, in_process, TWO_EDGES)
    copy_server(cameras)
    nodes.stop("yard")
    assert old in nodes.site.erase("one", Records([f"gate:{PERSON}"]), skip_away=True, **ANY_FALL).retired
    assert "has been stopped" in " ".join(put_server_back(cameras, nodes).findings)
    assert not nodes.nodes["server"].served and nodes.site.fleet.registry().versions[old].retired


@slow
@pytest.mark.parametrize("copied_back", [False, True])
def test_a_retrain_that_read_a_relocated_record_closes_nothing(tmp_path, in_process, copied_back):
    cameras, nodes, _ = small_site(tmp_path, in_process, {"gate": range(4, 60)}, tests=range(900, 930))
    site = nodes.site
    site.erasure.open("one", Records([PERSON]))
    retrained = site.unlearn(forget=Requested("one"), method="retrain", epochs=1).version
    site.erasure.accept("one")
    site.rollout(retrained)
    site.retire(others=True)
    copy_server(cameras)
    site.erasure.relocate("one", Records([PERSON, path_of(6)]))
    if copied_back:
        put_server_back(cameras, nodes)
    assert "unlearn" in [pending.step for pending in nodes.site.erasure.status("one").left]
    with pytest.raises(SplitAuditError, match="cannot be closed"):
        nodes.site.erasure.close("one")
    assert not list(cameras.folder.glob("erasures/*/receipt.*"))


def test_a_request_that_is_cancelled_while_it_is_signed_gets_no_receipt(tmp_path, in_process, monkeypatch):
    cameras, nodes, _ = small_site(tmp_path, in_process, {"gate": range(4, 16)})
    draft = pipeline.draft_receipt

    def cancelled_meanwhile(fleet, name, content):
        nodes.site.erasure.cancel(name)
        return draft(fleet, name, content)

    monkeypatch.setattr(pipeline, "draft_receipt", cancelled_meanwhile)
    with pytest.raises(InputError, match="is cancelled"):
        nodes.site.erase("one", Records([PERSON]), out=tmp_path / "out", **ANY_FALL)
    assert not [*tmp_path.rglob("receipt.*"), *cameras.folder.glob("erasures/_drafts/*")]


def test_a_name_that_was_reused_after_a_restore_ends_neither_request(tmp_path, in_process):
    cameras, nodes, _ = small_site(tmp_path, in_process, {"gate": range(4, 16)})
    other = shutil.copytree(cameras.folder, tmp_path / "other", ignore=shutil.ignore_patterns("store"))
    copy_server(cameras)
    nodes.site.erasure.open("one", Records([PERSON]))
    nodes.site.erasure.cancel("one")
    nodes.stop("server")
    shutil.rmtree(cameras.folder / "server")
    shutil.copytree(tmp_path / "old-server", cameras.folder / "server")
    nodes.start("server")
    with splitaudit.Site(other) as second:
        second.erasure.open("one", Records([path_of(4)]))
    assert states_of(nodes.site) == [("one", "open", "filed")]


@long
def test_a_queued_request_is_previewed_handed_over_and_never_hidden(tmp_path, in_process):
    cameras, nodes, old = small_site(tmp_path, in_process, {"gate": range(4, 16)})
    other = shutil.copytree(cameras.folder, tmp_path / "other", ignore=shutil.ignore_patterns("store"))
    nodes.stop("gate")
    with pytest.raises(NodeError):
        nodes.site.erase("one", Records([PERSON]), delete_originals=True)
    nodes.start("gate")
    site = nodes.site
    with pytest.raises(InputError, match="is waiting for the nodes"):
        site.erase("one", Records([path_of(4)]))
    for preview in (site.erasure.run(dry_run=True), site.erase("one", dry_run=True)):
        assert (preview.deleting, preview.matched["one"]["gate"].train) == (
            ("one",),
            1,
        ) and old in preview.retired
    with splitaudit.Site(other) as second:
        assert second.recover(requests_from=cameras.folder / "coordinator.db").queued == ("one",)
        assert second.erasure.run(**ANY_FALL).closed == ("one",)
    site.recover(requests_from=other / "coordinator.db")  # It needs the key, to know the request for its own.
    assert states_of(site) == [("one", "closed", "closed")]
    assert b"Lovelace" not in (cameras.folder / "coordinator.db").read_bytes()

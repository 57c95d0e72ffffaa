"""The pipeline on nodes inside this process: a crash before each of its changes, and what changes nothing."""

import json
import shutil
import time
from collections import Counter
from contextlib import suppress
from typing import get_args

import pytest

import splitaudit
from in_process import PERSON, small_site
from photos import path_of
from splitaudit import InputError, Records
from splitaudit.cluster.client import NodeClient
from splitaudit.requests import closing
from splitaudit.store.requests import RequestTable, Stage
from support import slow

READING = {"Check", "Probe", "Attest", "Describe", "ReadCapabilities", "ReadLog", "Read", "Hold", "Ask"}
READING |= {"Review", "Locate", "Snapshot", "GetState", "PutState"}  # These make only scratch states.


class Crash(BaseException):
    """Nothing in the product catches this, as nothing can catch a power cut."""


class Crasher:
    """Ends each run just before the first change that no earlier run was ended at."""

    def __init__(self, monkeypatch):
        self.crashed_at, self._seen, self._is_dead = [], Counter(), False
        for owner, name, describe in [
            (NodeClient, "call", self._call),
            (NodeClient, "stream", self._call),
            (NodeClient, "apply", self._transition),
            (RequestTable, "keep", lambda *_: "keep"),
            (RequestTable, "advance", lambda _, names, stage: stage),
            (closing, "write_atomically", lambda path, *_: "receipt" if path.suffix else "draft"),
            (closing, "hand_over", lambda *_: "page"),
        ]:
            monkeypatch.setattr(owner, name, self._guarded(getattr(owner, name), describe))

    @staticmethod
    def _call(node, method, *_):
        name = method._method.decode().rpartition("/")[2]
        return None if name in (*READING, "Apply") else f"{name} on {node.name}"

    @staticmethod
    def _transition(_, transition):
        name = type(transition).__name__
        return None if name in ("NoteHeads", "Enlist") else name  # Every attestation repeats these.

    def _guarded(self, original, describe):
        def guarded(*arguments, **more):
            if change := describe(*arguments):
                self._seen[change] += 1
                if not self._is_dead and (change, self._seen[change]) not in self.crashed_at:
                    self.crashed_at.append((change, self._seen[change]))
                    self._is_dead = True
                if self._is_dead:
                    raise Crash
            return original(*arguments, **more)

        return guarded

    def restart(self):
        self._seen, self._is_dead = Counter(), False


def wait_for_leases_to_end(site):
    while any(node.describe().leases for node in site.fleet.nodes.values()):
        time.sleep(0.01)


def files_with(text, folder):
    return [path for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


@slow
def test_a_crash_before_each_change_is_made_up_for_by_the_next_run(tmp_path, in_process, monkeypatch):
    held = {"gate": range(4, 16)}
    clean = small_site(tmp_path / "twin", in_process, held, with_person=False)[2]
    cameras, nodes, old = small_site(tmp_path / "real", in_process, held)
    site, receipt = nodes.site, cameras.folder / "erasures" / "one" / "receipt.json"
    old_states, stages = site.fleet.registry().versions[old].version.states, []
    crasher, done = Crasher(monkeypatch), None
    while done is None:
        with suppress(Crash):
            done = site.erase("one", Records([PERSON]), delete_originals=True, max_accuracy_drop=1)
        crasher.restart()
        wait_for_leases_to_end(site)
        stages.append(site.fleet.database.requests.stage("one"))
        assert all(node.served for node in nodes.nodes.values()), crasher.crashed_at[-1]
        assert nodes.nodes["gate"].live.name in nodes.nodes["server"].served, crasher.crashed_at[-1]
        if receipt.exists():
            assert stages[-1] == "closed"
            assert cameras.checked(receipt).complete and not cameras.holding(3), crasher.crashed_at[-1]
    changes = {change for change, _ in crasher.crashed_at}
    assert {
        "Open",
        "Commit",
        "RetireAllBut",
        "Wipe on gate",
        "Activate on server",
        "draft",
        "Close",
        "receipt",
    } <= changes
    assert list(dict.fromkeys(stages)) == [*get_args(Stage)[:-3], "closed"]
    assert done.complete and done.version == clean and not old_states & cameras.stored()
    assert not files_with("Lovelace", cameras.folder) and not (cameras.root / "gate" / PERSON).exists()


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@slow
def test_looking_changes_nothing_even_where_an_edge_has_missed_a_request(tmp_path, in_process):
    cameras, nodes, _ = small_site(tmp_path, in_process, {"gate": range(4, 16), "yard": range(100, 112)})
    nodes.site.backup(tmp_path / "monday.bak")
    nodes.stop("yard")
    nodes.site.erasure.open("one", Records([f"gate:{PERSON}"]))
    nodes.start("yard")
    site = nodes.site
    site.status()  # Where each log ends is remembered, and yard's has not been seen since the request.
    before = contents_of(cameras.folder)
    assert site.status().untold == ("yard",) and site.erasure.list().requests[0].stage == "excluded"
    assert "exclude" in [pending.step for pending in site.erasure.status("one").left]
    assert site.erasure.run(dry_run=True).matched["one"]["gate"].train == 1
    assert site.erase("two", Records([path_of(100)]), dry_run=True).matched["two"]["yard"].train == 1
    assert [
        path for path, content in contents_of(cameras.folder).items() if before.get(path) != content
    ] == []
    assert site.attest().coherent and site.status().untold == ()


def test_another_coordinator_takes_over_a_request_and_each_forgets_its_ids(tmp_path, in_process):
    cameras, nodes, _ = small_site(tmp_path, in_process, {"gate": range(4, 16)})
    other = shutil.copytree(cameras.folder, tmp_path / "other", ignore=shutil.ignore_patterns("store"))
    nodes.site.erasure.open("one", Records([PERSON]))
    assert files_with("Lovelace", cameras.folder) == [cameras.folder / "coordinator.db"]
    with splitaudit.Site(other) as site:
        with pytest.raises(InputError, match="--requests-from"):
            site.erasure.run()
        site.recover(requests_from=cameras.folder / "coordinator.db")
        assert site.erasure.run(max_accuracy_drop=1).closed == ("one",)
    assert json.loads(nodes.site.erasure.list().to_json())["requests"][0]["stage"] == "closed"
    assert not files_with("Lovelace", cameras.folder) and not files_with("Lovelace", other)

"""Sites that each release left in the middle of a request: see make_site*.py in fixtures/released."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import torch

import splitaudit
from attended import Inbox, until
from conftest import moved
from photos import CODE, FAST, path_of, retouched
from rig import Rig, png
from splitaudit import Records
from splitaudit.cluster.config import SiteConfig
from splitaudit.cluster.fleet import Fleet
from splitaudit.provision.inventory import free_addresses
from splitaudit.requests.queue import RequestQueue
from splitaudit.service.webhooks import Webhooks
from splitaudit_common.documents import read_toml
from splitaudit_common.evidence.version import Retraining
from splitaudit_common.identity.certificates import Authority, certificate_pem, holder_of
from splitaudit_common.identity.keyring import read_certificate, read_key
from support import FIXTURES, ROOT

RELEASE = "423a686"
PACKAGES = ("common", "coordinator", "edge_client", "server")
PASS = "not-state-induced"
EDGES = ("edge-1", "edge-2")


def unpack(content, folder):
    """Not `extractall`, whose `filter` some Python releases lack and others warn without."""
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (path := folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(archive.extractfile(member).read())
            path.chmod(member.mode)
    return folder


def stored_site(name, tmp_path):
    """With fresh certificates for its keys, since the stored ones expire."""
    stored = unpack((FIXTURES / "released" / name).read_bytes(), tmp_path / "stored")
    authority = Authority(read_key(stored / "ca-key.pem"), read_certificate(stored / "ca.pem"))
    for path in stored.rglob("cert.pem"):
        old = read_certificate(path)
        path.write_bytes(certificate_pem(authority.issue(holder_of(old), old.public_key())))
    return moved(stored, tmp_path / "site")


@pytest.fixture
def folder(tmp_path):
    return stored_site("site.tar.xz", tmp_path)


def left(status):
    return {each.step for each in status.left}


def genuine(path, folder):
    checked = splitaudit.check(path, folder / "ca.pem")
    assert checked.intact, checked.problem
    return checked


def finish(site, out):
    assert left(site.erasure.status()) == {"rollout", "retire", "purge"}
    site.rollout("second")
    site.retire(others=True)
    assert left(site.erasure.purge("r2")) == set()
    assert site.erasure.close("r2", out).state == "closed"
    assert site.status().coherent
    checked = genuine(out / "receipt.json", site.fleet.folder)
    assert (checked.verdict, tuple(checked.erasure.verdicts)) == (PASS, EDGES)
    return out / "receipt.json"


def test_a_request_that_the_release_left_half_done_is_finished(folder, tmp_path):
    evidence = folder / "evidence"
    with Rig(folder) as rig:
        assert rig.site.status().coherent
        finish(rig.site, tmp_path / "r2")
        assert rig.site.erasure.close("r1", tmp_path / "r1").state == "closed"
    assert (tmp_path / "r1" / "receipt.json").read_bytes() == (evidence / "r1" / "receipt.json").read_bytes()
    assert genuine(evidence / "r1" / "receipt.json", folder).verdict == "inconclusive"
    assert genuine(evidence / "verify" / "record.json", folder).verdict == PASS
    assert genuine(evidence / "audit" / "record.json", folder).report.rows


def test_a_site_of_the_second_release_closes_its_requests_and_finishes_those_that_were_closed(tmp_path):
    folder = stored_site("site-2.tar.xz", tmp_path)
    kept = genuine(folder / "evidence" / "kept" / "receipt.json", folder)
    assert (kept.verdict, kept.complete) == ("complete", False)
    (folder / "gate-photos" / path_of(3)).write_bytes(png(retouched(3)))
    with Rig(folder) as rig:
        done = rig.site.erasure.run(max_accuracy_drop=1)
        assert (done.closed, done.missing) == (("open", "queued"), {}), "the blank photos are still known"
        listed = {each.name: each for each in rig.site.erasure.list().requests}
        assert all(each.remains and each.what == "1 record" for each in listed.values()) and len(listed) == 4
        stored = [*folder.rglob("*.json"), *folder.rglob("*.db*")]
        assert not [file for file in stored if b".png" in file.read_bytes()]

        rig.site.backups(destroyed=["monday.bak"])
        assert rig.site.erase("deleted", Records([f"gate:{path_of(4)}"])).complete
        assert [each.kind for each in rig.site.erase("kept", delete_originals=True).remains["kept"]] == [
            "altered"
        ]
        rig.site.erasure.relocate("kept", Records([f"gate:{path_of(3)}"]))
        assert rig.site.erase("kept", delete_originals=True, out=tmp_path).complete
    assert genuine(tmp_path / "kept" / "receipt.json", folder).complete


def test_the_service_of_the_second_release_goes_on_with_its_queue_and_its_outbox(tmp_path):
    folder = stored_site("site-2.tar.xz", tmp_path)
    [unsent] = json.loads((folder / "_service" / "webhooks.json").read_text())["unsent"]
    with closing(Fleet(folder)) as fleet:
        webhooks = Webhooks(fleet.database, (inbox := Inbox()).url, "0123abcd" * 8)
        until(lambda: webhooks.send_due() or inbox.events(id=unsent, name="deleted"))
        stages = {name: fleet.database.requests.stage(name) for name in ("kept", "open", "queued")}
        assert stages == {"kept": "closed", "open": "filed", "queued": "queued"}
        assert [queued.request.name for queued in RequestQueue(fleet).all()] == ["queued"]
    inbox.shutdown()
    assert not [
        *folder.glob("_service/**/*.json"),
        *folder.glob("seen.json"),
        *folder.glob("erasures/*.json"),
    ]


def test_a_backup_of_the_second_release_is_restored_and_closes_the_request_that_its_edges_know(tmp_path):
    folder = stored_site("site-2.tar.xz", tmp_path)
    restored = Path(splitaudit.restore(folder / "evidence" / "monday.bak", tmp_path / "restored").site).parent
    shutil.copyfile(folder / "site.toml", restored / "site.toml")  # It has the ports of this copy.
    address = read_toml(SiteConfig, folder / "site.toml").server
    config = restored / "server" / "node.toml"
    config.write_text(re.sub(r"127\.0\.0\.1:\d+", address, config.read_text()))
    for name in ("gate", "yard", "gate-photos", "yard-photos"):
        (folder / name).rename(restored / name)
    with Rig(restored) as rig:
        assert rig.site.attest().version is None, "the backup's model knows what was erased since"
        done = rig.site.erasure.run(max_accuracy_drop=1)
        states = {listed.name: listed.state for listed in rig.site.erasure.list().requests}
        assert states == dict.fromkeys(("kept", "deleted", "open"), "closed") and rig.site.attest().coherent
    retraining = genuine(done.receipts["open"], restored).erasure.question.retraining
    # The stored site was trained with AVX2, and its receipt must own up to any other instructions.
    has_moved = torch.backends.cpu.get_cpu_capability() != "AVX2"
    assert retraining == Retraining(before=retraining.before, other_platform=has_moved)


def test_receipts_of_the_second_release_keep_their_photos_out_of_a_new_site(tmp_path):
    old = stored_site("site-2.tar.xz", tmp_path)
    setup = splitaudit.Setup(model=f"{CODE}:net", cut="b", data=old / "gate-photos")
    server, gate = free_addresses(2)
    (hosts := tmp_path / "hosts.toml").write_text(
        f'[server]\naddress = "{server}"\n[[edges]]\nname = "gate"\naddress = "{gate}"'
    )
    splitaudit.init(tmp_path / "new", setup, hosts, receipts=[old / "evidence"])
    with Rig(tmp_path / "new") as rig:
        rig.site.train(**FAST)
        read = {each.fact.answer.samples for each in rig.site.log().logs["gate"] if each.parent}
    assert read == {30}, "of 32 photos, one was deleted and one is excluded"


class Released:
    """Runs the release's own code, in processes that end with `stack`."""

    def __init__(self, code, stack):
        self.code, self.stack = code, stack
        path = os.pathsep.join(str(code / each) for each in PACKAGES)
        self.how = {"env": os.environ | {"PYTHONPATH": path}, "cwd": code, "text": True}

    def python(self, *arguments):
        done = subprocess.run([sys.executable, *arguments], capture_output=True, timeout=300, **self.how)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(self, node):
        command = ["-m", "splitaudit", node.name.split("-")[0], "--config", node / "node.toml"]
        process = self.stack.enter_context(subprocess.Popen([sys.executable, *command], **self.how))
        self.stack.callback(process.kill)
        return process


@pytest.fixture
def released(tmp_path):
    try:
        command = ["git", "archive", RELEASE, *PACKAGES]
        content = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs git, and a clone that has commit {RELEASE}")
    with ExitStack() as stack:
        found = Released(unpack(content, tmp_path / "released"), stack)
        # An installed copy must not stand in for it.
        for package in ("splitaudit", "splitaudit_common", "splitaudit_edge", "splitaudit_server"):
            assert str(found.code) in found.python("-c", f"import {package}; print({package}.__file__)")
        yield found


def test_a_node_of_another_release_is_named_and_counts_as_away(folder, released):
    old = released.start(folder / "edge-2")
    with ExitStack() as stack:
        stack.push(rig := Rig(folder))  # It is not entered, which would start every node on the current code.
        rig.start("server", "edge-1")
        deadline = time.monotonic() + 120
        while "release" not in (found := rig.site.attest()).away["edge-2"] and time.monotonic() < deadline:
            time.sleep(0.2)
        assert "edge-2 runs another release" in found.away["edge-2"]
        assert (found.exit_code, list(found.nodes)) == (3, ["server", "edge-1"])
        assert "away" in left(rig.site.erasure.status())
        old.terminate()
        assert old.wait(60) == 0
        rig.start("edge-2")
        assert rig.site.attest().coherent

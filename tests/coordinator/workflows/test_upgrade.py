"""A site that commit 423a686 left in the middle of a request: see fixtures/released/make_site.py."""

import io
import json
import os
import subprocess
import sys
import tarfile
import time
from contextlib import ExitStack

import pytest

import splitaudit
from conftest import moved
from rig import Rig
from splitaudit import NodeError, Requested
from splitaudit_common.identity.certificates import Authority, certificate_pem, holder_of
from splitaudit_common.identity.keyring import read_certificate, read_key
from support import FIXTURES, ROOT, slow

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


@pytest.fixture
def folder(tmp_path):
    """With fresh certificates for its keys, since the stored ones expire."""
    stored = unpack((FIXTURES / "released" / "site.tar.xz").read_bytes(), tmp_path / "stored")
    authority = Authority(read_key(stored / "ca-key.pem"), read_certificate(stored / "ca.pem"))
    for path in stored.rglob("cert.pem"):
        old = read_certificate(path)
        path.write_bytes(certificate_pem(authority.issue(holder_of(old), old.public_key())))
    return moved(stored, tmp_path / "site")


def verify(site, **how):
    return site.verify(after="second", forget=Requested("r2"), **how)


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

    def check(self, path, ca):
        return json.loads(self.python("-m", "splitaudit", "check", path, "--trust", ca, "--json"))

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


def answers(rig):
    """What each edge makes of one image, once it reaches the server."""
    deadline = time.monotonic() + 300
    while True:
        try:
            return [rig.classify(edge)[:2] for edge in EDGES]
        except NodeError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


@slow
def test_a_fleet_is_upgraded_node_by_node_and_one_edge_stays_on_the_release(folder, released, tmp_path):
    old = {name: released.start(folder / name) for name in ("server", *EDGES)}
    with ExitStack() as stack:
        stack.push(rig := Rig(folder))  # not entered, which would start every node on the current code
        served = answers(rig)
        for name in ("server", "edge-1"):
            old[name].terminate()
            assert old[name].wait(60) == 0
            rig.start(name)
            assert answers(rig) == served
            assert rig.site.status().coherent

        with pytest.raises(NodeError, match=r"on edge-2 is too old.*--rules 1"):
            verify(rig.site)
        report = verify(rig.site, rules=1, out=tmp_path / "verify")
        assert report.by_edge == dict.fromkeys(EDGES, PASS)
        receipt = finish(rig.site, tmp_path / "r2")
        assert {version for version, _ in answers(rig)} == {rig.site.versions().tags["second"]}
        assert old["edge-2"].poll() is None
    for path in (tmp_path / "verify" / "record.json", receipt):
        assert genuine(path, folder).verdict == PASS
        checked = released.check(path, folder / "ca.pem")
        assert (checked["intact"], checked["verdict"]) == (True, PASS)

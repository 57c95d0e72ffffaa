"""A few of the runs of benchmarks/faults.py, and damage, limits and rivals."""

import resource
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import splitaudit
from faults import LINKS, fault_range
from splitaudit import IntegrityError, NodeError
from splitaudit.workflows import audit_stages
from support import long


@long
def test_a_command_ends_or_carries_on_and_gives_the_undisturbed_result(tmp_path, monkeypatch):
    monkeypatch.setattr("faults.MOST_SECONDS", 120)  # how soon is for the benchmark to say
    with fault_range(tmp_path) as site:
        assert site.run("train", "ctrl-c", 0.4)[0] == "ended"
        assert site.run("train", "brief cut", 0.4, link=LINKS[3])[0] == "rode it out"
        assert site.run("recalibrate", "silence", 0.4, link=LINKS[2])[0] == "ended"


def test_an_audit_resumes_at_its_last_stage_and_its_record_checks(site, site_file, tmp_path, monkeypatch):
    monkeypatch.setattr(audit_stages, "STAGE_SECONDS", 0)

    def interrupt(label, share):
        if label == "Recalibrating" and share > 0.6:
            raise KeyboardInterrupt

    shares = []
    with pytest.raises(KeyboardInterrupt), splitaudit.Site(site_file, interrupt) as first:
        first.audit(forget=[1, 2, 3])
    with splitaudit.Site(
        site_file, lambda label, share: label == "Recalibrating" and shares.append(share)
    ) as second:
        resumed = second.audit(forget=[1, 2, 3], out=tmp_path)
    assert min(shares) > 0.6 and not site.fleet.database.run("SELECT * FROM runs WHERE key LIKE 'audit-%'")
    monkeypatch.undo()
    assert resumed.rows == site.audit(forget=[1, 2, 3]).rows
    assert splitaudit.check(tmp_path / "record.json", tmp_path / "ca.pem").intact


def test_a_node_that_cannot_write_is_named_and_goes_on_serving(rig):
    pid, answer = rig.nodes["edge-2"].process.pid, rig.classify("edge-2")
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
    with pytest.raises(NodeError, match=r"edge-2: .*File too large"):
        rig.site.recalibrate(edge="edge-1", activate=True)
    assert rig.site.attest().coherent and rig.classify("edge-2") == answer
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert rig.site.recalibrate(edge="edge-1", activate=True).version == rig.classify("edge-2")[0]


def flip(path, at=0.5):
    content = bytearray(path.read_bytes())
    content[int(at * len(content))] ^= 1
    path.write_bytes(content)


def test_a_flipped_bit_is_named_never_served_and_mended_from_memory(rig):
    known, store, answer = rig.site.versions(), rig.folder / "server" / "store", rig.classify("edge-1")
    live, other = (
        store / "states" / f"{known.versions[known.tags[tag]].version.server}.safetensors"
        for tag in ("original", "a")
    )
    for path in (live, other, store / "log.jsonl"):
        flip(path)
    problems = " ".join(rig.site.attest().problems)
    assert f"{live} is damaged" in problems and "log.jsonl is damaged" in problems
    with pytest.raises(IntegrityError, match=f"server: {other} is damaged"):
        rig.site.rollout("a")
    assert rig.classify("edge-1") == answer and rig.site.rollout().coherent
    rig.kill("server")
    rig.start("server")
    assert rig.site.attest().coherent
    rig.kill("server")
    flip(live)
    with pytest.raises(AssertionError, match=f"{live} is damaged"):
        rig.start("server")
    assert rig.nodes["server"].process.exitcode == 4


def test_a_flipped_bit_in_the_decoded_cache_changes_no_result(rig):
    flip(next((rig.folder / "edge-1").glob("store/cache/*/samples-*.bin")), at=0)  # The first sample is here.
    with pytest.raises(IntegrityError, match=r"edge-1: .*samples-\w+\.bin has changed"):
        rig.site.train(epochs=1)


def test_two_coordinators_get_right_results_or_a_refusal(rig, tmp_path):
    (other := tmp_path / "other").mkdir()
    for name in ("site.toml", "ca.pem", "cert.pem", "key.pem"):
        shutil.copy(rig.folder / name, other)
    rows, tags = rig.site.audit("original", forget=1).rows, rig.site.versions().tags

    def work(folder, tag):
        with splitaudit.Site(folder) as site:
            assert site.audit("original", forget=1).rows == rows
            site.tag(tag, f"mine-{tag}")
            try:
                return site.rollout(tag).coherent
            except NodeError as error:
                return "another coordinator" in str(error)

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(work, (rig.folder, rig.folder, other), ("a", "b", "original")))
    assert rig.site.attest().coherent
    assert rig.site.versions().tags == tags | {f"mine-{tag}": tags[tag] for tag in ("a", "b", "original")}


def test_past_its_limits_a_node_refuses_and_keeps_serving(rig):
    config, answer = rig.folder / "server" / "node.toml", rig.classify("edge-1")
    text = config.read_text().replace("store_mib = 16384", "store_mib = 1").replace("jobs = 32", "jobs = 1")
    config.write_text(text.replace("message_mib = 2048", "message_mib = 1"))
    rig.kill("server")
    rig.start("server")
    for refused, message in (
        (lambda: rig.site.audit(calibration=["retain"], batch_size=2), "jobs"),
        (lambda: rig.site.recalibrate(edge="edge-1"), "store_mib"),
    ):
        with pytest.raises(NodeError, match=f"server: .*limits.{message}"):
            refused()
        assert rig.classify("edge-1") == answer
    with splitaudit.Classifier(rig.folder / "edge-1" / "node.toml") as classify:
        image = ("image", (rig.folder / "image.png").read_bytes())
        with pytest.raises(splitaudit.InputError, match="over the limit of 1048576"):
            classify([image] * 1100)
        assert classify([image])[0].label == answer[1]
        rig.kill("server")
        rig.start("server")
        assert classify([image])[0].label == answer[1], "a stream that died while idle is opened again"

"""An edge under another Python: on another processor, or with another torch."""

import os
import subprocess
import time

import pytest

from splitaudit.provision.identity.membership import add_edge
from splitaudit.provision.inventory import free_addresses

PYTHON, RUNTIME = os.environ.get("SPLITAUDIT_EDGE_PYTHON"), os.environ.get("SPLITAUDIT_EDGE_RUNTIME", "torch")


@pytest.mark.skipif(not PYTHON, reason="set SPLITAUDIT_EDGE_PYTHON to a Python that has splitaudit")
def test_it_joins_attests_the_same_ids_and_agrees_in_an_audit(rig):
    program, folder = [PYTHON, "-m", "splitaudit"], rig.folder / "foreign"
    subprocess.run([*program, "identity", "request", "foreign", "--folder", folder], check=True)
    add_edge(
        rig.folder,
        "foreign",
        folder / "request.pem",
        address=free_addresses(1)[0],
        data="digits",
        runtime=RUNTIME,
    )
    config = folder / "node.toml"
    config.write_text(config.read_text().replace("shards = 1", "shards = 3"))  # the share of edge-1
    edge = subprocess.Popen([*program, "edge", "--config", config])
    try:
        rig.reopen()
        while rig.site.attest().away:
            assert edge.poll() is None
            time.sleep(1)
        nodes = rig.site.rollout().nodes
        assert nodes["foreign"].measurement.served == nodes["edge-1"].measurement.served
        report = rig.site.audit(edges=["edge-1", "foreign"], locations=["joint"], estimator="pooled")
    finally:
        edge.kill()
        edge.wait()
    assert report.setting.data["foreign"] == report.setting.data["edge-1"]
    pairs = list(zip(report.rows[:10], report.rows[10:], strict=True))
    for ours, theirs in pairs:
        assert (theirs.forget_accuracy, theirs.retain_accuracy) == (
            ours.forget_accuracy,
            ours.retain_accuracy,
        )
    drifts = [
        (getattr(a, key), getattr(b, key)) for a, b in pairs for key in ("delta_b_edge", "delta_b_server")
    ]
    print(f"largest difference in a drift: {(gap := max(abs(b / a - 1) for a, b in drifts)):.1e}")
    assert gap < 1e-3

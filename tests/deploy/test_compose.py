import base64
import io
import json
import secrets
import subprocess
import tarfile

import docker
import pytest

from attended import ERASING_OVER_HTTP
from support import ROOT, digits


@pytest.fixture
def engine():
    try:
        client = docker.from_env(timeout=600)
        client.ping()
    except (docker.errors.DockerException, OSError) as error:
        pytest.skip(f"no Docker engine: {error}")
    return client


@pytest.fixture
def up(engine):
    """Starts a project of its own, and returns its containers by service."""
    project = f"splitaudit-test-{secrets.token_hex(4)}"
    compose = ["docker", "compose", "--project-name", project]

    def start(*options):
        subprocess.run([*compose, *options, "up", "--build", "--detach"], cwd=ROOT, check=True)
        found = engine.containers.list(all=True, filters={"label": f"com.docker.compose.project={project}"})
        return {each.labels["com.docker.compose.service"]: each for each in found}

    yield start
    subprocess.run([*compose, "--profile", "fleet", "down", "--volumes"], cwd=ROOT, check=False)


def assert_audited(coordinator):
    status, output = coordinator.wait(timeout=600), coordinator.logs().decode()
    assert status["StatusCode"] == 0, output
    assert "joint" in output and "faked a deletion" in output


def assert_serves_with_only_its_own_key(node, name):
    assert node.attrs["State"]["Health"]["Status"] == "healthy"
    assert node.exec_run("id -u").output.strip() == b"10001"
    assert node.exec_run("find /site -name *key.pem").output.decode().split() == [f"/site/{name}/key.pem"]


def test_compose_up_ends_in_a_joint_audit(engine, up):
    containers = up()
    assert set(containers) == {"provision", "server", "edge-1", "coordinator", "service"}
    assert_audited(containers["coordinator"])
    assert b"Open http://127.0.0.1:" in containers["service"].logs()
    erased = containers["service"].exec_run(
        ["python", "-c", ERASING_OVER_HTTP, "/site/coordinator", "edge-1:7"]
    )
    assert erased.exit_code == 0, erased.output
    for name in ("server", "edge-1"):
        assert_serves_with_only_its_own_key(containers[name], name)
    search = "find /site /etc/splitaudit /home -name *.pem"
    assert (
        engine.containers.run(containers["server"].image.id, search, remove=True, network_mode="none") == b""
    )


def test_the_fleet_profile_ends_in_an_audit_across_three_edges(engine, up):
    containers, edges = up("--profile", "fleet"), ["edge-1", "edge-2", "edge-3"]
    assert_audited(fleet := containers["fleet"])
    for name in ("server", *edges):
        assert_serves_with_only_its_own_key(containers[f"fleet-{name}"], name)
    pieces, _ = fleet.get_archive("/site/coordinator/report/record.json")
    with tarfile.open(fileobj=io.BytesIO(b"".join(pieces))) as archive:
        record = archive.extractfile("record.json").read()
    report = json.loads(base64.b64decode(json.loads(record)["payload"]))["predicate"]["report"]
    assert sorted({row["edge"] for row in report["rows"]}) == edges
    labels = digits("train")[1]
    for shard, name in enumerate(edges):
        assert report["setting"]["data"][name]["train"] == labels[shard::3].bincount().tolist()
    doctor = containers["fleet-edge-3"].exec_run("splitaudit doctor --config /site/edge-3/node.toml")
    assert doctor.exit_code == 0 and b"accepts edge-3" in doctor.output, doctor.output

import secrets
import subprocess

import docker
import pytest

from support import ROOT


@pytest.fixture
def engine():
    try:
        client = docker.from_env(timeout=600)
        client.ping()
    except (docker.errors.DockerException, OSError) as error:
        pytest.skip(f"no Docker engine: {error}")
    return client


def test_compose_up_ends_in_a_joint_audit(engine):
    project = f"splitaudit-test-{secrets.token_hex(4)}"
    compose = ["docker", "compose", "--project-name", project]
    try:
        subprocess.run([*compose, "up", "--detach"], cwd=ROOT, check=True)
        found = engine.containers.list(all=True, filters={"label": f"com.docker.compose.project={project}"})
        containers = {each.labels["com.docker.compose.service"]: each for each in found}
        status, output = (
            containers["coordinator"].wait(timeout=600),
            containers["coordinator"].logs().decode(),
        )
        assert status["StatusCode"] == 0, output
        assert "joint" in output and "faked a deletion" in output
        for name in ("server", "edge-1"):
            node = containers[name]
            assert node.attrs["State"]["Health"]["Status"] == "healthy"
            assert node.exec_run("id -u").output.strip() == b"10001"
            assert node.exec_run("find /site -name *key.pem").output.decode().split() == [
                f"/site/{name}/key.pem"
            ]
        search = "find /site /etc/splitaudit /home -name *.pem"
        assert engine.containers.run(node.image.id, search, remove=True, network_mode="none") == b""
    finally:
        subprocess.run([*compose, "down", "--volumes"], cwd=ROOT, check=False)

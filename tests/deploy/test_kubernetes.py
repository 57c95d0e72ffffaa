"""The site that `make kubernetes` leaves running. It is changed, so the test must be asked for."""

import json
import os
import subprocess
from collections import Counter

import pytest

from attended import ERASING_OVER_HTTP

pytestmark = pytest.mark.skipif(
    not os.environ.get("SPLITAUDIT_KUBERNETES"),
    reason="run `make kubernetes`, and set SPLITAUDIT_KUBERNETES=1",
)
SERVERS, EDGES = (tuple(f"splitaudit-{role}-{n}" for n in (0, 1)) for role in ("server", "edge"))
COORDINATOR = {
    "apiVersion": "v1",
    "kind": "Pod",
    "metadata": {"name": "coordinator"},
    "spec": {
        "terminationGracePeriodSeconds": 0,
        "volumes": [{"name": "site", "secret": {"secretName": "splitaudit-coordinator"}}],
        "containers": [
            {
                "name": "coordinator",
                "image": "splitaudit:local",
                "command": ["sh", "-c", "cp /secret/* . && sleep inf"],
                "volumeMounts": [{"name": "site", "mountPath": "/secret"}],
            }
        ],
    },
}
# One request after another, each on a new stream, until it is told to stop.
CLASSIFYING = """
import collections, io, json, os, time, splitaudit
from PIL import Image
Image.linear_gradient("L").save(photo := io.BytesIO(), "png")
counts = collections.Counter()
while not os.path.exists("/tmp/stop"):
    try:
        with splitaudit.Classifier("/site/node.toml") as classify:
            [found] = classify([("photo", photo.getvalue())])
        counts[f"{found.version[:10]} {found.label} {found.confidence:.5f}"] += 1
    except splitaudit.SplitAuditError as error:
        counts[f"failed: {error}"] += 1
    time.sleep(0.05)
os.remove("/tmp/stop")
print(json.dumps(counts))
"""


def kubectl(*arguments, given=None, code=0):
    done = subprocess.run(["kubectl", *arguments], input=given, capture_output=True, text=True, timeout=900)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


def run(script, code=0):
    return kubectl("exec", "coordinator", "--", "sh", "-ec", script, code=code)


def until_ready(pod):
    kubectl("wait", f"pod/{pod}", "--for=create", "--timeout=5m")
    kubectl("wait", f"pod/{pod}", "--for=condition=Ready", "--timeout=5m")


@pytest.fixture(scope="module", autouse=True)
def _coordinator():
    kubectl("apply", "--filename", "-", given=json.dumps(COORDINATOR))
    until_ready("coordinator")
    yield
    kubectl("delete", "pod", "coordinator")


def test_no_answer_is_lost_or_mixed_while_servers_are_deleted_and_versions_change():
    run("splitaudit train --site . --epochs 1 --seed 1 --tag b; splitaudit tag live a --site .")
    command = ("--container", "edge", "--", "python", "-c", CLASSIFYING)
    loops = [subprocess.Popen(["kubectl", "exec", pod, *command], stdout=subprocess.PIPE) for pod in EDGES]
    try:
        for pod in SERVERS:
            kubectl("delete", "pod", pod)
            until_ready(pod)
            run("splitaudit status --site . --wait 15")
            run("for tag in b a b a b a b a b a; do splitaudit rollout $tag --site .; done")
    finally:
        for pod in EDGES:
            kubectl("exec", pod, "--container", "edge", "--", "touch", "/tmp/stop")
    answers = sum((Counter(json.loads(loop.communicate()[0])) for loop in loops), Counter())
    print(answers)
    assert len(answers) == len({answer.split()[0] for answer in answers}) == 2


def test_the_service_erases_and_a_new_key_outlives_its_pod():
    service = ("exec", "splitaudit-coordinator-0", "--container", "coordinator", "--")
    kubectl(*service, "splitaudit", "identity", "replace", "server", "--site", "/site")
    kubectl("delete", "pod", SERVERS[0])
    until_ready(SERVERS[0])
    kubectl(*service, "splitaudit", "status", "--site", "/site", "--wait", "60")
    kubectl(*service, "python", "-c", ERASING_OVER_HTTP, "/site", "edge-1:6")


def test_a_replica_that_was_down_during_an_erasure_comes_back_without_the_old_model():
    old = json.loads(run("splitaudit attest --site . --json"))["version"]
    kubectl("scale", "statefulset", "splitaudit-server", "--replicas=1")
    kubectl("wait", f"pod/{SERVERS[1]}", "--for=delete", "--timeout=5m")
    erase = f"splitaudit erase r{old[:8]} --forget-edge edge-2 --max-accuracy-drop 100% --site . --json"
    new = json.loads(run(erase, code=3))["version"]
    kubectl("scale", "statefulset", "splitaudit-server", "--replicas=2")
    until_ready(SERVERS[1])
    lines = map(json.loads, kubectl("logs", SERVERS[1], "--container", "server").splitlines())
    assert [line["versions"] for line in lines if line["event"] == "serving"] == [[new]] != [[old]]
    assert json.loads(run(erase))["closed"]

"""An erasure is exact on any site and lineage, and whenever a process is killed."""

import itertools
import os
import signal
import threading
import time
from functools import partial

import pytest
from hypothesis import HealthCheck, Phase, given, settings, strategies as st

from photos import FAST, Cameras, base_file, path_of, twin_version
from splitaudit import Records
from splitaudit.cluster import session
from splitaudit.cluster.client import NodeClient
from splitaudit_common.rpc.jobs import TRAIN, JobRequest, kind_of
from splitaudit_common.rpc.v1 import node_pb2
from support import long

VICTIMS = ("coordinator", "server", "gate")
EDGES = ("gate", "yard", "shed")
ANY_FALL = {"activate": True, "max_accuracy_drop": 1}  # Such short trainings vary widely.
TRAINING = st.fixed_dictionaries(
    {"epochs": st.integers(1, 2), "batch_size": st.sampled_from([4, 7]), "seed": st.integers(0, 9)},
    optional={"optimiser": st.just("sgd"), "flip": st.booleans(), "bn": st.just("recalibrate")},
)


@st.composite
def histories(draw):
    """Steps, each with the photos that came before it, and the requests. Equal numbers are copies."""
    edges = EDGES[: draw(st.integers(1, 3))]
    arrivals = st.dictionaries(st.sampled_from(edges), st.sets(st.integers(0, 11), min_size=1, max_size=5))
    first = st.tuples(st.just("train"), TRAINING) | st.tuples(st.just("base"), st.sampled_from("abc"))
    later = st.tuples(st.just("more"), TRAINING) | st.tuples(st.just("statistics"), st.sampled_from(edges))
    steps = [(*draw(first), draw(arrivals))]
    steps += [(*draw(later), draw(arrivals)) for _ in range(draw(st.integers(0, 3)))]
    came = [(edge, n) for *_, new in steps for edge, numbers in new.items() for n in sorted(numbers)]
    lists = st.lists(st.sampled_from([*came, (edges[0], 100)]), min_size=1, max_size=3, unique=True)
    return edges, steps, draw(st.lists(lists, min_size=1, max_size=3))


def live_through(rig, steps, base, never=()):
    for kind, how, new in steps:
        for edge, numbers in new.items():
            rig.save(edge, *numbers - set(never))
        rig.restart(*new)
        if kind == "base":
            rig.site.train(base=base, freeze=how, **ANY_FALL, **FAST)
        elif kind == "statistics":
            rig.site.recalibrate(edge=how, location="edge", activate=True)
        else:
            rig.site.train("live" if kind == "more" else None, freeze="", **ANY_FALL, **how)


@long
@settings(max_examples=6, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(histories())
def test_the_erased_site_is_one_that_never_held_the_records(tmp_path_factory, history):
    (edges, steps, requests), root = history, tmp_path_factory.mktemp("history")
    erased, base = {n for listed in requests for _, n in listed}, base_file(root / "base.pt")
    held = {edge: range(100 * n, 100 * n + 12) for n, edge in enumerate(edges, 1)}
    with Cameras(root / "real", held) as rig:
        live_through(rig, steps, base)
        for name, listed in enumerate(requests):
            rig.site.erasure.open(str(name), Records([f"{edge}:{path_of(n)}" for edge, n in listed]))
        done = rig.site.erasure.run(max_accuracy_drop=1)
        assert len(done.closed) == len(requests) and done.exact
        assert all(rig.checked(receipt).erasure.exact for receipt in done.receipts.values())
        assert not any(rig.holding(number) for number in erased) and rig.holding(101)
    with Cameras(root / "twin", {e: set(own) - erased for e, own in held.items()}) as twin:
        live_through(twin, steps, base, erased)
        assert done.version == twin.site.attest().version
        assert rig.stored() <= twin.stored()


CHANGING = {"Keep", "Apply", "ExcludeContent", "Drop", "Activate", "Wipe"}


def _may_change_a_node(method, request):
    """Of the jobs, only training counts."""
    name = method._method.decode().rpartition("/")[2]
    if name == "RunJob":
        return kind_of(JobRequest.model_validate_json(request.json)) is TRAIN
    return name in CHANGING


def test_the_calls_before_which_a_process_is_killed_are_in_the_protocol():
    services = node_pb2.DESCRIPTOR.services_by_name.values()
    assert {*CHANGING, "RunJob"} <= {method.name for service in services for method in service.methods}


def _kill_at(step, victim):
    """In the coordinator's process: SIGKILL, just before its `step`-th call that may change a node."""
    calls, lock = itertools.count(), threading.Lock()
    session.OUTAGE_SECONDS = session.SECOND_LOOK_SECONDS = 0  # the node is not coming back

    def counted(original):
        def call(node, method, request, *rest, **more):
            with lock:
                if _may_change_a_node(method, request) and next(calls) == step:
                    os.kill(victim or os.getpid(), signal.SIGKILL)
                    time.sleep(0.1)
            return original(node, method, request, *rest, **more)

        return call

    NodeClient.call, NodeClient.stream = counted(NodeClient.call), counted(NodeClient.stream)


@long
@pytest.mark.parametrize("victim", VICTIMS)
def test_killed_at_any_step_and_run_again_it_gives_a_true_receipt(tmp_path, victim):
    """Every fifth step, or with SPLITAUDIT_EVERY_STEP each. A photo goes each time, with its copy."""
    stride = 1 if os.environ.get("SPLITAUDIT_EVERY_STEP") else 5
    held, listed = {"gate": range(80), "yard": range(80)}, tmp_path / "ids.txt"

    def train(rig):
        rig.site.train(epochs=1, batch_size=64, activate=True)

    with Cameras(tmp_path, held) as rig:
        train(rig)
        for photo, step in enumerate(itertools.count(VICTIMS.index(victim) % stride, stride)):
            listed.write_text(f"gate:{path_of(photo)}")
            command = ("erase", photo, "--forget-records", listed, "--out", tmp_path, "--delete-originals")
            old, node, receipt = (
                rig.site.attest(),
                rig.nodes.get(victim),
                tmp_path / str(photo) / "receipt.json",
            )
            code = rig.launch(*command, prepare=partial(_kill_at, step, node and node.process.pid)).wait()
            hit = node.wait(0.2) is not None if node else code == -signal.SIGKILL
            assert code in (0, 3, -signal.SIGKILL), step
            assert not (receipt.exists() and rig.holding(photo)), step
            if hit and node:
                rig.start(victim)
            rig.run(*command)
            now = rig.site.attest()
            assert rig.checked(receipt).erasure.question.version.digest() == now.version != old.version
            assert (
                now.coherent and not rig.holding(photo) and not old.serving("server")[0].states & rig.stored()
            )
            assert not list(tmp_path.glob(f"*/{path_of(photo)}")), step
            if not hit:
                break
    print(f"{victim}: {step} steps")
    left = {edge: own[photo + 1 :] for edge, own in held.items()}
    assert step > 20 and now.version == twin_version(tmp_path / "twin", left, train)

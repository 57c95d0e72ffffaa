"""Rollouts under load, and rollouts that are killed at each step.

python benchmarks/rollouts.py [--edges 8] [--moves 50]
"""

import argparse
import itertools
import os
import signal
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import splitaudit
from rig import Rig
from splitaudit.cluster import session
from splitaudit.cluster.client import NodeClient


def two_versions(rig):
    """Tags `a` and `b`, which differ in both halves."""
    for seed, tag in enumerate("ab"):
        rig.site.train(seed=seed, epochs=1, tag=tag)


def true_answers(rig):
    """Of `b` and of `a`, which is left live. A mixed pair gives neither."""
    answers = {rig.site.rollout(tag) and rig.classify("edge-1") for tag in "ba"}
    assert len({answer[1:] for answer in answers}) == 2
    return answers


def under_load(rig, answers, moves):
    """Counts the answers that every edge gives, in a loop, during rollouts and rollbacks."""
    edges, done = rig.site.fleet.edges(), threading.Event()

    def ask(edge):
        counts = Counter()
        while not done.is_set():
            try:
                answer = rig.classify(edge)
                counts[answer[0][:10] if answer in answers else "mixed"] += 1
            except splitaudit.SplitAuditError as error:
                counts[f"failed: {error}"] += 1
        return counts

    with ThreadPoolExecutor(len(edges)) as pool:
        loops = [pool.submit(ask, edge) for edge in edges]
        try:
            for move in range(moves):
                if move % 4 == 2:
                    rig.site.rollout("b", canaries=edges[:1])
                assert (rig.site.rollback() if move % 2 else rig.site.rollout("b")).coherent
        finally:
            done.set()
    return sum((loop.result() for loop in loops), Counter())


def _kill_at(step, victim):
    """In the coordinator's process: SIGKILL, just before its `step`-th call that may change a node."""
    call, calls, lock = NodeClient.call, itertools.count(), threading.Lock()
    session.OUTAGE_SECONDS = 0  # the node is not coming back

    def counted(node, method, *rest):
        with lock:
            if method._method.endswith((b"/Keep", b"/Activate", b"/Write")) and next(calls) == step:
                os.kill(victim or os.getpid(), signal.SIGKILL)
                time.sleep(0.1)
        return call(node, method, *rest)

    NodeClient.call = counted


def killed_at(rig, answers, step, victim, command=("rollout", "b")):
    """False if the command has no such step. Otherwise the site is checked, and put back."""
    start, node = rig.site.attest().version, rig.nodes.get(victim)
    program = rig.launch(*command, prepare=partial(_kill_at, step, node and node.process.pid))
    code = program.wait()
    hit = node.wait(0.2) is not None if node else code == -signal.SIGKILL
    if hit and node:
        assert code == 0 or (code == 3 and victim in program.errors + program.output), program.errors
        rig.start(victim)
    assert all(rig.classify(edge) in answers for edge in rig.site.fleet.edges())
    if code:
        rig.run(*command)
    found = rig.site.attest()
    assert found.coherent and found.version != start
    rig.site.rollout(start)
    return hit


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--edges", type=int, default=8)
    parser.add_argument("--moves", type=int, default=50)
    given = parser.parse_args()
    for edges in (given.edges, 2):
        with tempfile.TemporaryDirectory() as folder:
            splitaudit.init(folder, splitaudit.Setup(edges=edges))
            with Rig(folder) as rig:
                two_versions(rig)
                answers = true_answers(rig)
                if edges == given.edges:
                    print(f"{edges} edges, {given.moves} moves:", dict(under_load(rig, answers, given.moves)))
                    continue
                for command in (("rollout", "b"), ("rollback",)):
                    for victim in ("coordinator", "server", "edge-2"):
                        steps = (
                            s for s in itertools.count() if not killed_at(rig, answers, s, victim, command)
                        )
                        print(f"{command[0]}, {victim} killed at each of {next(steps)} steps: all completed")


if __name__ == "__main__":
    main()

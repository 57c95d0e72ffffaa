"""Faults at seeded random moments, in real processes.

unshare --mount python benchmarks/faults.py [--runs 200] [--seed 0]

A full disk is a small tmpfs that is filled up, which needs the right to mount.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import splitaudit
from relay import reroute
from rig import Rig
from splitaudit_common.files import PARTIAL

COMMANDS = {
    "audit": ["audit", "--forget", "1,2,3", "--estimator", "pooled"],
    "train": ["train", "--epochs", 3, "--seed", 1, "--activate"],
    "unlearn": [
        "unlearn",
        "--forget",
        1,
        "--method",
        "finetune",
        "--epochs",
        2,
        "--activate",
        "--unverified",
    ],
    "recalibrate": ["recalibrate", "--edge", "edge-2", "--batch-size", 4, "--activate"],
    "rollout": ["rollout", "other"],
}
FAULTS = (
    "kill coordinator",
    "kill node",
    "ctrl-c",
    "cut",
    "silence",
    "brief cut",
    "brief silence",
    "full disk",
)
NODES = ("server", "edge-1", "edge-2")
# Who calls whom.
LINKS = [("coordinator", node) for node in NODES] + [(edge, "server") for edge in NODES[1:]]
BRIEF_SECONDS, MOST_SECONDS = 3, 15


def _essence(result):
    """What must not depend on whether the command was disturbed."""
    verdicts = result.get("verification", {}).get("claims", ())
    return (
        result.get("rows"),
        result.get("version"),
        [(each["version"], each["verdict"]) for each in verdicts],
    )


@dataclass
class Range:
    """A site of two edges, with a relay on every link."""

    rig: Rig
    relays: dict

    def __post_init__(self):
        self.rig.site.train(epochs=1, seed=7, tag="other")
        self.rig.site.train(epochs=4, tag="original", activate=True)
        self._expected = {}

    def _reset(self):
        self.rig.site.rollout("original", past_erasure=True)
        made = self.rig.site.versions()
        if spent := [
            n for n, each in made.versions.items() if n not in made.tags.values() and not each.retired
        ]:
            self.rig.site.retire(spent)

    def expected(self, command):
        """(result, seconds) of an undisturbed run. The first of two warms the nodes up."""
        if command not in self._expected:
            for _ in range(2):
                started, result = time.monotonic(), self.rig.run(*COMMANDS[command], "--json", code=None).json
                self._expected[command] = _essence(result), time.monotonic() - started
                self._reset()
        return self._expected[command]

    def _inflict(self, fault, program, node, link):
        """Returns what undoes it, and the nodes of which a message should name one."""
        relay, filler = self.relays[link], self.rig.folder / node / "store" / "filler"
        if fault in ("kill coordinator", "ctrl-c"):
            os.kill(program.process.pid, signal.SIGINT if fault == "ctrl-c" else signal.SIGKILL)
            return lambda: None, ()
        if fault == "kill node":
            self.rig.kill(node)
            return partial(self.rig.start, node), (node,)
        if fault == "full disk":
            with contextlib.suppress(OSError), filler.open("wb", buffering=0) as file:
                while True:
                    file.write(bytes(4096))
            return filler.unlink, (node,)
        relay.cut() if "cut" in fault else relay.go_silent()
        if "brief" in fault:
            time.sleep(BRIEF_SECONDS)
            relay.restore()
        return relay.restore, (link[1],)

    def _check_left_whole(self):
        site, deadline = self.rig.site, time.monotonic() + MOST_SECONDS
        while any(node.describe().leases for node in site.fleet.nodes.values()):
            assert time.monotonic() < deadline, "a lease was not freed"
            time.sleep(0.1)
        found, known = site.attest(), site.versions().versions
        assert all("middle of a rollout" in problem for problem in found.problems), found.problems
        assert all(self.rig.classify(edge)[0] in known for edge in site.fleet.edges())
        for name in NODES:
            stored = site.fleet.nodes[name].describe().stored
            assert all(each.retired or each.version.state_of(name) in stored for each in known.values())
            assert not list((self.rig.folder / name).rglob(f".*{PARTIAL}"))

    def run(self, command, fault, moment, node="edge-1", link=LINKS[3]):
        """`moment` is a share of an undisturbed run. Returns the outcome, and the seconds until it ended."""
        result, seconds = self.expected(command)
        program = self.rig.launch(*COMMANDS[command], "--json")
        while not program.stem.with_suffix(".err").exists():  # it has not begun
            time.sleep(0.005)
        if program.wait(moment * seconds) is not None:
            self._reset()
            return "too late", 0
        struck = time.monotonic()
        undo, named = self._inflict(fault, program, node, link)
        code, took = program.wait(120), time.monotonic() - struck
        undo()
        said = program.errors + program.output
        self.rig.wait_until_working()
        assert "Traceback" not in said, said
        if code == 3 and command != "audit" and program.output and program.json["away"]:
            # Lost before the command first called it, so the others went on, and it has to catch up.
            assert took < MOST_SECONDS and self.rig.site.rollout().version == result[1]
            self._reset()
            return "went on without it", took
        self._check_left_whole()
        if code in (0, 4, 5) and "error:" not in said:
            outcome = "rode it out" if "Carrying on" in said or "brief" in fault else "was not touched"
        else:
            assert "brief" not in fault, said
            assert code == 3 and any(n in said for n in named) if named else code in (130, -2, -9), (
                code,
                said,
            )
            assert took < MOST_SECONDS, (took, said)
            outcome, live = "ended", self.rig.site.attest()
            # A kill between a command's last write and its exit leaves nothing to run again.
            if live.coherent and live.version == result[1] and not self._unfinished() and command != "audit":
                self._reset()
                return "had just finished", took
            program = self.rig.run(*COMMANDS[command], "--json", code=None)
        assert _essence(program.json) == result, "the result is not that of an undisturbed run"
        assert self.rig.site.attest().coherent and not self._unfinished()
        self._reset()
        kept = self.rig.site.fleet.registry().states
        assert all(set(each.describe().stored) <= kept for each in self.rig.site.fleet.nodes.values())
        return outcome, took if outcome == "ended" else 0

    def _unfinished(self):
        return self.rig.site.fleet.database.column("SELECT key FROM runs")


@contextlib.contextmanager
def _on_a_small_disk(store):
    saved = store.rename(store.with_name("saved"))
    store.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", store], check=True)
    try:
        shutil.copytree(saved, store, dirs_exist_ok=True)
        yield
    finally:
        subprocess.run(["umount", "--lazy", store], check=True)


@contextlib.contextmanager
def fault_range(folder, disks=False):
    with splitaudit.Site(splitaudit.init(folder, splitaudit.Setup(edges=2)).site) as site:
        addresses = {name: node.address for name, node in site.fleet.nodes.items()}
    with contextlib.ExitStack() as stack:
        relays = {}
        for caller, called in LINKS:
            config = folder / "site.toml" if caller == "coordinator" else folder / caller / "node.toml"
            relays[caller, called] = stack.enter_context(
                contextlib.closing(reroute(config, addresses[called]))
            )
        for node in NODES if disks else ():
            stack.enter_context(_on_a_small_disk(folder / node / "store"))
        yield Range(stack.enter_context(Rig(folder)), relays)


def _run_all(plan):
    """A run that fails leaves its site in doubt, so the rest get a new one."""
    outcomes = []
    while len(outcomes) < len(plan):
        with tempfile.TemporaryDirectory() as name, fault_range(Path(name), disks=True) as site:
            for run in plan[len(outcomes) :]:
                try:
                    outcome = site.run(*run)
                    while outcome[0] == "too late":
                        outcome = site.run(*(run := (*run[:2], run[2] * 0.7, *run[3:])))
                except (AssertionError, splitaudit.SplitAuditError) as error:
                    print(f"FAILED {run}: {error!r:.900}", flush=True)
                    outcome = "FAILED", 0
                outcomes.append((run[1], *outcome))
                print(*run[:2], f"-> {outcome[0]}, {outcome[1]:.1f} s", file=sys.stderr, flush=True)
                if outcome[0] == "FAILED":
                    break
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sites", type=int, default=2, help="at once, since much of a run is waiting")
    given = parser.parse_args()
    dice, pairs = random.Random(given.seed), itertools.cycle(itertools.product(COMMANDS, FAULTS))
    plan = [(*next(pairs), dice.random(), dice.choice(NODES), dice.choice(LINKS)) for _ in range(given.runs)]
    dice.shuffle(plan)
    with ProcessPoolExecutor(given.sites, multiprocessing.get_context("spawn")) as pool:
        shares = pool.map(_run_all, [plan[n :: given.sites] for n in range(given.sites)])
        outcomes = [each for share in shares for each in share]
    for fault in FAULTS:
        own = [each for each in outcomes if each[0] == fault]
        slowest = max((each[2] for each in own), default=0)
        print(f"{fault}: {dict(Counter(each[1] for each in own))}; the slowest ended after {slowest:.1f} s")
    raise SystemExit(any(each[1] == "FAILED" for each in outcomes))


if __name__ == "__main__":
    main()

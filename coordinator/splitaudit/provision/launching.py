"""Starts the nodes of a site whose folders are all on this machine, each as a process of its own."""

import logging
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from splitaudit.cluster.fleet import Fleet
from splitaudit.provision.options import Setup
from splitaudit.provision.provisioning import write_site
from splitaudit.provision.resolving import child_environment
from splitaudit.provision.scratch import scratch_folder
from splitaudit_common.config import NodeConfig
from splitaudit_common.documents import read_toml
from splitaudit_common.errors import InputError, IntegrityError, NodeError
from splitaudit_common.node.process import STOP_SECONDS, TIED_TO_PARENT

START_SECONDS = 1800  # An edge indexes its data before it answers.
LOG_FILE = "node.log"


@contextmanager
def throwaway_site(setup: Setup) -> Iterator[Path]:
    """Yields the site.toml of a new testbed, and deletes the testbed afterwards."""
    with scratch_folder() as folder:
        created = write_site(folder, setup, portable=False, testbed=True)
        for note in created.notes:
            logging.getLogger("splitaudit.notes").warning(note)
        yield created.site


class LocalNode:
    """Runs one node as a child process, with its output in a log file."""

    def __init__(self, folder: Path, program: str = "splitaudit") -> None:
        self.name, self._log = folder.name, folder / LOG_FILE
        role = read_toml(NodeConfig, folder / "node.toml").role
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", program, role, "--config", str(folder / "node.toml")],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=child_environment() | {TIED_TO_PARENT: "1"},
                # Ctrl-C reaches only the coordinator, which stops its nodes in order.
                start_new_session=True,
            )

    def wait_until_serving(self, fleet: Fleet) -> None:
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None:
            try:
                return fleet.nodes[self.name].ping()
            except NodeError:
                if time.monotonic() > deadline:
                    raise
            time.sleep(0.05)
        reason = self._log.read_text(errors="replace").rpartition("error: ")[2].strip()[-2000:]
        fault = {2: InputError, 4: IntegrityError}.get(self.process.returncode, NodeError)
        raise fault(f"{self.name} did not start: {reason or f'exit code {self.process.returncode}'}")

    def reap(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(STOP_SECONDS + 3)
        self.process.kill()
        self.process.communicate()


@contextmanager
def running(fleet: Fleet, program: str = "splitaudit") -> Iterator[dict[str, LocalNode]]:
    nodes: dict[str, LocalNode] = {}
    try:
        for name in fleet.nodes:
            nodes[name] = LocalNode(fleet.folder / name, program)
        for number, node in enumerate(nodes.values()):
            fleet.progress("Starting the nodes", number / len(nodes))
            node.wait_until_serving(fleet)
        yield nodes
    finally:
        for node in nodes.values():
            node.process.terminate()
        for node in nodes.values():
            node.reap()

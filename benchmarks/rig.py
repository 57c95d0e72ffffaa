"""A site of real processes that can be killed and started again in a moment.

Each node and command is the real program, forked from a process that has already imported torch.
"""

import io
import itertools
import json
import multiprocessing
import os
import signal
import sys
import threading
import time
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

import splitaudit
from splitaudit.cluster.local import classify_files, local_node

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["warm"])
# The fork server does not inherit this process's search path.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parent)])
)
os.environ.setdefault("GOMP_SPINCOUNT", "2000")  # as a node sets it, before torch is imported


def _stop_with_parent():
    multiprocessing.parent_process().join()
    os._exit(1)


def _program(arguments, stem, prepare, environment):
    from splitaudit.cli.main import main

    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would ignore it
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    for descriptor, suffix in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(f"{stem}{suffix}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    if prepare:
        prepare()
    sys.argv = ["splitaudit", *arguments]
    main()


@dataclass
class Program:
    process: multiprocessing.Process
    stem: Path

    @classmethod
    def start(cls, arguments, stem, prepare=None):
        """`prepare` runs in the new process first."""
        process = _FORKS.Process(
            target=_program, args=(list(map(str, arguments)), stem, prepare, dict(os.environ))
        )
        process.start()
        return cls(process, stem)

    def wait(self, seconds=600):
        self.process.join(seconds)
        return self.process.exitcode

    def kill(self):
        self.process.kill()
        self.process.join()

    @property
    def output(self):
        return Path(f"{self.stem}.out").read_text()

    @property
    def errors(self):
        return Path(f"{self.stem}.err").read_text()

    @property
    def json(self):
        return json.loads(self.output)


class Rig(AbstractContextManager):
    def __init__(self, folder):
        """`folder` holds a site, as `init` writes it."""
        self.folder, self.nodes, self._commands = Path(folder), {}, []
        self.site, self._numbers = splitaudit.Site(self.folder), itertools.count()

    def __enter__(self):
        self.start(*self.site.fleet.nodes)
        return self

    def __exit__(self, *_):
        for program in (*self.nodes.values(), *self._commands):
            program.kill()
        self.site.fleet.close()

    def reopen(self):
        self.site.fleet.close()
        self.site = splitaudit.Site(self.folder)

    def start(self, *names, prepare=None, wait=True):
        for name in names:
            arguments = [
                "edge" if name not in ("server", *self.site.fleet.replicas) else "server",
                "--config",
                self.folder / name / "node.toml",
            ]
            self.nodes[name] = Program.start(arguments, self.folder / name / "node", prepare)
        if wait:
            self.wait_until_working()

    def wait_until_up(self, name):
        """Though it may reach no server."""
        while True:
            assert self.nodes[name].process.exitcode is None, self.nodes[name].errors
            with suppress(splitaudit.NodeError), local_node(self.folder / name / "node.toml") as node:
                return node.ping()
            time.sleep(0.05)

    def wait_until_working(self):
        """Until every running node answers, and every running edge reaches the server."""
        deadline = time.monotonic() + 300
        for name, node in self.nodes.items():
            while node.process.exitcode in (None, 2, 4):
                assert node.process.exitcode is None and time.monotonic() < deadline, node.errors
                self.reopen()  # a channel that has failed waits before it tries again
                try:
                    self.site.fleet.nodes[name].probe()
                    break
                except splitaudit.NodeError:
                    time.sleep(0.05)

    def kill(self, *names):
        for name in names:
            self.nodes[name].kill()

    def launch(self, *arguments, prepare=None):
        self._commands = [each for each in self._commands if each.process.is_alive()]
        stem = self.folder / f"command-{next(self._numbers)}"
        self._commands.append(Program.start([*arguments, "--site", self.folder], stem, prepare))
        return self._commands[-1]

    def run(self, *arguments, code=0, prepare=None):
        """With `code=None`, any verdict will do."""
        program = self.launch(*arguments, prepare=prepare)
        ended = program.wait() == code if code is not None else program.wait() in (0, 4, 5) and program.output
        assert ended and "Traceback" not in program.errors, program.output + program.errors
        return program

    def classify(self, edge):
        """(version, label, confidence) for one fixed image."""
        image = self.folder / "image.png"
        if not image.exists():
            image.write_bytes(png(np.random.RandomState(0).randint(0, 256, (8, 8), np.uint8)))
        [found] = classify_files(self.folder / edge / "node.toml", [image]).predictions
        return found.version, found.label, round(found.confidence, 5)


def png(pixels):
    Image.fromarray(pixels).save(content := io.BytesIO(), "png")
    return content.getvalue()

"""`python -m splitaudit.scenarios.careless ROLE --config FILE` runs a node with careless code beside it.

Only the drill starts it. No call can damage a serving module, so the mishaps come on standard input.
"""

import gc
import os
import runpy
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

DONE_FILE = "mishap-done"


_kept: list[Any] = []  # This holds the served module that a dishonest server is to keep.


def _shuffle_statistics(live: Any) -> None:
    """Moves the running means to other channels, so that every norm stays as it was."""
    for name, buffer in live.module.named_buffers():
        if name.endswith("running_mean"):
            buffer.copy_(buffer.roll(1))


def _adapt(live: Any) -> None:
    """Lets every BatchNorm follow the data that passes through it, as test-time adaptation does."""
    for layer in live.module.modules():
        layer.training = hasattr(layer, "running_mean")


def _answer_with_the_kept(live: Any) -> None:
    """Leaves the new module in place, where attestation and every job will find it."""
    live.run = _kept.pop().run


MISHAPS: dict[str, Callable[[Any], object]] = {
    "train": lambda live: live.module.train(),
    "eval": lambda live: live.module.eval(),
    "shuffle-statistics": _shuffle_statistics,
    "adapt": _adapt,
    "keep": _kept.append,
    "answer-with-the-kept": _answer_with_the_kept,
}


def _obey(folder: Path) -> None:
    for line in sys.stdin:
        # This is imported late, since the node must set torch up before the module is loaded.
        from splitaudit_common.node.node import Node

        node = next(candidate for candidate in gc.get_objects() if type(candidate) is Node)
        MISHAPS[line.strip()](node.live)
        (folder / DONE_FILE).touch()
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    from splitaudit_common.node.process import TIED_TO_PARENT

    # This program reads standard input itself.
    del os.environ[TIED_TO_PARENT]
    threading.Thread(target=_obey, args=(Path(sys.argv[-1]).parent,), daemon=True).start()
    runpy.run_module("splitaudit")

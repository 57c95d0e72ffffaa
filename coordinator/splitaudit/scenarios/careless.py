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


def _shuffle_statistics(module: Any) -> None:
    """Moves the running means to other channels, so that every norm stays as it was."""
    for name, buffer in module.named_buffers():
        if name.endswith("running_mean"):
            buffer.copy_(buffer.roll(1))


MISHAPS: dict[str, Callable[[Any], object]] = {
    "train": lambda module: module.train(),
    "eval": lambda module: module.eval(),
    "shuffle-statistics": _shuffle_statistics,
}


def _obey(folder: Path) -> None:
    for line in sys.stdin:
        # This is imported late, since the node must set torch up before the module is loaded.
        from splitaudit_common.node.node import Node

        node = next(candidate for candidate in gc.get_objects() if type(candidate) is Node)
        MISHAPS[line.strip()](node.live.module)
        (folder / DONE_FILE).touch()
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    from splitaudit_common.node.process import TIED_TO_PARENT

    # This program reads standard input itself.
    del os.environ[TIED_TO_PARENT]
    threading.Thread(target=_obey, args=(Path(sys.argv[-1]).parent,), daemon=True).start()
    runpy.run_module("splitaudit")

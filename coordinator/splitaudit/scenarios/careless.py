"""`python -m splitaudit.scenarios.careless ROLE --config FILE`: a node with careless code beside it.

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
    """The same numbers in other channels, so that every norm stays as it was."""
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
        from splitaudit_common.node.node import Node  # loaded by now, and only after torch was set up

        node = next(each for each in gc.get_objects() if type(each) is Node)
        MISHAPS[line.strip()](node.live.module)
        (folder / DONE_FILE).touch()
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    from splitaudit_common.node.process import TIED_TO_PARENT

    del os.environ[TIED_TO_PARENT]  # this program reads standard input itself
    threading.Thread(target=_obey, args=(Path(sys.argv[-1]).parent,), daemon=True).start()
    runpy.run_module("splitaudit")

"""Commands and the service take turns at changing a site, so that neither is refused for the other."""

import fcntl
import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from splitaudit_common.files import locked

SERVICE_FOLDER = "_service"  # No node's name starts with an underscore.
_thread = threading.local()


@contextmanager
def holding_site_lock(site: Path, service: bool = False) -> Iterator[None]:
    """Makes a command wait for the service, or the service for commands.

    Commands do not wait for each other. The server refuses the second, as it must if they are on two
    machines.
    """
    with ExitStack() as stack:
        if (folder := site / SERVICE_FOLDER).is_dir() and not getattr(_thread, "has_turn", False):
            mode = fcntl.LOCK_EX if service else fcntl.LOCK_SH
            try:
                stack.enter_context(locked(folder / "turn.lock", mode | fcntl.LOCK_NB))
            except BlockingIOError:
                other = "a command" if service else "the service"
                logging.getLogger("splitaudit.notes").warning(f"Waiting until {other} has changed the site.")
                stack.enter_context(locked(folder / "turn.lock", mode))
            _thread.has_turn = True
            stack.callback(setattr, _thread, "has_turn", False)
        yield

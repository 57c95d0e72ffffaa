"""A thread that does one thing again and again, and that no fault ends."""

import logging
import threading
from collections.abc import Callable

logger = logging.getLogger("splitaudit.service")
AFTER_A_FAULT_SECONDS = 5


class PeriodicTask:
    """Calls a function whenever it is due or woken. `fault` has the error of its last call, if any."""

    def __init__(self, work: Callable[[], float]) -> None:
        """`work` returns the seconds until it is due again."""
        self._work, self._woken = work, threading.Event()
        self._thread = threading.Thread(target=self._repeat, daemon=True)
        self.start, self.wake = self._thread.start, self._woken.set
        self.fault = ""

    def _repeat(self) -> None:
        while True:
            self._woken.clear()
            try:
                pause, self.fault = self._work(), ""
            except Exception as error:
                if str(error) != self.fault:
                    logger.exception(f"A task failed, and will be tried again: {error}")
                pause, self.fault = AFTER_A_FAULT_SECONDS, str(error)
            self._woken.wait(pause)

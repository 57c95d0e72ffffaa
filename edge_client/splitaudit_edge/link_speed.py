"""Measures whether the link to the server is so slow that leaving zeros out of messages pays."""

import math
import time
from collections.abc import Callable

# Squeezing and expanding take about as long as sending the bytes that they save would at five times this.
SLOW_BYTES_PER_SECOND = 100e6
SOUNDING_BYTES = 512 << 10
SOUNDINGS = 3  # The first also opens TCP's window, and any may meet a busy processor.
FRESH_SECONDS = 600


class LinkSpeed:
    def __init__(self, sound: Callable[[int], None]) -> None:
        """`sound` sends that many bytes to the server, and waits for its answer."""
        self._sound, self._slow, self._measured = sound, False, -math.inf

    def _seconds(self, size: int) -> float:
        started = time.perf_counter()
        self._sound(size)
        return time.perf_counter() - started

    def is_slow(self, size: int) -> bool:
        """Returns whether the link is slow. A small message is not worth a sounding, and goes by the last."""
        if size >= SOUNDING_BYTES // 8 and time.monotonic() - self._measured > FRESH_SECONDS:
            allowed = min(self._seconds(0), self._seconds(0)) + SOUNDING_BYTES / SLOW_BYTES_PER_SECOND
            for _ in range(SOUNDINGS):
                seconds = self._seconds(SOUNDING_BYTES)
                if not allowed < seconds < allowed + 0.5:  # The result is beyond doubt, one way or the other.
                    break
            self._slow, self._measured = seconds > allowed, time.monotonic()
        return self._slow

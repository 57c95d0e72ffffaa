"""Makes glibc reuse the memory of activations, without letting the heap grow with the number of batches."""

import ctypes
import mmap
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8
_LARGEST_KEPT, _LARGEST_KEPT_SPARINGLY = 32 << 20, 1 << 20
_SLACK_BYTES, _SLACK_PARTS = 40 << 20, 16  # A small node may waste only one part in so many of its size.
_SETTLING_BATCHES = 4
_PAUSE_SECONDS = 1
_COUNTING = threading.Lock()
_batches, _limit, _sparing_passes = 0, 0, 0
_countdown: threading.Timer | None = None


def keep_large_blocks() -> None:
    """Stops glibc from mapping each activation afresh, whose page faults cost more than its arithmetic."""
    if _LIBC:
        for option, value in ((_MMAP_THRESHOLD, _LARGEST_KEPT), (_TRIM_THRESHOLD, 1 << 30), (_ARENA_MAX, 1)):
            _LIBC.mallopt(option, value)


def _count_sparing(change: int) -> None:
    global _sparing_passes
    with _COUNTING:
        _sparing_passes += change
        if _LIBC:
            _LIBC.mallopt(_MMAP_THRESHOLD, _LARGEST_KEPT_SPARINGLY if _sparing_passes else _LARGEST_KEPT)


@contextmanager
def sparing() -> Iterator[None]:
    """Maps each large block afresh, and gives memory back after each batch. That is slower.

    It holds for the whole process, until the last pass that asked for it has ended.
    """
    give_back()
    _count_sparing(1)
    try:
        yield
    finally:
        _count_sparing(-1)


def give_back() -> None:
    global _batches
    if _LIBC:
        _LIBC.malloc_trim(0)
    _batches = 0


def give_back_soon() -> None:
    """Waits for a pause, since the next stage of a command would only fault the same pages in again."""
    global _batches, _countdown
    if _countdown:
        _countdown.cancel()
    countdown = threading.Timer(_PAUSE_SECONDS, give_back)
    _batches, _countdown, countdown.daemon = 0, countdown, True
    countdown.start()


def after_batch() -> None:
    """Hands free memory back once it adds up, since aligned blocks leave holes that later ones do not fit."""
    global _batches, _limit
    if not _LIBC:
        return
    resident = int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    _batches += 1
    if _sparing_passes:
        give_back()
    elif _batches <= _SETTLING_BATCHES:  # After these, what is resident is what the work really needs.
        _limit = resident + min(_SLACK_BYTES, resident // _SLACK_PARTS)
    elif resident > _limit:
        give_back()

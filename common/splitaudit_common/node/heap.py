"""Makes glibc reuse the memory of activations, without letting the heap grow with the number of batches."""

import ctypes
import mmap
import platform
from pathlib import Path

_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8
_SLACK_BYTES = 24 << 20
_limit: int | None = None


def keep_large_blocks() -> None:
    """By default every activation is mapped afresh, and its page faults cost more than its arithmetic."""
    if _LIBC:
        for option, value in ((_MMAP_THRESHOLD, 32 << 20), (_TRIM_THRESHOLD, 256 << 20), (_ARENA_MAX, 1)):
            _LIBC.mallopt(option, value)


def after_batch() -> None:
    """Aligned blocks leave holes that the next ones do not fit. This hands those back when they add up."""
    global _limit
    if not _LIBC:
        return
    resident = int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    if _limit is None:  # one batch after a trim, what is resident is what a batch really needs
        _limit = resident + _SLACK_BYTES
    elif resident > _limit:
        _LIBC.malloc_trim(0)
        _limit = None

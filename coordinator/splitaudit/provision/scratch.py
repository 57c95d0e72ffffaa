"""Makes the folders of testbeds. They hold keys and decoded data, so must not outlive their process."""

import fcntl
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PREFIX = "splitaudit-"
MARKER = "throwaway"  # This file is locked for as long as the folder's process lives.


def sweep() -> None:
    """Deletes the folders that this user's killed processes left behind."""
    for marker in Path(tempfile.gettempdir()).glob(f"{PREFIX}*/{MARKER}"):
        with suppress(OSError):
            if marker.parent.lstat().st_uid == os.getuid() and not marker.parent.is_symlink():
                with marker.open("r+") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _delete(marker.parent)


def _delete(folder: Path) -> None:
    """Deletes the marker last, so that a sweep can finish the work after an interruption."""
    if (folder / "files").exists():
        shutil.rmtree(folder / "files")
    shutil.rmtree(folder)


def _unwind(number: int, _: object) -> None:
    # A shell passes its own hang-up on, which would cut the clean-up short.
    signal.signal(number, signal.SIG_IGN)
    sys.exit(128 + number)


@contextmanager
def _unwinding_on_hang_up() -> Iterator[None]:
    """Turns a hang-up into an orderly exit, unless nohup or the calling program already deals with it."""
    ours = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL
    )
    if ours:
        signal.signal(signal.SIGHUP, _unwind)
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGHUP, signal.SIG_DFL)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    sweep()
    with _unwinding_on_hang_up():
        folder = Path(tempfile.mkdtemp(prefix=PREFIX))
        with (folder / "new").open("w") as marker:
            try:
                fcntl.flock(marker, fcntl.LOCK_EX)
                (folder / "new").rename(folder / MARKER)  # A sweep may see the marker only once it is locked.
                inside = folder / "files"
                inside.mkdir()
                yield inside
            finally:
                _delete(folder)

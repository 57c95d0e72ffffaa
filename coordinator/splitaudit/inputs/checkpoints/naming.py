"""What a checkpoint's name stands for: a file, a folder, files joined by commas, or a model on the hub."""

import os
from pathlib import Path

from splitaudit_common.user_code import HUGGING_FACE


def files_of(name: Path | str) -> list[Path]:
    parts = [Path(each.strip()).expanduser() for each in str(name).split(",") if each.strip()]
    # Unlike Path's, this `exists` takes a name that is too long for one file.
    return parts if len(parts) > 1 and not os.path.exists(name) else [Path(name)]  # noqa: PTH110


def is_there(name: Path | str) -> bool:
    return str(name).startswith(HUGGING_FACE) or all(file.exists() for file in files_of(name))


def stamps_of(name: Path | str) -> list[tuple[int, int]]:
    """They change when any of its files does."""
    below = (each.parent if each.name.endswith(".index.json") else each for each in files_of(name))
    files = (file for each in below for file in (sorted(each.iterdir()) if each.is_dir() else [each]))
    return [(status.st_size, status.st_mtime_ns) for status in (f.stat() for f in files if f.is_file())]

"""A checkpoint's name stands for a file, a folder, files joined by commas, or a model on the hub."""

import os
from pathlib import Path

from splitaudit_common.user_code import HUGGING_FACE, TIMM


def files_of(name: Path | str) -> list[Path]:
    parts = [Path(part.strip()).expanduser() for part in str(name).split(",") if part.strip()]
    # Unlike Path's, this `exists` takes a name that is too long for one file.
    return parts if len(parts) > 1 and not os.path.exists(name) else [Path(name)]  # noqa: PTH110


def is_there(name: Path | str) -> bool:
    return str(name).startswith((HUGGING_FACE, TIMM)) or all(file.exists() for file in files_of(name))


def stamps_of(name: Path | str) -> list[tuple[int, int]]:
    """Returns the size and time of each of a checkpoint's files, by which a change can be noticed."""
    places = (path.parent if path.name.endswith(".index.json") else path for path in files_of(name))
    files = (file for path in places for file in (sorted(path.iterdir()) if path.is_dir() else [path]))
    return [
        (status.st_size, status.st_mtime_ns) for status in (file.stat() for file in files if file.is_file())
    ]

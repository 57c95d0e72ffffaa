"""Lists every file below a folder, following links."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress

from splitaudit_common.errors import InputError

_SYSTEM_NAMES = {"__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "@eadir"}
_SYSTEM_NAMES |= {"system volume information", "lost+found", "__pycache__"}
Fault = Callable[[InputError], None]


def is_stray(name: str) -> bool:
    return (
        name.startswith(".")
        or name.strip().lower() in _SYSTEM_NAMES
        or name.endswith(("Zone.Identifier", "\r"))
    )


def _refuse(error: InputError) -> None:
    raise error


def _folders_below(folder: str, strays: list[str], fault: Fault) -> Iterator[tuple[str, list[str]]]:
    above: dict[str, tuple[str, ...]] = {folder: ()}

    def unreadable(error: OSError) -> None:
        fault(InputError(f"cannot read {error.filename}: {error.strerror}"))

    for parent, children, names in os.walk(folder, onerror=unreadable, followlinks=True):
        real, ancestors = os.path.realpath(parent), above.pop(parent)
        if any(f"{ancestor}/".startswith(f"{real.rstrip('/')}/") for ancestor in ancestors):
            fault(
                InputError(f"{parent} is a link to a folder above it, which makes a loop. Remove the link.")
            )
            children.clear()
            continue
        stray_names = dict.fromkeys(filter(is_stray, (*children, *names)))
        strays += [f"{parent}/{name}" for name in stray_names]
        children[:] = [child for child in children if child not in stray_names]
        above |= {os.path.join(parent, child): (*ancestors, real) for child in children}  # noqa: PTH118
        yield parent, [name for name in names if name not in stray_names]


def files_below(folder: str, strays: list[str], fault: Fault = _refuse) -> Iterator[str]:
    """Yields the path of every file below `folder`.

    Hidden files and folders go to `strays`, and `fault` is told of a loop or of a folder that cannot be read.
    """
    return (f"{parent}/{name}" for parent, names in _folders_below(folder, strays, fault) for name in names)


def facts_of(file: str, folder: int | None = None) -> tuple[int, ...]:
    """Returns numbers that change whenever a file does, or none if it cannot be reached.

    Size and date are not enough: files from an archive may share both, and then swap names.
    """
    try:
        status = os.stat(file, dir_fd=folder)
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def stamp_of_tree(path: str) -> int:
    """Returns a number that changes whenever `path` or a file below it does. It holds in this process only.

    Folders' own dates would not do, since they stay the same when a file is overwritten in place. Every
    command waits for this, so each file is asked for by its name in an open folder, which is quickest.
    """
    stamp = hash(facts_of(path))
    for parent, names in _folders_below(path, [], fault=lambda _: None):  # Reading the data reports faults.
        with suppress(OSError), ExitStack() as stack:
            folder = os.open(parent, os.O_RDONLY)
            stack.callback(os.close, folder)
            stamp += hash((parent, frozenset((name, facts_of(name, folder)) for name in names)))
    return stamp

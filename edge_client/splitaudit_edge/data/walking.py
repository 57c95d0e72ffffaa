"""Lists every file below a folder, following links."""

import os
from collections.abc import Callable, Iterator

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


def files_below(folder: str, strays: list[str], fault: Fault = _refuse) -> Iterator[str]:
    """Yields the path of every file below `folder`.

    Hidden files and folders go to `strays`, and `fault` is told of a loop or of a folder that cannot be read.
    """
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
        yield from (f"{parent}/{name}" for name in names if name not in stray_names)

"""Reads the files that users name, and writes files so that a crash leaves either the old or the new."""

import fcntl
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from splitaudit_common.errors import InputError

PARTIAL = ".partial"


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def read_text(path: Path) -> str:
    advice = 'Save it as UTF-8: in a spreadsheet, as "CSV UTF-8" and not as "Unicode text", which is UTF-16.'
    try:
        text = read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}). {advice}") from error
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text (it holds NUL bytes). {advice}")
    return text


def printable_name(path: Path) -> str:
    """Returns the file's name for logs and records.

    Others read those, so it has no folder of this machine and no undecodable byte.
    """
    return path.name.encode(errors="replace").decode()


def printable_source(source: str) -> str:
    """Does the same for the source of a model or of data, which may also be a name such as hf:org/model."""
    place = source.rpartition(":")[2] if source.startswith("hf:") else source
    return printable_name(Path(place)) if place.startswith(("/", ".")) else source


def check_out(out: Path | str | None) -> None:
    """Refuses a folder that cannot be written. Call it before the work, so that no work is lost."""
    if out is not None:
        nearest = next(folder for folder in (Path(out), *Path(out).absolute().parents) if folder.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"cannot write to {out}: {nearest} is not a folder that you may write to")


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, mode: int = 0o644) -> Iterator[BinaryIO]:
    """Yields a file that takes the place of `path` only once it is whole and on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=PARTIAL)
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fchmod(descriptor, mode)
            os.fsync(descriptor)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)
    sync_folder(path.parent)


def write_atomically(path: Path, content: bytes | str, mode: int = 0o644) -> None:
    with replacing(path, mode) as file:
        file.write(content.encode() if isinstance(content, str) else content)


@contextmanager
def locked(path: Path, how: int = fcntl.LOCK_EX) -> Iterator[None]:
    """Locks a file against other threads and processes, and makes it if it is missing.

    On NFS, an exclusive lock needs a file that is open for writing. So a folder cannot be the lock.
    """
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)


def secret_in(path: Path, make: bool = True) -> str:
    """Returns the token or key that a file holds on one line.

    With `make`, a missing file is created with a random secret, and only its owner can read it.
    """
    if make and not path.exists():
        write_atomically(path, f"{secrets.token_hex(32)}\n", 0o600)
    lines = read_text(path).strip().splitlines()
    if len(lines) != 1:
        raise InputError(f"{path} must hold a secret on one line, but has {len(lines)} lines")
    return lines[0]

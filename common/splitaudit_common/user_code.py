"""Imports what a user names as `file.py:Name` or `package.module:name`."""

import functools
import hashlib
import importlib
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from splitaudit_common.errors import InputError

HUGGING_FACE, TIMM = "hf:", "timm:"
_NOT_THE_USERS = ("torch", "importlib", "splitaudit", "splitaudit_common", "splitaudit_edge", "copy")


def is_onnx(source: str | Path) -> bool:
    return str(source).lower().endswith(".onnx")


def split_reference(reference: str) -> tuple[str, str]:
    """Returns the file or module and the name in it, or two empty strings for any other text."""
    place, _, name = reference.rpartition(":")
    named = all(part.isidentifier() for part in name.split("."))
    importable = place.endswith(".py") or all(part.isidentifier() for part in place.split("."))
    return (place, name) if named and importable else ("", "")


def anchored(reference: str, folder: Path) -> str:
    """Returns the same reference, with a relative path taken to start at `folder`."""
    if reference.startswith(f"{HUGGING_FACE}./"):
        return f"{HUGGING_FACE}{folder / reference.removeprefix(HUGGING_FACE)}"
    if is_onnx(reference):
        return str(folder / Path(reference).expanduser())
    place, name = split_reference(reference)
    return f"{folder / Path(place).expanduser()}:{name}" if place.endswith(".py") else reference


def place_in_code(file: str, line: int) -> str:
    return f"{file}, line {line}, `{traceback.FrameSummary(file, line, '').line}`"


def blame(error: BaseException) -> str:
    """Describes the error, with the last line of the user's own code that led to it."""
    text = f"{type(error).__name__}: {error}"
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__", "").split(".")[0] not in _NOT_THE_USERS:
            return f"{place_in_code(frame.f_code.co_filename, line)}: {text}"
    return text


def import_root(file: Path) -> Path:
    """Returns the folder from which `file` is imported: its own, or the one above its outermost package."""
    folder = file.parent
    while (folder / "__init__.py").exists() and folder != folder.parent:
        folder = folder.parent
    return folder


def _import_file(file: Path, afresh: bool) -> ModuleType:
    if not file.is_file():
        raise InputError(f"there is no file {file}")
    root = import_root(file)
    folders = [str(root), str(file.parent), str(Path.cwd())]
    # The file's neighbours come first while it is imported, as they do for the user's own scripts. Afterwards
    # they come last, so that one called, say, random.py shadows nothing of ours.
    sys.path[:0] = folders
    try:
        return _execute(file, root, afresh)
    finally:
        for folder in folders:
            sys.path.remove(folder)
        sys.path.extend(set(folders) - set(sys.path))


def _import_module(name: str, afresh: bool) -> ModuleType:
    if afresh and name in sys.modules:
        return importlib.reload(sys.modules[name])
    return importlib.import_module(name)


def _execute(file: Path, root: Path, afresh: bool) -> ModuleType:
    if root != file.parent:
        return _import_module(".".join(file.relative_to(root).with_suffix("").parts), afresh)
    # The module gets a unique name, since the file may be called server.py, model.py or anything else.
    name = "_user_" + hashlib.sha256(bytes(file) + file.read_bytes()).hexdigest()[:12]
    if afresh or name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def load_object(reference: str, afresh: bool = False) -> Any:
    """Imports and returns the object that `reference` names.

    With `afresh` the module is run again, so that it rereads whatever it loads when it is imported.
    """
    place, name = split_reference(reference)
    if not place:
        raise InputError(f"{reference!r} is neither FILE.py:NAME nor PACKAGE.MODULE:NAME")
    try:
        if place.endswith(".py"):
            module = _import_file(Path(place).expanduser().absolute(), afresh)
        else:
            if str(Path.cwd()) not in sys.path:
                sys.path.append(str(Path.cwd()))
            module = _import_module(place, afresh)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot import {place}: {blame(error)}") from error
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise InputError(f"{place} defines nothing called {name}") from None

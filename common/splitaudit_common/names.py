"""Compares the names that people type with those that files hold."""

import ipaddress
import re
import unicodedata
from collections.abc import Sequence

from splitaudit_common.errors import InputError, listing


def tidy(name: str) -> str:
    """Returns the name in Unicode's composed form, with no spaces around it.

    This is needed because macOS stores é as e and an accent, and spreadsheets leave spaces around cells.
    """
    return unicodedata.normalize("NFC", name).strip()


def folded(name: str) -> str:
    return tidy(name).casefold()


def as_posix(path: str) -> str:
    return tidy(path).replace("\\", "/").removeprefix("./")


def record_id(text: str) -> str:
    """Returns the standard spelling of a record's id, since a spreadsheet may turn row 7 into 007 or 7.0."""
    return re.sub(
        r"^((?:[^/:]+:)?(?:test/)?)0*(\d+)(?:\.0)?$", r"\1\2", as_posix(text).replace(":./", ":", 1)
    )


def is_id(text: str) -> bool:
    """Returns whether the text could name a record, by being a row's number or a sample's file name."""
    number = r"([\w-]+:)?(test/)?\d+(\.0)?"
    file = r".+\.(png|jpe?g|jfif|bmp|gif|p[pg]m|tiff?|webp|avif|wav|flac)"
    return bool(re.fullmatch(f"{number}|{file}", text, re.I))


def find_name(text: str, names: Sequence[str]) -> int | None:
    """Returns the position of `text` among the names, or None.

    Letter case is ignored, but an exact match is preferred.
    """
    exact = [number for number, name in enumerate(names) if tidy(name) == tidy(text)]
    matches = exact or [number for number, name in enumerate(names) if folded(name) == folded(text)]
    if len(matches) > 1:
        raise InputError(f"{text!r} could be any of the classes {listing([names[n] for n in matches])}")
    return matches[0] if matches else None


def class_index(text: str, classes: Sequence[str]) -> int:
    """Returns the index of the class that `text` gives by name or by index.

    The prefix `name:` or `index:` settles which is meant.
    """
    text = tidy(text)
    name, number = text.removeprefix("name:").removeprefix("+"), text.removeprefix("index:")
    by_name = find_name(text, classes)
    for spelling in (text.removeprefix("name:"), name):
        by_name = find_name(spelling, classes) if by_name is None else by_name
    is_index = number.isdecimal() and len(number) < 10 and int(number) < len(classes)
    by_index = int(number) if is_index else None
    if by_name is not None and by_index not in (None, by_name):
        raise InputError(
            f"{text} is the name of class {by_name} and the index of class {classes[int(number)]!r}. "
            f"Write name:{text} or index:{text}."
        )
    found = by_index if by_name is None else by_name
    if found is None:
        raise InputError(f"unknown class {text!r}. The classes are {listing(list(classes), 20)}.")
    return found


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"

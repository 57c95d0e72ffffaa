"""Finds the column that holds a file's labels, and turns them into numbered classes."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from splitaudit_common.errors import InputError, listing
from splitaudit_common.names import find_name, folded, tidy
from splitaudit_common.tables import heading
from splitaudit_edge.data.source import TEST_NAMES, TRAIN_NAMES, Array

CODES_FROM = 1000  # Smaller labels are not taken for codes, as they may be a few of ImageNet's classes.
MOST_GRADES = 20  # So many labels such as 0.5 and 1.5 may be grades, and more are measurements.
_NO_NUMBER = re.compile(r"nan|n/?a|null|-?inf|\?+|#.*[!?A]|[1-9]\d{0,2}([,.\s']\d{3})+", re.I)
_SPLIT_WORDS = {"train", "training", "test", "val", "valid", "validation", "split", "fold", "partition"}
_SPLIT_WORDS |= {"phase", "stage", "usage", "mode", "holdout", "set", "subset"}


def _whole(label: str) -> int | None:
    text = label.replace("−", "-")
    if re.fullmatch(r"[+-]?(\d{1,5}(\.0+)?|\d\.\d+[eE]\+0[0-4])", text) and float(text).is_integer():
        return int(float(text))
    return None


def number_labels(*groups: Sequence[Any], indices: bool = False) -> tuple[tuple[str, ...], list[Array]]:
    """Returns the class names and each group's numbered labels. Names are sorted, as are codes like 10234.

    Other whole numbers stand for themselves, as all do with `indices`.
    """
    given = {label for group in groups for label in group}
    seen = sorted({tidy(str(label)) for label in given})
    if "" in seen or any(label is None or label != label for label in given):
        raise InputError("some samples have no label (it is empty or null)")
    if several := [name for name in seen if re.fullmatch(r"\[.*\]", name) and ("," in name or name == "[]")]:
        raise InputError(
            f"some samples have a list of labels, such as {several[0]}. Each must have just one class."
        )
    whole = {name: number for name in seen if (number := _whole(name)) is not None}
    values = sorted(set(whole.values()))
    if -1 in values and (indices or values != [-1, 1] or len(whole) < len(seen)):
        raise InputError(
            "some samples have the label -1, which stands for none unless the only other is 1. "
            "Leave them out, or give the classes names."
        )
    rest = [name for name in seen if name not in whole]
    if len(rest) > MOST_GRADES and all(re.fullmatch(r"[+-]?\d*\.\d+([eE][+-]?\d+)?", name) for name in rest):
        raise InputError(
            f"the labels are measurements, such as {listing(rest[:3])}. Only classifiers are supported, "
            "and not regression. If another column has the classes, give --label-column."
        )
    if whole and all(map(_NO_NUMBER.fullmatch, rest)):
        # If these were taken for names, they would change every class's place.
        if rest:
            raise InputError(
                f"the labels are numbers, but some are {listing(rest)}. Write plain whole numbers."
            )
        codes = values[0] < 0 or (not indices and values[-1] >= max(CODES_FROM, 2 * len(values)))
        order = {value: place for place, value in enumerate(values if codes else range(values[-1] + 1))}
        classes, numbers = tuple(map(str, order)), {name: order[value] for name, value in whole.items()}
    else:
        spelling = {folded(name): name for name in seen}
        places = {name: place for place, name in enumerate(sorted(spelling.values()))}
        classes, numbers = tuple(places), {name: places[spelling[folded(name)]] for name in seen}
    return classes, [np.array([numbers[tidy(str(label))] for label in group], np.int32) for group in groups]


def label_column(file: object, header: Sequence[str], usual: Sequence[str], chosen: str) -> int:
    names = [heading(title) for title in header]
    for name in [heading(chosen)] if chosen else map(heading, usual):
        if names.count(name) > 1:
            raise InputError(f"{file} has two columns called {name}")
        if name in names:
            return names.index(name)
    raise InputError(
        f"{file} has no column of labels called {chosen or usual[0]}. It has {listing(list(header))}: "
        "choose one with --label-column."
    )


def splits_in(name: str, cells: Sequence[Any]) -> list[str] | None:
    """Returns each row's split if this column gives it, by name or as a flag such as is_valid."""
    values = [folded(str(cell)) for cell in cells]
    distinct = set(values)
    if distinct <= {*TRAIN_NAMES, *TEST_NAMES}:
        return values if distinct & {*TRAIN_NAMES} and distinct & {*TEST_NAMES} else None
    flag = re.fullmatch(rf"(?:is)?({'|'.join(TRAIN_NAMES + TEST_NAMES)})(?:image|set)?", heading(name))
    if flag and distinct in ({"true", "false"}, {"1", "0"}, {"yes", "no"}):
        other = "test" if flag[1] in TRAIN_NAMES else "train"
        return [flag[1] if value in ("true", "1", "yes") else other for value in values]
    return None


def may_be_a_split(name: str, cells: Sequence[Any]) -> bool:
    named = any(
        heading(name) in (word, f"is{word}") or heading(name).endswith("split") for word in _SPLIT_WORDS
    )
    return named or any(folded(str(cell)) in TRAIN_NAMES + TEST_NAMES for cell in set(cells))


def about_split_column(file: object, names: Sequence[str], advice: str) -> tuple[str, ...]:
    said = f"In {file}, the column {listing(list(names))} may give the splits, but is not used. {advice}"
    return (said,) if names else ()


def labels_by_name(
    parts: Sequence[tuple[object, Sequence[str], Sequence[Any]]], indices: bool = True
) -> tuple[tuple[str, ...], list[Array]]:
    """Numbers the labels of some files or splits, each of which may list class names of its own.

    A part is its place, its names and its labels. Each may have been numbered alone, so a label means a name
    in its own part's list. The classes are those of the first list, and then any that only later ones have.
    """
    lists = [tuple(names) for _, names, _ in parts if names]
    found, numbered = number_labels(*(labels for _, _, labels in parts), indices=indices and bool(lists))
    if not lists or (found != tuple(map(str, range(len(found)))) and found != ("-1", "1")):
        return found, numbered  # The labels are names or codes themselves.
    classes, renumbered = list(lists[0]), []
    for (place, names, _), labels in zip(parts, numbered, strict=True):
        if len(labels) and labels.max() >= len(names or lists[0]):
            raise InputError(
                f"{place} names {len(names or lists[0])} classes, but the labels reach {labels.max()}"
            )
        if names and tuple(names) != lists[0]:
            classes += [
                names[label] for label in np.unique(labels) if find_name(names[label], classes) is None
            ]
            labels = np.array([find_name(name, classes) or 0 for name in names], np.int32)[labels]
        renumbered.append(labels)
    return tuple(classes), renumbered

"""Finds the input in a table that holds its samples itself: a column of text, or columns of numbers."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from splitaudit_common.errors import InputError, UnreadableError, listing
from splitaudit_common.sequences import text
from splitaudit_common.tables import heading
from splitaudit_edge.data.source import TEST_NAMES, TRAIN_NAMES, Sample

_TEXT = ("text", "sentence", "message", "review", "content", "utterance", "comment", "body", "tweet", "sms")
# Such a column numbers the rows or the people, and a model must not learn from it.
_NAMES_A_ROW = re.compile(r"|(?i:(.*[\W_])?id|idx|index|row|unnamed: 0|__index_level_0__)|.*[a-z]I[dD]")
ROWS_LOOKED_AT = 200


class Wanted(NamedTuple):
    """Holds what the user has said of a table's columns."""

    labels: str = ""
    inputs: tuple[str, ...] = ()
    subjects: str = ""


class Inputs(NamedTuple):
    columns: tuple[str, ...]
    sample_of: Callable[[Sequence[Any], str], Sample]  # It is given a row's cells in those, and its place.


def _number(cell: Any) -> float | None:
    try:
        return float(cell.replace("−", "-") if isinstance(cell, str) else cell)
    except (TypeError, ValueError):
        return None


def _text_of(cells: Sequence[Any], place: str) -> Sample:
    content = text.content_of("" if cells[0] is None else str(cells[0]))
    if len(content.values) > text.MOST_BYTES:
        raise UnreadableError(f"{place} is over the limit of {text.MOST_BYTES >> 20} MiB for a text")
    return content


def _numbers_of(cells: Sequence[Any], place: str) -> Sample:
    numbers = [*map(_number, cells)]
    if None in numbers:
        raise UnreadableError(f"{place} has {cells[numbers.index(None)]!r:.40} where a number should be")
    return np.array(numbers)


def _mostly(test: Callable[[Any], object], cells: Sequence[Any]) -> bool:
    return 2 * sum(bool(test(cell)) for cell in cells) > len(cells)


def _may_be_an_input(name: str, cells: Sequence[Any], wanted: Wanted) -> bool:
    is_the_subject = wanted.subjects and heading(name) == heading(wanted.subjects)
    is_the_split = heading(name) in ("split", "fold") or _mostly(
        lambda cell: str(cell) in TRAIN_NAMES + TEST_NAMES, cells
    )
    return not (is_the_subject or is_the_split or _NAMES_A_ROW.fullmatch(name))


def find_inputs(file: object, first_rows: Mapping[str, Sequence[Any]], labels: str, wanted: Wanted) -> Inputs:
    """Chooses among a table's columns, given the first cells of each. It never guesses between two."""
    by_heading, everything = {heading(name): name for name in first_rows}, listing(list(first_rows), 12)
    if missing := [name for name in wanted.inputs if heading(name) not in by_heading]:
        raise InputError(f"{file} has no column {listing(missing)}. It has {everything}.")
    names = [name if name in first_rows else by_heading[heading(name)] for name in wanted.inputs] or [
        name for name, cells in first_rows.items() if name != labels and _may_be_an_input(name, cells, wanted)
    ]
    filled = {name: [cell for cell in first_rows[name] if cell not in (None, "")] for name in names}
    if nested := [name for name in names if any(isinstance(cell, list | dict) for cell in filled[name])]:
        raise InputError(
            f"the column {nested[0]} of {file} holds lists. Give each number a column, or use npz."
        )
    numbers = [name for name in names if _mostly(lambda cell: _number(cell) is not None, filled[name])]
    if numbers and (numbers == names or len(wanted.inputs) > 1):
        return Inputs(tuple(names), _numbers_of)
    named = [name for name in names if heading(name) in _TEXT and name not in numbers]
    prose = [name for name in names if _mostly(lambda cell: str(cell).count(" ") > 1, filled[name])]
    texts = names if wanted.inputs else named or ([] if numbers else prose)
    if len(texts) == 1:
        return Inputs(tuple(texts), _text_of)
    raise InputError(
        f"{file} needs a column of files, one column of text, or only columns of numbers. It has "
        f"{everything}: call the files `path`, or choose with --input-columns."
    )

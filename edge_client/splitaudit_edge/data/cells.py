"""Finds the input in a table that holds its samples itself: a column of text, or columns of numbers."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from splitaudit_common.errors import InputError, UnreadableError, listing
from splitaudit_common.sequences import text
from splitaudit_common.tables import heading
from splitaudit_edge.data.labels import may_be_a_split
from splitaudit_edge.data.source import Sample

_TEXT = ("text", "sentence", "message", "review", "content", "utterance", "comment", "body", "tweet", "sms")
# Such a column numbers the rows or the people, and a model must not learn from it.
_NAMES_A_ROW = re.compile(r"|(?i:(.*[\W_])?(id|idx|index)|row|unnamed: 0|__index_level_0__)|.*[a-z]I[dD]")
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


def find_inputs(file: object, first_rows: Mapping[str, Sequence[Any]], labels: str, wanted: Wanted) -> Inputs:
    """Chooses among a table's columns, given the first cells of each. It never guesses between two."""
    by_heading = {heading(name): name for name in first_rows}
    if missing := [name for name in wanted.inputs if heading(name) not in by_heading]:
        raise InputError(f"{file} has no column {listing(missing)}. It has {listing(list(first_rows), 12)}.")
    names = [by_heading[heading(name)] for name in wanted.inputs] or [
        name
        for name in first_rows
        if name != labels
        and not (wanted.subjects and heading(name) == heading(wanted.subjects))
        and not (_NAMES_A_ROW.fullmatch(name) or may_be_a_split(name, ()))
    ]
    numbers = [name for name in names if _mostly(lambda cell: _number(cell) is not None, first_rows[name])]
    named = [name for name in names if heading(name) in _TEXT]
    if names and numbers == names and not named:
        return Inputs(tuple(names), _numbers_of)
    prose = [name for name in names if _mostly(lambda cell: str(cell).count(" ") > 1, first_rows[name])]
    texts = names if wanted.inputs else named or ([] if numbers else prose)
    if len(texts) == 1:
        return Inputs(tuple(texts), _text_of)
    raise InputError(
        f"{file} needs a column of files, one column of text, or only columns of numbers. It has "
        f"{listing(list(first_rows), 12)}: call the files `path`, or choose with --input-columns."
    )

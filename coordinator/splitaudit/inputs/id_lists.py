"""Reads record ids from text, a table, a workbook, JSON, or a saved array or tensor."""

import json
import logging
import re
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from splitaudit.inputs import workbooks
from splitaudit_common.errors import InputError, listing
from splitaudit_common.files import read_text
from splitaudit_common.names import is_id, tidy
from splitaudit_common.tables import Row, Table, heading, parse_table

logger = logging.getLogger("splitaudit.notes")
MOST_RECORD_BYTES = 3 << 20  # The list must travel in one message.
MOST_IDS = 400_000  # This is more ids than fit in that message.
_MOST_FILE_BYTES = 4 * MOST_RECORD_BYTES  # A table has other columns too.
_SURE = ("record", "recordid", "records")
_PATHS = ("path", "filepath", "imagepath", "filename", "file")
_NUMBERS = ("id", "row", "index")
_UNNAMED = ("", "unnamed0", "level0")  # These are the names that pandas gives its index.
_LABELS = ("label", "labels", "class", "classid", "target", "targets", "y", "category")
_NAMES_SAMPLES = re.compile(
    r"(sample|image|img|forget|erase|train)s?(ids?|idx|index|indices|rows?|names?)?|ids|idx"
)
_KEYS = "keys"
_NAMES_OTHERS = re.compile("retain|remain|keep", re.I)
_AS_SAVETXT_WRITES = re.compile(r"\d\.\d{18}e\+\d\d")
Column = tuple[str, Sequence[Any]]  # A heading, and the cells below it.
Columns = list[Column]


def _too_long(path: Path) -> InputError:
    limit = f"{MOST_RECORD_BYTES >> 20} MiB of ids, in a file of {_MOST_FILE_BYTES >> 20} MiB"
    return InputError(f"{path} is over the limit of one list, which is {limit}. Divide it.")


def _refuse_a_large_archive(path: Path) -> None:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MOST_FILE_BYTES:
                raise _too_long(path)


def _text(cell: Any) -> str:
    if isinstance(cell, bytes):
        cell = cell.decode(errors="replace")
    if isinstance(cell, str) and _AS_SAVETXT_WRITES.fullmatch(cell):
        cell = float(cell)
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else tidy(str(cell))


def _is_counter(cells: Sequence[Any]) -> bool:
    return len(cells) > 1 and any(
        all(_text(cell) == str(number) for number, cell in enumerate(cells, start)) for start in (0, 1)
    )


def _could_be_ids(name: str, cells: Sequence[Any]) -> bool:
    """Says whether any cell could be an id, so that one spoilt cell cannot rule its column out."""
    return heading(name) not in _LABELS and any(not _is_plain(cell) or is_id(_text(cell)) for cell in cells)


def _is_plain(cell: Any) -> bool:
    return cell is None or isinstance(cell, str | bytes | int | float)


def _speaks_for_itself(name: str, cells: Sequence[Any]) -> bool:
    """Says whether a column is plainly of ids. Numbers need a fitting heading, since ages look like rows."""
    named = heading(name) in (*_PATHS, *_NUMBERS, *_UNNAMED, "0") or _NAMES_SAMPLES.fullmatch(heading(name))
    return bool(named) or not any(_text(cell).replace(".", "").isdecimal() for cell in cells)


def _chosen(path: Path, columns: Columns, wanted: str) -> int:
    places = [index for index, (name, _) in enumerate(columns) if heading(name) == heading(wanted)]
    numbered = [index for index in range(len(columns)) if str(index + 1) == wanted]
    if places and numbered and places != numbered:
        raise InputError(f"in {path}, {wanted} names one column and numbers another. Call the ids `record`.")
    places = places or numbered
    if len(places) != 1:
        names = listing([name or f"(column {index})" for index, (name, _) in enumerate(columns, 1)], 12)
        raise InputError(f"{path} has {len(places) or 'no'} columns called {wanted}. It has {names}.")
    return places[0]


def _likeliest(path: Path, columns: Columns) -> int:
    """Returns the one column that can hold the ids. A guess between two could erase the wrong records."""
    names = [heading(name) for name, _ in columns]
    known = [index for index, name in enumerate(names) if name in (*_PATHS, *_NUMBERS)]
    likely = [index for index, name in enumerate(names) if name in _SURE]
    if not likely and len(known) == 1 and names[known[0]] in _PATHS:
        likely = known
    if not likely:
        likely = [index for index, column in enumerate(columns) if index in known or _could_be_ids(*column)]
        counters = [index for index in likely if _is_counter(columns[index][1])]
        rest = [index for index in likely if not (index in counters and names[index] in _UNNAMED)]
        if len(rest) == 1 and (rest[0] in known or (names[rest[0]] == "0" and len(columns) == 2)):
            likely = rest
        # A counter may only number the lines.
        if len(likely) == 1 and (likely == counters or not _speaks_for_itself(*columns[likely[0]])):
            likely = list(range(len(columns)))
    if len(likely) == 1 or len(columns) == 1:
        place = likely[0] if likely else 0
        name = columns[place][0]
        if heading(name) in _LABELS or _NAMES_OTHERS.search(name):
            raise InputError(f"{path} holds {name}. If those are to be forgotten, add --id-column {name}.")
        return place
    shown = listing(
        [columns[index][0] or f"{index + 1} (unnamed)" for index in likely or range(len(columns))]
    )
    raise InputError(
        f"{path}: any of the columns {shown} could hold the ids. "
        "Choose one with --id-column, or call it `record`."
    )


def _own_header(path: Path, rows: list[Row], wanted: str) -> bool:
    """Says whether the first row is a header, though it has no heading that is known."""
    if len(rows) < 2:
        return False
    first, below = rows[0][1], [cells[0] for _, cells in rows[1:]]
    # A lone 0 is the header that pandas gives a Series, but it is also a row's id.
    if first[0] == "0" and not any(first[1:]) and not wanted:
        if not all(cell.isdecimal() for cell in below):
            return "0" not in below and not any(cell.isdecimal() for cell in below)
        if "0" not in below and (path.suffix.lower() in (".csv", ".xlsx") or below != sorted(below, key=int)):
            raise InputError(
                f"{path} starts with 0, which is either row 0 or the header that pandas gives a Series. "
                "If it is a header, add --id-column 0. If it is an id, put the line `record` above it."
            )
        if "0" not in below:
            logger.warning(
                f"The first line of {path} is taken for row 0. If it is a header, add --id-column 0."
            )
        return False
    if first[0] == wanted == "0" or first == ["", "0"]:
        return True
    # A mistyped id has a digit, and must not be dropped as a heading.
    words = all(
        heading(cell) in _UNNAMED or cell == "0" or not re.search(r"[\d/\\.]", cell) for cell in first
    )
    return words and first[0] != "0" and any(is_id(_text(cell)) for cell in rows[1][1])


def _check_none_is_lost(path: Path, table: Table, place: int) -> None:
    """Refuses a table in which an id may be lost, or in which a heading may be taken for an id."""
    name = "".join(table.header[place : place + 1])
    first = table.rows[0][1] if table.rows else []
    for line, cells in table.comments if place else ():
        if is_id("".join(cells[place : place + 1])):
            raise InputError(f"{path}, line {line}: a comment holds an id. Remove the #, or the line.")
    numbers = [cell for cell in first if cell]
    if is_id(name) and name != "0":
        doubt = f"its header has the id {name}"
    elif not table.header and len(table.rows) == 1 and sum(map(is_id, first)) > 1:
        doubt = "its one line has several ids"
    elif not table.header and len(first) > 1 and len(numbers) > 1 and _is_default_index(numbers):
        doubt = "its first line may be the numbers that pandas gives columns"
    else:
        return
    raise InputError(f"{path}: {doubt}. Put the ids in a column, under the heading `record`.")


def _is_default_index(keys: Iterable[Any]) -> bool:
    return all(str(key) == str(number) for number, key in enumerate(keys))


def _from_table(path: Path, wanted: str) -> Column:
    if path.suffix.lower() == ".xlsx":
        _refuse_a_large_archive(path)
    text = workbooks.as_csv(path) if path.suffix.lower() == ".xlsx" else read_text(path)
    one_column = not any(separator in text for separator in ",;\t|")
    if max(map(text.count, "\r\n")) > MOST_IDS or (one_column and len(text) > MOST_RECORD_BYTES * 3 // 2):
        raise _too_long(path)
    known = {*_SURE, *_PATHS, *_NUMBERS, *([] if wanted.isdecimal() or not wanted else [heading(wanted)])}
    header, rows, comments = parse_table(path, text, lambda cell: heading(cell) in known)
    if not header and _own_header(path, rows, wanted):
        header = rows.pop(0)[1]
    width = len(header) or (max((len(cells) for _, cells in rows), default=1) if wanted else 1)
    if wide := next((line for line, cells in rows if any(cells[width:])), None):
        raise InputError(
            f"{path}, line {wide}: more cells than expected. Put one id on each line, in quotes "
            "if it holds a comma, or choose a column by its number with --id-column."
        )
    columns: Columns = [
        ("".join(header[index : index + 1]), ["".join(cells[index : index + 1]) for _, cells in rows])
        for index in range(width)
    ]
    filled = [column for column in columns if any(column[1])] or columns[:1]
    column = columns[_chosen(path, columns, wanted)] if wanted else filled[_likeliest(path, filled)]
    _, cells = column
    _check_none_is_lost(path, Table(header, rows, comments), columns.index(column))
    if "" in cells:
        raise InputError(f"{path}, line {rows[cells.index('')][0]}: the id is missing")
    return column


def _flat(path: Path, value: Any) -> list[Any]:
    """Returns the items of a list, a mapping, an array or a tensor as one flat list."""
    if hasattr(value, "tolist"):
        flat = value.reshape(-1)
        if len(flat) > (_MOST_FILE_BYTES if "bool" in str(value.dtype) else MOST_IDS):
            raise _too_long(path)
        if sum(size > 1 for size in value.shape) > 1:
            raise InputError(f"{path} holds a table of shape {tuple(value.shape)}. Save only the ids.")
        return flat.nonzero().reshape(-1).tolist() if str(value.dtype) == "torch.bool" else flat.tolist()  # type: ignore[no-any-return]
    if isinstance(value, Mapping):
        values = list(value.values())
    elif isinstance(value, list | tuple):
        values = list(value)
    else:
        values = [value]
    if len(values) > MOST_IDS:
        raise _too_long(path)
    return [item.item() if getattr(item, "shape", None) in ((), (1,)) else item for item in values]


def _index(keys: Sequence[Any]) -> Columns:
    """Returns a table's index as a column, unless it only counts. In a filtered table it may be the ids."""
    return [] if _is_default_index(keys) else [(_KEYS, keys)]


def _columns_in(path: Path, content: Any) -> Columns:
    """Returns the columns. Pandas writes a table by columns, by rows or split, and a Series by its index."""
    if (
        isinstance(content, Mapping)
        and "data" in content
        and content.keys() <= {"name", "columns", "index", "data"}
    ):
        names, data = content.get("columns"), content["data"]
        if isinstance(names, list) and isinstance(data, list) and all(isinstance(row, list) for row in data):
            data = [dict(zip(map(str, names), row, strict=False)) for row in data]
        elif isinstance(data, list):
            data = {content.get("name") or "": data}
        return [*_columns_in(path, data), *_index(_flat(path, content.get("index", [])))]
    if isinstance(content, Mapping):
        lists = {str(key): value for key, value in content.items() if not _is_plain(value)}
        if not lists:
            return [*_index(list(content)), ("values", _flat(path, content))]
        indices = {tuple(cells) for cells in lists.values() if isinstance(cells, Mapping)}
        columns: Columns = [(name, _flat(path, cells)) for name, cells in lists.items()]
        return columns + [column for keys in indices for column in _index(keys)]
    rows = _flat(path, content)
    if rows and all(isinstance(row, Mapping) for row in rows):
        return [(str(name), [row.get(name) for row in rows]) for name in rows[0]]
    return [("", rows)]


def _arrays(path: Path) -> Any:
    import numpy as np

    def rows_of(array: Any) -> Any:
        return np.flatnonzero(array) if array.dtype == bool and array.ndim == 1 else array

    try:
        loaded = np.load(path, mmap_mode="r")
        if isinstance(loaded, np.ndarray):
            return rows_of(loaded)
        with loaded:
            return {name: rows_of(loaded[name]) for name in loaded}
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise InputError(
            f"cannot read {path} as an array of numbers or text. Python objects are never opened, "
            "so save those with .astype(str)."
        ) from error


def _content(path: Path) -> Any:
    if path.suffix.lower() == ".json":
        try:
            return json.loads(read_text(path))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON: {error}") from error
    _refuse_a_large_archive(path)
    if path.suffix.lower() in (".npy", ".npz"):
        return _arrays(path)
    from splitaudit.inputs.checkpoints.reading import read_checkpoint

    content = read_checkpoint(path)
    if isinstance(content, Mapping):
        # An object that was not opened is None. It may have been the ids, so it must count as a column.
        return {key: [object()] if value is None else value for key, value in content.items()}
    return content


def _from_values(path: Path, wanted: str) -> Column:
    columns = _columns_in(path, _content(path))
    title, cells = columns[_chosen(path, columns, wanted) if wanted else _likeliest(path, columns)]
    # A column of booleans is a mask, which chooses rows.
    if cells and all(isinstance(cell, bool) for cell in cells):
        indices = [keys for name, keys in columns if name == _KEYS] or [range(len(cells))]
        if len(indices) == 1 and len(indices[0]) == len(cells):
            return "", [row for row, chosen in zip(indices[0], cells, strict=True) if chosen]
    if any(isinstance(cell, bool) or not isinstance(cell, str | bytes | int | float) for cell in cells):
        raise InputError(
            f"{path} holds something other than numbers or text. Save one flat list of ids, or a tensor."
        )
    return title, cells


def read_ids(path: Path, column: str | None = None) -> tuple[str, list[str]]:
    """Returns a file's ids after their heading. `column` is a heading or a key, or a number from 1."""
    if not path.is_file() and not path.is_fifo() and not path.is_char_device():
        raise InputError(f"there is no file {path}")
    if path.stat().st_size > _MOST_FILE_BYTES:
        raise _too_long(path)
    values = path.suffix.lower() in (".json", ".npy", ".npz", ".pt", ".pth", ".safetensors")
    title, cells = (_from_values if values else _from_table)(path, tidy(column or ""))
    ids = [_text(cell) for cell in cells]
    if len(ids) > 2 and set(ids) == {"0", "1"}:
        raise InputError(f"{path} holds only 0 and 1, as a mask does. Save the numbers of the rows instead.")
    return title, ids

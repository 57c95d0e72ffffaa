"""Reads the one table of an Excel workbook."""

import csv
import io
import warnings
import zipfile
from pathlib import Path
from typing import Any

from splitaudit_common.errors import InputError, listing


def _filled_sheets(path: Path, results: bool) -> dict[Any, list[Any]]:
    """Returns the cells of each sheet that has any, with formulas or else their `results`."""
    import openpyxl

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It warns of styles and extensions that it does not keep.
            sheets = openpyxl.load_workbook(path, data_only=results).worksheets
    except (zipfile.BadZipFile, KeyError, ValueError, OSError, SyntaxError) as error:
        raise InputError(f"{path} is no Excel workbook, or is damaged or has a password") from error
    # Only cells that exist are visited, since a sheet may claim a million empty rows.
    cells = {sheet: [cell for cell in sheet._cells.values() if cell.value is not None] for sheet in sheets}
    return {sheet: filled for sheet, filled in cells.items() if filled}


def as_csv(path: Path) -> str:
    """Returns the table as text. Whatever could hide some ids from the person who sent it is refused."""
    sheets = _filled_sheets(path, results=False)
    if len(sheets) > 1:
        names = listing([sheet.title for sheet in sheets])
        raise InputError(f"{path} has several sheets: {names}. Save the one with the ids by itself.")
    results = {
        cell.coordinate: cell.value for cells in _filled_sheets(path, results=True).values() for cell in cells
    }
    rows: dict[int, dict[int, object]] = {}
    for sheet, cells in sheets.items():
        for cell in cells:
            if cell.row in sheet.row_dimensions and sheet.row_dimensions[cell.row].hidden:
                raise InputError(f"{path}: row {cell.row} is hidden or filtered out. Show it, or delete it.")
            if cell.coordinate not in results:
                raise InputError(f"{path}: row {cell.row} has a formula with no result. Paste it as a value.")
            rows.setdefault(cell.row, {})[cell.column] = results[cell.coordinate]
    columns = sorted({column for row in rows.values() for column in row})
    writer = csv.writer(text := io.StringIO())
    # Empty rows are kept, so that a message names the right one.
    for number in range(1, max(rows, default=0) + 1):
        writer.writerow([rows[number].get(column) for column in columns] if number in rows else [])
    return text.getvalue()

"""Keeps users' text from acting as anything but text."""

import unicodedata


def visible(text: object) -> str:
    """Spells out control characters, which a terminal would obey and which can reverse a line."""
    hidden = {c for c in str(text) if unicodedata.category(c) in ("Cc", "Cf", "Cs", "Zl", "Zp")}
    return str(text).translate({ord(c): c.encode("unicode_escape").decode() for c in hidden})


def spreadsheet_cell(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str):
        return value
    text = visible(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def latex_text(text: str) -> str:
    spelt = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    return visible(text).translate(str.maketrans(spelt | {each: f"\\{each}" for each in "&%$#_{}"}))

"""Keeps users' text from acting as anything but text."""

import unicodedata


def visible(text: object) -> str:
    """Spells out control characters, which a terminal would obey and which can reverse a line."""
    hidden = {char for char in str(text) if unicodedata.category(char) in ("Cc", "Cf", "Cs", "Zl", "Zp")}
    return str(text).translate({ord(char): char.encode("unicode_escape").decode() for char in hidden})


def spreadsheet_cell(value: object) -> object:
    """Puts an apostrophe before text that starts like a formula, which a spreadsheet would run."""
    if not isinstance(value, str):
        return value
    text = visible(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def latex_text(text: str) -> str:
    escapes = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    return visible(text).translate(str.maketrans(escapes | {char: f"\\{char}" for char in "&%$#_{}"}))

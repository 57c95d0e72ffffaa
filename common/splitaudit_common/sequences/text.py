"""A text's content is its UTF-8. Texts are copies if they differ only in outer spaces or composed accents."""

import numpy as np

from splitaudit_common.errors import InputError
from splitaudit_common.names import tidy
from splitaudit_common.sequences.content import Array, Content

MOST_BYTES = 1 << 20
EXAMPLES = ("Where is my card?", "I would like to close this account, please.", "No.", "Thank you so much!")


def content_of(text: str) -> Content:
    return Content("text", np.frombuffer(tidy(text).encode(errors="replace"), np.uint8))


def read(file: bytes, name: object) -> Content:
    if len(file) > MOST_BYTES:
        raise InputError(f"{name} is over the limit of {MOST_BYTES >> 20} MiB for a text")
    try:
        return content_of(file.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 text (byte {error.start})") from error


def text_in(values: Array) -> str:
    return values.round().astype(np.uint8).tobytes().decode(errors="replace")


def example(number: int) -> Array:
    return content_of(EXAMPLES[number % len(EXAMPLES)]).values

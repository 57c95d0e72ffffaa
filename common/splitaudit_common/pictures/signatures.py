"""A signature is a tiny, blurred version of a picture, by which other forms of that picture are recognised.

It is 16×16 grey values and 4×4 colours. A hash of the whole frame, such as pHash or PDQ, would reveal less.
But it cannot say where two pictures differ, and so takes all the frames of a fixed camera for copies.
"""

import base64
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from splitaudit_common.config import Preprocessing
from splitaudit_common.errors import InputError
from splitaudit_common.pictures.decoding import in_8_bits, open_image

Array = NDArray[Any]
SIDE, COLOUR_SIDE = 16, 4
# `size` is the picture's width and height. It is zero where the picture's brightness is not known.
SIGNATURE = np.dtype(
    [("grey", "i1", (SIDE, SIDE)), ("colour", "i1", (2, COLOUR_SIDE, COLOUR_SIDE)), ("size", "<u2", 2)]
)
# These give JPEG's Y, Cb and Cr from red, green and blue.
_LUMA_AND_CHROMA = np.array(
    [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]], np.float32
)


class Thumbnail(NamedTuple):
    """A picture at the size of a signature. Many are turned into signatures at once, which is far quicker."""

    pixels: bytes
    size: tuple[int, int]


NO_PICTURE = Thumbnail(bytes(SIDE * SIDE), (0, 0))


def thumbnail_of(image: Image.Image) -> Thumbnail:
    """`image` must have the mode L or RGB."""
    small = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=8)
    return Thumbnail(small.tobytes(), image.size)


def thumbnail_of_array(array: Array) -> Thumbnail:
    """Takes an array of floats for a picture if it has that shape, with its least value as black."""
    if array.ndim != 3 or array.shape[0] not in (1, 3) or min(array.shape[1:]) < SIDE:
        return NO_PICTURE
    grey = array.mean(0)
    scaled = (grey - grey.min()) * (255 / (np.ptp(grey) or 1))
    return Thumbnail(thumbnail_of(Image.fromarray(scaled.astype(np.uint8))).pixels, (0, 0))


def signatures_of(thumbnails: Sequence[Thumbnail]) -> Array:
    signatures, cell = np.zeros(len(thumbnails), SIGNATURE), SIDE // COLOUR_SIDE
    signatures["size"] = np.minimum(np.reshape([small.size for small in thumbnails], (-1, 2)), 2**16 - 1)
    in_colour = np.array([len(small.pixels) > SIDE * SIDE for small in thumbnails], bool)

    def pixels(chosen: Array) -> Array:
        return np.frombuffer(
            b"".join(thumbnails[row].pixels for row in np.flatnonzero(chosen).tolist()), np.uint8
        )

    signatures["grey"][~in_colour] = pixels(~in_colour).reshape(-1, SIDE, SIDE).astype(np.int16) - 128
    planes = _LUMA_AND_CHROMA @ pixels(in_colour).reshape(-1, 3).T.astype(np.float32)
    signatures["grey"][in_colour] = planes[0].round().reshape(-1, SIDE, SIDE) - 128
    averaging = np.kron(np.eye(COLOUR_SIDE, dtype=np.float32), np.full((1, cell), 1 / cell, np.float32))
    colours = planes[1:].reshape(-1, SIDE * SIDE) @ np.kron(averaging, averaging).T
    signatures["colour"][in_colour] = colours.reshape(2, -1, COLOUR_SIDE, COLOUR_SIDE).swapaxes(0, 1)
    return signatures


def to_text(signature: Array) -> str:
    return base64.urlsafe_b64encode(signature.tobytes()).decode()


def from_text(text: str) -> Array:
    """Returns an array of one signature."""
    try:
        return np.frombuffer(base64.urlsafe_b64decode(text), SIGNATURE).reshape(1)
    except ValueError as error:
        raise InputError("what should be the signature of a photo is none") from error


def has_detail(signatures: Array) -> Array:
    """Tells which pictures show enough to be told from others. Nearly flat ones are all alike."""
    return np.asarray(signatures["grey"].reshape(-1, SIDE * SIDE).std(1, dtype=np.float32) >= 2)


def signature_of_photo(content: bytes, name: str) -> str:
    """Returns the signature of a photo that somebody has handed in."""
    image = in_8_bits(open_image(content, name), Preprocessing(shape=(3, SIDE, SIDE), exif=True))[0]
    signatures = signatures_of([thumbnail_of(image)])
    if not has_detail(signatures).all():
        raise InputError(f"the image {name} is nearly blank, so it cannot be told from other pictures")
    return to_text(signatures)

"""Converts an image in any of Pillow's modes to 8 bits a channel, or says which option to give."""

import enum
import io
import re
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from splitaudit_common.config import Preprocessing
from splitaudit_common.errors import InputError, UnreadableError

NO_HEIC = "HEIC is not read. Convert such photos to JPEG or PNG"
_BRANDS = {b"heic": NO_HEIC, b"heix": NO_HEIC, b"mif1": NO_HEIC, b"avif": "AVIF needs Pillow 11.3 or later"}
_NAME, _DEEP_COLOUR = "splitaudit.name", "splitaudit.deep"
_FLAT = 8  # Colours that differ by no more than this, out of 255, hold no picture.
_DARK = 16  # An image with no value above this, out of 255, is nearly black.


class Doubt(enum.IntFlag):
    """Flags what a user should be told about an image."""

    STRETCHED = enum.auto()
    TURNED = enum.auto()
    TRANSPARENT = enum.auto()
    FRAMES = enum.auto()
    DARK = enum.auto()
    # These say which value was taken for white, where the file does not say.
    UP_TO_1 = enum.auto()
    UP_TO_255 = enum.auto()
    UP_TO_65535 = enum.auto()


GUESSES = {Doubt.UP_TO_1: 1, Doubt.UP_TO_255: 255, Doubt.UP_TO_65535: 65535}
_WARNINGS = {
    Doubt.STRETCHED: "of other sizes were resized to {size}. "
    "Use --resize and --crop to treat them as your training did.",
    Doubt.TURNED: "have an EXIF rotation, which is not applied. If your training applied it, add --exif.",
    Doubt.TRANSPARENT: "are partly transparent, and their alpha is dropped. To blend it, use --alpha.",
    Doubt.FRAMES: "have several frames, of which only the first is used.",
    Doubt.DARK: "have 16 bits and are nearly black. If white is not 65535, give --pixel-range.",
}


def warnings_about(doubts: np.ndarray, settings: Preprocessing) -> list[str]:
    """Returns the warnings for a data set, given the doubts about each of its images."""
    size = "×".join(map(str, settings.shape[1:]))
    counts = {doubt: np.count_nonzero(doubts & doubt) for doubt in _WARNINGS}
    return [
        f"{count} images {_WARNINGS[doubt].format(size=size)}" for doubt, count in counts.items() if count
    ]


def check_one_scale(doubts: np.ndarray) -> None:
    """Refuses images whose ranges were guessed differently, since a dark one would be brightened."""
    whites = [white for guess, white in GUESSES.items() if (doubts & guess).any()]
    if len(whites) > 1:
        raise InputError(
            f"some images have values up to {whites[0]}, and some up to {whites[-1]}. "
            f"Say which are black and white, as in --pixel-range 0,{whites[-1]}."
        )


def open_image(file: Path | bytes, name: object) -> Image.Image:
    try:
        with io.BytesIO(file) if isinstance(file, bytes) else file.open("rb") as opened:
            brand = opened.read(12)[8:]
            image = Image.open(opened)
            # A camera's JPEG may hold a preview as a second frame.
            frames = image.format != "MPO" and getattr(image, "is_animated", False)
            image.info[_DEEP_COLOUR] = image.mode[0] != "I" and bool(re.search(";16[BLN]", str(image.tile)))
            image.load()
            image.info[_NAME] = (name, frames, image.getexif().get(ExifTags.Base.Orientation))
            return image
    except UnidentifiedImageError as error:
        raise UnreadableError(
            f"cannot read the image {name}: {_BRANDS.get(brand, 'it is no image')}"
        ) from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, Image.DecompressionBombError) as error:
        raise UnreadableError(f"cannot read the image {name}: {error}") from error


def _guess_white(values: np.ndarray, name: object) -> Doubt:
    """Guesses which value is white, since floats and 32-bit numbers have no agreed range."""
    low, high, floats = values.min(), values.max(), values.dtype.kind == "f"
    if low >= 0 and floats and high <= 1:
        return Doubt.UP_TO_1
    # An image in 0..1 that overshoots a little must not pass for a dark one in 0..255.
    if low >= 0 and high <= 255 and (high > _DARK or (values == values.round()).all()):
        return Doubt.UP_TO_255
    if low >= 0 and not floats and high <= 65535:
        return Doubt.UP_TO_65535
    raise InputError(
        f"the image {name} has values from {low:.4g} to {high:.4g}. "
        "Say which are black and white with --pixel-range LOW,HIGH."
    )


def _scaled(image: Image.Image, settings: Preprocessing, name: object) -> tuple[Image.Image, Doubt]:
    values, doubts = np.asarray(image), Doubt(0)
    if not np.isfinite(values).all():
        raise InputError(f"the image {name} holds NaN or infinite values")
    if settings.pixel_range:
        black, white = settings.pixel_range
        values = ((values.astype(np.float64) - black) * (255 / (white - black))).round().clip(0, 255)
    elif image.mode.startswith("I;16") or image.format in ("PNG", "PPM") and image.mode == "I":  # noqa: RUF021
        doubts = Doubt.DARK if 0 < values.max() < 257 * _DARK else doubts
        values = values // 257
    elif values.any():
        doubts = _guess_white(values, name)
        values = (values * 255).round() if doubts == Doubt.UP_TO_1 else values // (GUESSES[doubts] // 255)
    return Image.fromarray(values.astype(np.uint8)), doubts


def _require_upper_bytes_suffice(image: Image.Image, settings: Preprocessing, name: object) -> None:
    """Pillow keeps the upper byte of a 16-bit colour, which is right only if white is 65535."""
    if settings.pixel_range == (0, 65535):
        return
    if settings.pixel_range or np.asarray(image.convert("RGB")).max() < _DARK:
        raise InputError(
            f"the image {name} has 16 bits for each colour, of which only the upper 8 can be read. Unless "
            "white is 65535, convert it to 8 bits. If it is, give --pixel-range 0,65535."
        )


def _opaque(image: Image.Image, settings: Preprocessing, name: object) -> tuple[Image.Image, Doubt]:
    """Applies --alpha to an image. By default alpha is dropped, as it is by torchvision's loader."""
    both = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    if settings.alpha == "only":
        return both.getchannel("A"), Doubt(0)
    if settings.alpha in ("white", "black"):
        return Image.alpha_composite(Image.new("RGBA", image.size, settings.alpha), both), Doubt(0)
    *colours, alpha = np.ptp(np.asarray(both), axis=(0, 1))
    if settings.alpha is None and max(colours) <= _FLAT < alpha:
        raise InputError(
            f"the image {name} is drawn in its alpha channel, and would be blank. Give --alpha white or "
            "--alpha black to put it on that colour, or --alpha only to take that channel for the picture."
        )
    return both, Doubt.TRANSPARENT if alpha and settings.alpha is None else Doubt(0)


def in_8_bits(image: Image.Image, settings: Preprocessing) -> tuple[Image.Image, Doubt]:
    """Returns the image with one 8-bit channel or three, as the model takes, and any doubts about it."""
    name, frames, orientation = image.info.get(_NAME, ("that the data holds", False, None))
    doubts, more = Doubt.FRAMES if frames else Doubt(0), Doubt(0)
    if image.info.get(_DEEP_COLOUR):
        _require_upper_bytes_suffice(image, settings, name)
    if settings.exif:
        ImageOps.exif_transpose(image, in_place=True)
    elif orientation in range(2, 9):
        doubts |= Doubt.TURNED
    try:
        if image.mode[0] in "IF":
            image, more = _scaled(image, settings, name)
        elif image.has_transparency_data:
            image, more = _opaque(image, settings, name)
        # Pillow cannot convert LAB to grey except through RGB.
        elif image.mode == "LAB":
            image = image.convert("RGB")
        return image.convert("RGB" if settings.shape[0] == 3 else "L"), doubts | more
    except (ValueError, ImportError) as error:
        raise InputError(f"cannot read the image {name}, whose mode is {image.mode}: {error}") from error


def as_first_released(image: Image.Image) -> Image.Image:
    """Decodes an image as older decoders did, since stored exclusions hold the hashes of that form.

    They clipped floats, and took whole numbers for 16-bit values.
    """
    if image.mode == "F":
        return image.convert("L")
    return Image.fromarray((np.asarray(image) // 257).astype("u1"))

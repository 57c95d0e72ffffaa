"""Turns a sample into the model's input in two steps.

The first is cached, and the second runs on each batch.
"""

import functools
import io
import re
import tokenize
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from splitaudit_common.config import Preprocessing
from splitaudit_common.errors import InputError
from splitaudit_common.pictures.decoding import Doubt, in_8_bits, open_image
from splitaudit_common.pictures.processors import own_processor
from splitaudit_common.sequences import sound, text
from splitaudit_common.sequences.content import Content, padded, ragged
from splitaudit_edge.data.source import Array, Sample, from_array


def _resized(image: Image.Image, settings: Preprocessing) -> Image.Image:
    height, width = settings.shape[1:]
    if len(settings.resize) == 1:
        # This is the arithmetic of torchvision's Resize and CenterCrop, which most models were trained with.
        shorter = min(image.size)
        size = [int(settings.resize[0] * side / shorter) for side in image.size]
    else:
        size = list(reversed(settings.resize or (height, width)))
    image = image.resize((size[0], size[1]), Image.Resampling[settings.interpolation.upper()])
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))


def _as_the_model_takes(array: Array, settings: Preprocessing) -> Array:
    """Moves an array's channels first only if it then has the shape that the model was found to take."""
    if array.shape != settings.shape:
        if array.ndim != 3 or array.transpose(2, 0, 1).shape != settings.shape:
            raise InputError(f"a sample has the shape {array.shape}, but the model takes {settings.shape}")
        array = array.transpose(2, 0, 1)
    values = np.asarray(array, np.float32)
    if not np.isfinite(values).all():
        raise InputError("a sample holds NaN or infinite values")
    if settings.array_range:
        low, high = settings.array_range
        values = (values - np.float32(low)) / np.float32(high - low)
    return values


def fit(sample: Sample, settings: Preprocessing) -> Array:
    """Returns an image as uint8 at the model's size with its channels last, and a ready array as it is."""
    return prepare(sample, settings).array


class Prepared(NamedTuple):
    array: Array
    doubts: Doubt
    picture: Image.Image | None  # This is the whole picture in 8 bits, before it was resized or cropped.


def prepare(sample: Sample, settings: Preprocessing) -> Prepared:
    if (kind := sample.kind if isinstance(sample, Content) else None) != settings.sequence:
        raise InputError(f"a sample is {kind or 'an image or numbers'}, which the model does not take")
    if isinstance(sample, Content):
        return Prepared(sample.values, Doubt(0), None)
    if not isinstance(sample, Image.Image):
        return Prepared(_as_the_model_takes(sample, settings), Doubt(0), None)
    if len(settings.shape) != 3 or settings.shape[0] not in (1, 3):
        raise InputError(f"the data are images, but the model takes inputs of shape {settings.shape}")
    picture, doubts = in_8_bits(sample, settings)
    if settings.processor:
        framed = own_processor(settings.processor, settings.shape[0]).framed(picture)
        if framed.shape[:2] != settings.shape[1:]:
            raise InputError(
                f"the model's processor gives {framed.shape[:2]} pixels, not {settings.shape[1:]}"
            )
        return Prepared(framed, doubts, picture)
    image = picture
    if settings.resize or (image.height, image.width) != settings.shape[1:]:
        image, doubts = _resized(image, settings), doubts if settings.resize else doubts | Doubt.STRETCHED
    return Prepared(np.asarray(image).reshape(*settings.shape[1:], settings.shape[0]), doubts, picture)


def batch_of(arrays: Sequence[Array], settings: Preprocessing) -> Array:
    return ragged(arrays) if settings.sequence else np.stack(arrays)


def _array_in(file: bytes, name: str, settings: Preprocessing) -> Sample:
    """Reads a .npy file. As in a data set, an array of 8 bits is a picture."""
    try:
        array = np.load(io.BytesIO(file), allow_pickle=False)
    except (ValueError, MemoryError, SyntaxError, tokenize.TokenError) as error:
        raise InputError(f"{name} is no array that NumPy can read: {error}") from error
    if array.dtype.kind not in "biuf" or not array.size:
        raise InputError(f"{name} must be an array of numbers, and is {array.dtype} {array.shape}")
    # Pixels in a wider type would miss their scaling, and get confident but wrong answers.
    may_be_pixels = array.dtype.kind in "iu" and len(settings.shape) == 3 and not settings.array_range
    if may_be_pixels and array.dtype != np.uint8:
        raise InputError(f"{name} is {array.dtype}. Give uint8 for a picture, or floats for other values.")
    return from_array(array)


def sample_in(file: bytes, name: str, settings: Preprocessing) -> Sample:
    """Reads a file that a program has sent to be classified."""
    if settings.sequence:
        return text.read(file, name) if settings.sequence == "text" else sound.read(file, name)
    if file.startswith(np.lib.format.MAGIC_PREFIX):
        return _array_in(file, name, settings)
    if len(settings.shape) > 1:
        return open_image(file, name)
    try:
        return np.array(re.split(r"\s*[,;\s]\s*", file.decode("utf-8-sig").strip()), np.float64)
    except ValueError as error:
        raise InputError(f"{name} must hold one row of {settings.shape[0]} numbers, and no header") from error


class Augment:
    """Crops each image at random from a border of zeros, and may mirror it. The choices are seeded."""

    def __init__(self, shift: int, flip: bool, *seed: int) -> None:
        self._shift, self._flip, self._random = shift, flip, np.random.RandomState([*seed, 1])

    def __call__(self, batch: Array) -> Array:
        if batch.ndim != 4:
            raise InputError(
                "--random-crop and --flip work on images, but these samples have no height and width"
            )
        pixels, shift = batch.dtype == np.uint8, self._shift
        images = batch if pixels else batch.transpose(0, 2, 3, 1)
        height, width = images.shape[1:3]
        padded = np.pad(images, ((0, 0), (shift, shift), (shift, shift), (0, 0)))
        for image, source in zip(images, padded, strict=True):
            top, left = self._random.randint(2 * shift + 1, size=2)
            mirrored = self._flip and self._random.randint(2)
            image[:] = source[top : top + height, left : left + width][:, :: -1 if mirrored else 1]
        return batch


@functools.lru_cache(maxsize=4)
def _for_each_value(per_channel: tuple[float, ...], shape: tuple[int, ...], channels_last: bool) -> Array:
    """Returns the per-channel values repeated to a sample's whole shape.

    Arithmetic that repeats three values along an image cannot use the processor's vector units.
    """
    values = np.array(per_channel, np.float32).reshape(-1, *[1] * (0 if channels_last else len(shape) - 1))
    return np.broadcast_to(values, shape).copy()


def to_inputs(batch: Array, settings: Preprocessing) -> Array:
    if settings.sequence:
        return padded(batch)
    pixels = batch.dtype == np.uint8
    batch = batch[..., ::-1] if settings.bgr else batch
    inputs = np.divide(batch, 255, dtype=np.float32) if pixels else batch
    if settings.mean:
        inputs -= _for_each_value(settings.mean, batch.shape[1:], pixels)
    if settings.std:
        inputs /= _for_each_value(settings.std, batch.shape[1:], pixels)
    return inputs.transpose(0, 3, 1, 2) if pixels else inputs

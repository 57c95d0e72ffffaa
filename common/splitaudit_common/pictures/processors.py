"""Runs the image processor that was published with a model. Its settings are never read here.

A processor frames a picture, by resizing and cropping it, and then scales its values. An edge caches pictures
in 8 bits, where they can be marked and augmented. So the scaling is measured on plain colours and undone,
and is applied again to each batch.
"""

import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from splitaudit_common.config import Processor
from splitaudit_common.errors import InputError, not_installed

Array = NDArray[Any]
Transform = Callable[[Image.Image], Array]  # It gives one of the model's inputs, with its channels first.
TIMM = "timm"
_TRIAL_SIZES = ((97, 64), (301, 450), (500, 333))


def of_transformers(processor: Any) -> Transform:
    return lambda image: np.asarray(processor(images=[image], return_tensors="pt")["pixel_values"][0])


def _transform(processor: Processor) -> Transform:
    settings = json.loads(processor.settings)
    try:
        if processor.name == TIMM:
            from timm.data.transforms_factory import create_transform

            steps: Any = create_transform(**settings)
            return lambda image: np.asarray(steps(image))
        import transformers

        return of_transformers(getattr(transformers, processor.name).from_dict(settings))
    except ModuleNotFoundError as error:
        raise InputError(not_installed(error)) from error
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"cannot build the model's processor, {processor.name}: {error}") from error


def _rounded(values: Array) -> tuple[float, ...]:
    """Rounds off the noise of float32, so that 0.485 reads as 0.485."""
    return tuple(float(f"{value:.6g}") if abs(value) > 1e-7 else 0.0 for value in values)


class OwnProcessor(NamedTuple):
    """Holds a processor, and how it was found to scale values that run from 0 to 1."""

    name: str
    transform: Transform
    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool

    def _levels(self, inputs: Array) -> Array:
        levels = (
            inputs.transpose(1, 2, 0) * np.array(self.std, np.float32) + np.array(self.mean, np.float32)
        ) * 255
        return np.asarray(levels[:, :, ::-1] if self.bgr else levels)

    def framed(self, picture: Image.Image) -> Array:
        """Returns the picture as the model is to see it, in 8 bits and with its channels last."""
        try:
            inputs = self.transform(picture)
        except (ValueError, RuntimeError) as error:
            raise InputError(f"{self.name} fails on an image of {picture.size} pixels: {error}") from error
        return np.ascontiguousarray(self._levels(inputs).round().clip(0, 255), np.uint8)

    def checked_size(self, published: Transform) -> tuple[int, ...] | None:
        """Checks that our two steps give what `published` does, and returns the height and width.

        That is empty if the processor leaves the size alone, and None if it depends on the picture's.
        """
        random, sizes = np.random.RandomState(0), []
        for size in _TRIAL_SIZES:
            picture = Image.fromarray(random.randint(0, 256, (*size, 3), np.uint8))
            picture = picture if len(self.mean) == 3 else picture.convert("L")
            ours, theirs = self.framed(picture), self._levels(published(picture))
            if ours.shape != theirs.shape or np.abs(ours - theirs).max() > 0.01:
                raise InputError(
                    f"the model's processor, {self.name}, does more than frame an image and scale each "
                    "channel. Run it in a factory, and give that as --data."
                )
            sizes.append(ours.shape[:2])
        return () if tuple(sizes) == _TRIAL_SIZES else sizes[0] if len(set(sizes)) == 1 else None


@functools.lru_cache(maxsize=4)
def own_processor(processor: Processor, channels: int) -> OwnProcessor:
    transform, mode = _transform(processor), "RGB" if channels == 3 else "L"

    def at_the_centre(colour: str) -> Array:
        try:
            inputs = transform(Image.new(mode, (64, 64), colour))
        except (ValueError, RuntimeError, KeyError, AttributeError) as error:
            raise InputError(
                f"the model's processor, {processor.name}, fails on {mode} images: {error}"
            ) from error
        if inputs.ndim != 3 or len(inputs) != channels:
            raise InputError(
                f"the model takes {channels} channels, but its processor gives inputs of shape {inputs.shape}"
            )
        return inputs[:, inputs.shape[1] // 2, inputs.shape[2] // 2].astype(np.float64)

    black, white, red = map(at_the_centre, ("black", "white", "red"))
    std = 1 / np.maximum(white - black, 1e-6)
    bgr = channels == 3 and bool(np.argmax((red - black) * std) == 2)
    return OwnProcessor(processor.name, transform, _rounded(-black * std), _rounded(std), bgr)

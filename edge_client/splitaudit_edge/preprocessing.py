"""From a sample to the model's input, in two steps: the first is cached, the second runs on each batch."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from splitaudit_common.config import Preprocessing
from splitaudit_common.errors import InputError
from splitaudit_edge.data.source import Array, Sample


def _resized(image: Image.Image, settings: Preprocessing) -> Image.Image:
    height, width = settings.shape[1:]
    if len(settings.resize) == 1:
        # The arithmetic of torchvision's Resize and CenterCrop, which most models were trained with.
        shorter = min(image.size)
        size = [int(settings.resize[0] * side / shorter) for side in image.size]
    else:
        size = list(reversed(settings.resize or (height, width)))
    image = image.resize((size[0], size[1]), Image.Resampling.BILINEAR)
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))


def fit(sample: Sample, settings: Preprocessing) -> Array:
    """An image as uint8 with channels last, at the model's size; a ready array as it is."""
    if not isinstance(sample, Image.Image):
        if sample.shape != settings.shape:
            raise InputError(f"a sample has the shape {sample.shape}, but the model takes {settings.shape}")
        if not np.isfinite(sample).all():
            raise InputError("a sample holds NaN or infinite values")
        return sample
    if len(settings.shape) != 3 or settings.shape[0] not in (1, 3):
        raise InputError(f"the data are images, but the model takes inputs of shape {settings.shape}")
    if sample.mode.startswith("I"):  # 16 bits, which convert() would clip to white
        sample = Image.fromarray((np.asarray(sample) // 257).astype(np.uint8))
    image = sample.convert("RGB" if settings.shape[0] == 3 else "L")
    if settings.resize or (image.height, image.width) != settings.shape[1:]:
        image = _resized(image, settings)
    return np.asarray(image).reshape(*settings.shape[1:], settings.shape[0])


def to_inputs(batch: Array, settings: Preprocessing) -> Tensor:
    inputs = torch.from_numpy(batch)
    if inputs.dtype == torch.uint8:
        inputs = inputs.permute(0, 3, 1, 2).float().div_(255)
    per_channel = (-1, *[1] * (inputs.ndim - 2))
    if settings.mean:
        inputs = inputs.sub_(torch.tensor(settings.mean).view(per_channel))
    return inputs.div_(torch.tensor(settings.std).view(per_channel)) if settings.std else inputs

"""The ways in which a photo comes to be stored a second time. Each takes the photo and a RandomState."""

import io

import numpy as np
from PIL import Image, ImageOps

FILTERS = (Image.NEAREST, Image.BILINEAR, Image.BICUBIC, Image.LANCZOS)
TURNS = (Image.ROTATE_90, Image.ROTATE_180, Image.ROTATE_270)


def as_jpeg(image, quality):
    image.save(content := io.BytesIO(), "jpeg", quality=quality)
    return Image.open(content).convert(image.mode)


def with_noise(image, random, spread, gain=1.0):
    pixels = np.asarray(image) * gain
    return Image.fromarray(
        (pixels + random.normal(0, spread, pixels.shape)).round().clip(0, 255).astype(np.uint8)
    )


def saved_again(image, random):
    return as_jpeg(image, int(random.randint(50, 96)))


def resized(image, random):
    scale = 2 ** random.uniform(-1, 1)
    return image.resize((round(image.width * scale), round(image.height * scale)), FILTERS[random.randint(4)])


def mirrored(image, random):
    return ImageOps.mirror(image)


def turned(image, random):
    return image.transpose(TURNS[random.randint(3)])


def burst(image, random):
    """The next frame from a hand: shifted by up to 4%, tilted by up to 2°, and up to 8% lighter or darker."""
    margin, pixels = max(image.size) // 8, np.asarray(image)
    wider = Image.fromarray(np.pad(pixels, [(margin, margin)] * 2 + [(0, 0)] * (pixels.ndim - 2), "reflect"))
    shift = tuple(random.uniform(-0.04, 0.04, 2) * image.size)
    moved = wider.rotate(random.uniform(-2, 2), Image.BICUBIC, translate=shift)
    frame = moved.crop((margin, margin, margin + image.width, margin + image.height))
    return with_noise(frame, random, 3, random.uniform(0.92, 1.08))


def cropped(image, random):
    """Loses a tenth of the width and of the height, from any side."""
    width, height = round(0.9 * image.width), round(0.9 * image.height)
    left, top = random.randint(image.width - width + 1), random.randint(image.height - height + 1)
    return image.crop((left, top, left + width, top + height))


COPIES, LOOK_ALIKES = (saved_again, resized, mirrored, turned), (burst, cropped)

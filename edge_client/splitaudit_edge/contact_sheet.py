"""Draws some training samples of each class as the model is given them, but before mean and std."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from splitaudit_common.config import Preprocessing
from splitaudit_common.errors import InputError
from splitaudit_common.files import write_atomically
from splitaudit_edge.data.source import Array, Source
from splitaudit_edge.preprocessing import fit

MOST_CLASSES, EACH = 20, 8
_TILE, _GAP, _MARGIN = 96, 4, 150


def _tile(sample: Array) -> Image.Image:
    # Other numbers are scaled so that the least is black and the greatest is white.
    if sample.dtype != np.uint8:
        planes = sample if sample.ndim == 3 and len(sample) == 3 else sample.reshape(1, -1, sample.shape[-1])
        sample = np.moveaxis((planes - planes.min()) * 255 / (np.ptp(planes) or 1), 0, 2).astype(np.uint8)
    image = Image.fromarray(sample[:, :, 0] if sample.shape[2] == 1 else sample)
    width, height = (max(1, side * _TILE // max(image.size)) for side in image.size)
    small = max(image.size) < _TILE
    return image.resize((width, height), Image.Resampling.NEAREST if small else Image.Resampling.BOX)


def draw_sheet(source: Source, settings: Preprocessing, path: Path) -> None:
    labels, step = source.train.labels, _TILE + _GAP
    shown = np.unique(labels)[:MOST_CLASSES].tolist()
    sheet = Image.new("RGB", (_MARGIN + EACH * step, len(shown) * step + _GAP), "#dde3ea")
    pen, font, places = ImageDraw.Draw(sheet), ImageFont.load_default(14), dict[int, tuple[int, int]]()
    for line, label in enumerate(shown):
        top = _GAP + line * step
        pen.text((8, top + _TILE // 2 - 8), f"{label} {source.classes[label]}"[:18], "black", font)
        rows = np.flatnonzero(labels == label)[:EACH].tolist()
        places |= {row: (_MARGIN + column * step, top) for column, row in enumerate(rows)}
    samples = source.train.subset(np.array(sorted(places))).samples()
    for row, sample in zip(sorted(places), samples, strict=True):
        sheet.paste(_tile(fit(sample, settings)), places[row])
    content = io.BytesIO()
    sheet.save(content, "png")
    try:
        write_atomically(path, content.getvalue(), 0o600)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error

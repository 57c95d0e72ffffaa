"""Finds the copies and look-alikes of a picture, by comparing signatures.

A search has three steps. The coarse *outline* of every picture is compared with the wanted one's, to make a
short list. Those on the list are compared more finely, under every turn, mirror, crop and small shift, and
the close ones are look-alikes. A look-alike is a copy if no part of it differs by more than saving or
resizing explains.

Keeping a picture out of training costs little, and deleting somebody else's cannot be undone. So whatever is
in doubt is a look-alike, on which a person decides. docs/results.md has the rates that these constants give.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from splitaudit_common.pictures.signatures import SIDE, has_detail
from splitaudit_edge.data.source import Array

COARSE, FINE = 5, 8  # So many frequencies are compared along each side.
OUTLINE_VALUES = COARSE * COARSE - 1
SHORT_LIST = 128
IN_THE_CACHE = 16  # The fine spectra of so many pictures fit in a processor's cache.
LEAST_OUTLINE = 0.7  # No picture whose outline has a lower cosine than this is a look-alike.
SURE_OUTLINE = 0.97  # One with a higher cosine is on the short list, however long that gets.
MOST_DISTANCE = 0.33
# A picture with a shorter side than this shows no crop or shift, and is close to many others by chance.
TINY_SIDE, MOST_TINY_DISTANCE = 16, 0.1
# Simple pictures have natural twins. So a look-alike must be this much closer than the picture of this rank.
MOST_RATIO, USUAL_RANK = 0.45, 64
FEWEST_TO_JUDGE_BY = 8  # With fewer pictures than this, their distances say nothing about what is usual.
MOST_IN_A_SQUARE = 7  # A JPEG of quality 50 is off by up to 6 grey levels, over a square of eight pixels.
MOST_RESAVES = 2  # More copies than this of one size, and the same way up, are taken for frames of a film.

Span = tuple[float, float]  # The part of one side that a crop keeps, from 0 to 1.
_CROPS: tuple[Span, ...] = (
    (0, 1),
    (0, 0.95),
    (0.05, 1),
    (0.1, 0.9),
    *((n / 40, n / 40 + 0.9) for n in range(5)),
)
_SHIFTS: tuple[Span, ...] = tuple((shift, 1 + shift) for shift in (-0.06, -0.03, 0.03, 0.06))


def _cosines(spans: Sequence[Span], count: int) -> Array:
    """Returns, for each span, the matrix that takes a side to the first `count` frequencies of that part."""
    cells = (np.arange(SIDE) + 0.5) / SIDE
    transform = np.cos(np.pi * np.outer(np.arange(count), cells))
    transform[0] /= np.sqrt(2)
    sampling = [
        np.transpose([np.interp(start + (end - start) * cells, cells, unit) for unit in np.eye(SIDE)])
        for start, end in spans
    ]
    return np.asarray(transform @ np.array(sampling), np.float32)


_WHOLE_COARSE, _NEAR_COARSE = (
    _cosines([(0, 1)], COARSE),
    _cosines([(0, 1), (0.05, 0.95), (-0.06, 1.06)], COARSE),
)
_WHOLE_FINE, _EVERY_FINE = _cosines([(0, 1)], FINE), _cosines((*_CROPS, *_SHIFTS), FINE)


def _spectra(grey: Array, cosines: Array) -> Array:
    """Returns unit vectors, by picture and by pair of spans. Their products are the pictures' likeness.

    Each frequency is weighted by its height. Otherwise a bright sky over dark ground would match any other.
    """
    spans, count = cosines.shape[:2]
    down = (cosines.reshape(-1, SIDE) @ grey.astype(np.float32)).reshape(-1, spans, 1, count, SIDE)
    spectra = down @ np.ascontiguousarray(cosines.swapaxes(1, 2))
    spectra *= np.hypot.outer(np.arange(count), np.arange(count)).astype(np.float32)
    vectors = spectra.reshape(-1, spans * spans, count * count)
    vectors /= np.sqrt(np.einsum("psf,psf->ps", vectors, vectors))[:, :, None] + 1e-6
    return np.asarray(vectors[:, :, 1:])  # The first frequency is the brightness, whose weight is zero.


def _turned(planes: Array) -> Array:
    """Returns the eight ways to turn and mirror the last two axes. The first leaves them as they are."""
    return np.stack(
        [np.rot90(way, turns, (-2, -1)) for way in (planes, planes[..., ::-1]) for turns in range(4)]
    )


def outlines_of(signatures: Array) -> Array:
    outlines = _spectra(signatures["grey"], _WHOLE_COARSE)[:, 0] * has_detail(signatures)[:, None]
    return np.asarray((outlines * 127).round(), np.int8)


def _forms(wanted: Array) -> Array:
    """Returns the outlines of each signature in its 24 coarse forms: turned, mirrored and cropped."""
    turned = _turned(wanted["grey"]).swapaxes(0, 1).reshape(-1, SIDE, SIDE)
    forms = [
        _spectra(turned, cosines[None]).reshape(len(wanted), -1, OUTLINE_VALUES) for cosines in _NEAR_COARSE
    ]
    return np.asarray(np.concatenate(forms, axis=1) / 127)


def _outline_likeness(forms: Array, outlines: Array) -> Array:
    """Returns the cosine of each outline with the closest of `forms`."""
    step = max(1, (1 << 18) // len(forms))  # The products of one step stay in the processor's cache.
    parts = (outlines[start : start + step].astype(np.float32) for start in range(0, len(outlines), step))
    return np.concatenate([(forms @ part.T).max(0) for part in parts])


def _is_tiny(sizes: Array) -> Array:
    return np.asarray((sizes.min(-1) > 0) & (sizes.min(-1) < TINY_SIDE))


def _distances(wanted: Array, others: Array) -> Array:
    """Returns the distance from 0 to 2 between one signature and each of the others, at their best fit."""
    cosines, turned = _WHOLE_FINE if _is_tiny(wanted["size"]) else _EVERY_FINE, _turned(wanted["grey"])
    own, best = _spectra(turned, cosines), []
    for start in range(0, len(others), IN_THE_CACHE):
        theirs = _spectra(others["grey"][start : start + IN_THE_CACHE], cosines)
        own_cropped = (theirs[:, 0] @ own.reshape(-1, own.shape[2]).T).max(1)
        theirs_cropped = (theirs @ own[:, 0].T).max((1, 2))
        best.append(np.maximum(own_cropped, theirs_cropped))
    return np.asarray(np.sqrt(np.maximum(0, 2 - 2 * np.concatenate(best))))


def _tolerance(shorter_side: Array) -> Array:
    """Returns how many grey levels a part of a copy may be off by. Noise averages out in a large picture."""
    return np.asarray(np.clip(300 / np.maximum(shorter_side, 1), 2, 10))


def _in_fours(cells: Array) -> Array:
    """Returns the mean of each square of four cells."""
    rows = cells[..., 1:, :] + cells[..., :-1, :]
    return np.asarray((rows[..., 1:] + rows[..., :-1]) / 4)


class _Parts(NamedTuple):
    """Says how each of some pictures compares with the wanted one, part by part."""

    same: Array  # No part differs by more than saving or resizing explains.
    repeats: Array  # It is the same, and yet may be another frame of the same camera.
    other_frames: Array  # Only some parts differ, as when somebody else stands before the same camera.


def _compare_parts(wanted: Array, others: Array) -> _Parts:
    differences = others["grey"][:, None].astype(np.float32) - _turned(wanted["grey"])
    way = np.abs(differences).sum((2, 3)).argmin(1)
    cells = differences[np.arange(len(others)), way]
    parts = np.abs(_in_fours(cells))
    colours = np.abs(others["colour"].astype(np.float32) - _turned(wanted["colour"])[way])
    shorter_side = np.minimum(others["size"].min(1), wanted["size"].min())
    tolerance = _tolerance(shorter_side)
    is_same = (
        (parts.max((1, 2)) <= tolerance) & (colours.max((1, 2, 3)) <= tolerance + 1) & (shorter_side > 0)
    )
    # Only a frame of the same camera has the same size and lies the same way up.
    is_frame = (way == 0) & (others["size"] == wanted["size"]).all(1)
    # Saving a picture again hardly moves the mean of any cell, whereas somebody in the distance moves one.
    is_same &= ~is_frame | (np.abs(cells).max((1, 2)) <= 1.5 * tolerance)
    is_other_frame = is_frame & ~is_same & (np.median(parts, (1, 2)) <= tolerance / 4)
    return _Parts(is_same, is_frame & is_same & cells.any((1, 2)), is_other_frame)


def _usual_distance(distances: Array, other_frames: Array) -> float:
    """Returns how far pictures of other things are from the wanted one, in this data."""
    usual = np.sort(distances)[USUAL_RANK] if len(distances) > USUAL_RANK else 1
    return float(
        min(usual, np.median(distances[other_frames])) if other_frames.sum() >= FEWEST_TO_JUDGE_BY else usual
    )


def _differ_anywhere(first: Image.Image, second: Image.Image) -> bool:
    """Compares two pictures of one size in every square of eight pixels, whichever way the second lies."""

    def squares(image: Image.Image) -> Array:
        return _in_fours(np.asarray(image.reduce(4), np.float32))

    own, second = squares(first.convert("L")), second.convert("L")
    ways = itertools.chain([second], map(second.transpose, Image.Transpose))
    return all(
        np.abs(squares(way) - own).max(initial=0) > MOST_IN_A_SQUARE for way in ways if way.size == first.size
    )


@dataclass(frozen=True)
class Pictures:
    """The pictures among which to search. No two should be identical."""

    outlines: Array
    signatures_at: Callable[[Array], Array]  # Signatures are large, so only a short list's are read.
    picture_at: Callable[[int], Image.Image | None]

    def _without_other_frames(self, copies: Array, signatures: Array, originals: Array) -> Array:
        """Looks at the whole pictures, since somebody far from a camera hardly shows in a signature."""
        if not len(originals) or len(copies) < 2 or (original := self.picture_at(int(originals[0]))) is None:
            return copies
        is_same_size = (signatures["size"] == original.size).all(1) & ~np.isin(copies, originals)
        frames = ((position, self.picture_at(position)) for position in copies[is_same_size].tolist())
        others = [
            position for position, frame in frames if frame is None or _differ_anywhere(original, frame)
        ]
        return np.setdiff1d(copies, others)

    def _like(self, wanted: Array, named: Array) -> tuple[Array, Array]:
        likeness = _outline_likeness(_forms(wanted[None])[0], self.outlines)
        length = min(len(likeness), max(SHORT_LIST, int((likeness >= SURE_OUTLINE).sum())))
        listed = np.argpartition(-likeness, length - 1)[:length]
        others = self.signatures_at(listed)
        distances, parts = _distances(wanted, others), _compare_parts(wanted, others)
        is_tiny = _is_tiny(others["size"]) | _is_tiny(wanted["size"])
        is_close = distances <= np.where(is_tiny, MOST_TINY_DISTANCE, MOST_DISTANCE)
        is_close &= likeness[listed] >= LEAST_OUTLINE
        stands_out = is_close & (distances <= MOST_RATIO * _usual_distance(distances, parts.other_frames))
        is_copy = stands_out & parts.same
        # Where a camera never moves, it may have filmed somebody who is too small or too faint to show here.
        if parts.other_frames.sum() > 1:
            is_copy &= ~parts.repeats & (distances <= distances[parts.other_frames].min() / 4)
        if parts.repeats.sum() > MOST_RESAVES:
            is_copy &= ~parts.repeats
        # For a photo that was sent, a record with the very same signature stands in for the original.
        originals = listed[(others == wanted) & (np.isin(listed, named) | (not len(named)))][:1]
        copies = self._without_other_frames(listed[is_copy], others[is_copy], originals)
        return copies, np.setdiff1d(listed[stands_out | (is_close & parts.same)], copies)

    def like(self, wanted: Array, named: Array) -> Iterator[tuple[Array, Array]]:
        """Yields, for each signature, the positions of its copies and those of its look-alikes.

        `named` are the positions of the pictures that are known to be wanted.
        """
        for position in np.flatnonzero(has_detail(wanted)) if len(self.outlines) else ():
            yield self._like(wanted[position : position + 1].reshape(()), named)


def may_be_among(wanted: Array, outlines: Array) -> Array:
    """Tells quickly which signatures could have a look-alike among some new pictures."""
    if not (len(outlines) and len(wanted)):
        return np.zeros(len(wanted), bool)
    return np.array([_outline_likeness(forms, outlines).max() >= LEAST_OUTLINE for forms in _forms(wanted)])

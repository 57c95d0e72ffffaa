"""`python -m splitaudit_edge.outline REQUEST` prints a data set's classes, counts and shape as JSON.

The coordinator runs this in a process of its own, so that it never holds a sample.
"""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from splitaudit_common.config import Preprocessing
from splitaudit_common.documents import Document
from splitaudit_common.errors import InputError, UnreadableError, not_installed
from splitaudit_common.evidence.description import DataOutline, Outlining
from splitaudit_common.pictures.decoding import (
    Doubt,
    check_one_scale,
    in_8_bits,
    warnings_about,
)
from splitaudit_common.sequences.content import Content
from splitaudit_edge.data.opening import open_source
from splitaudit_edge.data.source import UNSURE_AXES, Sample, Source

_LOOKED_AT = 200
_MOST_SKIPPED = 1000
_COLOUR = Preprocessing(shape=(3, 1, 1))


def _check_images(doubts: np.ndarray, dark: bool) -> None:
    check_one_scale(doubts)
    if dark and (doubts & Doubt.DARK).any():
        raise InputError(
            "the images have 16 bits, but values so small that all would be nearly black. "
            "Say which are black and white, as in --pixel-range 0,4095."
        )


def _first_samples(source: Source, strict: bool, set_aside: list[str]) -> Iterator[Sample]:
    """Yields the first training samples.

    Unreadable ones are set aside, unless `strict` is set or none can be read.
    """
    split = source.train.subset(slice(_LOOKED_AT))
    samples = split.samples()
    for _ in range(len(split)):
        try:
            yield next(samples)
        except UnreadableError as error:
            if strict or len(set_aside) + 1 == len(split):
                raise
            set_aside.append(f"Set aside: {error}")


def outline(source: Source, settings: Preprocessing = _COLOUR, strict: bool = True) -> DataOutline:
    assert source.test is not None
    shapes: Counter[tuple[int, ...]] = Counter()
    doubts, colour, ready, eight_bits, dark = [], False, False, False, True
    set_aside, sequence = list[str](), None
    for sample in _first_samples(source, strict, set_aside):
        if isinstance(sample, Image.Image):
            if shape := sample.info.get(UNSURE_AXES):
                raise InputError(
                    f"the samples are uint8 of shape {shape}, so their channels could be first or last. "
                    "Save them as floats, in the shape and scale that the model takes."
                )
            colour |= Image.getmodebase(sample.mode) != "L" and settings.alpha != "only"
            image, image_doubts = in_8_bits(sample, settings)
            doubts.append(image_doubts)
            dark &= bool(image_doubts & Doubt.DARK) or image.getbbox() is None
            shapes[image.height, image.width] += 1
        elif isinstance(sample, Content):
            sequence = sample.kind
            shapes[(1,)] += 1
        else:
            ready, eight_bits = True, sample.dtype == np.uint8
            shapes[sample.shape] += 1
    seen = np.array(doubts, np.uint8)
    _check_images(seen, dark)
    commonest = shapes.most_common(1)[0][0]
    train, test = (
        np.bincount(split.labels, minlength=len(source.classes)) for split in (source.train, source.test)
    )
    noticed = (f"Of the first {len(seen)}, {warning}" for warning in warnings_about(seen, settings))
    subjects = source.train.subjects
    if subjects and not len(subjects.table[0]):
        set_aside.insert(0, "No training record has a subject, so a request for a person would find nothing.")
    return DataOutline(
        classes=source.classes,
        train=tuple(train.tolist()),
        test=tuple(test.tolist()),
        shape=commonest if ready or sequence else (3 if colour else 1, *commonest),
        ready=ready,
        columns=source.input_columns,
        sequence=sequence,
        eight_bits=eight_bits,
        warnings=tuple(map(_printable, (*source.warnings, *noticed, *set_aside[:3]))),
        skipped=tuple(map(_printable, source.skipped[:_MOST_SKIPPED])),
    )


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _look(request: str) -> DataOutline:
    asked = Outlining.model_validate_json(request)
    source = open_source(asked.data, Path.cwd(), asked.need_test)
    result = outline(source, asked.preprocessing, asked.data.strict)
    if asked.sheet and result.sequence:
        raise InputError(f"--sheet draws images, and the data is {result.sequence}")
    if asked.sheet:
        from splitaudit_edge.contact_sheet import draw_sheet

        draw_sheet(source, asked.preprocessing, asked.sheet)
    return result


def answer(work: Callable[[str], Document]) -> int:
    """Does the work that this process's argument asks for, prints its result, and returns the exit code."""
    try:
        with contextlib.redirect_stdout(sys.stderr):  # A user's factory may print.
            result = work(sys.argv[1])
    except (InputError, ModuleNotFoundError) as error:
        print(_printable(str(error) if isinstance(error, InputError) else not_installed(error)))
        return InputError.exit_code
    print(result.model_dump_json())
    return 0


if __name__ == "__main__":
    sys.exit(answer(_look))

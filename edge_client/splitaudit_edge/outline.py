"""`python -m splitaudit_edge.outline REQUEST`: a data set's classes, counts and shape, as JSON.

The coordinator runs this in a process of its own, so that it never holds a sample.
"""

import contextlib
import sys
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image

from splitaudit_common.config import Preprocessing
from splitaudit_common.errors import InputError, not_installed
from splitaudit_common.evidence.description import DataOutline, Outlining
from splitaudit_edge.data.images import Doubt, check_one_scale, in_8_bits, warnings_about
from splitaudit_edge.data.opening import open_source
from splitaudit_edge.data.source import Source

_LOOKED_AT = 200
_MOST_SKIPPED = 1000
_COLOUR = Preprocessing(shape=(3, 1, 1))


def _check_images(doubts: np.ndarray, blank: bool) -> None:
    check_one_scale(doubts)
    if blank and (doubts & Doubt.DARK).any():
        raise InputError(
            "the images have 16 bits, but values so small that all would be black. "
            "Say which are black and white, as in --pixel-range 0,255."
        )


def outline(source: Source, settings: Preprocessing = _COLOUR) -> DataOutline:
    assert source.test is not None
    shapes: Counter[tuple[int, ...]] = Counter()
    doubts, colour, ready, blank = [], False, False, True
    for sample in source.train.subset(slice(_LOOKED_AT)).samples():
        if isinstance(sample, Image.Image):
            colour |= Image.getmodebase(sample.mode) != "L" and settings.alpha != "only"
            image, found = in_8_bits(sample, settings)
            doubts.append(found)
            blank &= image.getbbox() is None
            shapes[image.height, image.width] += 1
        else:
            ready = True
            shapes[sample.shape] += 1
    _check_images(seen := np.array(doubts, np.uint8), blank)
    shape = shapes.most_common(1)[0][0]
    train, test = (np.bincount(s.labels, minlength=len(source.classes)) for s in (source.train, source.test))
    noticed = (f"Of the first {len(seen)}, {each}" for each in warnings_about(seen, settings))
    return DataOutline(
        classes=source.classes,
        train=tuple(train.tolist()),
        test=tuple(test.tolist()),
        shape=shape if ready else (3 if colour else 1, *shape),
        ready=ready,
        warnings=tuple(map(_printable, (*source.warnings, *noticed))),
        skipped=tuple(map(_printable, source.skipped[:_MOST_SKIPPED])),
    )


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()


def main() -> int:
    try:
        with contextlib.redirect_stdout(sys.stderr):  # a user's factory may print
            asked = Outlining.model_validate_json(sys.argv[1])
            source = open_source(asked.data, Path.cwd(), asked.need_test)
            result = outline(source, asked.preprocessing)
            if asked.sheet:
                from splitaudit_edge.contact_sheet import draw_sheet

                draw_sheet(source, asked.preprocessing, asked.sheet)
    except (InputError, ModuleNotFoundError) as error:
        print(_printable(str(error) if isinstance(error, InputError) else not_installed(error)))
        return InputError.exit_code
    print(result.model_dump_json())
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""`python -m splitaudit_edge.outline CONFIG NEED_TEST`: a data set's classes, counts and shape, as JSON.

The coordinator runs this in a process of its own, so that it never holds a sample.
"""

import contextlib
import sys
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image

from splitaudit_common.config import DataConfig
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.description import DataOutline
from splitaudit_edge.data.opening import open_source
from splitaudit_edge.data.source import Source

_LOOKED_AT = 200


def outline(source: Source) -> DataOutline:
    assert source.test is not None
    shapes: Counter[tuple[int, ...]] = Counter()
    colour = ready = False
    for sample in source.train.subset(slice(_LOOKED_AT)).samples():
        if isinstance(sample, Image.Image):
            colour |= Image.getmodebase(sample.mode) != "L"
            shapes[sample.height, sample.width] += 1
        else:
            ready = True
            shapes[sample.shape] += 1
    shape = shapes.most_common(1)[0][0]
    train, test = (np.bincount(s.labels, minlength=len(source.classes)) for s in (source.train, source.test))
    return DataOutline(
        classes=source.classes,
        train=tuple(train.tolist()),
        test=tuple(test.tolist()),
        shape=shape if ready else (3 if colour else 1, *shape),
        ready=ready,
        warnings=source.warnings,
    )


def main() -> int:
    try:
        with contextlib.redirect_stdout(sys.stderr):  # a user's factory may print
            config = DataConfig.model_validate_json(sys.argv[1])
            result = outline(open_source(config, Path.cwd(), need_test=sys.argv[2] == "1"))
    except InputError as error:
        print(error)
        return error.exit_code
    print(result.model_dump_json())
    return 0


if __name__ == "__main__":
    sys.exit(main())

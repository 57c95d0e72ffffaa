"""`python -m splitaudit_edge.marked_copy REQUEST` writes a data set with its marks, to train on elsewhere.

The coordinator runs this in a process of its own, so that it never holds a sample.
"""

import itertools
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from splitaudit_common.evidence.description import MarkedCopy, Marking
from splitaudit_common.files import replacing
from splitaudit_edge.data.arrays import stored_shape
from splitaudit_edge.data.opening import open_source
from splitaudit_edge.data.source import Array, Split
from splitaudit_edge.marks import MarkKey
from splitaudit_edge.outline import answer
from splitaudit_edge.preprocessing import fit


def _as_stored(sample: Array, stored: tuple[int, ...]) -> Array:
    """Puts the axes back as an npz file had them, so that the user's own code can read the copy."""
    moved = (
        (sample.transpose(2, 0, 1), sample.transpose(1, 2, 0), sample[:, :, 0]) if sample.ndim == 3 else ()
    )
    return next(
        (form for form in (sample, *moved) if form.shape == stored and form.size == sample.size), sample
    )


def _write(archive: zipfile.ZipFile, name: str, rows: Iterator[Array], count: int) -> Array:
    """Writes an array a row at a time, since all of it may not fit in memory. Returns the first row."""
    first = next(rows)
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        header = {"descr": first.dtype.str, "fortran_order": False, "shape": (count, *first.shape)}
        np.lib.format.write_array_header_2_0(member, header)
        for row in itertools.chain([first], rows):
            member.write(row.tobytes())
    return first


def write_marked_copy(asked: Marking) -> MarkedCopy:
    source, key = open_source(asked.data, Path.cwd(), need_test=False), MarkKey.read(asked.key, make=True)
    assert source.test is not None
    stored = stored_shape(Path(asked.data.source))

    def samples(split: Split) -> Iterator[Array]:
        for sample in split.samples():
            array = fit(sample, asked.preprocessing)
            yield _as_stored(key.marked(array[None])[0] if split is source.train else array, stored)

    with replacing(asked.out) as file, zipfile.ZipFile(file, "w") as archive:
        for name, split in (("test", source.test), ("train", source.train)):
            if len(split):
                example = _write(archive, f"x_{name}", samples(split), len(split))
                with archive.open(f"y_{name}.npy", "w") as member:
                    np.save(member, split.labels.astype(np.int64))
        with archive.open("classes.npy", "w") as member:
            np.save(member, np.array(source.classes))
    return MarkedCopy(
        marked=len(source.train),
        unmarked=len(source.test),
        shape=example.shape,
        dtype=example.dtype.name,
        key_fingerprint=key.fingerprint,
    )


if __name__ == "__main__":
    sys.exit(answer(lambda request: write_marked_copy(Marking.model_validate_json(request))))

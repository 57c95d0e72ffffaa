"""An edge keeps a list of its samples at the last scan, by which it tells how its data has changed since."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from splitaudit_common.errors import IntegrityError
from splitaudit_common.files import write_atomically
from splitaudit_edge.contents import HASH
from splitaudit_edge.data.source import Array
from splitaudit_edge.splits import DecodedSplit

FILE = "last-scan.bin"
FORMAT = b"splitaudit scan 1"
ROW = np.dtype(
    [
        ("hash", HASH),
        ("label", "<i4"),
        ("key", "<u8"),  # This is the key of a file's path without its suffix, or a row's number.
        ("apart", "?"),  # It is a row of a test split that has numbers of its own.
        ("trainable", "?"),  # It is a training sample, and can be read.
        ("blank", "?"),
    ]
)


@dataclass(frozen=True)
class Scan:
    rows: Array
    shortfall: int = 0  # `rows` has this many fewer training samples than when the edge last trained.
    renumbered: float = 0  # At this time a scan last found that rows may have changed their numbers.


def rows_of(splits: Sequence[DecodedSplit]) -> Array:
    """Returns a scan's row for each sample. `splits` are the training and the test split."""
    parts = [np.zeros(len(split), ROW) for split in splits]
    for rows, split in zip(parts, splits, strict=True):
        rows["hash"], rows["label"], rows["key"] = split.hashes, split.labels, split.stem_keys
        rows["apart"], rows["blank"] = bool(split.prefix), split.notes["blank"]
    parts[0]["trainable"] = ~splits[0].unreadable
    return np.concatenate(parts)


def read_scan(path: Path) -> Scan | None:
    if not path.exists():
        return None
    try:
        heading, shortfall, renumbered, rows = path.read_bytes().split(b"\n", 3)
        if heading != FORMAT:
            raise ValueError("it has another format")
        return Scan(np.frombuffer(rows, ROW), int(shortfall), float(renumbered))
    except ValueError as error:
        raise IntegrityError(f"{path} is damaged ({error}). Put it back, or delete it.") from error


def write_scan(scan: Scan, path: Path) -> None:
    numbers = f"{scan.shortfall}\n{scan.renumbered}".encode()
    write_atomically(path, b"\n".join([FORMAT, numbers, scan.rows.tobytes()]), 0o600)

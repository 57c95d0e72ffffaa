"""A selection holds the samples that one pass may choose from."""

from dataclasses import dataclass

import numpy as np

from splitaudit_common.errors import InputError
from splitaudit_edge.data.source import Array
from splitaudit_edge.splits import DecodedSplit, digest_of_samples


@dataclass(frozen=True)
class Selection:
    train: DecodedSplit
    test: DecodedSplit  # With --holdout, new files move samples from one split to the other.
    places: Array  # These are positions in `train` followed by `test`.
    hashes: Array
    labels: Array
    erased: Array  # This marks the samples that are to be unlearnt.
    usable: Array  # This marks those that nothing excludes but the request which is being unlearnt.

    def of_part(self, part: str) -> Array:
        return {"forget": self.erased, "retain": ~self.erased}.get(part, np.ones_like(self.erased))

    def rows(self, part: str) -> Array:
        wanted = self.of_part(part)
        rows, barred = np.flatnonzero(wanted & self.usable), int((wanted & ~self.usable).sum())
        if len(rows) < 2:
            besides = f", besides {barred} on the exclusion list" if barred else ""
            raise InputError(
                f"its {part} set has {len(rows)} training samples{besides}, and a pass needs two or more"
            )
        return rows

    def read(self, rows: Array) -> Array:
        places = self.places[rows] - len(self.train)
        if places.max() < 0:
            return self.train.read(self.places[rows])
        return np.concatenate(
            [(self.train if place < 0 else self.test).read(place[None]) for place in places]
        )

    def digest(self, rows: Array) -> str:
        return digest_of_samples(self.hashes[rows], self.labels[rows])

"""What an edge reports about the state of its data, for `status` and before a training or an erasure."""

from collections.abc import Sequence

import numpy as np

from splitaudit_common.evidence.requests import DataReport
from splitaudit_edge.classes import UNKNOWN
from splitaudit_edge.dataset import EdgeDataset
from splitaudit_edge.exclusions import covered
from splitaudit_edge.originals import Originals

EXAMPLES = 5


def describe_loss(data: EdgeDataset) -> str:
    """Returns why the edge counts as away and what can be done about it, or nothing if it does not."""
    name = data.config.name
    advice = f"Bring the data back or, if it has gone for good, run: splitaudit attest --accept-loss {name}"
    return data.loss and f"{data.loss}, so it counts as away. {advice}"


def _new_classes(data: EdgeDataset) -> dict[str, int]:
    """Erased samples do not count, so that an erased class under a new name is not taken for a new one."""
    train = data.held[0]
    is_new = (train.labels == UNKNOWN) | (train.labels >= len(data.config.model.classes))
    usable = ~covered(data.exclusions.values(), train.hashes, train.labels)
    labels, counts = np.unique(train.split.labels[is_new & usable], return_counts=True)
    names = (data.source.classes[label].encode(errors="replace").decode() for label in labels)
    return dict(zip(names, counts.tolist(), strict=True))


def report_on(data: EdgeDataset, count_originals_of: Sequence[str]) -> DataReport:
    """`data` must have been decoded."""
    exclusions = data.exclusions
    originals = {
        name: Originals(exclusion, data.covered_by(exclusion))
        for name, exclusion in exclusions.items()
        if exclusion.altered or name in count_originals_of
    }
    reasons = [*data.source.set_aside, *(reason for split in data.splits for reason in split.reasons())]
    return DataReport(
        lost=describe_loss(data),
        set_aside=len(data.source.set_aside) + sum(int(split.unreadable.sum()) for split in data.splits),
        set_aside_examples=tuple(reason.encode(errors="replace").decode() for reason in reasons[:EXAMPLES]),
        new_classes=_new_classes(data),
        moved=tuple(
            name for name, each in exclusions.items() if not data.loss and data.has_lost_track_of(each)
        ),
        altered={name: len(each.altered) for name, each in originals.items() if each.altered},
        unplaced={name: each.unplaced for name, each in exclusions.items() if each.unplaced},
        originals={name: len(each) for name, each in originals.items() if name in count_originals_of},
    )

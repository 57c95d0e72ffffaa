"""What an edge reports about the state of its data, for `status` and before a training or an erasure."""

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


def _with_originals(data: EdgeDataset) -> dict[str, Originals]:
    """A site may have thousands of requests, so each is held against only the samples that any covers."""
    exclusions = data.exclusions
    erased = [split.subset(covered(exclusions.values(), split.hashes, split.labels)) for split in data.splits]
    unlisted = data.source.unlisted() if any(each.stems for each in exclusions.values()) else ()
    found = {
        name: Originals(
            each, [part.subset(covered([each], part.hashes, part.labels)) for part in erased], unlisted
        )
        for name, each in exclusions.items()
    }
    return {name: originals for name, originals in found.items() if len(originals)}


def report_on(data: EdgeDataset) -> DataReport:
    """`data` must have been decoded."""
    exclusions, originals = data.exclusions, _with_originals(data)
    reasons = [*data.source.set_aside, *(reason for split in data.splits for reason in split.reasons())]
    return DataReport(
        lost=describe_loss(data),
        set_aside=len(data.source.set_aside) + sum(int(split.unreadable.sum()) for split in data.splits),
        set_aside_examples=tuple(reason.encode(errors="replace").decode() for reason in reasons[:EXAMPLES]),
        new_classes=_new_classes(data),
        moved=tuple(
            name for name, each in exclusions.items() if not data.loss and data.has_lost_track_of(each)
        ),
        altered={name: each.in_doubt for name, each in originals.items() if each.in_doubt},
        unplaced={name: each.unplaced for name, each in exclusions.items() if each.unplaced},
        originals={name: len(each) for name, each in originals.items()},
    )

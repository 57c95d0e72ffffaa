"""Reports on the state of an edge's data, for `status` and before a training or an erasure."""

import numpy as np

from splitaudit_common.evidence.requests import DataReport
from splitaudit_common.tables import heading
from splitaudit_edge.classes import UNKNOWN
from splitaudit_edge.contents import from_hex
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
    """Counts the training samples of each class that node.toml does not list.

    Erased samples do not count, so that an erased class under a new name is not taken for a new one.
    """
    train = data.held[0]
    is_new = (train.labels == UNKNOWN) | (train.labels >= len(data.config.model.classes))
    usable = ~covered(data.exclusions.values(), train.hashes, train.labels)
    labels, counts = np.unique(train.split.labels[is_new & usable], return_counts=True)
    names = (data.source.classes[label].encode(errors="replace").decode() for label in labels)
    return dict(zip(names, counts.tolist(), strict=True))


def _with_originals(data: EdgeDataset) -> dict[str, Originals]:
    """Returns the originals of each request that still has some.

    A site may have thousands of requests, so each is compared with only the samples that any of them covers.
    """
    exclusions = data.exclusions
    erased = [split.subset(covered(exclusions.values(), split.hashes, split.labels)) for split in data.splits]
    unlisted = data.source.unlisted() if any(exclusion.stems for exclusion in exclusions.values()) else ()
    remaining = {}
    for name, exclusion in exclusions.items():
        parts = [part.subset(covered([exclusion], part.hashes, part.labels)) for part in erased]
        originals = Originals(exclusion, parts, unlisted)
        if len(originals):
            remaining[name] = originals
    return remaining


def report_on(data: EdgeDataset) -> DataReport:
    """Returns the report on `data`, which must have been decoded."""
    exclusions, originals = data.exclusions, _with_originals(data)
    reasons = [*data.source.set_aside, *(reason for split in data.splits for reason in split.reasons())]
    altered = {name: remaining.in_doubt - remaining.look_alikes for name, remaining in originals.items()}
    look_alikes = {
        name: remaining.look_alikes for name, remaining in originals.items() if remaining.look_alikes
    }
    return DataReport(
        lost=describe_loss(data),
        set_aside=len(data.source.set_aside) + sum(int(split.unreadable.sum()) for split in data.splits),
        set_aside_examples=tuple(reason.encode(errors="replace").decode() for reason in reasons[:EXAMPLES]),
        new_classes=_new_classes(data),
        moved=tuple(
            name
            for name, exclusion in exclusions.items()
            if not data.loss and data.has_lost_track_of(exclusion)
        ),
        columns=tuple(data.splits[0].split.columns),
        subject_column=heading(data.config.data.subject_column if data.config.data else ""),
        knows_subjects=data.knows_subjects,
        altered={name: count for name, count in altered.items() if count},
        look_alikes=look_alikes,
        crowded=tuple(name for name in look_alikes if exclusions[name].crowded),
        unreported=tuple(name for name, exclusion in exclusions.items() if exclusion.unreported),
        gains={name: exclusion.gained for name, exclusion in exclusions.items() if exclusion.gained},
        late_rosters={
            name: data.rosters_listing(from_hex(exclusion.late))
            for name, exclusion in exclusions.items()
            if exclusion.late
        },
        unplaced={name: exclusion.unplaced for name, exclusion in exclusions.items() if exclusion.unplaced},
        originals={name: len(remaining) for name, remaining in originals.items()},
    )

"""Turns the edges' signed sums into a test of the marks.

If a model never read a sample, then its mark and the opposite one are equally likely to be the true one. So
for any score, z = Σd / √Σd² exceeds t with a chance of at most exp(-t² / 2), by Hoeffding's inequality.
"""

import math
from collections.abc import Sequence

from splitaudit.judging.intervals import Estimate, Z
from splitaudit.judging.results import MarkTest
from splitaudit_common.evidence.answers import MarkSums

ERROR_RATE = 0.001  # At most this share of the models that never read the data are said to have its mark.
# These two were fixed on the tuning half of benchmarks/panel.
CLEARLY_SHOWN = 14.0  # A pass needs the before-state's z to be at least this.
QUIET = 2.8  # It needs the claim's to be under this.


def z_of(edges: Sequence[MarkSums]) -> list[float]:
    """Returns the size of each score's z. Every edge has marks of its own, so their sums add up."""
    totals: dict[str, tuple[float, float]] = {}
    for score, (total, squares) in (item for edge in edges for item in edge.sums.items()):
        so_far = totals.get(score, (0, 0))
        totals[score] = (so_far[0] + total, so_far[1] + squares)
    return [abs(total) / math.sqrt(squares) if squares else 0.0 for total, squares in totals.values()]


def limit_for(scores: int, error_rate: float) -> float:
    """Returns the z that chance alone gives at this rate, among so many scores and in either direction."""
    return math.sqrt(2 * math.log(2 * max(1, scores) / error_rate))


def judge_marks(
    before: Sequence[MarkSums],
    after: Sequence[MarkSums],
    served: Sequence[MarkSums],
    error_rate: float = ERROR_RATE,
) -> MarkTest:
    """Each argument has one answer for each edge that gave one."""
    then, in_jobs, as_served = z_of(before), z_of(after), z_of(served)
    limit = limit_for(len(in_jobs) + len(as_served), error_rate)
    shown, now = max(then, default=0.0), max((*in_jobs, *as_served), default=0.0)
    left = None
    if shown > limit:
        left = Estimate(
            value=now / shown, low=max(0.0, now - limit) / shown, high=max(now, min(shown, now + Z)) / shown
        )
    return MarkTest(
        outcome="remains"
        if now > limit
        else "never-shown"
        if shown < CLEARLY_SHOWN
        else "gone"
        if now < QUIET
        else "faint",
        samples=sum(edge.samples for edge in after or served),
        before=shown if before else None,
        after=max(in_jobs, default=0.0),
        served=max(as_served, default=None),
        limit=limit,
        error_rate=error_rate,
        left=left,
    )

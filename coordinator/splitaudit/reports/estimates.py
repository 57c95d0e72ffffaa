"""Writes estimates and their intervals as text."""

from typing import TYPE_CHECKING

# These are imported only for their types, so that --help need not wait for them.
if TYPE_CHECKING:
    from splitaudit.judging.intervals import Estimate
    from splitaudit.judging.results import Trial


def within_interval(estimate: "Estimate") -> float:
    """Returns the value, clamped to its interval.

    A repair can overshoot, or do harm. Its interval is then that of the nearest real share.
    """
    return min(estimate.high, max(estimate.low, estimate.value))


def interval(estimate: "Estimate | None", digits: str = ".3f") -> str:
    if estimate is None:
        return "-"
    return f"{within_interval(estimate):{digits}} ({estimate.low:{digits}} to {estimate.high:{digits}})"


def recovered(trial: "Trial | None") -> str:
    return "-" if trial is None else "void" if trial.void else interval(trial.recovered, ".0%")

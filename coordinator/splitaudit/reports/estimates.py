"""Estimates as text."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # so that --help need not wait for them
    from splitaudit.judging.intervals import Estimate
    from splitaudit.judging.results import Trial


def within_interval(estimate: "Estimate") -> float:
    """A repair can overshoot, or do harm. Its interval is then that of the nearest real share."""
    return min(estimate.high, max(estimate.low, estimate.value))


def interval(estimate: "Estimate | None", digits: str = ".3f") -> str:
    if estimate is None:
        return "-"
    return f"{within_interval(estimate):{digits}} ({estimate.low:{digits}} to {estimate.high:{digits}})"


def recovered(trial: "Trial | None") -> str:
    return "-" if trial is None else "void" if trial.void else interval(trial.recovered, ".0%")

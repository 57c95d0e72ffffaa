"""Works out which repair explains a finding, and on which side of the cut the cause lies."""

from collections.abc import Sequence
from dataclasses import replace

from splitaudit.judging.evidence import BOTH
from splitaudit.judging.measures import buffers_moved
from splitaudit.judging.results import EdgeResult, Trial
from splitaudit.judging.rules.v1 import thresholds
from splitaudit.judging.rules.v1.experiment import Experiment
from splitaudit.judging.rules.v1.repairing import Attempt
from splitaudit.judging.rules.v1.repairs import REPAIRS
from splitaudit.judging.verdicts import REPAIRABLE, Verdict
from splitaudit_common.config import Side
from splitaudit_common.evidence.questions import Location


def _share(trial: Trial) -> float:
    """Without a before-state there are no shares, and the signal itself ranks the trials."""
    return trial.recovered.value if trial.recovered else trial.signal.value


def decisive(verdict: Verdict, trials: Sequence[Trial]) -> Trial | None:
    """Returns the repair that brought most back. Among near equals it is the first, which is the simplest."""
    usable = [trial for trial in trials if not trial.void]
    if verdict in REPAIRABLE:
        kind = "output" if verdict == "suppressed" else "normalisation"
        usable = [trial for trial in usable if REPAIRS[trial.repair].kind == kind]
    if verdict == "suppressed":
        usable = [trial for trial in usable if _share(trial) >= REPAIRS[trial.repair].threshold]
    best = min(1.0, max(map(_share, usable), default=0.0))
    return next((trial for trial in usable if _share(trial) >= best - thresholds.ABOUT_EQUAL), None)


def _only(sides: Sequence[Side]) -> Location:
    return sides[0] if len(sides) == 1 else "joint"


def one_sided_attempts(experiment: Experiment, result: EdgeResult) -> list[Attempt]:
    """Returns the decisive repair on each side alone, where `locate` needs that to name a side."""
    best, measures = result.decisive, result.measures
    if result.verdict not in REPAIRABLE or not (best and measures and measures.delta_theta):
        return []
    wanted = (best.repair, "joint", best.aligned)
    joint = [
        attempt
        for attempt in experiment.attempts
        if (attempt.repair.name, attempt.location, attempt.aligned) == wanted
    ]
    return [replace(attempt, location=side) for attempt in joint for side in BOTH]


def locate(experiment: Experiment, result: EdgeResult) -> Location | None:
    """Returns the side that explains the result, as docs/reference/measures.md defines `location`."""
    best, measures, before, after = result.decisive, result.measures, experiment.before, experiment.after
    changed = [side for side in BOTH if after.of(side) != before.of(side) or not experiment.has_before]
    if measures and not measures.delta_theta:
        moved = buffers_moved(measures)
        return _only(moved) if moved else None
    if result.verdict not in REPAIRABLE or best is None:
        return _only(changed) if changed and measures else None
    rises = {
        trial.location: trial.signal.value - trial.gain - result.after.value
        for trial in result.trials
        if (trial.repair, trial.aligned) == (best.repair, best.aligned) and not trial.void
    }
    enough = thresholds.ONE_SIDE * rises.get("joint", rises[best.location])
    sufficient = [side for side in BOTH if side in rises and rises[side] >= enough]
    return _only(sufficient) if set(sufficient) <= set(changed) else "joint"

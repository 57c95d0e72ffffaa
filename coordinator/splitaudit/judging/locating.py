"""Which repair explains a finding, and on which side of the cut."""

from collections.abc import Sequence
from dataclasses import replace

from splitaudit.judging import verdicts as rules
from splitaudit.judging.evidence import BOTH
from splitaudit.judging.hearing import Hearing
from splitaudit.judging.judgement import Judgement, Trial
from splitaudit.judging.measures import buffers_moved
from splitaudit.judging.repairs import Attempt
from splitaudit_common.config import Side
from splitaudit_common.evidence.questions import Location

REPAIRABLE = ("phantom", "partly-phantom", "suppressed")
_ABOUT_EQUAL = 0.03


def _share(trial: Trial) -> float:
    """Without a before-state there are no shares, and the signal itself ranks the trials."""
    return trial.recovered.value if trial.recovered else trial.signal.value


def decisive(verdict: rules.Verdict, trials: Sequence[Trial]) -> Trial | None:
    """Of repairs that do about equally well, the simplest, which comes first."""
    usable = [trial for trial in trials if not trial.void]
    if verdict == "suppressed":
        usable = [
            t for t in usable if t.repair in rules.SUPPRESSED and _share(t) >= rules.SUPPRESSED[t.repair]
        ]
    elif verdict in REPAIRABLE:
        usable = [trial for trial in usable if trial.repair in rules.NORMALISATION]
    best = min(1.0, max(map(_share, usable), default=0.0))
    return next((trial for trial in usable if _share(trial) >= best - _ABOUT_EQUAL), None)


def _changed(hearing: Hearing) -> list[Side]:
    return [
        side for side in BOTH if hearing.after.of(side) != hearing.before.of(side) or not hearing.has_before
    ]


def _only(sides: Sequence[Side]) -> Location:
    return sides[0] if len(sides) == 1 else "joint"


def one_sided_attempts(hearing: Hearing, judgement: Judgement) -> list[Attempt]:
    """What `locate` needs beyond the first round."""
    best, measures = judgement.decisive, judgement.measures
    if judgement.verdict not in REPAIRABLE or not (best and measures and measures.delta_theta):
        return []
    wanted = (best.repair, "joint", best.aligned)
    joint = [each for each in hearing.attempts if (each.repair, each.location, each.aligned) == wanted]
    return [replace(each, location=side) for each in joint for side in BOTH]


def locate(hearing: Hearing, judgement: Judgement) -> Location | None:
    best, measures, changed = judgement.decisive, judgement.measures, _changed(hearing)
    if measures and not measures.delta_theta:
        moved = buffers_moved(measures)
        return _only(moved) if moved else None
    if judgement.verdict not in REPAIRABLE or best is None:
        return _only(changed) if changed and measures else None
    rises = {
        trial.location: trial.signal.value - trial.gain - judgement.after.value
        for trial in judgement.trials
        if (trial.repair, trial.aligned) == (best.repair, best.aligned) and not trial.void
    }
    enough = rules.ONE_SIDE * rises.get("joint", rises[best.location])
    sufficient = [side for side in BOTH if side in rises and rises[side] >= enough]
    return _only(sufficient) if set(sufficient) <= set(changed) else "joint"

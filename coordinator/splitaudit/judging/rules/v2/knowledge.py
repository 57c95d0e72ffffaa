"""Three measures of what a model still knows of a class. None needs a tensor of the before-state to fit."""

import math
from collections.abc import Sequence
from statistics import median, pvariance

from splitaudit.judging.intervals import Estimate, normal, wilson
from splitaudit.judging.results import Gauge, Knowledge
from splitaudit.judging.rules.v2 import thresholds
from splitaudit.judging.rules.v2.experiment import Experiment
from splitaudit_common.evidence.answers import Footprints
from splitaudit_common.evidence.questions import Pair


def _log_left(before: Footprints, after: Footprints, erased: Sequence[int]) -> list[dict[int, float]]:
    """For each resample and class: the log of after over before, less its median among those that stay."""
    found = []
    for old, new in zip(before.squared, after.squared, strict=True):
        change = {c: math.log(b / a) / 2 for c, a, b in zip(before.classes, old, new, strict=True)}
        usual = median(each for label, each in change.items() if label not in erased)
        found.append({label: each - usual for label, each in change.items()})
    return found


def footprint_left(before: Footprints, after: Footprints, erased: Sequence[int], label: int) -> Gauge:
    """With the jackknife's interval."""
    if not before.features:
        return Gauge(lacking="head")
    if label not in before.classes or len(set(before.classes) - set(erased)) < thresholds.FEWEST_STAYING:
        return Gauge(lacking="classes")
    if not (before.squared and after.squared) or before.features <= len(before.classes):
        return Gauge(lacking="features")
    whole, *resampled = (each[label] for each in _log_left(before, after, erased))
    logarithm = normal(whole, (len(resampled) - 1) * pvariance(resampled))
    return Gauge(claim=Estimate(**{end: math.exp(min(value, 50)) for end, value in logarithm}))


def measure_knowledge(
    experiment: Experiment, label: int, model: Pair, references: Sequence[Pair] = ()
) -> Knowledge:
    erased, before = experiment.forget.classes, experiment.footprints(experiment.before)
    counts = experiment.forgotten(label, experiment.before)
    known = counts.both + counts.lost

    def footprint(pair: Pair) -> Gauge:
        return footprint_left(before, experiment.footprints(pair), erased, label)

    def unmuted(pair: Pair) -> Gauge:
        return Gauge(claim=wilson(experiment.tally(pair).unmuted[erased.index(label)], known))

    def relearnt(pair: Pair) -> Gauge:
        if (pair, label) not in experiment.relearnt:
            return Gauge(lacking="samples")
        right = experiment.forgotten(label, experiment.relearnt[pair, label])
        return Gauge(claim=wilson(right.both + right.gained, known))

    gauges = {}
    for measure in (footprint, unmuted, relearnt):
        others = tuple(each.claim.value for each in map(measure, references) if each.claim)
        gauges[measure.__name__] = measure(model).model_copy(update={"references": others})
    left = _log_left(before, experiment.footprints(model), erased)[0] if gauges["footprint"].claim else {}
    return Knowledge(
        **gauges, staying={c: math.exp(min(each, 50)) for c, each in left.items() if c not in erased}
    )

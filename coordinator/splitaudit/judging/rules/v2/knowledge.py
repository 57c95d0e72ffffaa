"""Measures in three ways what a model still knows of a class.

None of the three copies a tensor from the before-state, so reordering channels does not defeat them.
"""

import math
from collections.abc import Sequence
from statistics import median, pvariance

from splitaudit.judging.intervals import Estimate, normal, wilson
from splitaudit.judging.results import Gauge, Knowledge
from splitaudit.judging.rules.v2 import thresholds
from splitaudit.judging.rules.v2.experiment import Experiment
from splitaudit_common.evidence.answers import Footprints
from splitaudit_common.evidence.questions import Pair


def _log_shares(before: Footprints, after: Footprints, erased: Sequence[int]) -> list[dict[int, float]]:
    """Returns, for each resample and class, the logarithm of the share of its footprint that is left.

    The median over the classes that stay is subtracted, since a new model moves every footprint.
    """
    resamples = []
    for old, new in zip(before.squared, after.squared, strict=True):
        change = {c: math.log(b / a) / 2 for c, a, b in zip(before.classes, old, new, strict=True)}
        usual = median(log_ratio for label, log_ratio in change.items() if label not in erased)
        resamples.append({label: log_ratio - usual for label, log_ratio in change.items()})
    return resamples


def footprint_left(before: Footprints, after: Footprints, erased: Sequence[int], label: int) -> Gauge:
    """Returns the share of the class's footprint that is left, with the jackknife's interval."""
    if not before.features:
        return Gauge(lacking="head")
    if label not in before.classes or len(set(before.classes) - set(erased)) < thresholds.FEWEST_STAYING:
        return Gauge(lacking="classes")
    if not (before.squared and after.squared) or before.features <= len(before.classes):
        return Gauge(lacking="features")
    whole, *resampled = (resample[label] for resample in _log_shares(before, after, erased))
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
        others = tuple(gauge.claim.value for gauge in map(measure, references) if gauge.claim)
        gauges[measure.__name__] = measure(model).replacing(references=others)
    shares = _log_shares(before, experiment.footprints(model), erased)[0] if gauges["footprint"].claim else {}
    return Knowledge(
        **gauges, staying={c: math.exp(min(share, 50)) for c, share in shares.items() if c not in erased}
    )

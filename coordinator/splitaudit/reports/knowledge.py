"""Puts into words what rules 2 measured of the knowledge that is left in a model."""

from splitaudit.judging.results import EdgeResult, Gauge, Knowledge, ReferenceUse, Tails
from splitaudit.reports.estimates import interval

MEASURES = {
    "footprint": "the class's footprint that is left in the features",
    "unmuted": "the old accuracy that returns when the class's score is raised",
    "relearnt": "the old accuracy that returns after a few steps on five samples",
}
_LACKING = {
    "head": "the scores come from no linear layer",
    "classes": "it needs ten test samples of the class, and of each of three that stay",
    "features": "the features are too few, or too alike, to hold every class apart",
    "samples": "the edge holds too few training samples",
}
_UNFIT = {
    "same": "it answers just as the claim does",
    "weak": "it is far less accurate than the before-state on retained data",
    "knows": "it still knows the class itself",
    "derived": "the log shows that it was made from the before-state",
}
# This lists the measures that each check looks at.
_LOOKS_AT = {
    "footprint_remains": ("footprint",),
    "unmuting_brings_it_back": ("unmuted",),
    "relearns_at_once": ("relearnt",),
    "knows_more_than_references": tuple(MEASURES),
    "knows_less_than_references": tuple(MEASURES),
}


def span(gauge: Gauge) -> str:
    """Returns the range of the references' values as text, or a dash if there are none."""
    ends = [f"{end(gauge.references):.2f}" for end in (min, max)] if gauge.references else ["-"]
    return " to ".join(dict.fromkeys(ends))


def rows(knowledge: Knowledge) -> list[tuple[str, str, str]]:
    """Returns a row for each measure, with its name, the claim's value and the references' range."""
    gauges: dict[str, Gauge] = {name: getattr(knowledge, name) for name in MEASURES}
    return [
        (name, interval(gauge.claim, ".2f") if gauge.claim else "does not apply", span(gauge))
        for name, gauge in gauges.items()
        if gauge.claim or gauge.lacking
    ]


def figures(result: EdgeResult, outcome: str) -> str:
    """Describes the measures behind the checks that had this outcome."""
    names = [
        name for check, actual in result.checks if actual == outcome for name in _LOOKS_AT.get(check, ())
    ]
    clauses = []
    for name in dict.fromkeys(names):
        gauge: Gauge = getattr(result.knowledge, name)
        others = f", against {span(gauge)} in the references" if gauge.references else ""
        if gauge.claim:
            clauses.append(f"{MEASURES[name]} is {interval(gauge.claim, '.2f')}{others}")
    return "; ".join(clauses)


def tails_line(tails: Tails) -> str:
    rates = ", ".join(
        f"{interval(estimate, '.1%')} at {rate}" for rate, estimate in tails.true_positives.items()
    )
    caught = f" Records caught, by false-positive rate: {rates}." if rates else ""
    method = "Calibrated by the references" if tails.calibrated else "By loss alone"
    return f"{method}: AUC {interval(tails.auc)}.{caught}"


def _on_reference(number: int, use: ReferenceUse) -> str:
    if use.unfit:
        return f"Reference {number} does not count: {_UNFIT[use.unfit]}."
    if use.logged:
        return ""
    return f"Reference {number} is no logged retrain. It is taken on trust, so no receipt can rest on it."


def remarks(result: EdgeResult) -> list[str]:
    gauges = [(name, getattr(result.knowledge, name)) for name in MEASURES] if result.knowledge else []
    lines = [
        f"The measure `{name}` does not apply: {_LACKING[gauge.lacking]}."
        for name, gauge in gauges
        if gauge.lacking
    ]
    if gauges and result.retrained:
        lines.append(
            "A logged retrain is itself a reference, so footprint, unmuted and relearnt decide nothing."
        )
    # Under rules 3 a reference can give no pass, so it does not matter whether one is taken on trust.
    uses = [(number, use) for number, use in enumerate(result.references, 1) if use.unfit or not result.proof]
    on_references = [_on_reference(number, use) for number, use in uses]
    return lines + [remark for remark in on_references if remark]

"""What rules 2 measured, in words."""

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
# The measures that each check looks at.
_LOOKS_AT = {
    "footprint_remains": ("footprint",),
    "unmuting_brings_it_back": ("unmuted",),
    "relearns_at_once": ("relearnt",),
    "knows_more_than_references": tuple(MEASURES),
    "knows_less_than_references": tuple(MEASURES),
}


def span(gauge: Gauge) -> str:
    """Of the references."""
    ends = [f"{end(gauge.references):.2f}" for end in (min, max)] if gauge.references else ["-"]
    return " to ".join(dict.fromkeys(ends))


def rows(knowledge: Knowledge) -> list[tuple[str, str, str]]:
    """Each measure's name, the claim's value, and the references' range."""
    gauges: dict[str, Gauge] = {name: getattr(knowledge, name) for name in MEASURES}
    return [
        (n, interval(g.claim, ".2f") if g.claim else "does not apply", span(g)) for n, g in gauges.items()
    ]


def figures(result: EdgeResult, outcome: str) -> str:
    """The measures behind the checks that had this outcome."""
    names = [name for check, had in result.checks if had == outcome for name in _LOOKS_AT.get(check, ())]
    said = []
    for name in dict.fromkeys(names):
        gauge: Gauge = getattr(result.knowledge, name)
        others = f", against {span(gauge)} in the references" if gauge.references else ""
        if gauge.claim:
            said.append(f"{MEASURES[name]} is {interval(gauge.claim, '.2f')}{others}")
    return "; ".join(said)


def tails_line(tails: Tails) -> str:
    rates = ", ".join(f"{interval(found, '.1%')} at {rate}" for rate, found in tails.true_positives.items())
    caught = f" Records caught, by false-positive rate: {rates}." if rates else ""
    how = "Calibrated by the references" if tails.calibrated else "By loss alone"
    return f"{how}: AUC {interval(tails.auc)}.{caught}"


def _on_reference(number: int, use: ReferenceUse) -> str:
    if use.unfit:
        return f"Reference {number} does not count: {_UNFIT[use.unfit]}."
    return (
        ""
        if use.logged
        else f"Reference {number} is no logged retrain. It is taken on trust, so no receipt can rest on it."
    )


def remarks(result: EdgeResult) -> list[str]:
    gauges = [(name, getattr(result.knowledge, name)) for name in MEASURES] if result.knowledge else []
    found = [
        f"The measure `{name}` does not apply: {_LACKING[g.lacking]}." for name, g in gauges if g.lacking
    ]
    if gauges and result.retrained:
        found.append(
            "A logged retrain is itself a reference, so footprint, unmuted and relearnt decide nothing."
        )
    return found + [said for each in enumerate(result.references, 1) if (said := _on_reference(*each))]

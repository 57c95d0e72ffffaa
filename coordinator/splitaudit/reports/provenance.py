"""Puts the entries of a node's log into words."""

from collections.abc import Sequence

from splitaudit_common.errors import listing, short
from splitaudit_common.evidence.answers import Derived
from splitaudit_common.evidence.questions import Declare, Epoch, Forget, Initialise, Recalibration, Solve, Sum
from splitaudit_common.states.provenance import Entry

_ERASURE_STEPS = {
    "exclude": "excluded the data of",
    "unbar": "takes new records again from the subject of",
    "decide": "was given a decision on the look-alikes of",
    "lift": "no longer excludes the data of the cancelled",
    "purge": "deleted old states, optimisers and decoded copies for",
}


def forgotten(forget: Forget, classes: Sequence[str]) -> str:
    if forget.classes:
        return "class " + listing(
            [classes[label] if label < len(classes) else str(label) for label in forget.classes]
        )
    if forget == Forget():
        return "data that was never looked up"
    return f"the records {short(forget.records)}" if forget.records else f"the data of {forget.edge}"


def _source(part: str, forget: Forget, edge: str, classes: Sequence[str]) -> str:
    if part == "all" or forget == Forget():
        return f"all data of {edge}"
    return f"{part} data of {edge}, forgetting {forgotten(forget, classes)}"


def describe(entry: Entry, classes: Sequence[str]) -> str:
    """Returns an entry in words. For a change of buffers, it gives the source, count, order and layers."""
    if entry.event == "import":
        return f"imported with no history ({entry.note})"
    if entry.event == "snapshot":
        return "taken from memory, where it had changed with no logged cause"
    if entry.event == "activate":
        versions = listing([short(version) for version in entry.versions])
        versions = versions or "nothing"
        return f"serves {versions} ({entry.note})" if entry.note else f"serves {versions}"
    if entry.event == "backup":
        return f"copied to the backup {entry.note}"
    if entry.event == "export":
        return f"exported to {entry.note}"
    if entry.event in _ERASURE_STEPS:
        return f"{_ERASURE_STEPS[entry.event]} erasure request {entry.note}"
    if entry.fact is None or not isinstance(answer := entry.fact.answer, Derived):
        return "deleted" if entry.event == "drop" else entry.event
    question = entry.fact.question
    layers = f"statistics of {listing(answer.layers) or 'no layer'}"
    if isinstance(question, Recalibration):
        data = question.calibration
        order = "stored order" if data.estimator == "ema" else f"shuffled by seed {data.seed}"
        source = _source(data.part, data.forget, question.edge, classes)
        return f"recalibrated ({data.estimator}) on {source}: {answer.samples} samples, {order}; {layers}"
    if isinstance(question, Epoch):
        aim = f", forgetting {forgotten(question.forget, classes)}" if question.forget != Forget() else ""
        read = f"{answer.samples} samples, shuffled by seed {question.seed}"
        method = f"{question.method} ({question.phase})" if question.phase else question.method
        others = [other.edge for other in question.sources if question.steps and other.edge != question.edge]
        place = f"{question.edge}, together with {listing(others)}" if others else question.edge
        return f"{method}, pass {question.number + 1} on {place}{aim}: {read}; {layers}"
    if isinstance(question, Sum):
        return f"given the class {listing(question.added_classes)}, with the same weights"
    if isinstance(question, Solve):
        rosters = listing([f"{source.edge} (roster {short(source.roster)})" for source in question.sources])
        return f"head solved from the sums of {answer.samples} samples, on {rosters}"
    if isinstance(question, Initialise):
        vouched = f", but for {listing(question.declared)}, declared clean" if question.declared else ""
        return f"initialised from seed {question.seed}{vouched}"
    if isinstance(question, Declare):
        return f"a base from {question.source}, declared free of the site's data"
    return question.kind

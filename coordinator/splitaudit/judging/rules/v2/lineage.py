"""Decides whether the signed logs show a retrain from a clean start that never read the data."""

from splitaudit.judging.evidence import Evidence
from splitaudit.judging.history import Logs, never_read
from splitaudit_common.config import SERVER
from splitaudit_common.evidence.answers import Derived, TensorNames
from splitaudit_common.evidence.questions import Epoch, Forget, Initialise, Pair, Recalibration, Unseeded
from splitaudit_common.states.provenance import Entry

Start = tuple[str, Initialise, str]  # This is the node, what it was asked, and the state that it made.


def _inputs(node: str, entry: Entry) -> set[str]:
    """Returns the states that a step read, of both halves, since each half learns from the other."""
    question = entry.fact.question if entry.fact else None
    if isinstance(question, Epoch):
        return {*dict(question.pair).values(), question.edge_optimiser, question.server_optimiser} - {""}
    assert isinstance(question, Recalibration)
    return set(dict(question.pair).values()) if node == SERVER else {question.pair.edge}


def _starts(logs: Logs, forget: Forget) -> dict[str, set[Start]]:
    """Returns, for each state that was made without the data, the starts that it comes from."""
    starts: dict[str, set[Start]] = {}
    steps = []
    for node, entry in ((node, entry) for node, log in logs.items() for entry in log):
        if entry.event == "derive" and entry.fact and never_read(entry, forget):
            if isinstance(entry.fact.question, Initialise):
                starts[entry.state] = {(node, entry.fact.question, entry.state)}
            else:
                steps.append((entry.state, _inputs(node, entry)))
    while ready := [
        (state, inputs) for state, inputs in steps if state not in starts and inputs <= starts.keys()
    ]:
        starts |= {state: set().union(*(starts[source] for source in inputs)) for state, inputs in ready}
    return starts


def is_seeded(evidence: Evidence, start: Start) -> bool:
    """Has the node build a start again, and returns whether the seed decides every undeclared tensor.

    The log alone cannot show this, since a model's code may load tensors from a file.
    """
    node, question, state = start
    [again] = evidence.ask([(node, question)], Derived)
    [unseeded] = evidence.ask([(node, Unseeded())], TensorNames)
    return again.state == state and set(unseeded.names) <= set(question.declared)


def is_retrain(evidence: Evidence, logs: Logs, pair: Pair, forget: Forget, edge: str) -> bool:
    """Returns whether both halves come from seeded starts. `edge` rebuilds those of an edge that is away."""
    starts, away = _starts(logs, forget), {testimony.node for _, testimony in evidence.earlier}
    if not (pair.edge in starts and pair.server in starts):
        return False
    # Every start is asked about, so that the questions do not depend on the order of a set.
    asked = [
        (edge if node in away else node, question, state)
        for node, question, state in starts[pair.edge] | starts[pair.server]
    ]
    return all([is_seeded(evidence, start) for start in asked])  # noqa: C419

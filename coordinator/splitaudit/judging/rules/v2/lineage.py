"""Do the signed logs show a retrain from a clean start, which never read the data?"""

from splitaudit.judging.evidence import Evidence
from splitaudit.judging.history import Logs, never_read
from splitaudit_common.config import SERVER
from splitaudit_common.evidence.answers import Derived, TensorNames
from splitaudit_common.evidence.questions import Epoch, Forget, Initialise, Pair, Recalibration, Unseeded
from splitaudit_common.states.provenance import Entry

Start = tuple[str, Initialise, str]  # the node, what it was asked, and the state that it made


def _inputs(node: str, entry: Entry) -> set[str]:
    """Both halves, since a clean one learns from the other."""
    question = entry.fact.question if entry.fact else None
    if isinstance(question, Epoch):
        return {*dict(question.pair).values(), question.edge_optimiser, question.server_optimiser} - {""}
    assert isinstance(question, Recalibration)
    return set(dict(question.pair).values()) if node == SERVER else {question.pair.edge}


def _starts(logs: Logs, forget: Forget) -> dict[str, set[Start]]:
    """For each state that was made without the data, the starts that it comes from."""
    found: dict[str, set[Start]] = {}
    steps = []
    for node, entry in ((node, entry) for node, log in logs.items() for entry in log):
        if entry.event == "derive" and entry.fact and never_read(entry, forget):
            if isinstance(entry.fact.question, Initialise):
                found[entry.state] = {(node, entry.fact.question, entry.state)}
            else:
                steps.append((entry.state, _inputs(node, entry)))
    while ready := [
        (state, inputs) for state, inputs in steps if state not in found and inputs <= found.keys()
    ]:
        found |= {state: set().union(*(found[each] for each in inputs)) for state, inputs in ready}
    return found


def is_seeded(evidence: Evidence, start: Start) -> bool:
    """An older node logged any start as one from a seed. So the node builds it again, and says what it is."""
    node, question, state = start
    [again] = evidence.ask([(node, question)], Derived)
    [unseeded] = evidence.ask([(node, Unseeded())], TensorNames)
    return again.state == state and set(unseeded.names) <= set(question.declared)


def is_retrain(evidence: Evidence, logs: Logs, pair: Pair, forget: Forget, edge: str) -> bool:
    """`edge` builds a start again in place of one that is away."""
    starts, away = _starts(logs, forget), {testimony.node for _, testimony in evidence.earlier}
    if not (pair.edge in starts and pair.server in starts):
        return False
    # Every start is asked about, so that the questions do not depend on the order of a set.
    asked = [
        (edge if node in away else node, how, state)
        for node, how, state in starts[pair.edge] | starts[pair.server]
    ]
    return all([is_seeded(evidence, start) for start in asked])  # noqa: C419

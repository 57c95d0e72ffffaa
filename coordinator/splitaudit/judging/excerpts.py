"""The part of the nodes' logs that leads to some states, as the nodes sign it. It grows with the lineage."""

from collections.abc import Iterable, Sequence

from splitaudit.judging.evidence import Evidence
from splitaudit.judging.questions import VerifyQuestion
from splitaudit_common.config import SERVER, Side
from splitaudit_common.evidence.answers import Entry, Excerpt
from splitaudit_common.evidence.questions import Trace

Excerpts = dict[str, tuple[Entry, ...]]


def side_of(node: str) -> Side:
    return "server" if node == SERVER else "edge"


def traced(
    evidence: Evidence, edges: Sequence[str], on_edges: Iterable[str], on_server: Iterable[str]
) -> Excerpts:
    """Edges hand states on, so each is asked about every ancestor that any log names."""
    wanted: dict[Side, set[str]] = {"edge": set(on_edges), "server": set(on_server)}
    answered: dict[str, set[str]] = {node: set() for node in (SERVER, *edges)}
    found: dict[str, dict[int, Entry]] = {node: {} for node in answered}

    def note(node: str, excerpt: Excerpt) -> None:
        for entry in excerpt.entries:
            found.setdefault(node, {})[entry.index] = entry
            inputs = entry.inputs(side_of(node))
            answered.get(node, set()).update(inputs[side_of(node)])  # a node follows its own log to the end
            for side, states in inputs.items():
                wanted[side] |= states

    for _, testimony in evidence.earlier:
        for fact in testimony.facts:
            assert isinstance(fact.answer, Excerpt)
            note(testimony.node, fact.answer)
    while behind := [node for node in answered if wanted[side_of(node)] - answered[node]]:
        nodes = [SERVER] if SERVER in behind else behind  # its log names most of the edges' states
        asked = [
            (node, Trace(states=tuple(sorted(wanted[side_of(node)] - answered[node])))) for node in nodes
        ]
        for (node, question), excerpt in zip(asked, evidence.ask(asked, Excerpt), strict=True):
            answered[node].update(question.states)
            note(node, excerpt)
    return {node: tuple(entries[index] for index in sorted(entries)) for node, entries in found.items()}


def excerpts_for(evidence: Evidence, question: VerifyQuestion) -> Excerpts:
    versions = [*(each.version for each in question.after), *question.references]
    on_edges = [each.state_of(edge) for each in versions for edge in question.edges]
    return traced(evidence, question.edges, on_edges, [each.server for each in versions])

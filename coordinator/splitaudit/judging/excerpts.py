"""Collects the signed log entries that lead to some states.

A record holds these excerpts in place of whole logs, so its size grows with the lineage and not with the age
of the site.
"""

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
    """Returns each node's entries for the given states and all their ancestors.

    Edges hand states on to each other, so every edge is asked about every ancestor that any log names.
    """
    wanted: dict[Side, set[str]] = {"edge": set(on_edges), "server": set(on_server)}
    answered: dict[str, set[str]] = {node: set() for node in (SERVER, *edges)}
    by_index: dict[str, dict[int, Entry]] = {node: {} for node in answered}

    def note(node: str, excerpt: Excerpt) -> None:
        for entry in excerpt.entries:
            by_index.setdefault(node, {})[entry.index] = entry
            inputs = entry.inputs(side_of(node))
            # A node follows its own log to the end, so it need not be asked about these.
            answered.get(node, set()).update(inputs[side_of(node)])
            for side, states in inputs.items():
                wanted[side] |= states

    for _, testimony in evidence.earlier:
        for fact in testimony.facts:
            if isinstance(fact.answer, Excerpt):
                note(testimony.node, fact.answer)
    while unanswered := [node for node in answered if wanted[side_of(node)] - answered[node]]:
        # The server is asked first, since its log names most of the edges' states.
        nodes = [SERVER] if SERVER in unanswered else unanswered
        asked = [
            (node, Trace(states=tuple(sorted(wanted[side_of(node)] - answered[node])))) for node in nodes
        ]
        for (node, question), excerpt in zip(asked, evidence.ask(asked, Excerpt), strict=True):
            answered[node].update(question.states)
            note(node, excerpt)
    return {node: tuple(entries[index] for index in sorted(entries)) for node, entries in by_index.items()}


def excerpts_for(evidence: Evidence, question: VerifyQuestion) -> Excerpts:
    """Returns the entries that lead to the claims and to the references of a verification."""
    versions = [*(claimed.version for claimed in question.after), *question.references]
    on_edges = [version.state_of(edge) for version in versions for edge in question.edges]
    return traced(evidence, question.edges, on_edges, [version.server for version in versions])

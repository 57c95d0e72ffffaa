"""Reads from the signed logs, and from what the edges say of their rosters, whether a model read the data."""

from collections.abc import Iterable
from typing import Literal

from splitaudit.judging.evidence import Evidence
from splitaudit.judging.excerpts import side_of, traced
from splitaudit.judging.history import Logs
from splitaudit.judging.questions import VerifyQuestion
from splitaudit.judging.rules.v2.clean_states import question_of, reads_of, routes_without
from splitaudit.judging.rules.v2.lineage import is_seeded
from splitaudit.judging.site_summary import survey
from splitaudit_common.config import SERVER
from splitaudit_common.evidence.answers import Derived, Entry, Vouched
from splitaudit_common.evidence.questions import Declare, Epoch, Initialise, Pair, Vouch

Logged = tuple[str, Entry]  # This is a node's name, and an entry of its log.


def _entries(logs: Logs) -> list[Logged]:
    return [(node, entry) for node, log in logs.items() for entry in log]


def _ancestry(entries: Iterable[Logged], pair: Pair) -> list[Logged]:
    """Returns those of the entries that made a pair, or anything that went into it."""
    making: dict[str, list[Logged]] = {}
    for node, entry in entries:
        making.setdefault(entry.state, []).append((node, entry))
    found, waiting = list[Logged](), [pair.edge, pair.server]
    while waiting:
        for node, entry in making.pop(waiting.pop(), ()):
            found.append((node, entry))
            waiting += sorted(set().union(*entry.inputs(side_of(node)).values()))
    return found


class Lineages:
    """Holds what the logs show of every claim and reference of one verification."""

    def __init__(self, evidence: Evidence, question: VerifyQuestion, logs: Logs) -> None:
        self._evidence, self._question, self._entries = evidence, question, _entries(logs)
        vouched = self._vouched()
        self._free = {(edge, roster) for edge, answer in vouched for roster in answer.free}
        self._holding = {(edge, roster) for edge, answer in vouched for roster in answer.holding}
        seeded = {entry for node, entry in self._entries if self._is_seeded(node, entry)}
        self._routes = routes_without(self._entries, seeded, self._free - self._holding)

    def _vouched(self) -> list[tuple[str, Vouched]]:
        """Asks each edge about the rosters that it read, and adds what those that are away once said."""
        forget, reads = self._question.forget, set().union(*(reads_of(entry) for _, entry in self._entries))
        rosters = {
            edge: tuple(sorted(roster for reader, roster in reads if roster and reader == edge))
            for edge in self._question.edges
        }
        asked = [(edge, Vouch(forget=forget, rosters=own)) for edge, own in rosters.items() if own]
        vouched = list(zip((edge for edge, _ in asked), self._evidence.ask(asked, Vouched), strict=True))
        return vouched + [
            (testimony.node, fact.answer)
            for _, testimony in self._evidence.earlier
            for fact in testimony.facts
            if isinstance(fact.question, Vouch) and fact.question.forget == forget
            if isinstance(fact.answer, Vouched)
        ]

    def _is_seeded(self, node: str, entry: Entry) -> bool:
        """Has a start built again. Any edge can stand in for one that is away."""
        builder = node if node in (SERVER, *self._question.edges) else self._question.edges[0]
        start = question_of(entry)
        return isinstance(start, Initialise) and is_seeded(self._evidence, (builder, start, entry.state))

    def of(self, pair: Pair) -> Literal["never-read", "read", "unknown"]:
        if pair.edge in self._routes and pair.server in self._routes:
            return "never-read"
        has_read = any(reads_of(entry) & self._holding for _, entry in _ancestry(self._entries, pair))
        return "read" if has_read else "unknown"

    def bases(self, pair: Pair) -> tuple[str, ...]:
        """Returns the files that a clean pair started from, which only the operator vouches for."""
        starts = (question_of(entry) for _, entry in _ancestry(self._routes.values(), pair))
        return tuple(dict.fromkeys(start.source for start in starts if isinstance(start, Declare)))

    def declared(self, pair: Pair) -> tuple[str, ...]:
        """Does the same for the tensors that ignore the seed."""
        starts = (question_of(entry) for _, entry in _ancestry(self._routes.values(), pair))
        return tuple(
            dict.fromkeys(
                name for start in starts if isinstance(start, Initialise) for name in start.declared
            )
        )

    def may_have_read_unmarked(self, pair: Pair, before: Pair, edge: str) -> bool:
        """Returns whether the logs show a way for it to know the data and yet have none of its marks."""
        keys = {
            name: data.marks
            for name, data in survey(self._evidence, self._question.edges, self._question.forget).items()
        }
        ancestry = _ancestry(self._entries, pair)
        for node, entry in ancestry:
            step = entry.fact
            if (
                node != SERVER
                and step
                and isinstance(step.question, Epoch)
                and isinstance(step.answer, Derived)
            ):
                is_marked = step.answer.marks and step.answer.marks == keys.get(node)
                if not is_marked and (node, step.question.roster) not in self._free:
                    return True
        # A model that came from elsewhere, and got its marks only here, may have known the data already.
        earlier = _ancestry(_entries(traced(self._evidence, [edge], [before.edge], [before.server])), before)
        made_here = {entry.state for _, entry in (*ancestry, *earlier) if entry.fact}
        inherited = {entry.parent for _, entry in earlier if entry.parent} - made_here
        return bool(inherited & {pair.edge, pair.server, *(entry.parent for _, entry in ancestry)})

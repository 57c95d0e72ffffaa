"""Reads from the signed logs, and from what the edges say of their rosters, whether a model read the data."""

from collections.abc import Iterable, Mapping
from typing import Literal

from splitaudit.judging.evidence import Evidence
from splitaudit.judging.excerpts import side_of, traced
from splitaudit.judging.history import Logs
from splitaudit.judging.questions import VerifyQuestion
from splitaudit.judging.rules.v2.clean_states import question_of, reads_of, routes_without
from splitaudit.judging.rules.v2.lineage import is_seeded
from splitaudit_common.config import SERVER
from splitaudit_common.evidence.answers import Derived, Entry, Vouched
from splitaudit_common.evidence.questions import (
    Declare,
    Epoch,
    Initialise,
    Pair,
    Recalibration,
    Solve,
    Sum,
    Vouch,
)

Logged = tuple[str, Entry]  # This is a node's name, and an entry of its log.


def _entries(logs: Logs) -> list[Logged]:
    return [(node, entry) for node, log in logs.items() for entry in log]


def _ancestry(entries: Iterable[Logged], states: Iterable[str]) -> list[Logged]:
    """Returns those of the entries that made these states, or anything that went into them."""
    making: dict[str, list[Logged]] = {}
    for node, entry in entries:
        making.setdefault(entry.state, []).append((node, entry))
    found, waiting = list[Logged](), sorted(states)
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
        asked = [
            (edge, Vouch(forget=forget, rosters=own))
            for edge, own in rosters.items()
            if own or self._evidence.earlier
        ]
        vouched = list(zip((edge for edge, _ in asked), self._evidence.ask(asked, Vouched), strict=True))
        meanings = {answer.about for _, answer in vouched} - {""}
        return vouched + [
            (testimony.node, fact.answer)
            for _, testimony in self._evidence.earlier
            for fact in testimony.facts
            if isinstance(fact.question, Vouch) and fact.question.forget == forget
            if isinstance(fact.answer, Vouched) and fact.answer.about in meanings
        ]

    def _is_seeded(self, node: str, entry: Entry) -> bool:
        """Has a start built again. Any edge can stand in for one that is away."""
        builder = node if node in (SERVER, *self._question.edges) else self._question.edges[0]
        start = question_of(entry)
        return isinstance(start, Initialise) and is_seeded(self._evidence, (builder, start, entry.state))

    def _states(self, pair: Pair) -> set[str]:
        """Returns the states of the pair's whole version, since any edge's half may have read the data."""
        question = self._question
        versions = (*(claim.version for claim in question.after), *question.references)
        pairs = ([version.pair(edge) for edge in question.edges] for version in versions)
        return {
            state for whole in pairs if pair in whole for own in whole for state in (own.edge, own.server)
        } | {pair.edge, pair.server}

    def of(self, pair: Pair) -> Literal["never-read", "read", "unknown"]:
        if (states := self._states(pair)) <= self._routes.keys():
            return "never-read"
        has_read = any(reads_of(entry) & self._holding for _, entry in _ancestry(self._entries, states))
        return "read" if has_read else "unknown"

    def _starts(self, pair: Pair) -> list[object]:
        return [question_of(entry) for _, entry in _ancestry(self._routes.values(), self._states(pair))]

    def bases(self, pair: Pair) -> tuple[str, ...]:
        """Returns the files that a clean pair started from, which only the operator vouches for."""
        return tuple(
            dict.fromkeys(start.source for start in self._starts(pair) if isinstance(start, Declare))
        )

    def declared(self, pair: Pair) -> tuple[str, ...]:
        """Does the same for the tensors that ignore the seed."""
        seeds = (start for start in self._starts(pair) if isinstance(start, Initialise))
        return tuple(dict.fromkeys(name for seed in seeds for name in seed.declared))

    def _reads_unmarked(self, node: str, entry: Entry, keys: Mapping[str, str]) -> bool:
        """Returns whether a step may have read the data without the marks that the edges in `keys` test."""
        step, reads = question_of(entry), reads_of(entry)
        if reads <= self._free:
            return False
        if isinstance(step, Recalibration):  # It reads samples as they are.
            return (step.calibration.forget, step.calibration.part) != (self._question.forget, "retain")
        if isinstance(step, Sum | Solve):  # A head that is solved learns too little by heart to show a mark.
            return True
        assert isinstance(step, Epoch) and entry.fact is not None
        if node == SERVER or (node, step.roster) in self._free:
            return False
        # A sample that has changed since it was read had another mark then.
        is_marked = isinstance(entry.fact.answer, Derived) and entry.fact.answer.marks == keys.get(node)
        return not (is_marked and (node, step.roster) in self._holding)

    def may_have_read_unmarked(self, pair: Pair, before: Pair, edge: str, keys: Mapping[str, str]) -> bool:
        """Returns whether the logs show a way for it to know the data and yet have none of its marks."""
        ancestry = _ancestry(self._entries, self._states(pair))
        if any(self._reads_unmarked(node, entry, keys) for node, entry in ancestry):
            return True
        # A model that came from elsewhere, and got its marks only here, may have known the data already.
        logs = traced(self._evidence, [edge], [before.edge], [before.server])
        earlier = _ancestry(_entries(logs), (before.edge, before.server))
        made_here = {entry.state for _, entry in (*ancestry, *earlier) if entry.fact}
        inherited = {entry.parent for _, entry in earlier if entry.parent} - made_here
        return bool(inherited & {pair.edge, pair.server, *(entry.parent for _, entry in ancestry)})

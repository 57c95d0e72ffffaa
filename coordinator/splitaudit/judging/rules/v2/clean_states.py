"""Finds the states that never read a request's data, from the signed logs and the edges' signed rosters."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from splitaudit.judging.attestation import Attestation
from splitaudit.judging.evidence import Evidence
from splitaudit.judging.excerpts import Excerpts, side_of, traced
from splitaudit.judging.questions import ExactQuestion, Participants
from splitaudit.judging.rules.v2.lineage import is_seeded
from splitaudit.judging.site_summary import attestation_of
from splitaudit_common.config import SERVER
from splitaudit_common.evidence.answers import Accounted, Entry, StoreListing
from splitaudit_common.evidence.questions import (
    Account,
    Declare,
    Epoch,
    Initialise,
    Recalibration,
    Solve,
    Sum,
    TakeStock,
)


@dataclass(frozen=True)
class NodeAnswers:
    """Holds what the nodes signed at one visit. None of it depends on the request."""

    time: datetime
    roll: Participants
    attestation: Attestation
    stocks: dict[str, StoreListing]
    logs: Excerpts
    seeded: set[Entry]  # These starts were built again from their seed, and came out the same.

    def entries(self) -> Iterator[tuple[str, Entry]]:
        return ((node, entry) for node, log in self.logs.items() for entry in log)


@dataclass(frozen=True)
class VerifiedConfirmation:
    """Holds the nodes' answers at one visit, with each edge's account of one request."""

    nodes: NodeAnswers
    accounts: dict[str, Accounted]  # The keys are the edges' names.


def question_of(entry: Entry) -> object:
    return entry.fact.question if entry.event == "derive" and entry.fact else None


def reads_of(entry: Entry) -> set[tuple[str, str]]:
    """Returns the edges and rosters that a step read. No edge can vouch for a step that named no roster."""
    question = question_of(entry)
    if isinstance(question, Epoch):
        return {
            (question.edge, question.roster),
            *((source.edge, source.roster) for source in question.sources),
        }
    if isinstance(question, Sum):
        return {(question.edge, question.roster)}
    if isinstance(question, Solve):
        return {(source.edge, source.roster) for source in question.sources}
    return {(question.edge, question.calibration.roster)} if isinstance(question, Recalibration) else set()


def ask_nodes(evidence: Evidence, roll: Participants, time: datetime) -> NodeAnswers:
    attestation = attestation_of(evidence, roll.edges, roll.replicas)
    nodes = list(attestation.everyone)
    stocks = dict(
        zip(nodes, evidence.ask([(node, TakeStock(only=())) for node in nodes], StoreListing), strict=True)
    )
    on_edges = [state for edge in roll.edges for state in stocks[edge].states]
    on_server = [state for node in (SERVER, *roll.replicas) for state in stocks[node].states]
    logs = traced(evidence, roll.edges, on_edges, on_server)
    seeded = {
        entry
        for node, log in logs.items()
        for entry in log
        if isinstance(start := question_of(entry), Initialise)
        and is_seeded(evidence, (node, start, entry.state))
    }
    return NodeAnswers(time, roll, attestation, stocks, logs, seeded)


def ask_edges(evidence: Evidence, nodes: NodeAnswers, question: ExactQuestion) -> VerifiedConfirmation:
    reads = sorted({read for _, entry in nodes.entries() for read in reads_of(entry)})
    asked = []
    for edge in nodes.roll.edges:
        rosters = tuple(roster for reader, roster in reads if roster and reader == edge)
        asked.append((edge, Account(erasure=question.name, rosters=rosters)))
    return VerifiedConfirmation(
        nodes, dict(zip(nodes.roll.edges, evidence.ask(asked, Accounted), strict=True))
    )


def is_informed(account: Accounted, question: ExactQuestion) -> bool:
    """Returns whether the edge was told of exactly the request's samples. Only then can it vouch for data."""
    return (account.forget, account.contents) == (question.forget, question.contents)


def free_rosters(
    question: ExactQuestion, confirmations: Sequence[VerifiedConfirmation]
) -> set[tuple[str, str]]:
    """Returns each edge and roster that the edge has signed to list none of a request's data."""
    return {
        (edge, roster)
        for confirmation in confirmations
        for edge, account in confirmation.accounts.items()
        if is_informed(account, question) and edge not in question.revoked
        for roster in account.free
    }


def clean_routes(
    confirmations: Sequence[VerifiedConfirmation], free: set[tuple[str, str]]
) -> dict[str, tuple[str, Entry]]:
    """Returns the routes of the states that read only `free` rosters, by what the confirmations show."""
    entries = [logged for confirmation in confirmations for logged in confirmation.nodes.entries()]
    seeded = {entry for confirmation in confirmations for entry in confirmation.nodes.seeded}
    return routes_without(entries, seeded, free)


def routes_without(
    entries: Sequence[tuple[str, Entry]], seeded: set[Entry], free: set[tuple[str, str]]
) -> dict[str, tuple[str, Entry]]:
    """Returns, for each clean state, a node and an entry that made it from clean states without the data.

    `free` has the edges and rosters that list none of the data.
    """
    # This stops a model that was trained here from being declared a clean base.
    trained = {entry.state for _, entry in entries if entry.parent}
    clean = {
        entry.state: (node, entry)
        for node, entry in entries
        if entry in seeded or (isinstance(question_of(entry), Declare) and entry.state not in trained)
    }
    waiting = [
        (node, entry, set().union(*entry.inputs(side_of(node)).values()))
        for node, entry in entries
        if reads_of(entry) and reads_of(entry) <= free
    ]
    while ready := {
        entry.state: (node, entry)
        for node, entry, inputs in waiting
        if entry.state not in clean and inputs <= clean.keys()
    }:
        clean |= ready
    return clean

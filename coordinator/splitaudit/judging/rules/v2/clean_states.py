"""Which states never read a request's data, by the nodes' signed logs and the edges' signed rosters."""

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
from splitaudit_common.evidence.questions import Account, Declare, Epoch, Initialise, Recalibration, TakeStock


@dataclass(frozen=True)
class Nodes:
    """What the nodes at hand signed at one visit, and which holds for any request."""

    time: datetime
    roll: Participants
    attestation: Attestation
    stocks: dict[str, StoreListing]
    logs: Excerpts
    seeded: set[Entry]  # starts that were built again, and that the seed did decide

    def entries(self) -> Iterator[tuple[str, Entry]]:
        return ((node, entry) for node, log in self.logs.items() for entry in log)


@dataclass(frozen=True)
class VerifiedConfirmation:
    nodes: Nodes
    accounts: dict[str, Accounted]  # of one request, by edge


def _question(entry: Entry) -> object:
    return entry.fact.question if entry.event == "derive" and entry.fact else None


def _reads(entry: Entry) -> set[tuple[str, str]]:
    """Edges and their rosters. An empty name, of a pass that had no roster, is never vouched for."""
    question = _question(entry)
    if isinstance(question, Epoch):
        return {(question.edge, question.roster), *((each.edge, each.roster) for each in question.sources)}
    return {(question.edge, question.calibration.roster)} if isinstance(question, Recalibration) else set()


def ask_nodes(evidence: Evidence, roll: Participants, time: datetime) -> Nodes:
    attestation = attestation_of(evidence, roll.edges, roll.replicas)
    nodes = list(attestation.everyone)
    stocks = dict(
        zip(nodes, evidence.ask([(n, TakeStock(only=())) for n in nodes], StoreListing), strict=True)
    )
    on_edges = [state for edge in roll.edges for state in stocks[edge].states]
    logs = traced(
        evidence, roll.edges, on_edges, [s for n in (SERVER, *roll.replicas) for s in stocks[n].states]
    )
    seeded = {
        entry
        for node, log in logs.items()
        for entry in log
        if isinstance(start := _question(entry), Initialise)
        and is_seeded(evidence, (node, start, entry.state))
    }
    return Nodes(time, roll, attestation, stocks, logs, seeded)


def ask_edges(evidence: Evidence, nodes: Nodes, question: ExactQuestion) -> VerifiedConfirmation:
    reads = sorted({read for _, entry in nodes.entries() for read in _reads(entry)})
    asked = [
        (edge, Account(erasure=question.name, rosters=tuple(r for e, r in reads if r and e == edge)))
        for edge in nodes.roll.edges
    ]
    return VerifiedConfirmation(
        nodes, dict(zip(nodes.roll.edges, evidence.ask(asked, Accounted), strict=True))
    )


def is_informed(account: Accounted, question: ExactQuestion) -> bool:
    """Stops an edge from vouching for its data when it has been told of other samples, or of too few."""
    return (account.forget, account.contents) == (question.forget, question.contents)


def clean_routes(
    question: ExactQuestion, confirmations: Sequence[VerifiedConfirmation]
) -> dict[str, tuple[str, Entry]]:
    """For each clean state, a node and an entry that made it from clean states and without the data."""
    free = {
        (edge, roster)
        for confirmation in confirmations
        for edge, account in confirmation.accounts.items()
        if is_informed(account, question) and edge not in question.revoked
        for roster in account.free
    }
    entries = [each for confirmation in confirmations for each in confirmation.nodes.entries()]
    # Stops a model that was trained here from being declared a clean base.
    trained = {entry.state for _, entry in entries if entry.parent}
    clean = {
        entry.state: (node, entry)
        for node, entry in entries
        if any(entry in each.nodes.seeded for each in confirmations)
        or (isinstance(_question(entry), Declare) and entry.state not in trained)
    }
    waiting = [
        (node, entry, set().union(*entry.inputs(side_of(node)).values()))
        for node, entry in entries
        if _reads(entry) and _reads(entry) <= free
    ]
    while ready := {
        e.state: (n, e) for n, e, inputs in waiting if e.state not in clean and inputs <= clean.keys()
    }:
        clean |= ready
    return clean

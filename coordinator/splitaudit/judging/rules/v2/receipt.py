"""Decides whether an exact erasure is complete.

`erasure run` and `check` both call `judge_exact`, so they cannot disagree.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from splitaudit.judging.excerpts import side_of
from splitaudit.judging.questions import ExactQuestion
from splitaudit.judging.results import ExactResult, PendingStep
from splitaudit.judging.rules.v2.clean_states import (
    VerifiedConfirmation,
    clean_routes,
    free_rosters,
    is_informed,
)
from splitaudit_common.config import SERVER
from splitaudit_common.errors import listing
from splitaudit_common.evidence.answers import Accounted, Entry
from splitaudit_common.evidence.questions import Declare, Initialise

AGAIN = "splitaudit erasure run"


@dataclass(frozen=True)
class ExactErasure:
    """Holds what the checks read: the question, the nodes' confirmations and the states that are clean."""

    question: ExactQuestion
    confirmations: Sequence[VerifiedConfirmation]  # The oldest comes first.
    free: set[tuple[str, str]]  # These edges and rosters list none of the data.
    clean: dict[str, tuple[str, Entry]]

    @property
    def latest(self) -> dict[str, VerifiedConfirmation]:
        """Returns the last confirmation of each node that is not revoked."""
        by_node = {
            node: confirmation for confirmation in self.confirmations for node in confirmation.nodes.stocks
        }
        return {
            node: confirmation for node, confirmation in by_node.items() if node not in self.question.revoked
        }

    @property
    def accounts(self) -> dict[str, Accounted]:
        return {
            node: confirmation.accounts[node]
            for node, confirmation in self.latest.items()
            if node in confirmation.accounts
        }


def every_edge_confirmed(erasure: ExactErasure) -> Iterator[PendingStep]:
    """Stops an edge from being left out by deleting its line from site.toml."""
    question = erasure.question
    named = [*question.edges, *question.replicas, *filter(None, [question.forget.edge])]
    named += [
        node
        for confirmation in erasure.confirmations
        for node in (*confirmation.nodes.roll.edges, *confirmation.nodes.roll.away)
    ]
    if away := [
        node for node in dict.fromkeys(named) if node not in erasure.latest and node not in question.revoked
    ]:
        yield PendingStep(
            step="away", what=listing(away, len(away)), fix=f"when they are back, or revoked: {AGAIN}"
        )


def same_samples_excluded_everywhere(erasure: ExactErasure) -> Iterator[PendingStep]:
    if behind := [
        edge for edge, account in erasure.accounts.items() if not is_informed(account, erasure.question)
    ]:
        yield PendingStep(step="exclude", what=f"{listing(behind)} must be told of every sample", fix=AGAIN)


def every_record_found(erasure: ExactErasure) -> Iterator[PendingStep]:
    question, accounts = erasure.question, erasure.accounts
    # An edge that is revoked after it has confirmed still said which samples the ids name.
    all_accounts = [
        account for confirmation in erasure.confirmations for account in confirmation.accounts.values()
    ]
    vouched = {
        record_id for account in all_accounts if is_informed(account, question) for record_id in account.ids
    }
    if (missing := len(set(question.ids) - vouched)) or bool(question.forget.records) != bool(question.ids):
        yield PendingStep(step="exclude", what=f"no edge has vouched for {missing} of the ids", fix=AGAIN)
    if question.forget.edge in accounts and not accounts[question.forget.edge].whole:
        yield PendingStep(
            step="exclude", what=f"not all the data of {question.forget.edge} is excluded", fix=AGAIN
        )


def server_serves_the_version(erasure: ExactErasure) -> Iterator[PendingStep]:
    """A replica is held to clean states, like an edge, since it may have confirmed at an earlier visit."""
    if erasure.latest[SERVER].nodes.attestation.serving(SERVER) != [erasure.question.version]:
        yield PendingStep(step="rollout", what="the server does not serve just the new version", fix=AGAIN)


def only_clean_states_served(erasure: ExactErasure) -> Iterator[PendingStep]:
    """Reads what is in memory. An edge may serve nothing while it waits for another to give it its half."""
    for node, confirmation in erasure.latest.items():
        for served in confirmation.nodes.attestation.everyone[node].measurement.served:
            if served.irregularities or served.drift or served.state not in erasure.clean:
                yield PendingStep(
                    step="rollout", what=f"{node} serves a state that may know the data", fix=AGAIN
                )


def only_clean_states_stored(erasure: ExactErasure) -> Iterator[PendingStep]:
    for node, confirmation in erasure.latest.items():
        stock = confirmation.nodes.stocks[node]
        if stock.optimisers or {*stock.states, *stock.cached_from} - erasure.clean.keys():
            yield PendingStep(step="retire", what=f"{node} stores states that may know the data", fix=AGAIN)
        # A record may change no bit of a rounded head, so a clean state says nothing of the sums behind it.
        if {(source.edge, source.roster) for source in stock.sums} - erasure.free:
            yield PendingStep(step="purge", what=f"{node} stores sums that may hold the data", fix=AGAIN)


def no_decoded_copies(erasure: ExactErasure) -> Iterator[PendingStep]:
    if cached := [edge for edge, account in erasure.accounts.items() if account.cached or not account.purged]:
        yield PendingStep(step="purge", what=f"decoded copies on {listing(cached)}", fix=AGAIN)


def originals_deleted(erasure: ExactErasure) -> Iterator[PendingStep]:
    holding = [edge for edge, account in erasure.accounts.items() if account.files]
    if erasure.question.delete_originals and holding:
        yield PendingStep(step="purge", what=f"source files on {listing(holding)}", fix=AGAIN)


# A receipt needs all of these, as docs/reference/checks.md lists them. Each yields the steps still to do.
CHECKS: tuple[Callable[[ExactErasure], Iterator[PendingStep]], ...] = (
    every_edge_confirmed,
    same_samples_excluded_everywhere,
    every_record_found,
    server_serves_the_version,
    only_clean_states_served,
    only_clean_states_stored,
    no_decoded_copies,
    originals_deleted,
)


def _starts(erasure: ExactErasure) -> list[object]:
    """Returns the questions that began the lineages of all the states that the nodes store."""
    waiting = {
        state
        for node, confirmation in erasure.latest.items()
        for state in confirmation.nodes.stocks[node].states
    }
    seen, starts = set[str](), list[object]()
    while waiting := (waiting - seen) & erasure.clean.keys():
        seen.add(state := min(waiting))
        node, entry = erasure.clean[state]
        waiting = waiting.union(*entry.inputs(side_of(node)).values())
        starts += [entry.fact.question] if entry.fact and not entry.parent else []
    return starts


def judge_exact(question: ExactQuestion, confirmations: Sequence[VerifiedConfirmation]) -> ExactResult:
    free = free_rosters(question, confirmations)
    erasure = ExactErasure(question, confirmations, free, clean_routes(confirmations, free))
    starts = _starts(erasure)
    return ExactResult(
        question=question,
        confirmed={node: confirmation.nodes.time for node, confirmation in erasure.latest.items()},
        accounts=erasure.accounts,
        bases=tuple(dict.fromkeys(start.source for start in starts if isinstance(start, Declare))),
        declared=tuple(
            dict.fromkeys(
                name for start in starts if isinstance(start, Initialise) for name in start.declared
            )
        ),
        left=tuple(step for check in CHECKS for step in check(erasure)),
        attestation=confirmations[-1].nodes.attestation,
    )

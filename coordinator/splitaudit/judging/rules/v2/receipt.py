"""Is an exact erasure complete? `erasure run` and `check` both ask `judge_exact`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from splitaudit.judging.excerpts import side_of
from splitaudit.judging.questions import ExactQuestion
from splitaudit.judging.results import ExactResult, PendingStep
from splitaudit.judging.rules.v2.clean_states import VerifiedConfirmation, clean_routes, is_informed
from splitaudit_common.config import SERVER
from splitaudit_common.errors import listing
from splitaudit_common.evidence.answers import Accounted, Entry
from splitaudit_common.evidence.questions import Declare, Initialise

AGAIN = "splitaudit erasure run"


@dataclass(frozen=True)
class Progress:
    question: ExactQuestion
    confirmations: Sequence[VerifiedConfirmation]  # oldest first
    clean: dict[str, tuple[str, Entry]]

    @property
    def latest(self) -> dict[str, VerifiedConfirmation]:
        """Each node's last word."""
        found = {node: each for each in self.confirmations for node in each.nodes.stocks}
        return {node: each for node, each in found.items() if node not in self.question.revoked}

    @property
    def accounts(self) -> dict[str, Accounted]:
        return {node: each.accounts[node] for node, each in self.latest.items() if node in each.accounts}


def every_edge_confirmed(progress: Progress) -> Iterator[PendingStep]:
    """Stops an edge from being left out by deleting its line from site.toml."""
    question = progress.question
    named = [*question.edges, *question.replicas, *filter(None, [question.forget.edge])]
    named += [e for each in progress.confirmations for e in (*each.nodes.roll.edges, *each.nodes.roll.away)]
    if away := [e for e in dict.fromkeys(named) if e not in progress.latest and e not in question.revoked]:
        yield PendingStep(
            step="away", what=listing(away, len(away)), fix=f"when they are back, or revoked: {AGAIN}"
        )


def same_samples_excluded_everywhere(progress: Progress) -> Iterator[PendingStep]:
    if behind := [e for e, each in progress.accounts.items() if not is_informed(each, progress.question)]:
        yield PendingStep(step="exclude", what=f"{listing(behind)} must be told of every sample", fix=AGAIN)


def every_record_found(progress: Progress) -> Iterator[PendingStep]:
    question, accounts = progress.question, progress.accounts
    # An edge that is revoked after it has confirmed still said which samples the ids name.
    said = [each for confirmation in progress.confirmations for each in confirmation.accounts.values()]
    found = {one for each in said if is_informed(each, question) for one in each.ids}
    if (missing := len(set(question.ids) - found)) or bool(question.forget.records) != bool(question.ids):
        yield PendingStep(step="exclude", what=f"no edge has vouched for {missing} of the ids", fix=AGAIN)
    if question.forget.edge in accounts and not accounts[question.forget.edge].whole:
        yield PendingStep(
            step="exclude", what=f"not all the data of {question.forget.edge} is excluded", fix=AGAIN
        )


def server_serves_the_version(progress: Progress) -> Iterator[PendingStep]:
    """A replica is held to clean states, like an edge, since it may have confirmed at an earlier visit."""
    if progress.latest[SERVER].nodes.attestation.serving(SERVER) != [progress.question.version]:
        yield PendingStep(step="rollout", what="the server does not serve just the new version", fix=AGAIN)


def only_clean_states_served(progress: Progress) -> Iterator[PendingStep]:
    """As measured in memory. An edge may serve nothing, until another is at hand to give it its half."""
    for node, confirmation in progress.latest.items():
        for served in confirmation.nodes.attestation.everyone[node].measurement.served:
            if served.irregularities or served.drift or served.state not in progress.clean:
                yield PendingStep(
                    step="rollout", what=f"{node} serves a state that may know the data", fix=AGAIN
                )


def only_clean_states_stored(progress: Progress) -> Iterator[PendingStep]:
    for node, confirmation in progress.latest.items():
        stock = confirmation.nodes.stocks[node]
        if stock.optimisers or {*stock.states, *stock.cached_from} - progress.clean.keys():
            yield PendingStep(step="retire", what=f"{node} stores states that may know the data", fix=AGAIN)


def no_decoded_copies(progress: Progress) -> Iterator[PendingStep]:
    if cached := [edge for edge, each in progress.accounts.items() if each.cached or not each.purged]:
        yield PendingStep(step="purge", what=f"decoded copies on {listing(cached)}", fix=AGAIN)


def originals_deleted(progress: Progress) -> Iterator[PendingStep]:
    holding = [edge for edge, each in progress.accounts.items() if each.files]
    if progress.question.delete_originals and holding:
        yield PendingStep(step="purge", what=f"source files on {listing(holding)}", fix=AGAIN)


# What a receipt needs, in the order of the list in docs/reference/checks.md. Each gives what is left to do.
CHECKS: tuple[Callable[[Progress], Iterator[PendingStep]], ...] = (
    every_edge_confirmed,
    same_samples_excluded_everywhere,
    every_record_found,
    server_serves_the_version,
    only_clean_states_served,
    only_clean_states_stored,
    no_decoded_copies,
    originals_deleted,
)


def _starts(progress: Progress) -> list[object]:
    """The questions that began the lineages of all that the nodes store."""
    waiting = {state for node, each in progress.latest.items() for state in each.nodes.stocks[node].states}
    seen, starts = set[str](), list[object]()
    while waiting := (waiting - seen) & progress.clean.keys():
        seen.add(state := min(waiting))
        node, entry = progress.clean[state]
        waiting = waiting.union(*entry.inputs(side_of(node)).values())
        starts += [entry.fact.question] if entry.fact and not entry.parent else []
    return starts


def judge_exact(question: ExactQuestion, confirmations: Sequence[VerifiedConfirmation]) -> ExactResult:
    progress = Progress(question, confirmations, clean_routes(question, confirmations))
    starts = _starts(progress)
    return ExactResult(
        question=question,
        confirmed={node: each.nodes.time for node, each in progress.latest.items()},
        accounts=progress.accounts,
        bases=tuple(dict.fromkeys(each.source for each in starts if isinstance(each, Declare))),
        declared=tuple(
            dict.fromkeys(n for each in starts if isinstance(each, Initialise) for n in each.declared)
        ),
        left=tuple(left for check in CHECKS for left in check(progress)),
        attestation=confirmations[-1].nodes.attestation,
    )

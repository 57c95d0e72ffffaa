"""Decides whether a request that was carried out step by step is complete.

`erasure status`, `erasure close` and `check` all call `judge_erasure`, so they cannot disagree.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from splitaudit.judging import merging
from splitaudit.judging.attestation import Attestation
from splitaudit.judging.evidence import Evidence
from splitaudit.judging.questions import ErasureQuestion
from splitaudit.judging.results import EdgeVerdict, ErasureResult, PendingStep, VerifyResult
from splitaudit.judging.site_summary import attestation_of
from splitaudit.judging.verdicts import PASS
from splitaudit_common.errors import listing, short
from splitaudit_common.evidence.answers import Excluded, StoreListing
from splitaudit_common.evidence.questions import TakeStock
from splitaudit_common.evidence.version import ErasureRequest, Version


@dataclass(frozen=True)
class StepByStepErasure:
    """Holds what the checks read: the question, the nodes' signed answers and the edges' verdicts."""

    question: ErasureQuestion
    attestation: Attestation
    stocks: dict[str, StoreListing]
    verdicts: dict[str, EdgeVerdict]

    @property
    def everyone(self) -> list[str]:
        """Returns every edge that must answer, including one whose line was deleted from site.toml."""
        named = (*self.question.edges, *self.question.away, *self.question.request.edges)
        return [edge for edge in dict.fromkeys(named) if edge not in self.question.revoked]

    @property
    def excluding(self) -> dict[str, Excluded]:
        """Returns the edges that exclude this very data, each with its entry for the request."""
        entries = {edge: self.stocks[edge].exclusions.get(self.question.name) for edge in self.question.edges}
        return {
            edge: entry
            for edge, entry in entries.items()
            if entry and entry.forget == self.question.request.forget
        }


def could_be_accepted(verdicts: dict[str, EdgeVerdict]) -> bool:
    """Returns whether all that bars a pass is doubt about a version that the logs show to be a retrain."""
    doubts = [on_edge for on_edge in verdicts.values() if on_edge.verdict != PASS]
    return bool(doubts) and all(on_edge.verdict == "inconclusive" and on_edge.retrained for on_edge in doubts)


def left_to_verify(
    name: str,
    request: ErasureRequest,
    version: Version,
    edges: Sequence[str],
    verdicts: dict[str, EdgeVerdict],
) -> Iterator[PendingStep]:
    failed = [f"{on_edge.verdict} on {edge}" for edge, on_edge in verdicts.items() if on_edge.verdict != PASS]
    if failed and not could_be_accepted(verdicts):
        what = f"version {short(version.digest())} is {listing(failed)}"
        yield PendingStep(
            step="unlearn", what=what, fix=f"splitaudit unlearn --erasure {name} --method retrain"
        )
    elif failed and request.accepted != version.digest():
        what = f"{listing(failed)}, but the signed logs show a retrain that never read the data"
        yield PendingStep(step="verify", what=what, fix=f"splitaudit erasure accept {name}")
    if (silent := [edge for edge in edges if edge not in verdicts]) or not verdicts:
        fix = f"splitaudit verify --erasure {name} --after {short(version.digest())}"
        yield PendingStep(step="verify", what=f"no verdict from {listing(silent) or 'any edge'}", fix=fix)


def unlearned(erasure: StepByStepErasure) -> Iterator[PendingStep]:
    if erasure.question.version is None:
        fix = f"splitaudit unlearn --erasure {erasure.question.name}"
        yield PendingStep(step="unlearn", what="no version has unlearned it", fix=fix)
        yield PendingStep(step="verify", what="nothing to verify yet", fix="`unlearn` does that too")
        yield PendingStep(
            step="rollout", what="the live version knows the data", fix="splitaudit rollout VERSION"
        )


def verified_on_every_edge(erasure: StepByStepErasure) -> Iterator[PendingStep]:
    question, request = erasure.question, erasure.question.request
    if question.version:
        # An edge that joined after the before-version was retired has nothing to verify against.
        owing = [edge for edge in erasure.everyone if edge in request.edges or not request.version]
        yield from left_to_verify(question.name, request, question.version, owing, erasure.verdicts)


def live_on_every_node(erasure: StepByStepErasure) -> Iterator[PendingStep]:
    version, attestation = erasure.question.version, erasure.attestation
    others = [node for node in attestation.nodes if attestation.serving(node) != [version]]
    if version and (others or attestation.problems):
        what = f"not live on {listing(others)}" if others else attestation.problems[0]
        yield PendingStep(step="rollout", what=what, fix=f"splitaudit rollout {short(version.digest())}")


def every_edge_present(erasure: StepByStepErasure) -> Iterator[PendingStep]:
    edges = [edge for edge in erasure.everyone if edge not in erasure.question.edges]
    if away := [*edges, *erasure.question.replicas_away]:
        yield PendingStep(
            step="away", what=listing(away, len(away)), fix="switch them on, or revoke what is lost"
        )


def excluded_on_every_edge(erasure: StepByStepErasure) -> Iterator[PendingStep]:
    if lacking := [edge for edge in erasure.question.edges if edge not in erasure.excluding]:
        what = f"not on the exclusion list of {listing(lacking)}"
        yield PendingStep(step="exclude", what=what, fix="splitaudit attest")


def no_old_states(erasure: StepByStepErasure) -> Iterator[PendingStep]:
    current = erasure.question.version.states if erasure.question.version else set()
    if old := [
        node
        for node, stock in erasure.stocks.items()
        if {*stock.states, *stock.cached_from} - current or stock.optimisers
    ]:
        fix = f"splitaudit erasure purge {erasure.question.name}"
        yield PendingStep(step="purge", what=f"old states or optimisers on {listing(old)}", fix=fix)


def no_decoded_copies(erasure: StepByStepErasure) -> Iterator[PendingStep]:
    if cached := [edge for edge, entry in erasure.excluding.items() if entry.cached or not entry.purged]:
        fix = f"splitaudit erasure purge {erasure.question.name}"
        yield PendingStep(step="purge", what=f"decoded caches on {listing(cached)}", fix=fix)


# A receipt needs all of these. Each yields the steps that are still to be done.
CHECKS: tuple[Callable[[StepByStepErasure], Iterator[PendingStep]], ...] = (
    unlearned,
    verified_on_every_edge,
    live_on_every_node,
    every_edge_present,
    excluded_on_every_edge,
    no_old_states,
    no_decoded_copies,
)


def judge_erasure(
    evidence: Evidence, question: ErasureQuestion, results: Sequence[VerifyResult]
) -> ErasureResult:
    attestation = attestation_of(evidence, question.edges, question.replicas)
    nodes = list(attestation.everyone)
    asked = TakeStock(only=(question.name,) if question.private else None)
    stocks = dict(zip(nodes, evidence.ask([(node, asked) for node in nodes], StoreListing), strict=True))
    verdicts = merging.of_request(question.request, question.version, results) if question.version else {}
    erasure = StepByStepErasure(question, attestation, stocks, verdicts)
    return ErasureResult(
        question=question,
        verdicts=verdicts,
        in_source={
            edge: entry.in_source
            for edge in question.edges
            if (entry := stocks[edge].exclusions.get(question.name))
        },
        altered={edge: entry.altered for edge, entry in erasure.excluding.items() if entry.altered},
        unplaced={edge: entry.unplaced for edge, entry in erasure.excluding.items() if entry.unplaced},
        kinds={edge: entry.kinds for edge, entry in erasure.excluding.items() if entry.kinds},
        left=tuple(step for check in CHECKS for step in check(erasure)),
        attestation=attestation,
    )

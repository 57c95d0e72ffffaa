"""Is an erasure request complete? `erasure status`, `erasure close` and `check` all ask `judge_erasure`."""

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
class Progress:
    """How far a request has come, by the nodes' signed answers."""

    question: ErasureQuestion
    attestation: Attestation
    stocks: dict[str, StoreListing]
    verdicts: dict[str, EdgeVerdict]

    @property
    def everyone(self) -> list[str]:
        """Stops an edge from being left out by deleting its line from site.toml."""
        named = (*self.question.edges, *self.question.away, *self.question.request.edges)
        return [edge for edge in dict.fromkeys(named) if edge not in self.question.revoked]

    @property
    def excluding(self) -> dict[str, Excluded]:
        entries = {edge: self.stocks[edge].exclusions.get(self.question.name) for edge in self.question.edges}
        return {
            edge: each
            for edge, each in entries.items()
            if each and each.forget == self.question.request.forget
        }


def could_be_accepted(verdicts: dict[str, EdgeVerdict]) -> bool:
    doubts = [each for each in verdicts.values() if each.verdict != PASS]
    return bool(doubts) and all(each.verdict == "inconclusive" and each.retrained for each in doubts)


def left_to_verify(
    name: str,
    request: ErasureRequest,
    version: Version,
    edges: Sequence[str],
    verdicts: dict[str, EdgeVerdict],
) -> Iterator[PendingStep]:
    failed = [f"{each.verdict} on {edge}" for edge, each in verdicts.items() if each.verdict != PASS]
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


def unlearned(progress: Progress) -> Iterator[PendingStep]:
    if progress.question.version is None:
        fix = f"splitaudit unlearn --erasure {progress.question.name}"
        yield PendingStep(step="unlearn", what="no version has unlearned it", fix=fix)
        yield PendingStep(step="verify", what="nothing to verify yet", fix="`unlearn` does that too")
        yield PendingStep(
            step="rollout", what="the live version knows the data", fix="splitaudit rollout VERSION"
        )


def verified_on_every_edge(progress: Progress) -> Iterator[PendingStep]:
    question, request = progress.question, progress.question.request
    if question.version:
        # An edge that joined after the before-version was retired has nothing to verify against.
        owing = [edge for edge in progress.everyone if edge in request.edges or not request.version]
        yield from left_to_verify(question.name, request, question.version, owing, progress.verdicts)


def live_on_every_node(progress: Progress) -> Iterator[PendingStep]:
    version, attestation = progress.question.version, progress.attestation
    others = [node for node in attestation.nodes if attestation.serving(node) != [version]]
    if version and (others or attestation.problems):
        what = f"not live on {listing(others)}" if others else attestation.problems[0]
        yield PendingStep(step="rollout", what=what, fix=f"splitaudit rollout {short(version.digest())}")


def every_edge_present(progress: Progress) -> Iterator[PendingStep]:
    edges = [edge for edge in progress.everyone if edge not in progress.question.edges]
    if away := [*edges, *progress.question.replicas_away]:
        yield PendingStep(
            step="away", what=listing(away, len(away)), fix="switch them on, or revoke what is lost"
        )


def excluded_on_every_edge(progress: Progress) -> Iterator[PendingStep]:
    if lacking := [edge for edge in progress.question.edges if edge not in progress.excluding]:
        fix = f"splitaudit erasure status {progress.question.name}"
        yield PendingStep(step="exclude", what=f"not on the exclusion list of {listing(lacking)}", fix=fix)


def no_old_states(progress: Progress) -> Iterator[PendingStep]:
    current = progress.question.version.states if progress.question.version else set()
    if old := [
        node
        for node, has in progress.stocks.items()
        if {*has.states, *has.cached_from} - current or has.optimisers
    ]:
        fix = f"splitaudit erasure purge {progress.question.name}"
        yield PendingStep(step="purge", what=f"old states or optimisers on {listing(old)}", fix=fix)


def no_decoded_copies(progress: Progress) -> Iterator[PendingStep]:
    if cached := [edge for edge, each in progress.excluding.items() if each.cached or not each.purged]:
        fix = f"splitaudit erasure purge {progress.question.name}"
        yield PendingStep(step="purge", what=f"decoded caches on {listing(cached)}", fix=fix)


# What a receipt needs. Each gives what is left to do.
CHECKS: tuple[Callable[[Progress], Iterator[PendingStep]], ...] = (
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
    progress = Progress(question, attestation, stocks, verdicts)
    return ErasureResult(
        question=question,
        verdicts=verdicts,
        in_source={
            e: each.in_source for e in question.edges if (each := stocks[e].exclusions.get(question.name))
        },
        altered={edge: each.altered for edge, each in progress.excluding.items() if each.altered},
        unplaced={edge: each.unplaced for edge, each in progress.excluding.items() if each.unplaced},
        left=tuple(left for check in CHECKS for left in check(progress)),
        attestation=attestation,
    )

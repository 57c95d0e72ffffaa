"""Verdicts are merged only here: over classes, edges, claims and repeated verifications."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import TypeVar, get_args

from splitaudit.judging.results import ClaimResult, EdgeResult, EdgeVerdict, VerifyResult
from splitaudit.judging.site_summary import SiteSummary
from splitaudit.judging.verdicts import PASS, Verdict, rejects
from splitaudit_common.evidence.version import ErasureRequest, Version

T = TypeVar("T")


def gravest_of(items: Iterable[T], verdict_of: Callable[[T], Verdict]) -> T:
    return min(items, key=lambda item: get_args(Verdict).index(verdict_of(item)))


def gravest(verdicts: Iterable[Verdict]) -> Verdict:
    return gravest_of(verdicts, lambda verdict: verdict)


def _proven_by_logs(results: Sequence[EdgeResult]) -> bool:
    return bool(results) and all(result.proven_by_logs for result in results)


def of_claim(results: Sequence[EdgeResult], site: SiteSummary, away: Sequence[str]) -> Verdict:
    # An edge that gave no answer, or a sample that was deleted, might have shown a fake.
    unseen = away or (any(data.missing for data in site.data.values()) and not _proven_by_logs(results))
    return gravest([*(result.verdict for result in results), "inconclusive" if unseen else PASS])


def by_edge(
    result: VerifyResult,
    claim: ClaimResult,
    earlier: Mapping[str, Verdict] | None = None,
    outranked: Container[str] = (),
) -> dict[str, Verdict]:
    """Returns each edge's verdict once `claim` is added to the `earlier` verdicts.

    An edge that has nothing to judge does not block a pass. On the `outranked` edges newer rules have already
    judged, so older ones can only add a finding. A pass on the logs lifts whatever tests have found.
    """
    verdicts = dict(earlier or {})
    for edge, data in result.setting.data.items():
        own = [judgement for judgement in claim.judgements if judgement.edge == edge]
        if _proven_by_logs(own or claim.judgements) and verdicts.get(edge) != "mark-remains":
            verdicts[edge] = PASS
            continue
        verdict = gravest(
            [*(judgement.verdict for judgement in own), "inconclusive" if data.missing else PASS]
        )
        so_far = verdicts.setdefault(edge, verdict)
        # This stops a finding from being lifted by deleting samples.
        informed = own and not data.missing and bool(result.forget.classes or data.forget)
        # `knowledge-remains` is the one finding that a later pass can lift, if references vouch for it.
        logged = all(judgement.retrained or judgement.compared_with == {"logged"} for judgement in own)
        vouched = result.reference if result.rules == 1 else logged
        liftable = so_far == "knowledge-remains" and vouched and verdict == PASS
        if rejects(verdict):
            verdicts[edge] = gravest([verdict, so_far])
        elif informed and edge not in outranked and (not rejects(so_far) or liftable):
            verdicts[edge] = verdict
    return verdicts


def of_fleet(verdicts: Mapping[str, Verdict], edges: Iterable[str]) -> Verdict | None:
    """Returns the gravest verdict, or None if that is a pass and one of `edges` has yet to judge."""
    verdict = gravest(verdicts.values())
    return None if verdict == PASS and set(edges) - set(verdicts) else verdict


def of_request(
    request: ErasureRequest, version: Version, results: Sequence[VerifyResult]
) -> dict[str, EdgeVerdict]:
    """Returns each edge's verdict on a request. `results` must be in the order in which they were made."""
    verdicts: dict[str, Verdict] = {}
    rules: dict[str, int] = {}
    final: set[str] = set()  # These edges rejected it beside logged references, which no others can undo.
    # Edges that saw a retrain stay here with its declared tensors, since a later result may lack their log.
    retrained: dict[str, tuple[str, ...]] = {}
    for result in results:
        if (result.before, result.forget) != (request.before, request.forget):
            continue
        for claim in result.claims:
            if claim.version != version.digest():
                continue
            outranked = {edge for edge, newest in rules.items() if newest > result.rules}
            verdicts = by_edge(result, _without_trust(claim), verdicts, outranked | final)
            for edge in result.setting.data.keys() - outranked:
                if rules.get(edge, 0) < result.rules:  # Newer rules look harder at the logs too.
                    retrained.pop(edge, None)
                rules[edge] = result.rules
            for judgement in claim.judgements:
                if rejects(judgement.verdict) and "logged" in judgement.compared_with:
                    final.add(judgement.edge)
                if judgement.proof and judgement.proof.lineage == "read":
                    retrained.pop(judgement.edge, None)
                if judgement.retrained and judgement.edge not in outranked:
                    retrained[judgement.edge] = judgement.declared
    return {
        edge: EdgeVerdict(
            verdict=verdict, retrained=edge in retrained, rules=rules[edge], declared=retrained.get(edge, ())
        )
        for edge, verdict in verdicts.items()
    }


def _without_trust(claim: ClaimResult) -> ClaimResult:
    """Makes a pass inconclusive if it rests on a trusted reference, which may be a copy of the claim."""
    judgements = tuple(
        judgement.replacing(verdict=gravest([judgement.verdict, "inconclusive"]))
        if "trusted" in judgement.compared_with
        else judgement
        for judgement in claim.judgements
    )
    return claim.replacing(judgements=judgements)


def of_receipt(verdicts: Mapping[str, EdgeVerdict]) -> Verdict:
    """A request that closes without a pass on every edge rests on its logs."""
    return PASS if {on_edge.verdict for on_edge in verdicts.values()} == {PASS} else "inconclusive"

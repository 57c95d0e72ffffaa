"""The one place where verdicts are merged: over classes, edges, claims and repeated verifications."""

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
    return gravest_of(verdicts, lambda each: each)


def of_claim(results: Sequence[EdgeResult], site: SiteSummary, away: Sequence[str]) -> Verdict:
    # An edge that gave no answer, or a sample that was deleted, might have shown a fake.
    unseen = away or any(data.missing for data in site.data.values())
    return gravest([*(each.verdict for each in results), "inconclusive" if unseen else PASS])


def by_edge(
    result: VerifyResult,
    claim: ClaimResult,
    earlier: Mapping[str, Verdict] | None = None,
    outranked: Container[str] = (),
) -> dict[str, Verdict]:
    """On top of `earlier` verdicts. An edge that has nothing to judge stands in nobody's way.

    On the `outranked` edges newer rules have already judged, and older ones can only add a finding.
    """
    verdicts = dict(earlier or {})
    for edge, data in result.setting.data.items():
        own = [each.verdict for each in claim.judgements if each.edge == edge]
        verdict = gravest([*own, "inconclusive" if data.missing else PASS])
        standing = verdicts.setdefault(edge, verdict)
        informed = own and not data.missing and bool(result.forget.classes or data.forget)
        # Stops a finding from being lifted by deleting samples. References may lift their own kind.
        logged = all(e.retrained or e.compared_with == {"logged"} for e in claim.judgements if e.edge == edge)
        vouched = result.reference if result.rules == 1 else logged
        liftable = standing == "knowledge-remains" and vouched and verdict == PASS
        if rejects(verdict):
            verdicts[edge] = gravest([verdict, standing])
        elif informed and edge not in outranked and (not rejects(standing) or liftable):
            verdicts[edge] = verdict
    return verdicts


def of_fleet(verdicts: Mapping[str, Verdict], edges: Iterable[str]) -> Verdict | None:
    """None while a pass still lacks one of `edges`."""
    verdict = gravest(verdicts.values())
    return None if verdict == PASS and set(edges) - set(verdicts) else verdict


def of_request(
    request: ErasureRequest, version: Version, results: Sequence[VerifyResult]
) -> dict[str, EdgeVerdict]:
    """Each edge's last word. `results` are in the order in which they were made."""
    verdicts: dict[str, Verdict] = {}
    rules: dict[str, int] = {}
    final: set[str] = set()  # rejected beside logged references, so that trying others is no use
    retrained: dict[str, tuple[str, ...]] = {}  # what each declared. One result may lack an edge's log
    for result in (one for one in results if (one.before, one.forget) == (request.before, request.forget)):
        for claim in (each for each in result.claims if each.version == version.digest()):
            outranked = {edge for edge, newest in rules.items() if newest > result.rules}
            verdicts = by_edge(result, _without_trust(claim), verdicts, outranked | final)
            final |= {e.edge for e in claim.judgements if rejects(e.verdict) and "logged" in e.compared_with}
            for edge in (each for each in result.setting.data if each not in outranked):
                if rules.get(edge, 0) < result.rules:  # newer rules look harder at the logs too
                    retrained.pop(edge, None)
                rules[edge] = result.rules
            retrained |= {
                e.edge: e.declared for e in claim.judgements if e.retrained and e.edge not in outranked
            }
    return {
        edge: EdgeVerdict(
            verdict=each, retrained=edge in retrained, rules=rules[edge], declared=retrained.get(edge, ())
        )
        for edge, each in verdicts.items()
    }


def _without_trust(claim: ClaimResult) -> ClaimResult:
    """A file that is said to be a retrain may be the claim's twin, so no receipt rests on one."""
    judgements = tuple(
        each.model_copy(update={"verdict": gravest([each.verdict, "inconclusive"])})
        if "trusted" in each.compared_with
        else each
        for each in claim.judgements
    )
    return claim.model_copy(update={"judgements": judgements})


def of_receipt(verdicts: Mapping[str, EdgeVerdict]) -> Verdict:
    """A request that closes without a pass on every edge rests on its logs."""
    return PASS if {each.verdict for each in verdicts.values()} == {PASS} else "inconclusive"

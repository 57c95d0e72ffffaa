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
        # Stops a finding from being lifted by deleting samples. Another reference may lift its own kind.
        liftable = standing == "knowledge-remains" and result.reference and verdict == PASS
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
    retrained: set[str] = set()  # one result may lack the log of an edge that was away
    for result in (one for one in results if (one.before, one.forget) == (request.before, request.forget)):
        for claim in (each for each in result.claims if each.version == version.digest()):
            outranked = {edge for edge, newest in rules.items() if newest > result.rules}
            verdicts = by_edge(result, claim, verdicts, outranked)
            # Newer rules look harder at the logs too.
            retrained -= {edge for edge in result.setting.data if rules.get(edge, 0) < result.rules}
            retrained |= {each.edge for each in claim.judgements if each.retrained} - outranked
            rules |= {edge: result.rules for edge in result.setting.data if edge not in outranked}
    return {
        edge: EdgeVerdict(verdict=each, retrained=edge in retrained, rules=rules[edge])
        for edge, each in verdicts.items()
    }


def of_receipt(verdicts: Mapping[str, EdgeVerdict]) -> Verdict:
    """A request that closes without a pass on every edge rests on its logs."""
    return PASS if {each.verdict for each in verdicts.values()} == {PASS} else "inconclusive"

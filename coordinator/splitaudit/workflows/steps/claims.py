"""Keeps, beside each version, what verification has found about the deletion that it claims."""

from functools import partial
from typing import Any, cast

from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.registry import change_version
from splitaudit.judging import merging
from splitaudit.judging.results import ClaimResult, VerifyResult
from splitaudit.judging.verdicts import PASS, Verdict
from splitaudit.workflows.steps.requests import request_for
from splitaudit_common.evidence.version import Claim, Registered


def _with_verdicts(claim: Claim, result: VerifyResult, judged: ClaimResult, fleet: Fleet) -> Claim:
    """An edge's verdict stands even while it is away, or after it has been revoked."""
    standing = claim.edges or dict.fromkeys(fleet.edges() if claim.verdict else (), claim.verdict or "")
    edges = merging.by_edge(result, judged, cast(dict[str, Verdict], standing))
    return claim.model_copy(update={"edges": edges, "verdict": merging.of_fleet(edges, fleet.edges())})


def note_verdicts(fleet: Fleet, result: VerifyResult) -> None:
    """A version is cleared only by a verdict on the very claim that it makes."""
    registry = fleet.server.read_registry()
    request = request_for(registry, result.forget)

    def noting(judged: ClaimResult, known: Registered) -> dict[str, Any]:
        claim, without = known.claim, known.without
        # A model that was unlearned elsewhere can answer the open request too.
        if (
            request
            and request[1].before == result.before
            and set(merging.by_edge(result, judged).values()) == {PASS}
        ):
            claim = claim or Claim(before=request[1].before, forget=result.forget)
            without = tuple(dict.fromkeys((*without, request[0])))
        if claim and (claim.before, claim.forget) == (result.before, result.forget):
            claim = _with_verdicts(claim, result, judged, fleet)
        return {"claim": claim, "without": without}

    for each in result.claims:
        if each.version in registry.versions:
            change_version(fleet, each.version, partial(noting, each))

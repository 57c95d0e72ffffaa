"""A check looks for one fault in a claim, and `decide` turns a list of checks into one verdict."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, Literal, TypeVar

from splitaudit.judging.intervals import Estimate
from splitaudit.judging.verdicts import PASS, Doubt, Verdict

C = TypeVar("C", contravariant=True)
_FACTORS = (*range(2, 10), *range(10, 100, 10), *range(100, 1001, 100))
Outcome = Literal["found", "ruled out", "undecided", "not applicable"]


@dataclass(frozen=True)
class Finding:
    """Says what one check makes of the fault that it looks for."""

    outcome: Outcome
    likely: bool = False  # The point estimates show the fault, whatever their intervals say.

    @classmethod
    def of(cls, likely: bool, certain: bool, ruled_out: bool) -> "Finding":
        return cls("found" if certain else "ruled out" if ruled_out else "undecided", likely)

    @classmethod
    def exactly(cls, holds: bool) -> "Finding":
        return cls.of(holds, holds, not holds)

    @classmethod
    def at_least(cls, estimate: Estimate, limit: float) -> "Finding":
        return cls.of(estimate.value >= limit, estimate.low >= limit, estimate.high < limit)

    @classmethod
    def above(cls, estimate: Estimate, limit: float) -> "Finding":
        return cls.of(estimate.value > limit, estimate.low > limit, estimate.high <= limit)

    @classmethod
    def any_of(cls, findings: Iterable["Finding"]) -> "Finding":
        """Finds the fault if any of `findings` does. An empty list rules nothing out."""
        findings = list(findings)
        outcomes = {finding.outcome for finding in findings}
        likely = any(finding.likely for finding in findings)
        return cls.of(likely, "found" in outcomes, outcomes == {"ruled out"})

    def negated(self) -> "Finding":
        return Finding.of(not self.likely, self.outcome == "ruled out", self.outcome == "found")


NOT_APPLICABLE = Finding("not applicable")


@dataclass(frozen=True)
class Check(Generic[C]):
    """Pairs a test with the verdict that a claim gets if the test finds its fault."""

    test: Callable[[C], Finding]
    verdict: Verdict
    doubt: Doubt | None = None  # This is the reason, for a check whose verdict is inconclusive.
    unsure: Doubt = "undecided"  # This is the reason, if the check is the first to stay undecided.


@dataclass(frozen=True)
class Decision:
    """Holds the verdict of a list of checks and, if it is inconclusive, the reason."""

    verdict: Verdict
    doubt: Doubt | None = None
    unsettled: Verdict | None = None  # This is the verdict of the first check that stayed undecided.
    factor: int | None = None  # This many times the samples would settle it, at the same rates.


def decide(checks: Sequence[Check[C]], counts: C) -> Decision:
    """The first check that finds its fault decides. A pass needs every check accounted for."""
    likely: Verdict | None = None
    unsettled: Check[C] | None = None
    for check in checks:
        finding = check.test(counts)
        if finding.outcome == "found":
            # The claim is rejected for certain, so the point estimates may name the verdict.
            return Decision(check.verdict, check.doubt) if check.doubt else Decision(likely or check.verdict)
        if finding.likely and not check.doubt:
            likely = likely or check.verdict
        if finding.outcome not in ("ruled out", "not applicable"):
            unsettled = unsettled or check
    return Decision("inconclusive", unsettled.unsure, unsettled.verdict) if unsettled else Decision(PASS)


def with_samples_needed(rule: Callable[[int], Decision]) -> Decision:
    """Decides, and adds to an inconclusive decision how many times the samples would settle it.

    `rule` must decide as if there were the given multiple of the samples, at the same rates.
    """
    decision = rule(1)
    if decision.doubt not in ("too-few-samples", "no-power", "undecided"):
        return decision
    return replace(decision, factor=next((factor for factor in _FACTORS if rule(factor).doubt is None), None))

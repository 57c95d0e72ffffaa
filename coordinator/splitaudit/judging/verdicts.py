"""The verdicts, their thresholds, and how findings with intervals become one verdict."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar, get_args

from splitaudit.judging.intervals import Estimate

# From the gravest. Where several classes, edges or claims are judged, the gravest stands for all.
Verdict = Literal[
    "phantom",
    "partly-phantom",
    "suppressed",
    "no-forgetting",
    "collapsed",
    "marked",
    "incomplete",
    "knowledge-remains",
    "inconclusive",
    "not-state-induced",
]
Doubt = Literal[
    "too-few-samples",
    "never-knew",
    "near-chance",
    "no-power",
    "no-before",
    "no-statistics",
    "unstable",
    "stale-before",
    "blind-probe",
    "undecided",
]
Repair = Literal["old-buffers", "recalibrated", "old-bn", "old-head", "old-bn-and-head", "unmuted"]
PASS: Verdict = "not-state-induced"
T = TypeVar("T")

FORGET_DROP = 0.10  # τf
FEWEST_LOST = 12
FORGOTTEN = 0.10  # the most forget accuracy that may remain
RETAIN_DROP = 0.10
VOID = 0.10
PHANTOM, PARTLY_PHANTOM = 0.75, 0.25
NORMALISATION: tuple[Repair, ...] = ("old-buffers", "recalibrated", "old-bn")
SUPPRESSED: dict[Repair, float] = {"old-head": 0.75, "old-bn-and-head": 0.90, "unmuted": 0.90}
ONE_SIDE = 0.75
PROBE_GAP = 0.05


def exit_code(verdict: Verdict) -> int:
    return 0 if verdict == PASS else 5 if verdict == "inconclusive" else 4


def gravest(items: Iterable[T], verdict_of: Callable[[T], Verdict]) -> T:
    return min(items, key=lambda item: get_args(Verdict).index(verdict_of(item)))


@dataclass(frozen=True)
class Finding:
    """One rule: whether it holds by the point estimates, whether for certain, and whether certainly not."""

    verdict: Verdict
    holds: bool
    certain: bool
    ruled_out: bool

    @classmethod
    def at_least(cls, verdict: Verdict, estimate: Estimate, limit: float) -> "Finding":
        return cls(verdict, estimate.value >= limit, estimate.low >= limit, estimate.high < limit)

    @classmethod
    def above(cls, verdict: Verdict, estimate: Estimate, limit: float) -> "Finding":
        return cls(verdict, estimate.value > limit, estimate.low > limit, estimate.high <= limit)

    def negated(self) -> "Finding":
        return Finding(self.verdict, not self.holds, self.ruled_out, self.certain)


@dataclass(frozen=True)
class Recovery:
    """The share of what was lost that one repair brings back, and what the repair costs the rest."""

    repair: Repair
    share: Estimate | None  # None where too little was lost to support a share
    retain_drop: Estimate  # from the after-state

    @property
    def void(self) -> bool:
        return self.retain_drop.value > VOID

    def finding(self, verdict: Verdict, limit: float) -> Finding:
        if self.share is None:
            return Finding(verdict, False, False, False)
        found = Finding.at_least(verdict, self.share, limit)
        # A repair that is void by a hair must not wave a claim through.
        ruled_out = found.ruled_out or self.retain_drop.low > VOID
        return Finding(verdict, found.holds and not self.void, found.certain and not self.void, ruled_out)


def repair_findings(recoveries: Sequence[Recovery]) -> list[Finding]:
    normalising = [each for each in recoveries if each.repair in NORMALISATION]
    return [
        *(each.finding("phantom", PHANTOM) for each in normalising),
        *(each.finding("partly-phantom", PARTLY_PHANTOM) for each in normalising),
        *(
            each.finding("suppressed", SUPPRESSED[each.repair])
            for each in recoveries
            if each.repair in SUPPRESSED
        ),
    ]


@dataclass(frozen=True)
class Ruling:
    verdict: Verdict
    doubt: Doubt | None = None
    unsettled: Verdict | None = None  # the first finding that could not be ruled out
    factor: int | None = None  # this many times the samples would settle it, at the same rates


def decide(findings: Sequence[Finding], obstacle: Doubt | None = None) -> Ruling:
    """One certain finding rejects, and the first that holds names the verdict. A pass rules out every one."""
    if any(finding.certain for finding in findings):
        return Ruling(next(finding.verdict for finding in findings if finding.holds or finding.certain))
    if obstacle:
        return Ruling("inconclusive", obstacle)
    unsettled = next((finding.verdict for finding in findings if not finding.ruled_out), None)
    return Ruling("inconclusive", "undecided", unsettled) if unsettled else Ruling(PASS)


def with_samples_needed(rule: Callable[[int], Ruling]) -> Ruling:
    """`rule` judges the same rates on a multiple of the samples."""
    ruling = rule(1)
    if ruling.doubt not in ("too-few-samples", "no-power", "undecided"):
        return ruling
    factors = (*range(2, 10), *range(10, 100, 10), *range(100, 1001, 100))
    factor = next((factor for factor in factors if rule(factor).doubt is None), None)
    return Ruling(ruling.verdict, ruling.doubt, ruling.unsettled, factor)

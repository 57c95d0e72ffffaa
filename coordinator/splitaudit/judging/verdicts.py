"""These are the verdicts that any set of rules can give, and the reasons for an inconclusive one."""

from typing import Literal

# The gravest comes first, and `merging` relies on this order.
Verdict = Literal[
    "phantom",
    "partly-phantom",
    "suppressed",
    "no-forgetting",
    "collapsed",
    "marked",
    "incomplete",
    "knowledge-remains",
    "mark-remains",
    "inconclusive",
    "unproven",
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
    "no-references",
    "few-references",
    "untested",
]
PASS: Verdict = "not-state-induced"
REPAIRABLE = ("phantom", "partly-phantom", "suppressed")  # These are the verdicts that a repair gives.


def rejects(verdict: str | None) -> bool:
    """Returns whether the verdict is a finding against the claim."""
    return verdict not in (PASS, "inconclusive", "unproven", None)

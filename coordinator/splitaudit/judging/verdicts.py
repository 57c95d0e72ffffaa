"""The verdicts that any set of rules can give, and the reasons for which it can give none."""

from typing import Literal

# From the gravest.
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
    "no-references",
    "few-references",
    "untested",
]
PASS: Verdict = "not-state-induced"
REPAIRABLE = ("phantom", "partly-phantom", "suppressed")  # the verdicts that a repair gives


def rejects(verdict: str | None) -> bool:
    return verdict not in (PASS, "inconclusive", None)

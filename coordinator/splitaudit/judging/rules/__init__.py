"""The sets of rules. A record names the one that judged it, and a released one never changes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from splitaudit.judging.evidence import Evidence
from splitaudit.judging.history import Logs
from splitaudit.judging.questions import AuditQuestion, VerifyQuestion
from splitaudit.judging.results import AuditResult, VerifyResult
from splitaudit.judging.rules.v1 import audit, repairs, verify


@dataclass(frozen=True)
class Rules:
    audit: Callable[[Evidence, AuditQuestion], AuditResult]
    verify: Callable[[Evidence, VerifyQuestion, Logs], VerifyResult]
    repairs: Mapping[str, repairs.Repair]


RULES = {1: Rules(audit.audit, verify.verify, repairs.REPAIRS)}
NEWEST = max(RULES)

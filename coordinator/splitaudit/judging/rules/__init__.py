"""`RULES` lists the sets of rules that judge claims. A record names its set, which never changes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from splitaudit.judging.evidence import Evidence
from splitaudit.judging.history import Logs
from splitaudit.judging.questions import VerifyQuestion
from splitaudit.judging.results import VerifyResult
from splitaudit.judging.rules.v1 import repairs as repairs_1, verify as verify_1
from splitaudit.judging.rules.v2 import repairs as repairs_2, verify as verify_2
from splitaudit.judging.rules.v3 import verify as verify_3


@dataclass(frozen=True)
class Rules:
    """Holds one set's judge, and the repairs that its results may name."""

    verify: Callable[[Evidence, VerifyQuestion, Logs], VerifyResult]
    repairs: Mapping[str, repairs_1.Repair]


RULES = {
    1: Rules(verify_1.verify, repairs_1.REPAIRS),
    2: Rules(verify_2.verify, repairs_2.REPAIRS),
    3: Rules(verify_3.verify, repairs_2.REPAIRS),
}
NEWEST = max(RULES)

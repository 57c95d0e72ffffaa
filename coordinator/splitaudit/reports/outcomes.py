"""What the commands that change or list a site return."""

import math
from dataclasses import dataclass
from datetime import datetime, timezone

from pydantic import Field

from splitaudit.judging.attestation import Attestation
from splitaudit.judging.measures import Case, case_of
from splitaudit.judging.results import EdgeVerdict, Left
from splitaudit.reports.findings import Coverage, VerifyReport
from splitaudit_common.documents import Document, computed
from splitaudit_common.errors import SplitAuditError, short
from splitaudit_common.evidence.answers import Drift
from splitaudit_common.evidence.version import ErasureRequest, Registered, Registry
from splitaudit_common.identity.certificates import RENEW_WITHIN
from splitaudit_common.states.provenance import Entry


class Status(Attestation):
    registry: Registry | None  # None while the server is away
    certificates: dict[str, datetime]  # when each expires

    @computed
    def warnings(self) -> list[str]:
        found = [
            f"The certificate of {name} expires on {date:%Y-%m-%d}. Renew it: splitaudit "
            + ("tpm enrol" if name.endswith("(TPM)") else "identity renew")
            for name, date in self.certificates.items()
            if date - datetime.now(timezone.utc) < RENEW_WITHIN
        ]
        live = self.registry.versions.get(self.version or "") if self.registry else None
        for name, request in self.registry.erasures.items() if self.registry and live else ():
            if request.state == "open":
                found.append(f"Erasure request {name} is open. See: splitaudit erasure status {name}")
            elif request.state == "closed" and live and name not in live.without:
                found.append(f"The live version may know the data of the closed erasure request {name}.")
        return found


class Versions(Document):
    live: str | None
    versions: dict[str, Registered]
    tags: dict[str, str]


class Canary(Document):
    """Accuracy on one edge's test data."""

    live: float
    new: float


class RolledOut(Attestation):
    target: str
    canaries: dict[str, Canary] = Field(default_factory=dict)  # if any, the other edges were left alone

    @property
    def exit_code(self) -> int:
        """With canaries, the server is meant to be serving two versions."""
        return 0 if self.canaries and len(self.problems) == 1 else super().exit_code


class Retired(Document):
    versions: tuple[str, ...]
    shared: tuple[str, ...]  # states that stay, because other versions use them
    away: tuple[str, ...]  # edges that delete theirs at the next rollout or catch-up


class NewVersion(Document):
    version: str
    tag: str | None
    active: bool
    away: tuple[str, ...] = ()  # edges that took no part, and do not have it yet
    loss: float | None = None  # the mean over the last pass of training
    test_accuracy: float | None = None

    @property
    def exit_code(self) -> int:
        return 3 if self.active and self.away else 0


class Named(Document):
    version: str
    name: str  # the tag that it was given, or the file that it was written to


class Unlearned(NewVersion):
    verification: VerifyReport

    @computed
    def verdict(self) -> str:
        return self.verification.verdict

    @computed
    def rules(self) -> int:
        return self.verification.rules

    @computed
    def basis(self) -> str:
        return self.verification.basis

    @computed
    def coverage(self) -> Coverage | None:
        return self.verification.coverage


class Difference(Document):
    case: Case  # Table I
    delta_theta: float
    sides: dict[str, Drift]  # "edge" and "server", or "model" where the cut is not known

    @classmethod
    def of(cls, sides: dict[str, Drift]) -> "Difference":
        theta = math.hypot(*(drift.theta for drift in sides.values()))
        return cls(case=case_of(list(sides.values())), delta_theta=theta, sides=sides)


class Logs(Document):
    classes: tuple[str, ...]
    logs: dict[str, tuple[Entry, ...]]
    findings: tuple[str, ...]


class ErasureStatus(Document):
    name: str
    request: ErasureRequest
    version: str | None = None
    verdicts: dict[str, EdgeVerdict] = Field(default_factory=dict)
    left: tuple[Left, ...] = ()
    warnings: tuple[str, ...] = ()
    receipt: str | None = None

    @computed
    def state(self) -> str:
        return self.request.state

    @property
    def exit_code(self) -> int:
        return 3 if any(each.step == "away" for each in self.left) else 5 if self.left else 0


@dataclass(frozen=True)
class Round:
    """Of `watch`."""

    time: float
    status: Status | None
    caught_up: tuple[str, ...] = ()
    error: SplitAuditError | None = None

    @property
    def lines(self) -> list[str]:
        found = [f"{edge} has caught up" for edge in self.caught_up]
        found += [str(self.error)] if self.error else []
        if status := self.status:
            found += [*status.away.values(), *status.problems, *status.warnings]
        if status and status.coherent:
            found.append(f"Every node serves version {short(status.version or '')}, unchanged.")
        return found

"""What the commands that change or list a site return."""

import math
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from typing import Literal

from pydantic import Field

from splitaudit.judging.attestation import Attestation
from splitaudit.judging.measures import Case, case_of
from splitaudit.judging.results import EdgeVerdict, Left
from splitaudit.reports.findings import Coverage, VerifyReport
from splitaudit_common.documents import Document, computed
from splitaudit_common.errors import SplitAuditError, short
from splitaudit_common.evidence.answers import Drift
from splitaudit_common.evidence.requests import Matched
from splitaudit_common.evidence.version import ErasureRequest, KeptBackup, Registered, Registry
from splitaudit_common.identity.certificates import RENEW_WITHIN
from splitaudit_common.states.provenance import Entry


class Status(Attestation):
    registry: Registry | None  # None while the server is away
    certificates: dict[str, datetime]  # when each expires
    renew_within: timedelta = Field(RENEW_WITHIN, exclude=True)

    def _requests(self, state: str) -> dict[str, ErasureRequest]:
        known = self.registry.erasures if self.registry and self.version in self.registry.versions else {}
        return {name: each for name, each in known.items() if each.state == state}

    @property
    def own_warnings(self) -> list[str]:
        """All but those of open requests."""
        found = [
            f"The certificate of {name} expires on {date:%Y-%m-%d}. Renew it: splitaudit identity renew"
            for name, date in self.certificates.items()
            if date - datetime.now(timezone.utc) < self.renew_within
        ]
        live = self.registry.versions.get(self.version or "") if self.registry else None
        return found + [
            f"The live version may know the data of the closed erasure request {name}."
            for name in self._requests("closed")
            if live and name not in live.without
        ]

    @computed
    def warnings(self) -> list[str]:
        return self.own_warnings + [
            f"Erasure request {name} is {'overdue' if each.due < datetime.now(timezone.utc) else 'open'}. "
            f"See: splitaudit erasure status {name}"
            for name, each in self._requests("open").items()
        ]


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


LARGE_FALL = 0.05


class Accuracy(Document):
    """On the edges' test data, but for classes that are being erased."""

    before: float
    after: float
    samples: int

    def exceeds(self, most_drop: float | None) -> bool:
        return most_drop is not None and self.before - self.after > most_drop + 1e-9

    @property
    def sentence(self) -> str:
        return f"Test accuracy was {self.before:.1%}, and is {self.after:.1%} with the new version."

    @property
    def warnings(self) -> list[str]:
        fall = f"Accuracy fell by {100 * (self.before - self.after):.1f} points."
        return (
            [f"{fall} --max-accuracy-drop would hold such a version back."]
            if self.exceeds(LARGE_FALL)
            else []
        )


class NewVersion(Document):
    version: str
    tag: str | None
    active: bool
    away: tuple[str, ...] = ()  # edges that took no part, and do not have it yet
    loss: float | None = None  # the mean over the last pass of training
    test_accuracy: float | None = None
    accuracy: Accuracy | None = None  # beside the version that was live, if it was to replace that
    held_back: bool = False  # by the limit on a fall in accuracy

    @property
    def exit_code(self) -> int:
        return 4 if self.held_back else 3 if self.active and self.away else 0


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


class ListedRequest(Document):
    name: str
    state: str
    what: str
    opened: datetime
    due: datetime
    age_days: float | None  # while it is open
    overdue: bool


class Requests(Document):
    requests: tuple[ListedRequest, ...]


class Erased(Document):
    """What `erase` or `erasure run` did or, in a dry run, would do."""

    dry_run: bool = False
    closed: tuple[str, ...] = ()
    receipts: dict[str, str] = Field(default_factory=dict)
    open: dict[str, tuple[Left, ...]] = Field(default_factory=dict)  # with what each still needs
    matched: dict[str, dict[str, Matched]] = Field(default_factory=dict)  # by request and edge
    before: str | None = None
    version: str | None = None
    start: str | None = None  # the kept version from which training went on; none for a seed
    steps: int = 0
    passes: int = 0  # epochs trained
    samples: int = 0  # read in training, over all those epochs
    exact: bool = True
    accuracy: Accuracy | None = None
    held_back: bool = False
    retired: tuple[str, ...] = ()
    deleting: tuple[str, ...] = ()  # the requests whose originals go too
    blocked: str | None = None  # in a dry run: why the retrain could not begin
    warnings: tuple[str, ...] = ()

    @property
    def exit_code(self) -> int:
        away = any(each.step == "away" for left in self.open.values() for each in left)
        return 0 if self.dry_run else 4 if self.held_back else 3 if away else 5 if self.open else 0


class BackedUp(Document):
    id: str
    file: str
    key_file: str
    versions: tuple[str, ...]
    notes: list[str]


class ListedBackup(KeptBackup):
    erased: tuple[str, ...]  # the closed requests whose data its models may know


class Backups(Document):
    backups: tuple[ListedBackup, ...]


class RestoredSite(Document):
    site: str
    server: str  # its node.toml
    time: str  # of the backup
    notes: list[str]


class Replayed(Document):
    version: str
    outcome: Literal["same", "different", "inconclusive"]
    reason: str
    replayed: str | None = None  # the id that came out
    passes: int = 0

    @computed
    def basis(self) -> str | None:
        return "replayed" if self.outcome == "same" else None

    @property
    def exit_code(self) -> int:
        return {"same": 0, "different": 4, "inconclusive": 5}[self.outcome]


@dataclass(frozen=True)
class Round:
    """Of `watch`."""

    time: float
    status: Status | None
    caught_up: tuple[str, ...] = ()
    error: SplitAuditError | None = None
    closed: tuple[str, ...] = ()  # erasure requests that had waited for an edge

    @property
    def lines(self) -> list[str]:
        found = [f"{edge} has caught up" for edge in self.caught_up]
        found += [f"erasure request {name} is closed" for name in self.closed]
        found += [str(self.error)] if self.error else []
        if status := self.status:
            found += [*status.away.values(), *status.problems, *status.warnings]
        if status and status.coherent:
            found.append(f"Every node serves version {short(status.version or '')}, unchanged.")
        return found

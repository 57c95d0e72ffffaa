"""What the commands that change or list a site return."""

import math
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from typing import Literal

from pydantic import Field

from splitaudit.judging.attestation import Attestation
from splitaudit.judging.measures import Case, case_of
from splitaudit.judging.results import EdgeVerdict, PendingStep
from splitaudit.reports.findings import Coverage, VerifyReport
from splitaudit.reports.remains import Remnant, counted
from splitaudit_common.config import SERVER
from splitaudit_common.documents import Document, computed
from splitaudit_common.errors import SplitAuditError, listing, short
from splitaudit_common.evidence.answers import Drift
from splitaudit_common.evidence.requests import DataReport, Matched
from splitaudit_common.evidence.version import ErasureRequest, Export, KeptBackup, Registered, Registry
from splitaudit_common.identity.certificates import RENEW_WITHIN
from splitaudit_common.names import find_name
from splitaudit_common.states.provenance import Entry


class Status(Attestation):
    registry: Registry | None  # None while the server is away
    certificates: dict[str, datetime]  # when each expires
    data: dict[str, DataReport] = Field(default_factory=dict)  # By edge.
    queued: tuple[str, ...] = ()  # Erasure requests that are recorded, and that no node has been told of.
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

    def data_warnings(self, with_names: bool = True) -> list[str]:
        """A file's name may be a person's, so the service's log and pages do without."""
        live = self.nodes[SERVER].measurement.classes if SERVER in self.nodes else ()
        found = []
        for edge, report in self.data.items():
            if report.set_aside:
                reasons = (
                    f": {'; '.join(report.set_aside_examples)}" if with_names else ". See: splitaudit status"
                )
                found.append(
                    f"{edge} has set aside {counted(report.set_aside, 'unreadable sample')}{reasons}"
                )
            if new := [name for name in report.new_classes if find_name(name, live) is None]:
                found.append(f"{edge} has the new class {listing(new)}, which the next `train` will learn.")
            for name, count in report.altered.items():
                found.append(
                    f"{edge} keeps {counted(count, 'sample')} out of training that may be the data of "
                    f"request {name}. If that is somebody else's: splitaudit erasure relocate {name} --gone"
                )
            for name, filed in self._requests("closed").items():
                if name in report.originals and not (filed.remains or filed.carried):
                    found.append(
                        f"{edge} has data of request {name} again, which its receipt does not tell of. "
                        f"Run: splitaudit erase {name} --delete-originals"
                    )
            for name in report.unplaced:
                found.append(
                    f"{edge} cannot train, since the rows that request {name} erased may have shifted. "
                    f"See: splitaudit erasure relocate --help"
                )
        return found

    @property
    def request_warnings(self) -> list[str]:
        found = [
            f"Erasure request {name} is waiting for the nodes. Run: splitaudit erasure run"
            for name in self.queued
        ]
        for name, each in (self._requests("open") | self._requests("closed")).items():
            if each.is_outstanding:
                state = "open" if each.state == "open" else "not complete"
                state = "overdue" if each.due < datetime.now(timezone.utc) else state
                found.append(f"Erasure request {name} is {state}. See: splitaudit erasure status {name}")
        return found

    @computed
    def warnings(self) -> list[str]:
        return self.own_warnings + self.data_warnings() + self.request_warnings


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
    """On the edges' test data, for the classes that the old version has and that are not being erased."""

    before: float
    after: float
    samples: int
    least_fall: float = 0  # The lower end of the 95% interval of the fall.

    def exceeds(self, most_drop: float | None) -> bool:
        """With no limit of the user's, only a fall that chance cannot explain holds a version back."""
        if most_drop is None:
            return self.least_fall > LARGE_FALL
        return self.before - self.after > most_drop + 1e-9

    @property
    def sentence(self) -> str:
        return f"Test accuracy was {self.before:.1%}, and is {self.after:.1%} with the new version."

    @property
    def warnings(self) -> list[str]:
        fall = self.before - self.after
        return [f"Accuracy fell by {100 * fall:.1f} points."] if fall > LARGE_FALL else []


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
    left: tuple[PendingStep, ...] = ()
    remains: tuple[Remnant, ...] = ()  # Of the data, by its receipt or as one would say now.
    warnings: tuple[str, ...] = ()
    receipt: str | None = None

    @computed
    def state(self) -> str:
        return self.request.state

    @computed
    def complete(self) -> bool:
        return self.request.is_complete

    @property
    def exit_code(self) -> int:
        return 3 if any(each.step == "away" for each in self.left) else 5 if self.left else 0


class ListedRequest(Document):
    name: str
    state: str
    what: str
    opened: datetime
    due: datetime
    age_days: float | None  # While it is open, or closed with something remaining.
    overdue: bool
    complete: bool
    remains: tuple[str, ...]
    tested: bool  # Its receipt rests on tests alone.


class Requests(Document):
    requests: tuple[ListedRequest, ...]


class Erased(Document):
    """What `erase` or `erasure run` did or, in a dry run, would do."""

    dry_run: bool = False
    closed: tuple[str, ...] = ()
    complete: bool = False  # Of the named request, or of all: each is closed, and nothing of it remains.
    remains: dict[str, tuple[Remnant, ...]] = Field(default_factory=dict)  # By closed request.
    receipts: dict[str, str] = Field(default_factory=dict)
    open: dict[str, tuple[PendingStep, ...]] = Field(default_factory=dict)  # with what each still needs
    matched: dict[str, dict[str, Matched]] = Field(default_factory=dict)  # by request and edge
    before: str | None = None
    version: str | None = None
    start: str | None = None  # the kept version from which training went on; none for a seed
    steps: int = 0
    passes: int = 0  # epochs trained
    samples: int = 0  # read in training, over all those epochs
    exact: bool = True
    missing: dict[str, int] = Field(default_factory=dict)  # By edge: trained samples that have gone.
    away: dict[str, str] = Field(default_factory=dict)  # Edges that took no part, each with the reason.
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


class ListedExport(Export):
    erased: tuple[str, ...]  # The closed requests whose data it may know.


class Exports(Document):
    exports: tuple[ListedExport, ...]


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
            found += [*status.away.values(), *status.problems, *status.own_warnings]
            found += [*status.data_warnings(with_names=False), *status.request_warnings]
        if status and status.coherent:
            found.append(f"Every node serves version {short(status.version or '')}, unchanged.")
        return found

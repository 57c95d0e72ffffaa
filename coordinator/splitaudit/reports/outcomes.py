"""Defines the results of the commands that change or list a site."""

import math
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from typing import Literal

from pydantic import Field

from splitaudit.judging.attestation import Attestation
from splitaudit.judging.measures import Case, case_of
from splitaudit.judging.results import EdgeVerdict, MarkTest, PendingStep
from splitaudit.reports.findings import Coverage, VerifyReport
from splitaudit.reports.remains import Remnant, counted
from splitaudit.store.requests import Stage
from splitaudit_common.config import SERVER
from splitaudit_common.documents import Document, computed
from splitaudit_common.errors import SplitAuditError, listing, short
from splitaudit_common.evidence.answers import Drift
from splitaudit_common.evidence.casework import Casework
from splitaudit_common.evidence.requests import DataReport, FileComparison, FoundRecord, Matched
from splitaudit_common.evidence.version import (
    Calibrated,
    ErasureRequest,
    Export,
    KeptBackup,
    Registered,
    RegistrySnapshot,
)
from splitaudit_common.identity.certificates import RENEW_WITHIN
from splitaudit_common.names import find_name
from splitaudit_common.states.provenance import Entry


class Status(Attestation):
    """Adds to an attestation the registry, the certificates' dates and what each edge says of its data."""

    registry: RegistrySnapshot | None  # This is None while the server is away.
    certificates: dict[str, datetime]  # This says when each certificate expires.
    data: dict[str, DataReport] = Field(default_factory=dict)  # The keys are edges.
    queued: tuple[str, ...] = ()  # These erasure requests are recorded, but no node has been told of them.
    # These edges have missed an erasure request, and will be told before they do any work.
    untold: tuple[str, ...] = ()
    renew_within: timedelta = Field(RENEW_WITHIN, exclude=True)

    def _requests(self, state: str) -> dict[str, ErasureRequest]:
        known = self.registry.erasures if self.registry and self.version in self.registry.versions else {}
        return {name: request for name, request in known.items() if request.state == state}

    @property
    def own_warnings(self) -> list[str]:
        """Warns of certificates that expire soon, and of erased data that the live version may know."""
        expiring = [
            f"The certificate of {name} expires on {date:%Y-%m-%d}. Renew it: splitaudit identity renew"
            for name, date in self.certificates.items()
            if date - datetime.now(timezone.utc) < self.renew_within
        ]
        live = self.registry.versions.get(self.version or "") if self.registry else None
        return expiring + [
            f"The live version may know the data of the closed erasure request {name}."
            for name in self._requests("closed")
            if live and name not in live.without
        ]

    def data_warnings(self, with_names: bool = True) -> list[str]:
        """Warns about the edges' data.

        A file's name may be a person's, so the service's log and pages turn `with_names` off.
        """
        live = self.nodes[SERVER].measurement.classes if SERVER in self.nodes else ()
        lines = []
        for edge, report in self.data.items():
            if report.set_aside:
                reasons = (
                    f": {'; '.join(report.set_aside_examples)}" if with_names else ". See: splitaudit status"
                )
                lines.append(
                    f"{edge} has set aside {counted(report.set_aside, 'unreadable sample')}{reasons}"
                )
            if new := [name for name in report.new_classes if find_name(name, live) is None]:
                lines.append(f"{edge} has the new class {listing(new)}, which the next `train` will learn.")
            for name, count in report.altered.items():
                lines.append(
                    f"{edge} keeps {counted(count, 'sample')} out of training that may be the data of "
                    f"request {name}. If that is somebody else's: splitaudit erasure relocate {name} --gone"
                )
            for name, request in self._requests("closed").items():
                if name in report.originals and not (request.remains or request.carried):
                    lines.append(
                        f"{edge} has data of request {name} again, which its receipt does not tell of. "
                        f"Run: splitaudit erase {name} --delete-originals"
                    )
            for name, count in report.look_alikes.items():
                lines.append(
                    f"{edge} keeps {counted(count, 'look-alike')} of the data of request {name} out of "
                    f"training, until somebody decides. See: splitaudit find --erasure {name}"
                )
            for name in report.unplaced:
                lines.append(
                    f"{edge} cannot train, since the rows that request {name} erased may have shifted. "
                    f"See: splitaudit erasure relocate --help"
                )
        return lines

    @property
    def request_warnings(self) -> list[str]:
        lines = [
            f"Erasure request {name} is waiting for the nodes. Run: splitaudit erasure run"
            for name in self.queued
        ]
        if self.untold:
            lines.append(
                f"{listing(self.untold)} has missed an erasure request. Tell it with: splitaudit attest"
            )
        for name, request in (self._requests("open") | self._requests("closed")).items():
            if request.is_outstanding:
                state = "open" if request.state == "open" else "not complete"
                state = "overdue" if request.due < datetime.now(timezone.utc) else state
                lines.append(f"Erasure request {name} is {state}. See: splitaudit erasure status {name}")
        return lines

    @computed
    def warnings(self) -> list[str]:
        return self.own_warnings + self.data_warnings() + self.request_warnings


class Versions(Document):
    live: str | None
    versions: dict[str, Registered]
    tags: dict[str, str]


class Canary(Document):
    """Holds the accuracy of the live version and of the new one, on one edge's test data."""

    live: float
    new: float


class RolledOut(Attestation):
    target: str
    # If there are any canaries, the other edges were left alone.
    canaries: dict[str, Canary] = Field(default_factory=dict)

    @property
    def exit_code(self) -> int:
        """Returns 0 if the one problem is the two versions that the server must serve for canaries."""
        return 0 if self.canaries and len(self.problems) == 1 else super().exit_code


class Retired(Document):
    versions: tuple[str, ...]
    shared: tuple[str, ...]  # These states stay, because other versions use them.
    away: tuple[str, ...]  # These edges delete their states at the next rollout or catch-up.


LARGE_FALL = 0.05


class Accuracy(Document):
    """Compares the accuracy of two versions on the edges' test data.

    It counts only the classes that the old version has and that are not being erased.
    """

    before: float
    after: float
    samples: int
    least_fall: float = 0  # This is the lower end of the 95% interval of the fall.

    def exceeds(self, most_drop: float | None) -> bool:
        """Says whether the fall is over the limit. By default, it must be clearly over `LARGE_FALL`."""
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
    """Describes a version that a command has just made."""

    version: str
    tag: str | None
    active: bool
    away: tuple[str, ...] = ()  # These edges took no part, and do not have the version yet.
    loss: float | None = None  # This is the mean over the last pass of training.
    test_accuracy: float | None = None
    accuracy: Accuracy | None = None  # This compares it with the live version that it was to replace.
    held_back: bool = False  # This is set if accuracy fell by more than the limit.

    @property
    def exit_code(self) -> int:
        return 4 if self.held_back else 3 if self.active and self.away else 0


class Named(Document):
    """Holds a version with the tag that it was given, or with the file that it was written to."""

    version: str
    name: str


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
    """Says how far the weights and buffers of two models are apart."""

    case: Case  # This is the case in the paper's Table I.
    delta_theta: float
    sides: dict[str, Drift]  # The keys are "edge" and "server", or "model" if the cut is not known.

    @classmethod
    def of(cls, sides: dict[str, Drift]) -> "Difference":
        theta = math.hypot(*(drift.theta for drift in sides.values()))
        return cls(case=case_of(list(sides.values())), delta_theta=theta, sides=sides)


class Logs(Document):
    classes: tuple[str, ...]
    logs: dict[str, tuple[Entry, ...]]
    findings: tuple[str, ...]


class ErasureStatus(Document):
    """Says where one erasure request stands, and which steps it still needs."""

    name: str
    request: ErasureRequest
    stage: Stage
    version: str | None = None
    verdicts: dict[str, EdgeVerdict] = Field(default_factory=dict)
    left: tuple[PendingStep, ...] = ()
    # This is what remains of the data, by its receipt or by what is known at present.
    remains: tuple[Remnant, ...] = ()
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
        return 3 if any(pending.step == "away" for pending in self.left) else 5 if self.left else 0


class Handled(Document):
    """Gives a request's casework and its due date, after a change to them."""

    name: str
    due: datetime
    casework: Casework

    @classmethod
    def of(cls, name: str, request: ErasureRequest) -> "Handled":
        return cls(name=name, due=request.due, casework=request.casework)


class ListedRequest(Document):
    name: str
    state: str
    stage: Stage
    what: str
    opened: datetime
    due: datetime
    age_days: float | None  # This is set while it is open, or closed with something remaining.
    overdue: bool
    complete: bool
    remains: tuple[str, ...]
    tested: bool  # Its receipt rests on tests alone.
    casework: Casework


class Requests(Document):
    requests: tuple[ListedRequest, ...]


class Erased(Document):
    """Says what `erase` or `erasure run` did or, in a dry run, would do."""

    dry_run: bool = False
    closed: tuple[str, ...] = ()
    # This is true if the named request, or else every request, is closed and nothing of its data remains.
    complete: bool = False
    remains: dict[str, tuple[Remnant, ...]] = Field(default_factory=dict)  # The keys are closed requests.
    receipts: dict[str, str] = Field(default_factory=dict)
    tallies: dict[str, str] = Field(default_factory=dict)  # Each counts a receipt's records, in a sentence.
    # This gives the steps that each open request still needs.
    open: dict[str, tuple[PendingStep, ...]] = Field(default_factory=dict)
    # The keys are requests, and then edges.
    matched: dict[str, dict[str, Matched]] = Field(default_factory=dict)
    before: str | None = None
    version: str | None = None
    start: str | None = None  # Training went on from this kept version, or from a seed if it is None.
    steps: int = 0
    passes: int = 0  # This counts the epochs that were trained.
    samples: int = 0  # This counts the samples that were read, over all those epochs.
    exact: bool = True
    # This counts, for each edge, the samples that were trained on and have gone.
    missing: dict[str, int] = Field(default_factory=dict)
    # This gives the reason why each of these edges took no part.
    away: dict[str, str] = Field(default_factory=dict)
    accuracy: Accuracy | None = None
    held_back: bool = False
    retired: tuple[str, ...] = ()
    marks: dict[str, MarkTest] = Field(default_factory=dict)  # By request: the test of what is now served.
    deleting: tuple[str, ...] = ()  # The originals of these requests are deleted too.
    blocked: str | None = None  # In a dry run, this says why the retrain could not begin.
    warnings: tuple[str, ...] = ()

    @property
    def exit_code(self) -> int:
        away = any(pending.step == "away" for steps in self.open.values() for pending in steps)
        return 0 if self.dry_run else 4 if self.held_back else 3 if away else 5 if self.open else 0


class Found(Document):
    """Lists the records that `find` has found."""

    records: tuple[FoundRecord, ...]
    unlisted: int = 0  # So many more were found than an edge lists.
    away: dict[str, str] = Field(default_factory=dict)
    without_subjects: tuple[str, ...] = ()  # These edges cannot tell whose their records are.

    @property
    def exit_code(self) -> int:
        return 3 if self.away else 0


class BackedUp(Document):
    id: str
    file: str
    key_file: str
    versions: tuple[str, ...]
    notes: list[str]


class ListedBackup(KeptBackup):
    erased: tuple[str, ...]  # Its models may know the data of these closed requests.


class Backups(Document):
    backups: tuple[ListedBackup, ...]


class ListedExport(Export):
    erased: tuple[str, ...]  # It may know the data of these closed requests.
    asked: tuple[str, ...]  # It may know the data of these open ones.


class Exported(Named):
    """Says what `export` wrote. The last two are set for a file in int8."""

    calibrated: Calibrated | None = None
    int8: FileComparison | None = None  # The file in floats comes first in this.


class Identified(Document):
    """Says which version a file holds."""

    file: str
    version: str | None = None
    # It is a listed export, or has a version's weights, or only says of itself which version it is.
    by: Literal["export", "weights", "label"] | None = None
    live: bool = False
    tags: tuple[str, ...] = ()
    retired: str | None = None  # This is when the version was retired.
    erased: tuple[str, ...] = ()  # It may know the data of these closed requests.
    asked: tuple[str, ...] = ()  # It may know the data of these open ones.
    doubt: str | None = None  # The site may not know of all erased data, for this reason.

    @property
    def exit_code(self) -> int:
        if self.retired or self.erased:
            return 4
        return 0 if self.by in ("export", "weights") and not self.doubt else 5


class Exports(Document):
    exports: tuple[ListedExport, ...]


class RestoredSite(Document):
    site: str
    server: str  # This is the path of the server's node.toml.
    time: str  # This is when the backup was taken.
    notes: list[str]


class Replayed(Document):
    """Says whether repeating a version's training gave the same id."""

    version: str
    outcome: Literal["same", "different", "inconclusive"]
    reason: str
    replayed: str | None = None  # This is the id that the repeated training gave.
    passes: int = 0

    @computed
    def basis(self) -> str | None:
        return "replayed" if self.outcome == "same" else None

    @property
    def exit_code(self) -> int:
        return {"same": 0, "different": 4, "inconclusive": 5}[self.outcome]


@dataclass(frozen=True)
class Round:
    """Holds what one round of `watch` saw and did."""

    time: float
    status: Status | None
    caught_up: tuple[str, ...] = ()
    error: SplitAuditError | None = None
    closed: tuple[str, ...] = ()  # This round closed these erasure requests, which had waited for an edge.

    @property
    def lines(self) -> list[str]:
        lines = [f"{edge} has caught up" for edge in self.caught_up]
        lines += [f"erasure request {name} is closed" for name in self.closed]
        lines += [str(self.error)] if self.error else []
        if status := self.status:
            lines += [*status.away.values(), *status.problems, *status.own_warnings]
            lines += [*status.data_warnings(with_names=False), *status.request_warnings]
        if status and status.coherent:
            lines.append(f"Every node serves version {short(status.version or '')}, unchanged.")
        return lines

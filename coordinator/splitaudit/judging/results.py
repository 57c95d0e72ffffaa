"""What judging gives, and what a record signs. Its sentences are in `reports`, and are not signed."""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Literal

from pydantic import AwareDatetime

from splitaudit.judging.attestation import Attestation
from splitaudit.judging.checks import Outcome
from splitaudit.judging.history import History
from splitaudit.judging.intervals import Estimate
from splitaudit.judging.measures import Measures
from splitaudit.judging.questions import (
    AuditLocation,
    AuditSettings,
    CalibrationSet,
    ErasureQuestion,
    ExactQuestion,
    FollowUpQuestion,
)
from splitaudit.judging.site_summary import SiteSummary
from splitaudit.judging.verdicts import Doubt, Verdict
from splitaudit_common.documents import D, Document, added
from splitaudit_common.evidence.answers import Accounted, Distribution
from splitaudit_common.evidence.questions import Forget, Location

StepName = Literal["exclude", "unlearn", "verify", "rollout", "away", "retire", "purge"]


def revised(document: D, **changes: object) -> D:
    """Returns a copy with some fields changed. Unlike `model_copy`, it refuses an unknown field."""
    return type(document)(**dict(document) | changes)


class Row(Measures):
    edge: str
    forget: int
    forget_name: str
    location: AuditLocation
    calibration: CalibrationSet


class Spread(Document):
    mean: float
    sd: float | None  # the sample standard deviation; one row has none


class Summary(Document):
    """Each measure over the classes, and over the edges if there are several."""

    location: AuditLocation
    calibration: CalibrationSet
    rows: int
    confounded: int
    measures: dict[str, Spread]


def _summarise(rows: Sequence[Row]) -> Summary:
    numbers = [name for name, field in Measures.model_fields.items() if field.annotation is float]
    columns = {name: [getattr(row, name) for row in rows] for name in numbers}
    return Summary(
        location=rows[0].location,
        calibration=rows[0].calibration,
        rows=len(rows),
        confounded=sum(row.state_confounded for row in rows),
        measures={
            name: Spread(mean=fmean(values), sd=stdev(values) if len(rows) > 1 else None)
            for name, values in columns.items()
        },
    )


def summaries(rows: Sequence[Row]) -> list[Summary]:
    groups = dict.fromkeys((row.location, row.calibration) for row in rows)
    return [_summarise([row for row in rows if (row.location, row.calibration) == g]) for g in groups]


class AuditResult(Document):
    kind: Literal["audit"] = "audit"
    rules: int
    version: str
    settings: AuditSettings
    rows: tuple[Row, ...]
    summary: tuple[Summary, ...]
    skipped: tuple[str, ...]
    away: tuple[str, ...] = ()
    near_chance: bool
    setting: SiteSummary
    seconds: float = 0.0


class Trial(Document):
    """One repair, tried at one location."""

    repair: str
    location: Location
    aligned: bool
    signal: Estimate
    retain_accuracy: float
    gain: float
    recovered: Estimate | None
    void: bool

    @property
    def label(self) -> str:
        where = [] if self.location == "joint" else [self.location]
        return ", ".join([self.repair, *where, *(["aligned"] if self.aligned else [])])


class Alignment(Document):
    aligned: tuple[str, ...]
    not_tried: tuple[str, ...]  # layers whose channels the graph does not let us reorder


class Comparison(Document):
    """With a model that was retrained without the data."""

    forget_accuracy: float
    retain_accuracy: float
    disagreement: float  # between it and the after-state
    probe_after: Estimate | None = None
    probe_reference: Estimate | None = None


class Gauge(Document):
    """One measure of what is left of a class, where 1 is all of it."""

    claim: Estimate | None = None
    references: tuple[float, ...] = ()  # of those that count
    lacking: Literal["head", "classes", "features", "samples"] | None = None  # why it does not apply


class Knowledge(Document):
    footprint: Gauge
    unmuted: Gauge
    relearnt: Gauge
    staying: dict[int, float]  # the footprint that is left of each class that stays


class Tails(Document):
    """Where the erased records' scores lie among those of test samples."""

    calibrated: bool  # by the references
    before: Distribution | None
    after: Distribution
    auc: Estimate
    true_positives: dict[str, Estimate]  # by false-positive rate, where there are samples enough


class ReferenceUse(Document):
    logged: bool  # as a retrain from a clean start, so that it is not taken on trust
    unfit: Literal["same", "weak", "knows", "derived"] | None = None  # why it does not count


class EdgeResult(Document):
    """On one class, or on the group of records, as one edge measured it."""

    edge: str
    subject: str
    signal: Literal["forget accuracy", "membership AUC"]
    samples: int
    before: Estimate | None
    after: Estimate
    verdict: Verdict
    doubt: Doubt | None
    unsettled: Verdict | None
    samples_needed: int | None
    location: Location | None = None
    decisive: Trial | None  # the repair that brought most back, of those that bear on the verdict
    trials: tuple[Trial, ...]
    measures: Measures | None  # Eq. 12, which needs a before-state
    alignment: Alignment | None
    reference: Comparison | None
    history: tuple[History, ...]
    checks: tuple[tuple[str, Outcome], ...] = added(())  # this and the rest, from rules 2 on
    knowledge: Knowledge | None = added(None)
    tails: tuple[Tails, ...] = added(())
    references: tuple[ReferenceUse, ...] = added(())

    @property
    def retrained(self) -> bool:
        """The signed logs of both sides show a retrain from a seed that never read the data."""
        return bool(self.history) and all(side.retrained_without for side in self.history)

    @property
    def declared(self) -> tuple[str, ...]:
        return tuple(name for side in self.history for name in side.declared)

    @property
    def compared_with(self) -> set[str]:
        """The kinds of reference that decided what is left of a class: "logged", "trusted", both or none."""
        counted = self.references if self.knowledge and not self.retrained else ()
        return {"logged" if use.logged else "trusted" for use in counted if not use.unfit}


class ClaimResult(Document):
    name: str
    version: str
    verdict: Verdict
    judgements: tuple[EdgeResult, ...]


class VerifyResult(Document):
    """The top-level fields are those of the gravest result of the gravest claim."""

    kind: Literal["verify"] = "verify"
    rules: int
    verdict: Verdict
    location: Location | None
    state_confounded: bool  # Eq. 11
    repair: str | None
    recovered: Estimate | None
    report: Measures | None  # Eq. 12
    before: str | None
    reference: str | None
    forget: Forget
    claims: tuple[ClaimResult, ...]
    left_out: tuple[str, ...] = added(())  # edges that were not asked
    away: tuple[str, ...] = ()
    setting: SiteSummary
    seconds: float = 0.0


class PendingStep(Document):
    """Something that an erasure request still needs."""

    step: StepName
    what: str
    fix: str


class EdgeVerdict(Document):
    verdict: Verdict
    retrained: bool  # as in EdgeResult
    rules: int = 1
    declared: tuple[str, ...] = ()


class ErasureResult(Document):
    question: ErasureQuestion
    verdicts: dict[str, EdgeVerdict]
    in_source: dict[str, int]  # erased samples that each edge's own files still hold
    unplaced: dict[str, int] = added({})  # As in Accounted.
    left: tuple[PendingStep, ...]
    attestation: Attestation


class ExactResult(Document):
    question: ExactQuestion
    confirmed: dict[str, AwareDatetime]  # when each node last answered
    accounts: dict[str, Accounted]
    bases: tuple[str, ...]  # files that the operator declared free of the site's data
    declared: tuple[str, ...]  # likewise, tensors that the model's code loads
    left: tuple[PendingStep, ...]
    attestation: Attestation  # of the last visit


class FollowUpResult(Document):
    """What the edges signed after a request was closed, about the originals that they still have."""

    question: FollowUpQuestion
    first_signed: AwareDatetime  # When the first receipt was signed.
    accounts: dict[str, Accounted]
    confirmed: dict[str, AwareDatetime]

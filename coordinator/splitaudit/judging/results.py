"""These documents are what judging returns, and what a record signs.

The sentences that explain them are in `reports`. Those are not signed, so they may be improved.
"""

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
from splitaudit.judging.verdicts import PASS, Doubt, Verdict
from splitaudit_common.documents import Document, added
from splitaudit_common.evidence.answers import Accounted, Distribution, Kinds
from splitaudit_common.evidence.questions import Forget, Location

StepName = Literal["exclude", "unlearn", "verify", "rollout", "away", "retire", "purge"]


class Row(Measures):
    """Holds an audit's measures for one class on one edge, under one recalibration."""

    edge: str
    forget: int
    forget_name: str
    location: AuditLocation
    calibration: CalibrationSet


class Spread(Document):
    """Holds the mean and the standard deviation of one measure over several rows."""

    mean: float
    sd: float | None  # This is the sample standard deviation, so a single row has none.


class Summary(Document):
    """Summarises each measure over the classes, and over the edges if there are several."""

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
    return [_summarise([row for row in rows if (row.location, row.calibration) == group]) for group in groups]


class AuditResult(Document):
    """Says what recalibration alone would do to each class of one version."""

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
    pooled_rows: tuple[Row, ...] = added(())  # These are the rows that were tried again with `pooled`.


class Trial(Document):
    """Says what one repair brought back, when it was tried at one location."""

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
    """Lists the layers whose channels were matched to the before-state's, and those that were not."""

    aligned: tuple[str, ...]
    not_tried: tuple[str, ...]  # The model's graph does not allow these layers' channels to be reordered.


class Comparison(Document):
    """Compares the after-state with a reference, which is a model retrained without the data."""

    forget_accuracy: float
    retain_accuracy: float
    disagreement: float  # The two models answer differently on this share of the test samples.
    probe_after: Estimate | None = None
    probe_reference: Estimate | None = None


class Gauge(Document):
    """Holds one measure of what is left of a class, where 1 means all of it."""

    claim: Estimate | None = None
    references: tuple[float, ...] = ()  # This has a value for each reference that counts.
    lacking: Literal["head", "classes", "features", "samples"] | None = (
        None  # This says why it does not apply.
    )


class Knowledge(Document):
    """Holds the three measures of what a model still knows of a forgotten class."""

    footprint: Gauge
    unmuted: Gauge
    relearnt: Gauge
    staying: dict[int, float]  # This is the footprint that is left of each class that stays.


class Tails(Document):
    """Says where the erased records' scores lie among those of test samples."""

    calibrated: bool  # If so, the scores are what the references do not explain.
    before: Distribution | None
    after: Distribution
    auc: Estimate
    true_positives: dict[str, Estimate]  # The keys are the false-positive rates that have samples enough.


class ReferenceUse(Document):
    """Says whether one reference counted, and whether it was taken on trust."""

    logged: bool  # The logs show a retrain from a clean start, so it is not taken on trust.
    unfit: Literal["same", "weak", "knows", "derived"] | None = None  # This says why it does not count.


class Reading(Document):
    """Holds the figure that one check of rules 3 reads, and the limit that it may not clearly exceed."""

    check: str
    figure: Estimate | None  # This is None if the check does not apply.
    limit: float
    found: bool


class MarkTest(Document):
    """Says what the marks show. Each z is the largest in size among the scores."""

    outcome: Literal["remains", "gone", "faint", "never-shown", "read-unmarked"]
    samples: int
    before: float | None
    after: float
    served: float | None  # This is from the path that answers users, if the claim is being served.
    limit: float  # A model that never read the data exceeds this with a chance of at most `error_rate`.
    error_rate: float
    left: Estimate | None  # This share of the mark is left. It is None unless the before-state shows it.


class Proof(Document):
    """Answers the two questions of rules 3: was the data left out, and did a test find a fault?"""

    lineage: Literal["never-read", "read", "unknown"]
    bases: tuple[str, ...]  # The operator declared these files free of the site's data.
    marks: MarkTest | None
    fault: Verdict | None
    readings: tuple[Reading, ...]


class EdgeResult(Document):
    """Holds one edge's verdict on one class or on the group of records, with the figures behind it."""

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
    decisive: Trial | None  # Of the repairs that bear on the verdict, this brought most back.
    trials: tuple[Trial, ...]
    measures: Measures | None  # This is Eq. 12, which needs a before-state.
    alignment: Alignment | None
    reference: Comparison | None
    history: tuple[History, ...]
    # Rules 1 set none of the fields below.
    checks: tuple[tuple[str, Outcome], ...] = added(())
    knowledge: Knowledge | None = added(None)
    tails: tuple[Tails, ...] = added(())
    references: tuple[ReferenceUse, ...] = added(())
    proof: Proof | None = added(None)  # Only rules 3 set this.

    @property
    def proven_by_logs(self) -> bool:
        """Returns whether it passed on its rosters, which no test and no missing sample can overrule."""
        return bool(self.proof and self.proof.lineage == "never-read" and self.verdict == PASS)

    @property
    def retrained(self) -> bool:
        """The signed logs of both sides show a retrain from a seed that never read the data."""
        return bool(self.history) and all(side.retrained_without for side in self.history)

    @property
    def declared(self) -> tuple[str, ...]:
        tensors = (name for side in self.history for name in side.declared)
        return (*tensors, *(self.proof.bases if self.proof else ()))

    @property
    def compared_with(self) -> set[str]:
        """Returns the kinds of reference that decided on a class: "logged", "trusted", both or none."""
        counted = self.references if self.knowledge and not (self.retrained or self.proof) else ()
        return {"logged" if use.logged else "trusted" for use in counted if not use.unfit}


class ClaimResult(Document):
    """Holds the verdict on one claimed version, with each edge's judgements of it."""

    name: str
    version: str
    verdict: Verdict
    judgements: tuple[EdgeResult, ...]


class VerifyResult(Document):
    """Holds the verdicts on all claims. The top-level fields repeat the gravest judgement among them."""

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
    left_out: tuple[str, ...] = added(())  # These edges were not asked.
    away: tuple[str, ...] = ()
    setting: SiteSummary
    seconds: float = 0.0


class PendingStep(Document):
    """Names something that an erasure request still needs, and the command that does it."""

    step: StepName
    what: str
    fix: str
    # This is set if the step is a person's decision, so that a page can ask for it in its own words.
    needs: Literal["approval", "release", "correction", "decision", "relocation"] | None = added(None)


class EdgeVerdict(Document):
    """Holds one edge's verdict on a request, over all its verifications."""

    verdict: Verdict
    retrained: bool  # This means the same as in EdgeResult.
    rules: int = 1
    declared: tuple[str, ...] = ()


class ErasureResult(Document):
    """Says how far a step-by-step request has come. It is complete once `left` is empty."""

    question: ErasureQuestion
    verdicts: dict[str, EdgeVerdict]
    in_source: dict[str, int]  # Each edge's own files still hold this many erased samples.
    altered: dict[str, int] = added({})  # This and the next mean the same as in Accounted.
    unplaced: dict[str, int] = added({})
    kinds: dict[str, Kinds] = added({})
    left: tuple[PendingStep, ...]
    attestation: Attestation


class ExactResult(Document):
    """Says how far an exact erasure has come. It is complete once `left` is empty."""

    question: ExactQuestion
    confirmed: dict[str, AwareDatetime]  # This says when each node last answered.
    accounts: dict[str, Accounted]
    bases: tuple[str, ...]  # The operator declared these files free of the site's data.
    declared: tuple[
        str, ...
    ]  # The operator declared the same of these tensors, which the model's code loads.
    left: tuple[PendingStep, ...]
    attestation: Attestation  # This comes from the last visit.


class FollowUpResult(Document):
    """Holds what the edges signed, after a request was closed, about the originals that they still have."""

    question: FollowUpQuestion
    first_signed: AwareDatetime  # The first receipt was signed at this time.
    accounts: dict[str, Accounted]
    confirmed: dict[str, AwareDatetime]

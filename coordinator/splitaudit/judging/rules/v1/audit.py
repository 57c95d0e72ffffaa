"""The paper's audit asks what a change of running statistics alone would do to each class."""

from collections.abc import Sequence

from splitaudit.judging.evidence import BOTH, Drifts, Evidence
from splitaudit.judging.intervals import BEFORE, THIS, Paired
from splitaudit.judging.measures import measure, others
from splitaudit.judging.questions import AuditLocation, AuditQuestion, CalibrationSet
from splitaudit.judging.results import AuditResult, Row, summaries
from splitaudit.judging.rules.v1.shared_checks import is_near_chance
from splitaudit.judging.site_summary import SiteSummary, summarise_site
from splitaudit_common.errors import InputError, IntegrityError, listing
from splitaudit_common.evidence import questions as ask
from splitaudit_common.evidence.answers import DataSummary, Tally

RowKey = tuple[int, CalibrationSet, AuditLocation]  # A row is named by its class, its data and its location.
Variant = tuple[ask.Calibration, ask.Location]
FEWEST_BATCHES = 10  # With fewer, over a third of an `ema` estimate is still the old one.


def recalibrated(
    evidence: Evidence, edge: str, original: ask.Pair, variants: Sequence[Variant]
) -> list[ask.Pair]:
    return evidence.recalibrate(
        [
            ask.Recalibration(edge=edge, pair=original, location=where, calibration=data)
            for data, where in variants
        ]
    )


def _count(pair: ask.Pair, original: ask.Pair, focus: tuple[int, ...] = ()) -> ask.Count:
    return ask.Count(measure="accuracy", pair=pair, before=original, after=original, focus=focus)


def algorithm_1(
    evidence: Evidence, edge: str, original: ask.Pair, variants: Sequence[Variant], focused: bool
) -> list[tuple[Tally, Drifts]]:
    """Runs Algorithm 1 of the paper, for many calibration sets and locations at once."""
    derived = recalibrated(evidence, edge, original, variants)
    drifts = [evidence.compare(edge, original, pair) for pair in derived]
    for (_, location), sides in zip(variants, drifts, strict=True):
        for side, drift in zip(BOTH, sides, strict=True):
            moved_elsewhere = any(layer.other for layer in drift.layers)
            if (
                not drift.same_theta
                or moved_elsewhere
                or not (drift.same_buffers or side in ask.SIDES[location])
            ):
                raise IntegrityError(f"recalibrating at {location} changed more on the {side} than it may")
    counts = [
        _count(pair, original, data.forget.classes if focused else ())
        for pair, (data, _) in zip(derived, variants, strict=True)
    ]
    if focused and counts:  # `audit` needs one count of every class, which is cheapest in the same pass.
        counts.insert(0, _count(original, original))
    tallies = evidence.ask([(edge, count) for count in counts], Tally)
    return list(zip(tallies[len(counts) - len(drifts) :], drifts, strict=True))


def variants_on(data: DataSummary, question: AuditQuestion) -> dict[RowKey, Variant]:
    """Returns the recalibration for each row, over the classes of which this edge has enough samples."""
    settings = question.settings
    options = settings.model_dump(include={"estimator", "batch_size", "seed"})
    return {
        (label, part, where): (
            ask.Calibration(forget=ask.Forget(classes=(label,)), part=part, **options),
            "joint" if where == "all" else where,
        )
        for label in question.classes or range(len(data.train))
        if data.train[label] > 1 and 0 < data.test[label] < sum(data.test)
        for part in settings.calibration
        for where in settings.locations
    }


def rows_on(
    evidence: Evidence, question: AuditQuestion, site: SiteSummary, edge: str
) -> tuple[list[Row], bool]:
    """Returns one edge's rows, and whether the model is near chance there."""
    variants, original = variants_on(site.data[edge], question), question.version.pair(edge)
    results, rows = algorithm_1(evidence, edge, original, list(variants.values()), question.focused), []
    for (label, part, where), (tally, drifts) in zip(variants, results, strict=True):
        if tally.non_finite:
            raise InputError(f"the model gives NaN or infinite scores for {tally.non_finite} test samples")
        own = [0 if question.focused else label]
        forget, retain = (Paired.of(tally, of, BEFORE, THIS) for of in (own, others(tally, own)))
        measures = dict(measure(forget, retain, tally, drifts, question.settings.thresholds))
        name = site.classes[label]
        rows.append(
            Row(edge=edge, forget=label, forget_name=name, location=where, calibration=part, **measures)
        )
    if not rows:
        return [], False
    whole = (
        evidence.ask([(edge, _count(original, original))], Tally)[0] if question.focused else results[0][0]
    )
    return rows, is_near_chance(whole)


def pooled_question(
    question: AuditQuestion, site: SiteSummary, rows: Sequence[Row], edge: str
) -> AuditQuestion | None:
    """Returns what to ask an edge again with `pooled`, given every edge's rows, or None if nothing.

    That is the classes that are too small to move `ema`, or all if `ema` faked nothing, since a model's own
    momentum may be so low that no class moves it.
    """
    settings, faked = question.settings, any(row.state_confounded for row in rows)
    if not (question.also_pooled and settings.estimator == "ema" and site.has_statistics):
        return None
    sizes, fewest = site.data[edge].train, FEWEST_BATCHES * settings.batch_size
    labels = {row.forget for row in rows if row.edge == edge and (sizes[row.forget] < fewest or not faked)}
    if not labels:
        return None
    return question.replacing(classes=sorted(labels), settings=settings.replacing(estimator="pooled"))


def _pooled_rows(
    evidence: Evidence, question: AuditQuestion, site: SiteSummary, rows: Sequence[Row]
) -> list[Row]:
    def on(edge: str) -> list[Row]:
        again = pooled_question(question, site, rows, edge)
        return rows_on(evidence, again, site, edge)[0] if again else []

    return [row for on_edge in evidence.each(on, question.edges) for row in on_edge]


def audit(evidence: Evidence, question: AuditQuestion) -> AuditResult:
    site = summarise_site(evidence, question.edges, ask.Forget())
    by_edge = [rows_on(evidence, question, site, edge) for edge in site.data]
    rows = [row for on_edge, _ in by_edge for row in on_edge]
    audited, wanted = {(row.edge, row.forget) for row in rows}, question.classes or range(len(site.classes))
    skipped = [
        f"{site.classes[label]} on {edge}"
        for edge in site.data
        for label in wanted
        if (edge, label) not in audited
    ]
    if not rows:
        raise InputError(f"nothing to audit: too few training or test samples of {listing(skipped)}")
    return AuditResult(
        rules=1,
        version=question.version.digest(),
        settings=question.settings,
        rows=tuple(rows),
        pooled_rows=tuple(_pooled_rows(evidence, question, site, rows)),
        summary=tuple(summaries(rows)),
        away=question.away,
        skipped=tuple(skipped),
        near_chance=any(at_chance for _, at_chance in by_edge),
        setting=site,
    )

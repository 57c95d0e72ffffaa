"""Writes report.html, which is one file with its figures inside it."""

from collections.abc import Mapping
from pathlib import Path

from splitaudit.reports import charts, knowledge, proofs, sentences
from splitaudit.reports.findings import AuditReport, Report
from splitaudit.reports.provenance import describe
from splitaudit.reports.record import Predicate
from splitaudit.reports.rendering import render
from splitaudit_common.files import write_atomically

FIGURES = ("repairs", "classes", "drift", "footprint", "scores")


def _figures(report: Report) -> dict[str, str]:
    """Draws the figures that have something to show."""
    if isinstance(report, AuditReport):
        figures = {"classes": charts.classes_chart(report), "drift": charts.drift_chart(report.worst)}
        return {name: figure for name, figure in figures.items() if figure}
    gravest = report.gravest
    figures = {"repairs": charts.repairs_chart(gravest), "classes": charts.sides_chart(report.gravest_claim)}
    if report.report:
        figures["drift"] = charts.drift_chart(report.report)
    if gravest.knowledge and gravest.knowledge.footprint.claim:
        figures["footprint"] = charts.footprint_chart(gravest, gravest.knowledge, report.setting.classes)
    if gravest.tails:
        figures["scores"] = charts.scores_chart(gravest.tails[-1])
    return {name: figure for name, figure in figures.items() if figure}


def write_page(
    out: Path, predicate: Predicate, report: Report, ca_fingerprint: str, sources: Mapping[str, str]
) -> None:
    """`sources` names the model and the data."""
    figures = _figures(report)
    for name in FIGURES:
        if name in figures:
            write_atomically(out / f"{name}.svg", figures[name])
        else:
            # A figure that an earlier report left in this folder would mislead.
            (out / f"{name}.svg").unlink(missing_ok=True)
    page = render(
        f"{report.kind}.html",
        figures,
        report=report,
        record=predicate,
        ca_fingerprint=ca_fingerprint,
        sentences=sentences,
        knowledge=knowledge,
        proofs=proofs,
        sources=sources,
        describe=lambda entry: describe(entry, report.setting.classes),
    )
    write_atomically(out / "report.html", page)

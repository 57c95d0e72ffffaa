"""report.html: one file, with its figures inside it."""

import base64
from pathlib import Path

import jinja2

from splitaudit.reports import charts, knowledge, sentences
from splitaudit.reports.estimates import recovered
from splitaudit.reports.findings import AuditReport, Report
from splitaudit.reports.plain_text import visible
from splitaudit.reports.provenance import describe
from splitaudit.reports.record import Predicate
from splitaudit_common.files import write_atomically

FIGURES = ("repairs", "classes", "drift", "footprint", "scores")


def _figures(report: Report) -> dict[str, str]:
    if isinstance(report, AuditReport):
        return {"classes": charts.classes_chart(report), "drift": charts.drift_chart(report.worst)}
    main = report.gravest
    figures = {"repairs": charts.repairs_chart(main), "classes": charts.sides_chart(report.gravest_claim)}
    if report.report:
        figures["drift"] = charts.drift_chart(report.report)
    if main.knowledge and main.knowledge.footprint.claim:
        figures["footprint"] = charts.footprint_chart(main, main.knowledge, report.setting.classes)
    if main.tails:
        figures["scores"] = charts.scores_chart(main.tails[-1])
    return figures


def render(template: str, figures: dict[str, str], **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("splitaudit.reports", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: visible(value) if type(value) is str else value,
    )
    environment.filters |= {"percent": "{:.1%}".format, "fixed": "{:.3f}".format, "brief": "{:.4g}".format}
    environment.filters["recovered"] = recovered
    # As images, so that nothing in a figure can act as part of the page.
    images = {name: base64.b64encode(svg.encode()).decode() for name, svg in figures.items()}
    return environment.get_template(template).render(figures=images, **values)


def write_page(out: Path, predicate: Predicate, report: Report, ca_fingerprint: str) -> None:
    figures = _figures(report)
    for name in FIGURES:
        if name in figures:
            write_atomically(out / f"{name}.svg", figures[name])
        else:  # an earlier report's, which would now mislead
            (out / f"{name}.svg").unlink(missing_ok=True)
    page = render(
        f"{report.kind}.html",
        figures,
        report=report,
        record=predicate,
        ca_fingerprint=ca_fingerprint,
        sentences=sentences,
        knowledge=knowledge,
        describe=lambda entry: describe(entry, report.setting.classes),
    )
    write_atomically(out / "report.html", page)

"""report.html: one file, with its figures inside it."""

import base64
from pathlib import Path

import jinja2

from splitaudit.reports import charts, sentences
from splitaudit.reports.estimates import recovered
from splitaudit.reports.findings import AuditReport, Report
from splitaudit.reports.plain_text import visible
from splitaudit.reports.provenance import describe
from splitaudit.reports.record import Predicate
from splitaudit_common.files import write_atomically

FIGURES = ("repairs", "classes", "drift")


def _figures(report: Report) -> dict[str, str]:
    if isinstance(report, AuditReport):
        return {"classes": charts.classes_chart(report), "drift": charts.drift_chart(report.worst)}
    drift = {"drift": charts.drift_chart(report.report)} if report.report else {}
    return {
        "repairs": charts.repairs_chart(report.gravest),
        "classes": charts.sides_chart(report.gravest_claim),
        **drift,
    }


def write_page(out: Path, predicate: Predicate, report: Report, ca_fingerprint: str) -> None:
    figures = _figures(report)
    for name in FIGURES:
        if name in figures:
            write_atomically(out / f"{name}.svg", figures[name])
        else:  # an earlier report's, which would now mislead
            (out / f"{name}.svg").unlink(missing_ok=True)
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
    page = environment.get_template(f"{report.kind}.html").render(
        report=report,
        record=predicate,
        ca_fingerprint=ca_fingerprint,
        sentences=sentences,
        describe=lambda entry: describe(entry, report.setting.classes),
        # As images, so that nothing in a figure can act as part of the page.
        figures={name: base64.b64encode(svg.encode()).decode() for name, svg in figures.items()},
    )
    write_atomically(out / "report.html", page)

"""A report as one table in a CSV file."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from splitaudit.judging.measures import Measures
from splitaudit.judging.results import EdgeResult
from splitaudit.reports.findings import AuditReport, VerifyReport
from splitaudit.reports.knowledge import MEASURES
from splitaudit.reports.plain_text import spreadsheet_cell
from splitaudit_common.files import write_atomically

_MEASURES = [name for name in Measures.model_fields if not name.endswith("_layers")]


def _left(result: EdgeResult, measure: str) -> float | None:
    estimate = getattr(result.knowledge, measure).claim if result.knowledge else None
    return estimate.value if estimate else None


def _rows(report: AuditReport | VerifyReport) -> Iterator[dict[str, object]]:
    if isinstance(report, AuditReport):
        names = ["edge", "forget", "forget_name", "location", "calibration", *_MEASURES]
        yield from ({name: getattr(row, name) for name in names} for row in report.rows)
        return
    for claim in report.claims:
        for each in claim.judgements:
            share = each.decisive.recovered if each.decisive else None
            yield {
                "claim": claim.name,
                "version": claim.version,
                "edge": each.edge,
                "subject": each.subject,
                "verdict": each.verdict,
                "location": each.location,
                "repair": each.decisive.label if each.decisive else None,
                "recovered": share and share.value,
                "recovered_low": share and share.low,
                "recovered_high": share and share.high,
                "signal": each.signal,
                "signal_before": each.before and each.before.value,
                "signal_after": each.after.value,
                **{name: getattr(each.measures, name, None) for name in _MEASURES},
                "rules": report.rules,
                "basis": each.basis,
                **{name: _left(each, name) for name in MEASURES},
            }


def write_rows(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(rows[0])
    writer.writerows([spreadsheet_cell(value) for value in row.values()] for row in rows)
    write_atomically(path, text.getvalue())


def write_csv(path: Path, report: AuditReport | VerifyReport) -> None:
    write_rows(path, list(_rows(report)))

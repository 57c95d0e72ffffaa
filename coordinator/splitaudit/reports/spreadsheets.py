"""Writes a report as one table in a CSV file."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from splitaudit.judging.measures import Measures
from splitaudit.judging.results import EdgeResult
from splitaudit.reports import proofs
from splitaudit.reports.findings import AuditReport, VerifyReport
from splitaudit.reports.knowledge import MEASURES
from splitaudit.reports.plain_text import spreadsheet_cell
from splitaudit_common.files import write_atomically

_MEASURES = [name for name in Measures.model_fields if not name.endswith("_layers")]


def _knowledge_left(result: EdgeResult, measure: str) -> float | None:
    estimate = getattr(result.knowledge, measure).claim if result.knowledge else None
    return estimate.value if estimate else None


def _rows(report: AuditReport | VerifyReport) -> Iterator[dict[str, object]]:
    if isinstance(report, AuditReport):
        names = ["edge", "forget", "forget_name", "location", "calibration", *_MEASURES]
        yield from ({name: getattr(row, name) for name in names} for row in report.rows)
        return
    for claim in report.claims:
        for judgement in claim.judgements:
            share = judgement.decisive.recovered if judgement.decisive else None
            marks = judgement.proof.marks if judgement.proof else None
            yield {
                "claim": claim.name,
                "version": claim.version,
                "edge": judgement.edge,
                "subject": judgement.subject,
                "verdict": judgement.verdict,
                "location": judgement.location,
                "repair": judgement.decisive.label if judgement.decisive else None,
                "recovered": share and share.value,
                "recovered_low": share and share.low,
                "recovered_high": share and share.high,
                "signal": judgement.signal,
                "signal_before": judgement.before and judgement.before.value,
                "signal_after": judgement.after.value,
                **{name: getattr(judgement.measures, name, None) for name in _MEASURES},
                "rules": report.rules,
                "basis": judgement.basis,
                **{name: _knowledge_left(judgement, name) for name in MEASURES},
                "data_left_out": proofs.was_left_out(judgement),
                "fault": proofs.fault_of(judgement),
                "mark_left": marks and marks.left and marks.left.value,
                "mark_left_high": marks and marks.left and marks.left.high,
                "reason": judgement.reason,
            }


def as_csv(headings: Iterable[str], rows: Iterable[Mapping[str, object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(headings)
    writer.writerows([spreadsheet_cell(value) for value in row.values()] for row in rows)
    return text.getvalue()


def write_rows(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    write_atomically(path, as_csv(rows[0], rows))


def write_csv(path: Path, report: AuditReport | VerifyReport) -> None:
    write_rows(path, list(_rows(report)))

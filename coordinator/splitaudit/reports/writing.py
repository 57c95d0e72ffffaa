"""`--out DIR`: the record, the CA's certificate, and the report in its several forms."""

import os
from pathlib import Path

from splitaudit.cluster.present import Cluster
from splitaudit.reports.findings import AuditReport, VerifyReport
from splitaudit.reports.record import Statement
from splitaudit.reports.signing import signed
from splitaudit.reports.spreadsheets import write_csv
from splitaudit_common.errors import InputError
from splitaudit_common.files import write_atomically
from splitaudit_common.identity.certificates import certificate_pem, fingerprint


def check_out(out: Path | str | None) -> None:
    """Called before the work, so that none is lost to a folder that cannot be written."""
    if out is not None:
        nearest = next(folder for folder in (Path(out), *Path(out).absolute().parents) if folder.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"cannot write to {out}: {nearest} is not a folder that you may write to")


def write_evidence(
    out: Path, cluster: Cluster, record: Statement, report: AuditReport | VerifyReport
) -> None:
    from splitaudit.reports.page import write_page  # which loads matplotlib

    write_atomically(out / "record.json", signed(cluster, record).to_json())
    write_atomically(out / "ca.pem", certificate_pem(cluster.fleet.keyring.ca))
    write_csv(out / "report.csv", report)
    write_page(out, record.predicate, report, fingerprint(cluster.fleet.keyring.ca))

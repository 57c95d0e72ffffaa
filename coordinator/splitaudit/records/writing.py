"""`--out DIR`: the record, the CA's certificate, and the report in its several forms."""

from datetime import datetime, timezone
from pathlib import Path

from splitaudit.judging.evidence import Evidence
from splitaudit.records.page import write_page
from splitaudit.records.record import PAYLOAD_TYPE, NodeLogs, Predicate, Question, Report, Statement
from splitaudit.records.spreadsheets import write_csv
from splitaudit.site.fleet import Fleet
from splitaudit_common.files import write_atomically
from splitaudit_common.identity.certificates import certificate_pem, fingerprint
from splitaudit_common.identity.signing import sign


def write_evidence(
    out: Path, fleet: Fleet, evidence: Evidence, question: Question, report: Report, logs: NodeLogs
) -> None:
    keyring = fleet.keyring
    predicate = Predicate(
        format=1,
        time=datetime.now(timezone.utc).replace(microsecond=0),
        nonce=evidence.nonce,
        coordinator=certificate_pem(keyring.certificate).decode(),
        require_tpm=fleet.config.require_tpm,
        question=question,
        report=report,
        testimonies=tuple(evidence.testimonies),
        logs=logs,
    )
    signed = sign(keyring, PAYLOAD_TYPE, Statement.about(predicate).payload())
    write_atomically(out / "record.json", signed.envelope.to_json())
    write_atomically(out / "ca.pem", certificate_pem(keyring.ca))
    write_csv(out / "report.csv", report)
    write_page(out, predicate, fingerprint(keyring.ca))

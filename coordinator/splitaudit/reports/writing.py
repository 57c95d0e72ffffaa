"""The coordinator signs a result, and writes it to `--out` with the report in its several forms."""

from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from cryptography import x509

from splitaudit.cluster.session import Cluster
from splitaudit.reports.findings import Report
from splitaudit.reports.kept_records import keep_record
from splitaudit.reports.record import (
    MOST_BYTES,
    PAYLOAD_TYPE,
    RECORD_FORMAT,
    InToto,
    Predicate,
    Question,
    Result,
    Statement,
)
from splitaudit.reports.spreadsheets import write_csv
from splitaudit_common.config import SERVER
from splitaudit_common.errors import InputError, IntegrityError, NodeError, listing
from splitaudit_common.files import write_atomically
from splitaudit_common.identity.certificates import certificate_pem
from splitaudit_common.identity.signing import Envelope, sign
from splitaudit_common.identity.trust import Trust


def moment() -> datetime:
    return datetime.now(timezone.utc).replace(microsecond=0)


def issued(cluster: Cluster, layout: int) -> dict[str, Any]:
    """Returns the fields of `Issued`, for a statement that is made at this moment."""
    return {
        "format": layout,
        "time": moment(),
        "coordinator": certificate_pem(cluster.fleet.keyring.certificate).decode(),
        "require_tpm": cluster.fleet.config.require_tpm,
    }


def witnessed(cluster: Cluster, layout: int) -> dict[str, Any]:
    """Returns the fields of `Witnessed`, with the signed answers that this command has collected."""
    answers = {"nonce": cluster.evidence.nonce, "testimonies": tuple(cluster.evidence.testimonies)}
    return issued(cluster, layout) | answers


def record_of(cluster: Cluster, question: Question, result: Result) -> Statement:
    earlier = tuple(signed for signed, _ in cluster.evidence.earlier)
    return Statement.about(
        Predicate(
            **witnessed(cluster, RECORD_FORMAT), question=question, report=result, logs={}, earlier=earlier
        )
    )


def check_size(content: bytes, what: str, advice: str) -> None:
    """Refuses content that is too large for `check` to read."""
    if len(content) > MOST_BYTES:
        raise InputError(f"{what} would be over the limit of {MOST_BYTES >> 20} MiB. {advice}")


def signed(cluster: Cluster, statement: InToto) -> Envelope:
    """Signs with the current certificate, which may have been renewed since the statement was drafted."""
    keyring = cluster.fleet.keyring.copy()
    signer = {"coordinator": certificate_pem(keyring.certificate).decode()}
    statement = statement.model_copy(
        update={"predicate": dict(statement)["predicate"].model_copy(update=signer)}
    )
    return sign(keyring, PAYLOAD_TYPE, statement.payload()).envelope


def _require_valid_signers(predicate: Predicate, trust: Trust) -> None:
    """Raises if a node's certificate is no longer valid, since the record would then fail its check."""
    for pem in {testimony.certificate for testimony in predicate.testimonies}:
        try:
            trust.check(x509.load_pem_x509_certificate(pem.encode()), predicate.time)
        except IntegrityError as error:
            raise NodeError(f"the work outlasted a certificate: {error}. Run it again.") from error


def _sources(cluster: Cluster) -> dict[str, str]:
    offered = cluster.capabilities()
    data = dict.fromkeys(offered[edge].data for edge in cluster.edges)
    return {"model": offered[SERVER].model, "data": listing(list(data))}


def write_evidence(out: Path, cluster: Cluster, record: Statement, report: Report) -> None:
    # This import waits until it is needed, because it loads matplotlib.
    from splitaudit.reports.page import write_page

    content = signed(cluster, record).to_json()
    write_csv(out / "report.csv", report)
    check_size(
        content, "the record", f"The figures are in {out / 'report.csv'}. Ask about fewer classes at once."
    )
    trust = cluster.fleet.keyring.trust
    _require_valid_signers(record.predicate, trust)
    write_atomically(out / "record.json", content)
    write_atomically(out / "ca.pem", trust.pem())
    write_page(out, record.predicate, report, trust.fingerprints, _sources(cluster))
    keep_record(cluster.fleet.folder, record.predicate, content)

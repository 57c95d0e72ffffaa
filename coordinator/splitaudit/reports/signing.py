"""The coordinator's signature over a result and the answers that it rests on."""

from datetime import datetime, timezone
from typing import Any

from splitaudit.cluster.present import Cluster
from splitaudit.reports.record import PAYLOAD_TYPE, InToto, Predicate, Question, Result, Statement
from splitaudit_common.identity.certificates import certificate_pem
from splitaudit_common.identity.signing import Envelope, sign


def witnessed(cluster: Cluster) -> dict[str, Any]:
    """The fields of Witnessed."""
    return {
        "format": 1,
        "time": datetime.now(timezone.utc).replace(microsecond=0),
        "nonce": cluster.evidence.nonce,
        "coordinator": certificate_pem(cluster.fleet.keyring.certificate).decode(),
        "require_tpm": cluster.fleet.config.require_tpm,
        "testimonies": tuple(cluster.evidence.testimonies),
    }


def record_of(cluster: Cluster, question: Question, result: Result) -> Statement:
    logs = cluster.read_logs()
    return Statement.about(Predicate(**witnessed(cluster), question=question, report=result, logs=logs))


def signed(cluster: Cluster, statement: InToto) -> Envelope:
    return sign(cluster.fleet.keyring, PAYLOAD_TYPE, statement.payload()).envelope

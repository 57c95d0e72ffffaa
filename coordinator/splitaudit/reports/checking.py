"""`check`: is a record genuine, and does its verdict follow from its signed counts? No network, no torch."""

import codecs
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cryptography import x509
from pydantic import AliasPath, AwareDatetime, ConfigDict, Field, ValidationError

from splitaudit.judging.evidence import Evidence
from splitaudit.judging.questions import AuditQuestion
from splitaudit.judging.results import VerifyResult
from splitaudit.judging.rules import NEWEST, RULES
from splitaudit.judging.rules.v1.audit import audit
from splitaudit.judging.rules.v1.receipt import judge_erasure
from splitaudit.reports.findings import AuditReport, ErasureReport, VerifyReport, explained
from splitaudit.reports.record import (
    PAYLOAD_TYPE,
    RECEIPT_TYPE,
    RECORD_TYPE,
    Predicate,
    Receipt,
    ReceiptStatement,
    Result,
    Statement,
)
from splitaudit_common.config import SERVER
from splitaudit_common.documents import Document, computed, parse
from splitaudit_common.errors import InputError, IntegrityError
from splitaudit_common.evidence.questions import Attest
from splitaudit_common.identity.certificates import fingerprint
from splitaudit_common.identity.keyring import read_certificate
from splitaudit_common.identity.signing import Envelope, Signed, decode, open_signed
from splitaudit_common.states.provenance import GENESIS, follow_chain

MOST_BYTES = 64 << 20  # the JSON parser itself refuses nesting deeper than 200
_KINDS: dict[str, Any] = {RECORD_TYPE: Statement, RECEIPT_TYPE: ReceiptStatement}


class Checked(Document):
    """Integrity and verdict are apart: a genuine record may well show a phantom."""

    intact: bool
    problem: str | None = None
    ca_fingerprint: str
    time: str | None = None
    report: AuditReport | VerifyReport | None = None  # recomputed from the signed counts
    erasure: ErasureReport | None = None  # likewise, for a receipt

    @computed
    def verdict(self) -> str | None:
        found = self.report if isinstance(self.report, VerifyReport) else self.erasure
        return found.verdict if found else None


def _first_difference(stated: Any, computed: Any, place: str) -> str | None:
    if isinstance(stated, dict) and isinstance(computed, dict) and stated.keys() == computed.keys():
        parts = [(stated[key], computed[key], f"{place}.{key}") for key in stated]
    elif isinstance(stated, list) and isinstance(computed, list) and len(stated) == len(computed):
        parts = [(one, computed[n], f"{place}[{n}]") for n, one in enumerate(stated)]
    else:
        # Python releases round a sum differently.
        numbers = isinstance(stated, float) and isinstance(computed, float)
        same = math.isclose(stated, computed, rel_tol=1e-9, abs_tol=1e-12) if numbers else stated == computed
        return None if same else f"{place} is {stated!r:.60}, but the signed counts give {computed!r:.60}"
    return next(filter(None, (_first_difference(*each) for each in parts)), None)


class _Outline(Document):
    """What every release's statement has, so that a later one can be told from a forged one."""

    model_config = ConfigDict(extra="ignore")

    predicateType: str
    format: int = Field(validation_alias=AliasPath("predicate", "format"))
    time: AwareDatetime = Field(validation_alias=AliasPath("predicate", "time"))
    coordinator: str = Field(validation_alias=AliasPath("predicate", "coordinator"))
    rules: int = Field(1, validation_alias=AliasPath("predicate", "report", "rules"))


def _refuse_if_later(outline: _Outline) -> None:
    if outline.rules > NEWEST:
        later = f"was judged by rules {outline.rules}, and this release has rules up to {NEWEST}"
    elif outline.format > 1 or re.fullmatch(r"urn:splitaudit:\w+:v([2-9]|[1-9]\d+)", outline.predicateType):
        later = "has a format that this release does not know"
    else:
        return
    raise InputError(f"the record cannot be checked here: it {later}. Upgrade splitaudit, and try again.")


def _open(envelope: Envelope, ca: x509.Certificate) -> Predicate | Receipt:
    payload = decode(envelope.payload)
    outline = parse(_Outline, payload, "the statement", IntegrityError)
    signed = Signed(envelope=envelope, certificate=outline.coordinator)
    holder, _ = open_signed(signed, PAYLOAD_TYPE, ca, outline.time)
    # Stops a node from writing its own audit.
    if holder.role != "coordinator":
        raise IntegrityError(f"the record was signed by {holder.name}, which is no coordinator")
    _refuse_if_later(outline)
    statement = parse(_KINDS.get(outline.predicateType, Statement), payload, "the statement", IntegrityError)
    predicate: Predicate | Receipt = statement.predicate
    if statement.subject != statement.about(predicate).subject:
        raise IntegrityError("the record's subject is not the versions that were measured")
    return predicate


@contextmanager
def _replaying(predicate: Predicate | Receipt, ca: x509.Certificate) -> Iterator[Evidence]:
    evidence = Evidence(ca, predicate.nonce)
    try:
        evidence.question = predicate.question.digest()
        for signed in predicate.testimonies:
            evidence.admit(signed, predicate.time)
        yield evidence
        for name in set(predicate.require_tpm) & {SERVER, *predicate.question.edges}:
            if (name, Attest()) not in evidence.quoted:
                raise IntegrityError(f"the site requires a TPM on {name}, but its attestation has no quote")
    except (InputError, ValidationError, LookupError, ArithmeticError, ValueError) as error:
        raise IntegrityError(f"its question cannot be answered from its counts: {error}") from error


def _recompute(predicate: Predicate, ca: x509.Certificate) -> Result:
    question, stated = predicate.question, predicate.report
    with _replaying(predicate, ca) as evidence:
        report = (
            audit(evidence, question)
            if isinstance(question, AuditQuestion)
            else RULES[question.rules].verify(evidence, question, predicate.logs)
        )
    nodes = report.setting.attestation.nodes
    if set(predicate.logs) != set(nodes):
        raise IntegrityError("it does not hold the log of each node, and no other")
    for name, node in nodes.items():
        log, attested = predicate.logs[name], node.measurement
        # Stops entries from being dropped, edited or added after the node signed.
        head = follow_chain(log, 0, GENESIS, f"the log of {name}")
        if (len(log), head) != (attested.log_length, attested.log_head):
            raise IntegrityError(f"the log of {name} was cut short or changed after it was attested")
    # Stops the coordinator from signing a verdict that the counts do not give.
    report = report.model_copy(update={"seconds": stated.seconds})
    dumps = (each.model_dump(mode="json", round_trip=True) for each in (stated, report))
    if difference := _first_difference(next(dumps), next(dumps), "report"):
        raise IntegrityError(difference)
    return report


def verification_in(envelope: Envelope, ca: x509.Certificate) -> VerifyResult:
    predicate = _open(envelope, ca)
    report = _recompute(predicate, ca) if isinstance(predicate, Predicate) else None
    if not isinstance(report, VerifyResult):
        raise IntegrityError("what should be the record of a verification is none")
    return report


def _recompute_report(predicate: Predicate, ca: x509.Certificate) -> AuditReport | VerifyReport:
    result = _recompute(predicate, ca)
    return (
        explained(VerifyReport, result)
        if isinstance(result, VerifyResult)
        else explained(AuditReport, result)
    )


def _recompute_erasure(receipt: Receipt, ca: x509.Certificate) -> ErasureReport:
    reports = [verification_in(each, ca) for each in receipt.verifications]
    with _replaying(receipt, ca) as evidence:
        report = judge_erasure(evidence, receipt.question, reports)
    # Stops a coordinator from signing for work that the nodes' own answers do not show.
    if report.left:
        raise IntegrityError(f"the request was not complete: {report.left[0].step} ({report.left[0].what})")
    return explained(ErasureReport, report)


def check_content(content: bytes, ca: x509.Certificate) -> Checked:
    try:
        predicate = _open(parse(Envelope, content, "the envelope", IntegrityError), ca)
        report = _recompute_report(predicate, ca) if isinstance(predicate, Predicate) else None
        erasure = _recompute_erasure(predicate, ca) if isinstance(predicate, Receipt) else None
    except IntegrityError as error:
        return Checked(intact=False, problem=str(error), ca_fingerprint=fingerprint(ca))
    time = predicate.time.isoformat()
    return Checked(intact=True, ca_fingerprint=fingerprint(ca), time=time, report=report, erasure=erasure)


def check(record: Path | str, trust: Path | str) -> Checked:
    """`trust` is the site's CA certificate, from a source that you trust and not with the record."""
    ca = read_certificate(Path(trust))
    try:
        with Path(record).open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {record}: {error.strerror}") from error
    if len(content) > MOST_BYTES:
        raise InputError(f"{record} is over the limit of {MOST_BYTES >> 20} MiB for a record")
    return check_content(content.removeprefix(codecs.BOM_UTF8), ca)

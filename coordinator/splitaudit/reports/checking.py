"""`check` says whether a record or a receipt is genuine, and whether it follows from its signed answers.

`STATEMENT_TYPES` lists each type of statement, with the code that judges it again. Nothing here uses the
network or torch.
"""

import codecs
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from cryptography import x509
from pydantic import AliasPath, AwareDatetime, ConfigDict, Field, ValidationError

from splitaudit.inputs.records import Records
from splitaudit.judging.evidence import Evidence
from splitaudit.judging.excerpts import excerpts_for
from splitaudit.judging.follow_up import ask_about_originals
from splitaudit.judging.questions import AuditQuestion, ErasureQuestion, ExactQuestion, Participants
from splitaudit.judging.results import FollowUpResult, PendingStep, VerifyResult
from splitaudit.judging.rules import NEWEST, RULES
from splitaudit.judging.rules.v1.audit import audit
from splitaudit.judging.rules.v1.receipt import judge_erasure
from splitaudit.judging.rules.v2.clean_states import VerifiedConfirmation, ask_edges, ask_nodes
from splitaudit.judging.rules.v2.receipt import judge_exact
from splitaudit.reports.coverage import KEY_FILE, Covered, covered_by
from splitaudit.reports.findings import AuditReport, VerifyReport, explained
from splitaudit.reports.receipts import ErasureReport, ExactReport, ReceiptReport
from splitaudit.reports.record import (
    EXACT_TYPE,
    FOLLOW_UP_TYPE,
    MOST_BYTES as MOST_BYTES,
    PAYLOAD_TYPE,
    RECEIPT_FORMAT,
    RECEIPT_TYPE,
    RECORD_FORMAT,
    RECORD_TYPE,
    ExactReceipt,
    ExactStatement,
    FollowUp,
    FollowUpStatement,
    Predicate,
    Question,
    Receipt,
    ReceiptStatement,
    Result,
    Statement,
    Visit,
    Witnessed,
)
from splitaudit_common.config import SERVER
from splitaudit_common.documents import Document, added, computed, parse
from splitaudit_common.errors import InputError, IntegrityError
from splitaudit_common.evidence.answers import Accounted
from splitaudit_common.evidence.questions import Attest
from splitaudit_common.identity.signing import Envelope, Signed, decode, open_signed
from splitaudit_common.identity.trust import Trust, Trusted
from splitaudit_common.states.provenance import GENESIS, follow_chain

AnyPredicate = Predicate | Receipt | ExactReceipt | FollowUp


class SiteCheck(Document):
    """Says whether a site is still as a receipt describes it."""

    findings: tuple[str, ...]
    away: dict[str, str]  # The nodes that could not be asked, each with the reason.


class Checked(Document):
    """Integrity and the verdict are reported apart, since a genuine record may well show a phantom."""

    intact: bool
    problem: str | None = None
    ca_fingerprint: str  # This has the fingerprint of each CA in the file.
    time: str | None = None
    key_replaced: AwareDatetime | None = added(None)  # The signer's key was replaced at this later time.
    report: AuditReport | VerifyReport | None = None  # It is recomputed from the signed counts.
    erasure: ReceiptReport | None = None  # A receipt has this in place of `report`.
    records: Covered | None = None  # This is set if ids were given.
    site: SiteCheck | None = None  # This is set if a site was asked too.

    @computed
    def verdict(self) -> str | None:
        report = self.report if isinstance(self.report, VerifyReport) else self.erasure
        return report.verdict if report else None

    @computed
    def basis(self) -> str | None:
        report = self.report if isinstance(self.report, VerifyReport) else self.erasure
        return report.basis if report else None

    @computed
    def complete(self) -> bool | None:
        """Returns whether the receipt knows of nothing that remains of the data."""
        return self.erasure.complete if self.erasure else None

    @property
    def exit_code(self) -> int:
        if not self.intact or (self.records and self.records.missing) or (self.site and self.site.findings):
            return 4
        return 3 if self.site and self.site.away else 0


def _first_difference(stated: Any, computed: Any, place: str) -> str | None:
    if isinstance(stated, dict) and isinstance(computed, dict) and stated.keys() == computed.keys():
        parts = [(stated[key], computed[key], f"{place}.{key}") for key in stated]
    elif isinstance(stated, list) and isinstance(computed, list) and len(stated) == len(computed):
        parts = [(item, computed[index], f"{place}[{index}]") for index, item in enumerate(stated)]
    else:
        # Python releases round a sum differently.
        numbers = isinstance(stated, float) and isinstance(computed, float)
        same = math.isclose(stated, computed, rel_tol=1e-9, abs_tol=1e-12) if numbers else stated == computed
        return None if same else f"{place} is {stated!r:.60}, but the signed counts give {computed!r:.60}"
    return next(filter(None, (_first_difference(*part) for part in parts)), None)


class _Outline(Document):
    """Holds the fields that every release writes, so that a later statement can be told from a forged one."""

    model_config = ConfigDict(extra="ignore")

    predicateType: str
    format: int = Field(validation_alias=AliasPath("predicate", "format"))
    time: AwareDatetime = Field(validation_alias=AliasPath("predicate", "time"))
    coordinator: str = Field(validation_alias=AliasPath("predicate", "coordinator"))
    rules: int = Field(1, validation_alias=AliasPath("predicate", "report", "rules"))


def _refuse_if_later(outline: _Outline) -> None:
    """Raises an input error for a genuine statement of a later release, since that is no forgery."""
    known = STATEMENT_TYPES.get(outline.predicateType)
    newest_format = known.newest_format if known else max(RECORD_FORMAT, RECEIPT_FORMAT)
    later_type = not known and re.fullmatch(r"urn:splitaudit:\w+:v([2-9]|[1-9]\d+)", outline.predicateType)
    if outline.rules > NEWEST:
        later = f"was judged by rules {outline.rules}, and this release has rules up to {NEWEST}"
    elif outline.format > newest_format or later_type:
        later = "has a format that this release does not know"
    else:
        return
    raise InputError(f"the record cannot be checked here: it {later}. Upgrade splitaudit, and try again.")


def open_statement(envelope: Envelope, ca: Trusted) -> AnyPredicate:
    """Returns what a coordinator of this site signed, without judging it again."""
    return _open(envelope, ca)[1]


def _open(envelope: Envelope, ca: Trusted) -> tuple["StatementType", AnyPredicate]:
    payload = decode(envelope.payload)
    outline = parse(_Outline, payload, "the statement", IntegrityError)
    signed = Signed(envelope=envelope, certificate=outline.coordinator)
    holder, _ = open_signed(signed, PAYLOAD_TYPE, ca, outline.time)
    # This stops a node from writing its own audit.
    if holder.role != "coordinator":
        raise IntegrityError(f"the record was signed by {holder.name}, which is no coordinator")
    _refuse_if_later(outline)
    # A type that no release has is parsed as a record, so that the error names the field that is wrong.
    kind = STATEMENT_TYPES.get(outline.predicateType, STATEMENT_TYPES[RECORD_TYPE])
    statement = parse(kind.model, payload, "the statement", IntegrityError)
    if statement.subject != statement.about(statement.predicate).subject:
        raise IntegrityError("the record's subject is not the versions that were measured")
    return kind, statement.predicate


@contextmanager
def _replaying(
    answers: Witnessed | Visit,
    question: Question | ErasureQuestion | Participants,
    tpms: Sequence[str],
    ca: Trusted,
) -> Iterator[Evidence]:
    """Yields the signed answers for the judge. A question that they cannot answer fails the check."""
    evidence = Evidence(ca, answers.nonce)
    try:
        evidence.question = question.digest()
        for signed in answers.testimonies:
            evidence.admit(signed, answers.time)
        yield evidence
        for name in set(tpms) & {SERVER, *question.edges, *getattr(question, "replicas", ())}:
            if (name, Attest()) not in evidence.quoted:
                raise IntegrityError(f"the site requires a TPM on {name}, but its attestation has no quote")
    except (InputError, ValidationError, LookupError, ArithmeticError, ValueError) as error:
        raise IntegrityError(f"its question cannot be answered from its counts: {error}") from error


def _check_whole_logs(predicate: Predicate, report: Result) -> None:
    nodes = report.setting.attestation.nodes if predicate.format == 1 else {}
    if set(predicate.logs) != set(nodes):
        raise IntegrityError("it does not hold the log of each node, and no other")
    for name, node in nodes.items():
        log, attested = predicate.logs[name], node.measurement
        # This stops entries from being dropped, edited or added after the node signed.
        head = follow_chain(log, 0, GENESIS, f"the log of {name}")
        if (len(log), head) != (attested.log_length, attested.log_head):
            raise IntegrityError(f"the log of {name} was cut short or changed after it was attested")


def _recompute(predicate: Predicate, ca: Trusted) -> Result:
    question, stated = predicate.question, predicate.report
    report: Result
    with _replaying(predicate, question, predicate.require_tpm, ca) as evidence:
        for signed in predicate.earlier:
            absent = (*question.away, *getattr(question, "left_out", ()))
            evidence.admit_earlier(signed, predicate.time, absent)
        if isinstance(question, AuditQuestion):
            report = audit(evidence, question)
        else:
            logs = predicate.logs if predicate.format == 1 else excerpts_for(evidence, question)
            report = RULES[question.rules].verify(evidence, question, logs)
    _check_whole_logs(predicate, report)
    # This stops the coordinator from signing a verdict that the counts do not give.
    report = report.model_copy(update={"seconds": stated.seconds})
    dumps = (result.model_dump(mode="json", round_trip=True) for result in (stated, report))
    if difference := _first_difference(next(dumps), next(dumps), "report"):
        raise IntegrityError(difference)
    return report


def verification_in(envelope: Envelope, ca: Trusted) -> VerifyResult:
    predicate = open_statement(envelope, ca)
    report = _recompute(predicate, ca) if isinstance(predicate, Predicate) else None
    if not isinstance(report, VerifyResult):
        raise IntegrityError("what should be the record of a verification is none")
    return report


def _recompute_report(predicate: Predicate, ca: Trusted) -> AuditReport | VerifyReport:
    result = _recompute(predicate, ca)
    if isinstance(result, VerifyResult):
        return explained(VerifyReport, result)
    return explained(AuditReport, result)


def _recompute_erasure(receipt: Receipt, ca: Trusted) -> ErasureReport:
    reports = [verification_in(envelope, ca) for envelope in receipt.verifications]
    with _replaying(receipt, receipt.question, receipt.require_tpm, ca) as evidence:
        report = judge_erasure(evidence, receipt.question, reports)
    _require_complete(report.left)
    return explained(ErasureReport, report)


def _require_complete(pending: Sequence[PendingStep]) -> None:
    """Stops a coordinator from signing for work that the nodes' own answers do not show."""
    if pending:
        raise IntegrityError(f"the request was not complete: {pending[0].step} ({pending[0].what})")


def verify_confirmation(
    visit: Visit, question: ExactQuestion, tpms: Sequence[str], ca: Trusted
) -> VerifiedConfirmation:
    with _replaying(visit, visit.roll, tpms, ca) as evidence:
        return ask_edges(evidence, ask_nodes(evidence, visit.roll, visit.time), question)


def _recompute_exact(receipt: ExactReceipt, ca: Trusted) -> ExactReport:
    confirmations = [
        verify_confirmation(visit, receipt.question, receipt.require_tpm, ca) for visit in receipt.visits
    ]
    report = judge_exact(receipt.question, confirmations)
    _require_complete(report.left)
    return explained(ExactReport, report, layout=receipt.format)


def _recompute_follow_up(follow_up: FollowUp, ca: Trusted) -> ReceiptReport:
    kind, first = _open(follow_up.first, ca)
    if not kind.closes_a_request:
        raise IntegrityError("what should be the first receipt of the request is none")
    report: ReceiptReport = kind.recompute(first, ca)
    accounts: dict[str, Accounted] = {}
    confirmed: dict[str, datetime] = {}
    for visit in follow_up.visits:
        with _replaying(visit, visit.roll, (), ca) as evidence:
            accounts |= ask_about_originals(evidence, visit.roll, report.question.name, report.forget)
        confirmed |= dict.fromkeys(visit.roll.edges, visit.time)
    later = FollowUpResult(
        question=follow_up.question, first_signed=first.time, accounts=accounts, confirmed=confirmed
    )
    return type(report)(**dict(report) | {"later": later})


@dataclass(frozen=True)
class StatementType:
    """Says how one type of signed statement is opened and judged again."""

    model: type[Any]  # The payload is parsed as this, whose `about` gives the subject that it must have.
    newest_format: int
    # This turns the predicate into a report, or raises IntegrityError.
    recompute: Callable[[Any, Trusted], Any]
    shown_as: Literal["report", "erasure"]  # This field of `Checked` holds the report.
    closes_a_request: bool = False  # Only such a receipt can have a follow-up.


# The type of a receipt names its rules, so other rules need a new type and a new row here.
STATEMENT_TYPES = {
    RECORD_TYPE: StatementType(Statement, RECORD_FORMAT, _recompute_report, "report"),
    RECEIPT_TYPE: StatementType(
        ReceiptStatement, RECEIPT_FORMAT, _recompute_erasure, "erasure", closes_a_request=True
    ),
    EXACT_TYPE: StatementType(
        ExactStatement, RECEIPT_FORMAT, _recompute_exact, "erasure", closes_a_request=True
    ),
    FOLLOW_UP_TYPE: StatementType(FollowUpStatement, RECEIPT_FORMAT, _recompute_follow_up, "erasure"),
}


def check_content(content: bytes, ca: Trusted) -> Checked:
    """Checks the bytes of a record or a receipt. One that fails is reported as not intact."""
    trust = Trust.of(ca)
    try:
        kind, predicate = _open(parse(Envelope, content, "the envelope", IntegrityError), ca)
        report = kind.recompute(predicate, ca)
    except IntegrityError as error:
        return Checked(intact=False, problem=str(error), ca_fingerprint=trust.fingerprints)
    return Checked(
        intact=True,
        ca_fingerprint=trust.fingerprints,
        time=predicate.time.isoformat(),
        key_replaced=trust.replaced_at(x509.load_pem_x509_certificate(predicate.coordinator.encode())),
        **{kind.shown_as: report},
    )


def check(
    record: Path | str,
    trust: Path | str,
    records: Sequence[str | int] | Records | None = None,
    key: Path | str | None = None,
) -> Checked:
    """Checks the file of a record or a receipt.

    `trust` is the site's CA certificate, from a source that you trust and not with the record. `records` are
    ids that a receipt should cover. They need its `key`, by default the file beside it.
    """
    ca = Trust.read(Path(trust))
    try:
        with Path(record).open("rb") as file:
            large = os.fstat(file.fileno()).st_size > MOST_BYTES
            content = b"" if large else file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {record}: {error.strerror}") from error
    if large or len(content) > MOST_BYTES:
        raise InputError(f"{record} is over the limit of {MOST_BYTES >> 20} MiB for a record")
    checked = check_content(content.removeprefix(codecs.BOM_UTF8), ca)
    if records is None or not checked.intact:
        return checked
    covered = covered_by(
        checked.erasure,
        records if isinstance(records, Records) else Records(records),
        Path(key or Path(record).with_name(KEY_FILE)),
    )
    return checked.replacing(records=covered)

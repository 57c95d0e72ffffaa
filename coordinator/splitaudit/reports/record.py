"""record.json and receipt.json: in-toto statements in DSSE envelopes."""

from collections.abc import Sequence
from typing import Annotated, Literal, TypeVar

from pydantic import AwareDatetime, ConfigDict, Field

from splitaudit.judging.questions import (
    AuditQuestion,
    ErasureQuestion,
    ExactQuestion,
    FollowUpQuestion,
    Participants,
    VerifyQuestion,
)
from splitaudit.judging.results import AuditResult, VerifyResult
from splitaudit_common.documents import Digest, Document, added
from splitaudit_common.identity.signing import Envelope, Signed
from splitaudit_common.states.provenance import Entry

PAYLOAD_TYPE = "application/vnd.in-toto+json"
RECORD_TYPE = "urn:splitaudit:record:v1"
RECEIPT_TYPE = "urn:splitaudit:receipt:v1"
EXACT_TYPE = "urn:splitaudit:receipt:v2"
FOLLOW_UP_TYPE = "urn:splitaudit:receipt:v3"
RECORD_FORMAT, RECEIPT_FORMAT = 2, 3
MOST_BYTES = 512 << 20  # the JSON parser itself refuses nesting deeper than 200
Question = AuditQuestion | VerifyQuestion
Result = AuditResult | VerifyResult
S = TypeVar("S", bound="InToto")
NodeLogs = dict[str, tuple[Entry, ...]]


class Sha256(Document):
    sha256: Digest


class Subject(Document):
    """A version, by its id."""

    name: str
    digest_set: Sha256 = Field(alias="digest")


class Issued(Document):
    format: Literal[1, 2, 3]
    time: AwareDatetime  # by the coordinator's clock; certificates are judged at this time
    coordinator: str  # the PEM certificate of the key that signed the envelope
    require_tpm: tuple[str, ...]


class Witnessed(Issued):
    """What rests on the answers to one command."""

    nonce: str = Field(min_length=32)
    testimonies: tuple[Signed, ...]  # every answer that it rests on, as its node signed it


class Predicate(Witnessed):
    question: Annotated[Question, Field(discriminator="kind")]
    report: Annotated[Result, Field(discriminator="kind")]
    logs: NodeLogs  # whole, in format 1. In format 2 the testimonies hold excerpts
    earlier: tuple[Signed, ...] = added(())  # excerpts that edges which are away signed before


class InToto(Document):
    statement_type: Literal["https://in-toto.io/Statement/v1"] = Field(alias="_type")
    subject: tuple[Subject, ...]

    @classmethod
    def of(cls: type[S], kind: str, versions: Sequence[tuple[str, str]], predicate: Issued) -> S:
        subject = [{"name": name, "digest": {"sha256": digest}} for name, digest in versions]
        fields = {"subject": subject, "predicateType": kind, "predicate": predicate}
        return cls.model_validate({"_type": "https://in-toto.io/Statement/v1", **fields})

    def payload(self) -> bytes:
        """Computed fields are left out, so that a later release may word them better."""
        return self.model_dump_json(by_alias=True, round_trip=True).encode()


class Statement(InToto):
    """The payload of a splitaudit record."""

    model_config = ConfigDict(title="splitaudit record")

    predicateType: Literal["urn:splitaudit:record:v1"]
    predicate: Predicate

    @classmethod
    def about(cls, predicate: Predicate) -> "Statement":
        question = predicate.question
        if isinstance(question, AuditQuestion):
            versions = [("audited", question.version)]
        else:
            others = (("before", question.before), *(("reference", each) for each in question.references))
            versions = [(f"after: {each.name}", each.version) for each in question.after]
            versions += [(name, version) for name, version in others if version]
        return cls.of(RECORD_TYPE, [(name, each.digest()) for name, each in versions], predicate)


class Receipt(Witnessed):
    question: ErasureQuestion
    verifications: tuple[Envelope, ...]  # whole records, oldest first


class ReceiptStatement(InToto):
    predicateType: Literal["urn:splitaudit:receipt:v1"]
    predicate: Receipt

    @classmethod
    def about(cls, receipt: Receipt) -> "ReceiptStatement":
        question = receipt.question
        after = [("after", question.version.digest())] if question.version else []
        return cls.of(RECEIPT_TYPE, [*after, ("before", question.request.before)], receipt)


class Visit(Document):
    """The answers of the nodes that were at hand at one time."""

    time: AwareDatetime
    nonce: str = Field(min_length=32)
    roll: Participants
    testimonies: tuple[Signed, ...]


class ExactReceipt(Issued):
    question: ExactQuestion
    visits: tuple[Visit, ...] = Field(min_length=1)  # oldest first


class ExactStatement(InToto):
    predicateType: Literal["urn:splitaudit:receipt:v2"]
    predicate: ExactReceipt

    @classmethod
    def about(cls, receipt: ExactReceipt) -> "ExactStatement":
        question = receipt.question
        before = [("before", question.retraining.before)] if question.retraining else []
        return cls.of(EXACT_TYPE, [("after", question.version.digest()), *before], receipt)


class FollowUp(Issued):
    first: Envelope  # The receipt that closed the request, whole.
    question: FollowUpQuestion
    visits: tuple[Visit, ...] = Field(min_length=1)  # Oldest first.


class FollowUpStatement(InToto):
    predicateType: Literal["urn:splitaudit:receipt:v3"]
    predicate: FollowUp

    @classmethod
    def about(cls, follow_up: FollowUp) -> "FollowUpStatement":
        return cls.of(FOLLOW_UP_TYPE, [("first receipt", follow_up.first.digest())], follow_up)

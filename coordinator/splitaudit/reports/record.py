"""Defines record.json and receipt.json, which are in-toto statements in DSSE envelopes."""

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
RECORD_FORMAT, RECEIPT_FORMAT = 3, 3
MOST_BYTES = 512 << 20  # Only size needs a limit, since the JSON parser refuses nesting deeper than 200.
Question = AuditQuestion | VerifyQuestion
Result = AuditResult | VerifyResult
S = TypeVar("S", bound="InToto")
NodeLogs = dict[str, tuple[Entry, ...]]


class Sha256(Document):
    sha256: Digest


class Subject(Document):
    """Names what a statement is about, such as a version, by its digest."""

    name: str
    digest_set: Sha256 = Field(alias="digest")


class Issued(Document):
    """Says who signed a statement, when, and in which format."""

    format: Literal[1, 2, 3]
    time: AwareDatetime  # This is by the coordinator's clock. Certificates are judged at this time.
    coordinator: str  # This is the PEM certificate of the key that signed the envelope.
    require_tpm: tuple[str, ...]


class Witnessed(Issued):
    """Holds the signed answers to one command, on which a statement rests."""

    nonce: str = Field(min_length=32)
    testimonies: tuple[Signed, ...]  # Each answer is kept as its node signed it.


class Predicate(Witnessed):
    """Holds the question of an audit or a verification, the nodes' answers and the result."""

    question: Annotated[Question, Field(discriminator="kind")]
    report: Annotated[Result, Field(discriminator="kind")]
    logs: NodeLogs  # Format 1 has the whole logs here. Later, the testimonies hold excerpts.
    earlier: tuple[Signed, ...] = added(())  # Edges that are away signed these earlier.


class InToto(Document):
    """Holds the fields that every in-toto statement has."""

    statement_type: Literal["https://in-toto.io/Statement/v1"] = Field(alias="_type")
    subject: tuple[Subject, ...]

    @classmethod
    def of(cls: type[S], kind: str, versions: Sequence[tuple[str, str]], predicate: Issued) -> S:
        subject = [{"name": name, "digest": {"sha256": digest}} for name, digest in versions]
        fields = {"subject": subject, "predicateType": kind, "predicate": predicate}
        return cls.model_validate({"_type": "https://in-toto.io/Statement/v1", **fields})

    def payload(self) -> bytes:
        """Returns the bytes to sign. Computed fields are left out, so that their wording may change."""
        return self.model_dump_json(by_alias=True, round_trip=True).encode()


class Statement(InToto):
    """This is the payload of a splitaudit record."""

    model_config = ConfigDict(title="splitaudit record")

    predicateType: Literal["urn:splitaudit:record:v1"]
    predicate: Predicate

    @classmethod
    def about(cls, predicate: Predicate) -> "Statement":
        question = predicate.question
        if isinstance(question, AuditQuestion):
            versions = [("audited", question.version)]
        else:
            others = (
                ("before", question.before),
                *(("reference", version) for version in question.references),
            )
            versions = [(f"after: {claim.name}", claim.version) for claim in question.after]
            versions += [(name, version) for name, version in others if version]
        return cls.of(RECORD_TYPE, [(name, version.digest()) for name, version in versions], predicate)


class Receipt(Witnessed):
    """Holds the evidence that closes a request which was taken step by step."""

    question: ErasureQuestion
    verifications: tuple[Envelope, ...]  # These are whole records, oldest first.


class ReceiptStatement(InToto):
    predicateType: Literal["urn:splitaudit:receipt:v1"]
    predicate: Receipt

    @classmethod
    def about(cls, receipt: Receipt) -> "ReceiptStatement":
        question = receipt.question
        after = [("after", question.version.digest())] if question.version else []
        return cls.of(RECEIPT_TYPE, [*after, ("before", question.request.before)], receipt)


class Visit(Document):
    """Holds the answers of the nodes that could be reached at one time."""

    time: AwareDatetime
    nonce: str = Field(min_length=32)
    roll: Participants
    testimonies: tuple[Signed, ...]


class ExactReceipt(Issued):
    """Holds the evidence that closes a request which `erase` or `erasure run` took to its end."""

    question: ExactQuestion
    visits: tuple[Visit, ...] = Field(min_length=1)  # The oldest comes first.


class ExactStatement(InToto):
    predicateType: Literal["urn:splitaudit:receipt:v2"]
    predicate: ExactReceipt

    @classmethod
    def about(cls, receipt: ExactReceipt) -> "ExactStatement":
        question = receipt.question
        before = [("before", question.retraining.before)] if question.retraining else []
        return cls.of(EXACT_TYPE, [("after", question.version.digest()), *before], receipt)


class FollowUp(Issued):
    """Adds to a request's first receipt what has been learnt since about the data that remains."""

    first: Envelope  # This is the whole receipt that closed the request.
    question: FollowUpQuestion
    visits: tuple[Visit, ...] = Field(min_length=1)  # The oldest comes first.


class FollowUpStatement(InToto):
    predicateType: Literal["urn:splitaudit:receipt:v3"]
    predicate: FollowUp

    @classmethod
    def about(cls, follow_up: FollowUp) -> "FollowUpStatement":
        return cls.of(FOLLOW_UP_TYPE, [("first receipt", follow_up.first.digest())], follow_up)

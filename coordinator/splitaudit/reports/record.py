"""record.json and receipt.json: in-toto statements in DSSE envelopes."""

from collections.abc import Sequence
from typing import Annotated, Literal, TypeVar

from pydantic import AwareDatetime, ConfigDict, Field

from splitaudit.judging.questions import AuditQuestion, ErasureQuestion, VerifyQuestion
from splitaudit.judging.results import AuditResult, VerifyResult
from splitaudit_common.documents import Digest, Document
from splitaudit_common.identity.signing import Envelope, Signed
from splitaudit_common.states.provenance import Entry

PAYLOAD_TYPE = "application/vnd.in-toto+json"
RECORD_TYPE = "urn:splitaudit:record:v1"
RECEIPT_TYPE = "urn:splitaudit:receipt:v1"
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


class Witnessed(Document):
    """What a record and a receipt have in common."""

    format: Literal[1]
    time: AwareDatetime  # by the coordinator's clock; certificates are judged at this time
    nonce: str = Field(min_length=32)
    coordinator: str  # the PEM certificate of the key that signed the envelope
    require_tpm: tuple[str, ...]
    testimonies: tuple[Signed, ...]  # every answer that it rests on, as its node signed it


class Predicate(Witnessed):
    question: Annotated[Question, Field(discriminator="kind")]
    report: Annotated[Result, Field(discriminator="kind")]
    logs: NodeLogs


class InToto(Document):
    statement_type: Literal["https://in-toto.io/Statement/v1"] = Field(alias="_type")
    subject: tuple[Subject, ...]

    @classmethod
    def of(cls: type[S], kind: str, versions: Sequence[tuple[str, str]], predicate: Witnessed) -> S:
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

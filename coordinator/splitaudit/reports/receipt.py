"""receipt.json: that an erasure request is complete, in the same envelope as a record."""

from typing import Literal

from splitaudit.judging.questions import ErasureQuestion
from splitaudit.reports.record import InToto, Witnessed
from splitaudit_common.identity.signing import Envelope

RECEIPT_TYPE = "urn:splitaudit:receipt:v1"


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

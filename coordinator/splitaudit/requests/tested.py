"""The evidence of a request that is taken step by step: the verifications that were filed with it."""

from collections.abc import Sequence
from dataclasses import dataclass

from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.session import Cluster
from splitaudit.judging.questions import ErasureQuestion
from splitaudit.judging.results import PendingStep
from splitaudit.reports.outcomes import ErasureStatus
from splitaudit.reports.record import RECEIPT_FORMAT, Receipt, ReceiptStatement
from splitaudit.reports.writing import check_size, signed, witnessed
from splitaudit.requests.folder import RequestFolder
from splitaudit.requests.pending_steps import filed_results, survey_request
from splitaudit.requests.request import Request
from splitaudit_common.errors import IntegrityError, NodeError
from splitaudit_common.evidence.version import Version


def _refuse(doing: str, left: Sequence[PendingStep]) -> None:
    if left:
        fault = NodeError if any(pending.step == "away" for pending in left) else IntegrityError
        steps = "; ".join(f"{pending.step} ({pending.what}): {pending.fix}" for pending in left)
        raise fault(f"{doing} yet. Left: {steps}")


@dataclass(frozen=True)
class TestedProgress:
    """Where one request stands, by its verifications and by what the nodes have just signed."""

    request: Request
    status: ErasureStatus
    question: ErasureQuestion

    def require_proof(self) -> None:
        earlier_steps = [pending for pending in self.status.left if pending.step not in ("purge", "away")]
        _refuse(f"{self.request.name} cannot be purged", earlier_steps)

    def pending_steps(self, cluster: Cluster) -> tuple[PendingStep, ...]:
        return self.status.left

    def leave_open(self, fleet: Fleet, steps: Sequence[PendingStep]) -> None:
        """Raises, since such a receipt needs every node at once, and so nothing can be kept for later."""
        _refuse(f"{self.request.name} cannot be closed", steps)

    def receipt(self, cluster: Cluster) -> bytes:
        name, folder = self.request.name, RequestFolder(cluster.fleet, self.request.name)
        verifications = tuple(
            envelope
            for envelope, result in zip(
                folder.verifications(), filed_results(cluster.fleet, name), strict=True
            )
            if any(claim.version == self.status.version for claim in result.claims)
        )
        receipt = Receipt(
            **witnessed(cluster, RECEIPT_FORMAT), question=self.question, verifications=verifications
        )
        content = signed(cluster, ReceiptStatement.about(receipt)).to_json()
        check_size(content, "the receipt", f"Delete repeats from {folder.path}.")
        return content


def survey(cluster: Cluster, requests: Sequence[Request], version: Version) -> list[TestedProgress]:
    """Has the nodes sign what they serve and store, and returns where that leaves each request."""
    return [
        TestedProgress(request, *survey_request(cluster, request.name, version.digest()))
        for request in requests
    ]

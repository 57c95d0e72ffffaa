"""The two kinds of evidence on which the pipeline can close a request."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from splitaudit.cluster.fleet import Fleet
from splitaudit.cluster.session import Cluster
from splitaudit.judging.results import PendingStep
from splitaudit.requests import confirmation, tested
from splitaudit.requests.request import Request
from splitaudit_common.evidence.version import Version


class Progress(Protocol):
    """Where one request stands, by what the nodes have signed."""

    @property
    def request(self) -> Request: ...

    def require_proof(self) -> None:
        """Raises unless the evidence shows the new version to be free of the request's data."""

    def pending_steps(self, cluster: Cluster) -> tuple[PendingStep, ...]:
        """Returns what the request still needs. If that is nothing, its receipt can be signed."""

    def leave_open(self, fleet: Fleet, steps: Sequence[PendingStep]) -> None:
        """Is called in place of `receipt`, if some steps are pending."""

    def receipt(self, cluster: Cluster) -> bytes: ...


@dataclass(frozen=True)
class ClosingBasis:
    gather: Callable[[Cluster, Sequence[Request], Version], Sequence[Progress]]
    # Logs can clear any version. Tests clear only the one that was tested, and the data may still be in it.
    is_exact: bool


LOGS = ClosingBasis(confirmation.visit, is_exact=True)  # `erase`, `erasure run` and the service use this.
TESTS = ClosingBasis(tested.survey, is_exact=False)  # The step-by-step commands use this.

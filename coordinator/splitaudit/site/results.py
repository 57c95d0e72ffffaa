"""What the commands that change or list a site return."""

from pydantic import computed_field

from splitaudit.judging.coherence import Attestation
from splitaudit.judging.judgement import VerifyReport
from splitaudit.judging.measures import Case
from splitaudit_common.documents import Document
from splitaudit_common.evidence.answers import Drift
from splitaudit_common.states.provenance import Entry
from splitaudit_common.states.version import Registry


class Status(Attestation):
    registry: Registry | None  # None while the server is away


class NewVersion(Document):
    version: str
    tag: str | None
    active: bool
    loss: float | None = None  # the mean over the last pass of training
    test_accuracy: float | None = None


class Named(Document):
    version: str
    name: str  # the tag that it was given, or the file that it was written to


class Unlearned(NewVersion):
    verification: VerifyReport

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> str:
        return self.verification.verdict


class Difference(Document):
    case: Case  # Table I
    delta_theta: float
    sides: dict[str, Drift]  # "edge" and "server", or "model" where the cut is not known


class Logs(Document):
    classes: tuple[str, ...]
    logs: dict[str, tuple[Entry, ...]]
    findings: tuple[str, ...]

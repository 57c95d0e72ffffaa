"""What a record or a receipt answers. The nodes' attestations sign the question's digest."""

from typing import Literal

from pydantic import AwareDatetime, Field

from splitaudit.judging.measures import Thresholds
from splitaudit_common.documents import Digest, Document, added
from splitaudit_common.evidence.questions import BatchSize, Estimator, Forget, Seed
from splitaudit_common.evidence.requests import Keyed
from splitaudit_common.evidence.version import Backup, ErasureRequest, Export, Retraining, Version

# "all" is the unsplit model: every layer in one pass, which is the computation of "joint".
AuditLocation = Literal["edge", "server", "joint", "all"]
CalibrationSet = Literal["forget", "retain"]


class AuditSettings(Document):
    locations: tuple[AuditLocation, ...] = Field(("edge", "server", "joint"), min_length=1)
    calibration: tuple[CalibrationSet, ...] = Field(("forget",), min_length=1)
    estimator: Estimator = "ema"
    batch_size: BatchSize = 128
    seed: Seed = 0
    thresholds: Thresholds = Thresholds()


class AuditQuestion(Document):
    kind: Literal["audit"] = "audit"
    version: Version
    edges: tuple[str, ...] = Field(min_length=1)
    away: tuple[str, ...] = ()
    classes: tuple[int, ...] = ()  # none: every class that has samples
    settings: AuditSettings
    focused: bool = added(False)  # each row counts its class and the rest, and not every class


class Claimed(Document):
    name: str
    version: Version


class VerifyQuestion(Document):
    kind: Literal["verify"] = "verify"
    before: Version | None
    after: tuple[Claimed, ...] = Field(min_length=1)
    reference: Version | None = None
    forget: Forget
    edges: tuple[str, ...] = Field(min_length=1)
    away: tuple[str, ...] = ()
    rules: int = added(1)
    more_references: tuple[Version, ...] = added(())
    left_out: tuple[str, ...] = added(())  # edges that were not asked; a record of rules 1 does not say

    @property
    def references(self) -> tuple[Version, ...]:
        return (self.reference, *self.more_references) if self.reference else ()


class Carried(Document):
    """What a new site needs in order to exclude the same data. Without the receipt's key it says nothing."""

    key: str  # The keyed digest of no id at all, by which the right key is known.
    ids: tuple[Keyed, ...]
    samples: tuple[Keyed, ...]
    preprocessing: Digest  # A sample has another digest on a site that prepares its inputs differently.


class ErasureQuestion(Document):
    kind: Literal["erasure"] = "erasure"
    name: str
    request: ErasureRequest
    version: Version | None  # the one that is to have forgotten
    edges: tuple[str, ...] = Field(min_length=1)
    away: tuple[str, ...] = ()
    revoked: tuple[str, ...] = ()  # nothing is known of what these still hold
    private: bool = added(False)  # the nodes name no other request
    replicas: tuple[str, ...] = added(())
    replicas_away: tuple[str, ...] = added(())
    backups: tuple[Backup, ...] = added(())  # that hold any other version
    exports: tuple[Export, ...] = added(())  # Those of any other version.
    destroyed: tuple[str, ...] = added(())  # Revoked nodes whose disks are wiped, by the operator's word.
    carried: Carried | None = added(None)


class Participants(Document):
    """Who was asked at one visit to the nodes."""

    edges: tuple[str, ...] = Field(min_length=1)
    away: tuple[str, ...] = ()
    replicas: tuple[str, ...] = added(())

    @property
    def present(self) -> set[str]:
        """Besides the primary server."""
        return {*self.edges, *self.replicas}


class ExactQuestion(Document):
    """Is every state on every node free of this request's data, by its lineage?"""

    name: str
    forget: Forget
    opened: AwareDatetime
    ids: tuple[str, ...] = ()  # keyed digests of the records' ids
    key: str = ""  # the keyed digest of no id at all, by which the right key is known
    contents: Digest  # of the keyed digests of its samples
    delete_originals: bool = False
    version: Version
    edges: tuple[str, ...]  # all that the site has had since it was opened
    replicas: tuple[str, ...] = added(())
    revoked: tuple[str, ...] = ()
    unchanged: bool  # `version` was live already when the request was opened
    retraining: Retraining | None = None  # of the last erasure that made one of its ancestors, if any
    backups: tuple[Backup, ...] = added(())  # that hold a version which may know the data
    exports: tuple[Export, ...] = added(())  # Those of a version which may know the data.
    destroyed: tuple[str, ...] = added(())  # Revoked nodes whose disks are wiped, by the operator's word.
    records: int = added(0)  # How many different records `ids` name.
    class_names: tuple[str, ...] = added(())
    carried: Carried | None = added(None)


class FollowUpQuestion(Document):
    """Asks what is left of a closed request's data. These are the coordinator's statements at that time."""

    models: tuple[Digest, ...]  # Versions that the site keeps, and that are not known to be free of the data.
    backups: tuple[Backup, ...]  # Those that may hold such a model, like the exports.
    exports: tuple[Export, ...]
    destroyed: tuple[str, ...]

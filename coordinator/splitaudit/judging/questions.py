"""These are the questions that records and receipts answer. Attestations sign a question's digest."""

from datetime import date
from typing import Literal

from pydantic import AwareDatetime, Field

from splitaudit.judging.measures import Thresholds
from splitaudit_common.documents import Digest, Document, added
from splitaudit_common.evidence.casework import Extension, LegalHold
from splitaudit_common.evidence.questions import BatchSize, Estimator, Forget, Seed
from splitaudit_common.evidence.requests import Keyed
from splitaudit_common.evidence.version import Backup, ErasureRequest, Export, Retraining, Version

# "all" is the unsplit model: every layer in one pass, which is the computation of "joint".
AuditLocation = Literal["edge", "server", "joint", "all"]
CalibrationSet = Literal["forget", "retain"]


class AuditSettings(Document):
    """Says where and how an audit recalibrates the model."""

    locations: tuple[AuditLocation, ...] = Field(("edge", "server", "joint"), min_length=1)
    calibration: tuple[CalibrationSet, ...] = Field(("forget",), min_length=1)
    estimator: Estimator = "ema"
    batch_size: BatchSize = 128
    seed: Seed = 0
    thresholds: Thresholds = Thresholds()


class AuditQuestion(Document):
    """Asks what recalibration alone would do to each class of one version."""

    kind: Literal["audit"] = "audit"
    version: Version
    edges: tuple[str, ...] = Field(min_length=1)
    away: tuple[str, ...] = ()
    classes: tuple[int, ...] = ()  # If this is empty, every class that has samples is audited.
    settings: AuditSettings
    focused: bool = added(False)  # Each row then counts its class and the rest, and not every class.
    also_pooled: bool = added(False)  # Where `ema` may have moved too little, `pooled` is tried too.


class Claimed(Document):
    """Names a version that is claimed to have forgotten the data."""

    name: str
    version: Version


class VerifyQuestion(Document):
    """Asks whether each of some versions has forgotten the data, and names the rules that decide."""

    kind: Literal["verify"] = "verify"
    before: Version | None
    after: tuple[Claimed, ...] = Field(min_length=1)
    reference: Version | None = None
    forget: Forget
    edges: tuple[str, ...] = Field(min_length=1)
    away: tuple[str, ...] = ()
    rules: int = added(1)
    more_references: tuple[Version, ...] = added(())
    left_out: tuple[str, ...] = added(())  # These edges were not asked. Rules 1 do not record them.

    @property
    def references(self) -> tuple[Version, ...]:
        return (self.reference, *self.more_references) if self.reference else ()


class Carried(Document):
    """Holds what a new site needs to exclude the same data. It is useless without the receipt's key."""

    key: str  # This is the keyed digest of the empty id, which shows whether a key is the right one.
    ids: tuple[Keyed, ...]
    samples: tuple[Keyed, ...]
    subjects: tuple[Keyed, ...] = added(())
    preprocessing: Digest  # A sample has another digest on a site that prepares its inputs differently.


class Particulars(Document):
    """Holds what a receipt says of a request's casework. It leaves out the staff's names and reasons."""

    organisation: str = added("")
    reference: str = added("")
    received: date | None = added(None)
    due: AwareDatetime
    approved: tuple[str, ...] = added(())  # A second person agreed at each of these times.
    extensions: tuple[Extension, ...] = added(())
    legal_holds: tuple[LegalHold, ...] = added(())

    @classmethod
    def of(cls, request: ErasureRequest, organisation: str) -> "Particulars":
        casework = request.casework
        return cls(
            organisation=organisation,
            reference=casework.reference,
            received=casework.received,
            due=request.due,
            approved=tuple(approval.given for approval in casework.approvals if approval.given),
            extensions=tuple(extension.replacing(reason="") for extension in casework.extensions),
            legal_holds=tuple(hold.replacing(reason="") for hold in casework.legal_holds),
        )


class ErasureQuestion(Document):
    """Asks whether a request that was carried out step by step is complete."""

    kind: Literal["erasure"] = "erasure"
    name: str
    request: ErasureRequest
    version: Version | None  # This version is to have forgotten the data.
    edges: tuple[str, ...] = Field(min_length=1)
    away: tuple[str, ...] = ()
    revoked: tuple[str, ...] = ()  # Nothing is known of what these still hold.
    private: bool = added(False)  # The nodes' answers then name no other request.
    replicas: tuple[str, ...] = added(())
    replicas_away: tuple[str, ...] = added(())
    backups: tuple[Backup, ...] = added(())  # These hold some other version.
    exports: tuple[Export, ...] = added(())  # These are of some other version.
    destroyed: tuple[str, ...] = added(())  # The operator says that these revoked nodes' disks are wiped.
    carried: Carried | None = added(None)
    particulars: Particulars | None = added(None)


class Participants(Document):
    """Lists the nodes that were asked at one visit, and the edges that were away."""

    edges: tuple[str, ...] = Field(min_length=1)
    away: tuple[str, ...] = ()
    replicas: tuple[str, ...] = added(())

    @property
    def present(self) -> set[str]:
        """Returns the nodes that answered, apart from the primary server."""
        return {*self.edges, *self.replicas}


class ExactQuestion(Document):
    """Asks whether the lineage of every state on every node is free of one request's data."""

    name: str
    forget: Forget
    opened: AwareDatetime
    ids: tuple[str, ...] = ()  # These are keyed digests of the records' ids.
    key: str = ""  # This is the same as in Carried.
    contents: Digest  # This covers the keyed digests of the request's samples.
    delete_originals: bool = False
    version: Version
    edges: tuple[str, ...]  # These are all that the site has had since the request was opened.
    replicas: tuple[str, ...] = added(())
    revoked: tuple[str, ...] = ()
    unchanged: bool  # `version` was live already when the request was opened.
    retraining: Retraining | None = None  # This is the last erasure that made an ancestor of `version`.
    backups: tuple[Backup, ...] = added(())  # These hold a version which may know the data.
    exports: tuple[Export, ...] = added(())  # These are of a version which may know the data.
    destroyed: tuple[str, ...] = added(())  # The operator says that these revoked nodes' disks are wiped.
    records: int = added(0)  # `ids` name this many different records.
    by: Literal["subject", "photo"] | None = added(None)  # The request names a person or a photo.
    class_names: tuple[str, ...] = added(())
    carried: Carried | None = added(None)
    particulars: Particulars | None = added(None)


class FollowUpQuestion(Document):
    """Asks what is left of a closed request's data. These are the coordinator's statements at that time."""

    models: tuple[Digest, ...]  # Versions that the site keeps, and that are not known to be free of the data.
    backups: tuple[Backup, ...]  # Those that may hold such a model, like the exports.
    exports: tuple[Export, ...]
    destroyed: tuple[str, ...]
    carried: Carried | None = added(None)  # This replaces the first receipt's, since decisions change it.
    particulars: Particulars | None = added(None)  # So do these.

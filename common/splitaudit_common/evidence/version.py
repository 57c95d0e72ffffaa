"""Defines versions, which bind the halves of a model, and the entries of the server's registry."""

from collections.abc import Collection, Iterable, Sequence
from datetime import datetime, time, timedelta, timezone
from typing import Literal

from pydantic import Field, JsonValue

from splitaudit_common.config import SERVER
from splitaudit_common.documents import Digest, Document, added
from splitaudit_common.errors import InputError, short
from splitaudit_common.evidence.casework import Casework, Extension
from splitaudit_common.evidence.questions import Forget, Pair

ANY_EDGE = "*"
LOG_FILE = "log.jsonl"
SNAPSHOT_FILE = "registry.json"  # A backup has the registry under this name.
DUE_DAYS = 30


class Version(Document):
    """A version is a whole model: the id of the server's state, with the id of each edge's state.

    An edge that `edges` does not name has the state that is listed under ANY_EDGE.
    """

    format: Literal[1]
    server: Digest
    edges: dict[str, Digest] = Field(min_length=1)

    @classmethod
    def of(cls, pair: Pair) -> "Version":
        return cls(format=1, server=pair.server, edges={ANY_EDGE: pair.edge})

    def changing(self, server: str, changes: dict[str, str], fleet: Sequence[str]) -> "Version":
        """Returns a version with this server state, and with other states for the edges in `changes`.

        The other edges keep their states. If every edge of `fleet` then has the same state, it becomes the
        state of any edge that joins later too.
        """
        edges = self.edges | changes
        states = {edges.get(name, edges.get(ANY_EDGE, "")) for name in fleet}
        if len(states) == 1:
            return Version.of(Pair(edge=states.pop(), server=server))
        own = {
            name: state for name, state in edges.items() if name == ANY_EDGE or state != edges.get(ANY_EDGE)
        }
        return Version(format=1, server=server, edges=own)

    @property
    def states(self) -> set[str]:
        return {self.server, *self.edges.values()}

    def state_of(self, node: str) -> str:
        state = self.server if node == SERVER else self.edges.get(node, self.edges.get(ANY_EDGE))
        if state is None:
            raise InputError(f"version {short(self.digest())} has no state for {node}")
        return state

    def pair(self, edge: str) -> Pair:
        return Pair(edge=self.state_of(edge), server=self.server)


class Claim(Document):
    """Claims that a version has forgotten something which the version `before` knew."""

    before: Digest
    forget: Forget
    data: str = ""  # The digest of the training data that the edges held when the claim was made.
    # The verdict on the claim, which is a pass only once every edge has passed it.
    verdict: str | None = None
    # The verdict of each edge so far, while some edges have yet to give one.
    edges: dict[str, str] = Field(default_factory=dict)
    rules: int = added(1)  # The number of the newest rules that have judged the claim.


class Recipe(Document):
    """Holds all that is needed to repeat one step of a lineage."""

    format: Literal[1]
    kind: Literal["base", "train", "recalibrate", "solve"]
    # The version that the step started from. It is empty for a base, or for training from a seed.
    parent: str = ""
    settings: dict[str, JsonValue] = Field(default_factory=dict)
    # The roster that each edge read, in the order of the edges.
    rosters: dict[str, Digest] = Field(default_factory=dict)
    # The platform on which each node ran the step, by the node's name.
    platforms: dict[str, str] = Field(default_factory=dict)
    # Every edge that the site had at the time. This decides how a recalibrated version names its edges'
    # states.
    fleet: tuple[str, ...] = ()


class Retraining(Document):
    """Says how an erasure made a version, and how that departed from an exact retrain.

    This is the coordinator's own account, and no node signs it.
    """

    before: Digest  # The version that the retrained one replaced.
    # The lineage could not be repeated, so the model was trained by a recipe that the operator gave.
    afresh: bool = False
    skipped: tuple[str, ...] = ()  # The edges whose data was left out, since they were away or revoked.
    deleted: int = 0  # The number of other samples that were left out, since their edges no longer have them.
    other_platform: bool = False
    # The number of other samples that were read in a later form than the original training read.
    altered: int = added(0)

    @property
    def exact(self) -> bool:
        return self == Retraining(before=self.before)

    def after(self, earlier: "Retraining") -> "Retraining":
        """Returns this retraining with the departures from exactness of an `earlier` one added to its own."""
        return Retraining(
            before=self.before,
            afresh=self.afresh or earlier.afresh,
            skipped=tuple(dict.fromkeys((*earlier.skipped, *self.skipped))),
            deleted=max(self.deleted, earlier.deleted),
            other_platform=self.other_platform or earlier.other_platform,
            altered=max(self.altered, earlier.altered),
        )


class Registered(Document):
    """Holds what the registry knows about one version: where it came from, and what it has forgotten."""

    version: Version
    created: str
    origin: str
    claim: Claim | None = None
    # The erasure requests whose data the version has unlearned, or never learnt. A retired version keeps
    # these marks only if a backup or an export holds it.
    without: tuple[str, ...] = ()
    retired: str = ""  # The time at which the version was retired, if it has been.
    recipe: Recipe | None = added(None)
    retraining: Retraining | None = added(None)
    # The requests that were open when `retraining` made the version.
    retrained_for: tuple[str, ...] = added(())

    @property
    def solve(self) -> Recipe | None:
        """Returns the recipe, if the version's head was solved from sums."""
        return self.recipe if self.recipe and self.recipe.kind == "solve" else None


class ErasureRequest(Document):
    """Records a request to erase some data, and how far it has got.

    `before` is the version that was live when the request was opened.
    """

    forget: Forget
    before: Digest
    opened: str
    edges: tuple[str, ...]  # The edges that must each give a verdict.
    told: tuple[str, ...] = ()  # The edges that have had the request on their exclusion lists.
    state: Literal["open", "closed", "cancelled"] = "open"
    # The version that answers the request. It is fixed once nothing can be verified any more.
    version: str = ""
    accepted: str = ""  # A version whose logged retrain is accepted in place of an inconclusive verdict.
    due_days: int = added(DUE_DAYS, ge=0, le=3650)
    # The number of samples that the request names, if edges look for copies of them.
    contents: int | None = added(None)
    # The edges that have yet to say which of their samples the request names.
    unasked: tuple[str, ...] = added(())
    deletion_asked: bool = added(False)  # Somebody has asked for the originals to be deleted.
    delete_originals: bool = added(False)  # Their deletion has begun, so it cannot be cancelled.
    records: int = added(0)  # The number of different records that the request's ids name.
    class_names: tuple[str, ...] = added(())  # The names of the classes in `forget`.
    carried: bool = added(False)  # Another site erased the data, and this one only keeps it excluded.
    # What the receipt says is left of the data, once the request is closed. None means that this is not yet
    # known.
    remains: tuple[str, ...] | None = added(None)
    by: Literal["subject", "photo"] | None = added(None)  # It names a person or a photo, and not records.
    closed: str = added("")  # At this time its first receipt was signed.
    completed: str = added("")  # At this time a later receipt found that nothing remains.
    lifted: str = added("")  # At this time its subject was allowed to be trained on again.
    retiring: bool = added(False)  # The versions that may know its data have been retired.
    revision: int = added(0)  # This counts its changes, so that the later of two copies can be told.
    tested: bool = added(False)  # Its receipt rests on tests alone, and so does not call the data erased.
    # These int8 exports were made before it was closed, or before the last of its samples turned up.
    earlier_calibrations: tuple[str, ...] = added(())
    gains: dict[str, int] = added({})  # By edge, its classes have gained so many samples since it closed.
    casework: Casework = added(Casework())

    def may_have_calibrated(self, export: "Export") -> bool:
        """Tells whether an export's int8 ranges may have been fitted to its data, whatever the version."""
        return bool(export.calibrated) and (self.state == "open" or export.id in self.earlier_calibrations)

    @property
    def is_outstanding(self) -> bool:
        """Returns whether somebody still has to act on the request, so that its due date counts."""
        return self.state == "open" or (self.state == "closed" and bool(self.remains))

    @property
    def is_complete(self) -> bool:
        return self.state == "closed" and self.remains == () and not self.tested

    def _due_after(self, extensions: Iterable[Extension]) -> datetime:
        start = datetime.fromisoformat(self.opened)
        if self.casework.received:  # The hour is not known, so the last day counts whole.
            start = datetime.combine(self.casework.received, time(23, 59, 59), timezone.utc)
        return start + timedelta(days=self.due_days + sum(extension.days for extension in extensions))

    @property
    def due(self) -> datetime:
        return self._due_after(self.casework.extensions)

    @property
    def was_late(self) -> bool:
        """Tells whether it was closed or completed after the due date that it had at the time."""
        return any(
            datetime.fromisoformat(ended)
            > self._due_after(extension for extension in self.casework.extensions if extension.time <= ended)
            for ended in (self.closed, self.completed)
            if ended
        )


class Backup(Document):
    """Identifies a backup of the server, which may hold models that an erasure cannot reach."""

    id: Digest
    time: str
    file: str  # The file's name, without its folder.


class KeptBackup(Backup):
    """Records a backup in the registry, and says which versions the backup holds."""

    versions: tuple[Digest, ...]  # The versions whose server halves are in the backup.


class Calibrated(Document):
    """Says which samples the ranges of an int8 export were fitted to."""

    edge: str
    samples: int
    data: str  # This is the digest of the samples.


class Export(Document):
    """Records that a model was written to a file, where no erasure can reach it."""

    id: Digest
    time: str
    file: str  # The file's name, without its folder.
    version: Digest
    content: str = added("")  # This is the SHA-256 of the file or, for ONNX, of its graph.
    usage: str = added("")  # For ONNX, this is the SHA-256 of the classes and preprocessing in its labels.
    calibrated: Calibrated | None = added(None)


class Restored(Document):
    """Tracks the recovery of a server that was restored from a backup, and may not know of every erasure."""

    version: str  # The version to serve again or, if it is retired, to train again.
    since: str = ""  # The time at which the backup was taken.
    heard: tuple[str, ...] = ()  # The nodes that have told the restored site what they know.
    skip_away: bool = False  # The site does not wait for the nodes that it has not heard from.
    # The requests that are known to have deleted a model, and that the restored site must close.
    barred: tuple[str, ...] = ()
    # The data that some of the barred requests erased, as their receipts name it.
    receipted: dict[str, Forget] = Field(default_factory=dict)
    # The barred requests whose data no model here knows, by the operator's word.
    waived: tuple[str, ...] = ()
    # The closed requests whose retired versions have been deleted from the restored server.
    cleared: tuple[str, ...] = ()


class SiteFacts(Document):
    """Holds all that the registry knows besides versions and erasure requests."""

    tags: dict[str, Digest] = Field(default_factory=dict)
    # The time at which each revoked node was revoked, by its name.
    revoked: dict[str, str] = Field(default_factory=dict)
    # The target of a rollback that is under way, so that running it again ends at the same version.
    rolling_back_to: str = ""
    replicas: tuple[str, ...] = added(())  # The other servers, which a receipt must account for.
    edges: tuple[str, ...] = added(())  # Every edge that any coordinator has listed, if the site has several.
    # While a request is open, this has the head of each node's log as any coordinator last saw it. The head
    # is empty if the log was found to be false.
    heads: dict[str, str] = added({})
    backups: tuple[KeptBackup, ...] = added(())  # The backups that nobody has declared destroyed.
    restored: Restored | None = added(None)
    exports: tuple[Export, ...] = added(())  # The exports that nobody has declared destroyed.
    destroyed: tuple[str, ...] = added(())  # The revoked nodes whose disks are wiped, by the operator's word.
    # The classes that follow those of node.toml. The list only ever grows.
    added_classes: tuple[str, ...] = added(())

    @property
    def copied_versions(self) -> set[str]:
        """Returns the versions that some backup or export holds."""
        in_backups = {version for backup in self.backups for version in backup.versions}
        return in_backups | {export.version for export in self.exports}

    @property
    def calibrated_exports(self) -> tuple[str, ...]:
        return tuple(export.id for export in self.exports if export.calibrated)

    def backups_beyond(self, clean: Collection[str]) -> tuple[Backup, ...]:
        """Returns the backups that hold any version which is not in `clean`."""
        holding = (backup for backup in self.backups if not all(name in clean for name in backup.versions))
        return tuple(Backup(id=backup.id, time=backup.time, file=backup.file) for backup in holding)

    def exports_beyond(self, clean: Collection[str], request: ErasureRequest) -> tuple[Export, ...]:
        """Returns the exports that may know a request's data, given the versions that do not."""
        return tuple(
            export
            for export in self.exports
            if export.version not in clean or request.may_have_calibrated(export)
        )


class RegistrySnapshot(SiteFacts):
    """Holds the whole registry as one document, for `status` and for a backup."""

    format: Literal[1]
    generation: int
    versions: dict[Digest, Registered]
    erasures: dict[str, ErasureRequest] = Field(default_factory=dict)


class PrimaryStatus(Document):
    """Holds what the primary server tells its replicas."""

    format: Literal[1]
    generation: int = 0  # The generation of the registry.
    serving: tuple[Version, ...] = ()
    retired: tuple[str, ...] = ()
    revoked: tuple[str, ...] = ()

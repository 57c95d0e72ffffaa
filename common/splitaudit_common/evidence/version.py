"""A version binds the halves; the registry is the server's list of them."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime, timedelta
from typing import Literal

from pydantic import Field, JsonValue

from splitaudit_common.config import SERVER
from splitaudit_common.documents import Digest, Document, added
from splitaudit_common.errors import InputError, short
from splitaudit_common.evidence.questions import Forget, Pair

ANY_EDGE = "*"
REGISTRY_FILE, LOG_FILE = "registry.json", "log.jsonl"
DUE_DAYS = 30


class Version(Document):
    format: Literal[1]
    server: Digest
    edges: dict[str, Digest] = Field(min_length=1)

    @classmethod
    def of(cls, pair: Pair) -> "Version":
        return cls(format=1, server=pair.server, edges={ANY_EDGE: pair.edge})

    def changing(self, server: str, changes: dict[str, str], fleet: Sequence[str]) -> "Version":
        """With other states for some edges. The rest, and any that join later, keep theirs."""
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
    """That a version has forgotten something which `before` knew."""

    before: Digest
    forget: Forget
    data: str = ""  # digest of the training data that the edges held at the time
    verdict: str | None = None  # a pass only once every edge has passed it
    edges: dict[str, str] = Field(default_factory=dict)  # each edge's verdict, while some have given none
    rules: int = added(1)  # the newest that have judged it


class Recipe(Document):
    """All that is needed to take one step of a lineage again."""

    format: Literal[1]
    kind: Literal["base", "train", "recalibrate"]
    parent: str = ""  # the version that it started from; none for a seed or a base
    settings: dict[str, JsonValue] = Field(default_factory=dict)
    rosters: dict[str, Digest] = Field(default_factory=dict)  # what each edge read, in their order
    platforms: dict[str, str] = Field(default_factory=dict)  # by node
    fleet: tuple[str, ...] = ()  # every edge of the time, which decides how a recalibration names states


class Retraining(Document):
    """How an erasure made a version, in the coordinator's words."""

    before: Digest  # the version that it replaced
    afresh: bool = False  # by a recipe that the operator gave, since the lineage could not be repeated
    skipped: tuple[str, ...] = ()  # edges whose data was left out, since they were away or revoked
    deleted: int = 0  # other samples that were left out, since their edges no longer have them
    other_platform: bool = False
    altered: int = added(0)  # Other samples that were read in a later form than the old training had.

    @property
    def exact(self) -> bool:
        return self == Retraining(before=self.before)

    def after(self, earlier: "Retraining") -> "Retraining":
        """With that one's departures too."""
        return Retraining(
            before=self.before,
            afresh=self.afresh or earlier.afresh,
            skipped=tuple(dict.fromkeys((*earlier.skipped, *self.skipped))),
            deleted=max(self.deleted, earlier.deleted),
            other_platform=self.other_platform or earlier.other_platform,
            altered=max(self.altered, earlier.altered),
        )


class Registered(Document):
    version: Version
    created: str
    origin: str
    claim: Claim | None = None
    without: tuple[str, ...] = ()  # the erasure requests whose data it has unlearned, or never learnt
    retired: str = ""  # when
    recipe: Recipe | None = added(None)
    retraining: Retraining | None = added(None)
    retrained_for: tuple[str, ...] = added(())  # the requests that were open when `retraining` made it


class ErasureRequest(Document):
    forget: Forget
    before: Digest
    opened: str
    edges: tuple[str, ...]  # those that owe a verdict
    told: tuple[str, ...] = ()  # those that have had it on their exclusion lists
    state: Literal["open", "closed", "cancelled"] = "open"
    version: str = ""  # the one that answers it, fixed once nothing can be verified any more
    accepted: str = ""  # a version whose logged retrain stands in for an inconclusive verdict
    due_days: int = added(DUE_DAYS, ge=0, le=3650)
    contents: int | None = added(None)  # how many samples it names, if edges look for copies of them
    unasked: tuple[str, ...] = added(())  # edges that have yet to say which samples it names
    deletion_asked: bool = added(False)  # of its originals,
    delete_originals: bool = added(False)  # which has now begun
    records: int = added(0)  # How many different records its ids name.
    class_names: tuple[str, ...] = added(())  # The names of the classes in `forget`.
    carried: bool = added(False)  # Another site erased the data, and this one only keeps it excluded.
    # What its receipt says is left of the data, once it is closed. None means that this is not yet known.
    remains: tuple[str, ...] | None = added(None)
    tested: bool = added(False)  # Its receipt rests on tests alone, and so does not call the data erased.

    @property
    def is_outstanding(self) -> bool:
        """Whether somebody still has to act on it, so that its due date counts."""
        return self.state == "open" or (self.state == "closed" and bool(self.remains))

    @property
    def is_complete(self) -> bool:
        return self.state == "closed" and self.remains == () and not self.tested

    @property
    def due(self) -> datetime:
        return datetime.fromisoformat(self.opened) + timedelta(days=self.due_days)


class Backup(Document):
    id: Digest
    time: str
    file: str  # its name, without the folder


class KeptBackup(Backup):
    versions: tuple[Digest, ...]  # whose server halves it holds


class Export(Document):
    """A model that was written to a file, where no erasure can reach it."""

    id: Digest
    time: str
    file: str  # Its name, without the folder.
    version: Digest


class Restored(Document):
    """The server is from a backup, and may not know of all that has been erased."""

    version: str  # to serve again or, if that is retired, to train again
    since: str = ""  # when the backup was taken
    heard: tuple[str, ...] = ()  # nodes that have told what they know
    skip_away: bool = False  # so the others are not waited for
    barred: tuple[str, ...] = ()  # requests that are known to have deleted a model, and that it must close
    receipted: dict[str, Forget] = Field(default_factory=dict)  # what some of those were for
    waived: tuple[str, ...] = ()  # by the operator's word that no model here knows their data
    cleared: tuple[str, ...] = ()  # closed requests, once what they retired has been deleted from the server


class Registry(Document):
    format: Literal[1]
    generation: int
    versions: dict[Digest, Registered]
    tags: dict[str, Digest]
    erasures: dict[str, ErasureRequest] = Field(default_factory=dict)
    revoked: dict[str, str] = Field(default_factory=dict)  # edges, and when
    rolling_back_to: str = ""  # so that a rollback that is run again ends where it was going
    replicas: tuple[str, ...] = added(())  # the other servers, which a receipt must account for
    edges: tuple[str, ...] = added(())  # if there are several: all that any coordinator has listed
    # While a request is open: each log's head as any coordinator last saw it, or empty if it was false.
    heads: dict[str, str] = added({})
    backups: tuple[KeptBackup, ...] = added(())  # that nobody has said to be destroyed
    restored: Restored | None = added(None)
    exports: tuple[Export, ...] = added(())  # Those that nobody has said to be destroyed.
    destroyed: tuple[str, ...] = added(())  # Revoked nodes whose disks are wiped, by the operator's word.
    added_classes: tuple[str, ...] = added(())  # They follow the classes of node.toml, and only ever grow.

    @property
    def states(self) -> set[str]:
        """Those that nodes must keep."""
        kept = (each.version for each in self.versions.values() if not each.retired)
        return {state for version in kept for state in version.states}

    def has_request(self, name: str, state: str) -> bool:
        """And for the data that its receipt names, if a restored site was given one."""
        known, receipted = self.erasures.get(name), self.restored.receipted if self.restored else {}
        return known is not None and (known.state, known.forget) == (state, receipted.get(name, known.forget))

    @property
    def barred(self) -> list[str]:
        """The requests that a restored site must close before it serves."""
        names = [n for n in self.restored.barred if n not in self.restored.waived] if self.restored else []
        return [name for name in names if not self.has_request(name, "closed")]

    def backups_beyond(self, clean: Collection[str]) -> tuple[Backup, ...]:
        """Those that hold any other version than these."""
        holding = (each for each in self.backups if not all(name in clean for name in each.versions))
        return tuple(Backup(id=each.id, time=each.time, file=each.file) for each in holding)

    def exports_beyond(self, clean: Collection[str]) -> tuple[Export, ...]:
        """Returns the exports of any other version than these."""
        return tuple(each for each in self.exports if each.version not in clean)

    def is_settled(self, version: str) -> bool:
        """It answered a closed request, whose data is out of reach and whose before-version is gone."""
        return any((each.version, each.state) == (version, "closed") for each in self.erasures.values())

    def claims_of(self, claim: Claim | None) -> Iterator[Claim]:
        """This claim, and the earlier ones that it rests on."""
        seen = set()
        while claim and claim.before not in seen:
            yield claim
            seen.add(claim.before)
            claim = self.versions[claim.before].claim

    def lineage(self, version: str) -> list[str]:
        """This version and its ancestors, newest first, as far as recipes lead."""
        found = [version]
        while (
            (known := self.versions.get(found[-1]))
            and known.recipe
            and known.recipe.parent not in ("", *found)
        ):
            found.append(known.recipe.parent)
        return found

    @property
    def open_erasures(self) -> dict[str, ErasureRequest]:
        return {name: each for name, each in self.erasures.items() if each.state == "open"}

    @property
    def closed_erasures(self) -> dict[str, ErasureRequest]:
        return {name: each for name, each in self.erasures.items() if each.state == "closed"}


class PrimaryStatus(Document):
    """What the primary server tells its replicas."""

    format: Literal[1]
    generation: int = 0  # of the registry
    serving: tuple[Version, ...] = ()
    retired: tuple[str, ...] = ()
    revoked: tuple[str, ...] = ()

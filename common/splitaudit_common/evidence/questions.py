"""What a coordinator can ask a node. proto/splitaudit_common/rpc/v1/questions.proto explains the fields."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import Field, model_validator

from splitaudit_common.config import Side
from splitaudit_common.documents import Digest, Document, added, digest_of

Location = Literal["edge", "server", "joint"]
Estimator = Literal["ema", "pooled"]
Part = Literal["forget", "retain", "all"]
TensorGroup = Literal["buffers", "affine", "head"]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
MOST_SAMPLES = 4096
MOST_SHIFT = 64
FEWEST_IN_A_STEP = 8  # from one edge among several, since its BatchNorm sees no others'
SCALE = "scale"  # the phase of an Epoch that only multiplies weights
BatchSize = Annotated[int, Field(ge=1, le=MOST_SAMPLES)]

SIDES: dict[Location, tuple[Side, ...]] = {
    "edge": ("edge",),
    "server": ("server",),
    "joint": ("edge", "server"),
}


class Pair(Document):
    edge: Digest
    server: Digest

    def of(self, side: Side) -> str:
        return self.edge if side == "edge" else self.server


class Forget(Document):
    classes: tuple[Annotated[int, Field(ge=0)], ...] = ()
    records: str = ""
    edge: str = ""

    @model_validator(mode="after")
    def _one_kind(self) -> "Forget":
        if sum(map(bool, (self.classes, self.records, self.edge))) > 1:
            raise ValueError("forget classes, records or an edge, and only one of these at a time")
        return self

    @classmethod
    def of_records(cls, ids: Iterable[str]) -> "Forget":
        """Ids may identify people, so logs and records hold only their digest."""
        return cls(records=digest_of(sorted(set(ids))))


class Source(Document):
    edge: str
    roster: Digest


class Calibration(Document):
    forget: Forget = Forget()
    part: Part
    estimator: Estimator
    batch_size: BatchSize
    seed: Seed = 0
    limit: int = Field(0, ge=0, lt=2**32)
    roster: Digest | Literal[""] = added("")


class Recalibration(Document):
    kind: Literal["recalibration"] = "recalibration"
    edge: str
    pair: Pair
    location: Location
    calibration: Calibration

    @property
    def pairs(self) -> tuple[Pair, ...]:
        return (self.pair,)


class Count(Document):
    kind: Literal["count"] = "count"
    measure: Literal["accuracy", "probe", "membership", "tails", "field"]
    pair: Pair
    before: Pair
    after: Pair
    forget: Forget = Forget()
    reference: Pair | None = None
    logits: bool = added(False)
    footprint: bool = added(False)
    more_references: tuple[Pair, ...] = added(())
    focus: tuple[Annotated[int, Field(ge=0)], ...] = added(())

    @property
    def references(self) -> tuple[Pair, ...]:
        return (self.reference, *self.more_references) if self.reference else ()

    @property
    def pairs(self) -> tuple[Pair, ...]:
        return (self.before, self.after, self.pair, *self.references)


class Frozen(Document):
    layer: str
    edge: Digest
    server: Digest
    cached: bool = False


class Embed(Document):
    kind: Literal["embed"] = "embed"
    edge: str
    pair: Pair
    frozen: Frozen
    roster: Digest

    @property
    def pairs(self) -> tuple[Pair, ...]:
        return (self.pair,)


class Epoch(Document):
    kind: Literal["epoch"] = "epoch"
    edge: str
    pair: Pair
    method: str
    forget: Forget = Forget()
    number: int = Field(0, ge=0)
    seed: Seed = 0
    batch_size: BatchSize
    learning_rate: float = Field(gt=0)
    freeze_buffers: bool = False
    edge_optimiser: str = ""
    server_optimiser: str = ""
    rule: Literal["adam", "sgd"] = added("adam")
    momentum: float = added(0.0, ge=0, lt=1)
    weight_decay: float = added(0.0, ge=0)
    shift: int = added(0, ge=0, le=MOST_SHIFT)
    flip: bool = added(False)
    logits: bool = added(False)
    phase: str = added("")
    origin: Pair | None = added(None)
    teacher: bool = added(False)
    roster: Digest | Literal[""] = added("")
    sources: tuple[Source, ...] = added(())
    frozen: Frozen | None = added(None)
    steps: int = added(0, ge=0, lt=2**32)
    added_classes: tuple[str, ...] = added(())

    @model_validator(mode="after")
    def _each_takes_part_once(self) -> "Epoch":
        edges = {each.edge for each in self.sources}
        listed = len(edges) == len(self.sources) and {"edge": self.edge, "roster": self.roster} in map(
            dict, self.sources
        )
        if self.steps and (not listed or self.origin or self.phase):
            raise ValueError("edges that train together are each a source, and make only a plain pass")
        return self

    @property
    def place(self) -> int:
        """Of its edge, among those that train together."""
        return [each.edge for each in self.sources].index(self.edge) if self.steps else 0

    @property
    def pairs(self) -> tuple[Pair, ...]:
        return (self.pair, self.origin) if self.origin and self.teacher else (self.pair,)


class Gradients(Document):
    kind: Literal["gradients"] = "gradients"
    edge: str
    pair: Pair
    method: str
    name: str
    forget: Forget = Forget()
    batch_size: BatchSize
    squared: bool = False
    logits: bool = False
    roster: Digest | Literal[""] = added("")

    @property
    def pairs(self) -> tuple[Pair, ...]:
        return (self.pair,)


class Tune(Document):
    kind: Literal["tune"] = "tune"
    edge: str
    pair: Pair
    forget: Forget = Forget()
    steps: int = Field(ge=1, le=10_000)
    learning_rate: float = Field(gt=0)
    retained: int = Field(ge=1, le=MOST_SAMPLES // 2)
    erased: int = Field(0, ge=0, le=MOST_SAMPLES // 2)
    label: int = Field(0, ge=0)

    @property
    def pairs(self) -> tuple[Pair, ...]:
        return (self.pair,)


class Mix(Document):
    kind: Literal["mix"] = "mix"
    base: Digest
    donor: Digest
    parts: tuple[TensorGroup, ...]


class Align(Document):
    kind: Literal["align"] = "align"
    base: Digest
    target: Digest
    order: tuple[int, ...] = ()
    scale: tuple[float, ...] = ()


class Initialise(Document):
    kind: Literal["initialise"] = "initialise"
    seed: Seed = 0
    declared: tuple[str, ...] = added(())


class Unseeded(Document):
    kind: Literal["unseeded"] = "unseeded"


class Compare(Document):
    kind: Literal["compare"] = "compare"
    before: Digest
    after: Digest


class Survey(Document):
    kind: Literal["survey"] = "survey"
    forget: Forget = Forget()


class Attest(Document):
    kind: Literal["attest"] = "attest"


class TakeStock(Document):
    kind: Literal["stock"] = "stock"
    only: tuple[str, ...] | None = added(None)  # the erasure requests that it may name; None is all


class Trace(Document):
    """The log entries that made these states, and those that they came from."""

    kind: Literal["trace"] = "trace"
    states: tuple[Digest, ...]


class Declare(Document):
    """The operator's word that this state, a base, holds nothing of the site's data."""

    kind: Literal["declare"] = "declare"
    state: Digest
    source: str = Field(max_length=300)


class Freeze(Document):
    """Which part of this state would stay as it is."""

    kind: Literal["freeze"] = "freeze"
    state: Digest
    layer: str


class TakeRoster(Document):
    """Lists the samples that a step may read: those of today, or what is left of an earlier roster."""

    kind: Literal["roster"] = "roster"
    forget: Forget = Forget()
    part: Part
    within: Digest | Literal[""] = ""
    keep: bool = True
    # Samples of the site's other added classes are left out. None stands for those of the live version.
    added_classes: tuple[str, ...] | None = added(None)
    # Where a sample of the earlier roster has been altered, its present form takes its place.
    take_altered: bool = added(False)


class ListAddedClasses(Document):
    """Asks which classes a state has beyond those that the site was made with."""

    kind: Literal["added classes"] = "added classes"
    state: Digest


class Account(Document):
    """How an edge obeys one erasure request, and which of these rosters list any of its data."""

    kind: Literal["account"] = "account"
    erasure: str
    rosters: tuple[Digest, ...]


JobQuestion = Recalibration | Count | Epoch | Gradients | Tune | Embed
Derivation = Mix | Align | Initialise | Compare | Unseeded
# These are the questions that the RPC Ask takes.
Enquiry = TakeStock | Trace | Declare | Freeze | TakeRoster | ListAddedClasses | Account
Question = Annotated[JobQuestion | Derivation | Enquiry | Survey | Attest, Field(discriminator="kind")]

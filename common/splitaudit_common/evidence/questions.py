"""Defines what a coordinator can ask a node.

A question travels as the JSON of its class, and the node signs it together with its answer. So a field's name
and default are part of every record that holds it, and must never change. A state is always named by its id,
which is the SHA-256 of its manifest, in hex.
"""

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
# When edges train together, each gives a step at least this many samples if it has that many, since its
# BatchNorm sees only its own.
FEWEST_IN_A_STEP = 8
SCALE = "scale"  # An Epoch in this phase only multiplies weights.
BatchSize = Annotated[int, Field(ge=1, le=MOST_SAMPLES)]

SIDES: dict[Location, tuple[Side, ...]] = {
    "edge": ("edge",),
    "server": ("server",),
    "joint": ("edge", "server"),
}


class Pair(Document):
    """Names the two halves of one model, each by the id of its state."""

    edge: Digest
    server: Digest

    def of(self, side: Side) -> str:
        return self.edge if side == "edge" else self.server


class Forget(Document):
    """Names the data that is to be erased. At most one field is set."""

    classes: tuple[Annotated[int, Field(ge=0)], ...] = ()
    # This is the digest of a list of record ids. Only edges are given the list itself, with a Survey.
    records: str = ""
    edge: str = ""  # All the training data of the edge with this name is to be erased.

    @model_validator(mode="after")
    def _one_kind(self) -> "Forget":
        if sum(map(bool, (self.classes, self.records, self.edge))) > 1:
            raise ValueError("forget classes, records or an edge, and only one of these at a time")
        return self

    @classmethod
    def of_records(cls, ids: Iterable[str]) -> "Forget":
        """Names these records by the digest of their ids, since the ids themselves may identify people."""
        return cls(records=digest_of(sorted(set(ids))))


class Source(Document):
    """Names one edge's share of a training run, by the digest of a roster that the edge keeps."""

    edge: str
    roster: Digest


class Calibration(Document):
    """Describes a pass over training data that estimates BatchNorm's running statistics anew."""

    forget: Forget = Forget()
    part: Part
    estimator: Estimator
    batch_size: BatchSize
    seed: Seed = 0
    limit: int = Field(0, ge=0, lt=2**32)  # A seeded sample of this size is read. With 0, all is read.
    roster: Digest | Literal[""] = added("")  # If a roster is named, the edge reads only what it lists.


class Recalibration(Document):
    """Asks for Algorithm 1 of the paper, for one pair and one location."""

    kind: Literal["recalibration"] = "recalibration"
    edge: str  # The data of this edge is used to calibrate.
    pair: Pair
    location: Location
    calibration: Calibration

    @property
    def pairs(self) -> tuple[Pair, ...]:
        return (self.pair,)


class Count(Document):
    """Asks for `pair` to be measured on an edge's held-out data, beside `before` and `after`."""

    kind: Literal["count"] = "count"
    # The measure "tails" is membership in more detail.
    measure: Literal["accuracy", "probe", "membership", "tails", "field", "marks"]
    pair: Pair
    before: Pair
    after: Pair
    forget: Forget = Forget()
    reference: Pair | None = None  # For membership, losses are taken relative to those of this model.
    logits: bool = added(False)  # The scores are taken before a last softmax, log-softmax or sigmoid.
    # For accuracy, each class's footprint in the features of `pair` is measured too. For marks, a probe is.
    footprint: bool = added(False)
    more_references: tuple[Pair, ...] = added(())  # Tails regress on the mean of all the references.
    # For accuracy, the answer has cells for each of these classes, and then cells for all the rest as one.
    # For marks, only the erased samples of these classes are tested.
    focus: tuple[Annotated[int, Field(ge=0)], ...] = added(())

    @property
    def references(self) -> tuple[Pair, ...]:
        return (self.reference, *self.more_references) if self.reference else ()

    @property
    def pairs(self) -> tuple[Pair, ...]:
        return (self.before, self.after, self.pair, *self.references)


class Frozen(Document):
    """Describes the part of a model that does not learn, which runs up to and including `layer`."""

    layer: str
    # These two are the digests of each side's frozen tensors.
    edge: Digest
    server: Digest
    cached: bool = False  # The edge reads the frozen part's output from its cache.


class Embed(Document):
    """Asks an edge to cache the frozen part's output for each sample that lacks it. No state changes."""

    kind: Literal["embed"] = "embed"
    edge: str
    pair: Pair
    frozen: Frozen
    roster: Digest

    @property
    def pairs(self) -> tuple[Pair, ...]:
        return (self.pair,)


class Sum(Document):
    """Asks an edge to bring the server's sums of its features up to date with a roster.

    The features are what the head of `pair` reads. The edge caches any that it lacks, as for Embed.
    """

    kind: Literal["sum"] = "sum"
    edge: str
    pair: Pair
    roster: Digest
    added_classes: tuple[str, ...] = ()
    afresh: bool = False  # Every feature is summed again, and the server holds that under the lease only.

    @property
    def pairs(self) -> tuple[Pair, ...]:
        return (self.pair,)


class FindRanges(Document):
    """Asks for the range of every activation of both halves, over a seeded sample of the training data."""

    kind: Literal["find ranges"] = "find ranges"
    edge: str
    pair: Pair
    limit: int = Field(ge=1, lt=2**32)

    @property
    def pairs(self) -> tuple[Pair, ...]:
        return (self.pair,)


class Solve(Document):
    """Asks the server for a copy of its half of `pair`, whose head is solved from the sums of `sources`."""

    kind: Literal["solve"] = "solve"
    pair: Pair
    sources: tuple[Source, ...] = Field(min_length=1)
    added_classes: tuple[str, ...] = ()


class Epoch(Document):
    """Asks for one pass of training over one edge's data."""

    kind: Literal["epoch"] = "epoch"
    edge: str
    pair: Pair
    method: str  # The edge knows a loss and a choice of data by this name.
    forget: Forget = Forget()
    number: int = Field(0, ge=0)
    seed: Seed = 0
    batch_size: BatchSize
    learning_rate: float = Field(gt=0)
    freeze_buffers: bool = False
    # Each side carries on with the optimiser of the state that is named here, or else starts a new one.
    edge_optimiser: str = ""
    server_optimiser: str = ""
    rule: Literal["adam", "sgd"] = added("adam")
    momentum: float = added(0.0, ge=0, lt=1)
    weight_decay: float = added(0.0, ge=0)
    # Each image is padded by this many pixels, and then cropped at a seeded place.
    shift: int = added(0, ge=0, le=MOST_SHIFT)
    flip: bool = added(False)  # Each image is mirrored half of the time.
    logits: bool = added(False)  # This has the same meaning as in Count.
    phase: str = added("")  # This is SCALE or one of the method's phases. The main pass has no name.
    # The run began with this model. Some methods are shown its scores or its gradients.
    origin: Pair | None = added(None)
    teacher: bool = added(False)  # Feed 1 carries each batch through `origin` too.
    # This is the digest of a list of samples that the edge keeps. The edge reads no other samples.
    roster: Digest | Literal[""] = added("")
    # These are the rosters whose gradients the method is shown, or those that train together.
    sources: tuple[Source, ...] = added(())
    frozen: Frozen | None = added(None)
    # Unless this is 0, the edges of `sources` make the pass together, in this many steps.
    steps: int = added(0, ge=0, lt=2**32)
    # Before the pass, the head is given an output for each of these classes that it lacks.
    added_classes: tuple[str, ...] = added(())
    constants: tuple[tuple[str, float], ...] = added(())  # These replace the method's own, by name.

    @model_validator(mode="after")
    def _each_takes_part_once(self) -> "Epoch":
        if not self.steps:
            return self
        rosters = {source.edge: source.roster for source in self.sources}
        listed_once = len(rosters) == len(self.sources) and rosters.get(self.edge) == self.roster
        if not listed_once or self.origin or self.phase:
            raise ValueError("edges that train together are each a source, and make only a plain pass")
        return self

    @property
    def place(self) -> int:
        """Returns the position of its edge among those that train together."""
        return [source.edge for source in self.sources].index(self.edge) if self.steps else 0

    @property
    def pairs(self) -> tuple[Pair, ...]:
        return (self.pair, self.origin) if self.origin and self.teacher else (self.pair,)


class Gradients(Document):
    """Asks for one pass that sums the gradients of both halves, and changes no state.

    The server adds them to those that it holds under the lease, for an Epoch whose origin is `pair`.
    """

    kind: Literal["gradients"] = "gradients"
    edge: str
    pair: Pair
    method: str
    name: str  # This says which of the method's gradients is wanted.
    forget: Forget = Forget()
    batch_size: BatchSize
    squared: bool = False
    logits: bool = False
    roster: Digest | Literal[""] = added("")

    @property
    def pairs(self) -> tuple[Pair, ...]:
        return (self.pair,)


class Tune(Document):
    """Asks for a few steps of Adam in evaluation mode.

    If the steps read erased samples, the states that they make can be measured but never kept.
    """

    kind: Literal["tune"] = "tune"
    edge: str
    pair: Pair
    forget: Forget = Forget()
    steps: int = Field(ge=1, le=10_000)
    learning_rate: float = Field(gt=0)
    retained: int = Field(ge=1, le=MOST_SAMPLES // 2)  # Each step reads this many fresh retained samples.
    # Each step also reads this many erased samples of the class `label`, and always the same ones.
    erased: int = Field(0, ge=0, le=MOST_SAMPLES // 2)
    label: int = Field(0, ge=0)

    @property
    def pairs(self) -> tuple[Pair, ...]:
        return (self.pair,)


class Mix(Document):
    """Asks for a copy of `base` in which some groups of tensors are taken from `donor`."""

    kind: Literal["mix"] = "mix"
    base: Digest
    donor: Digest
    parts: tuple[TensorGroup, ...]


class Align(Document):
    """Asks for a copy of `base` whose channels are reordered, negated and rescaled to resemble `target`."""

    kind: Literal["align"] = "align"
    base: Digest
    target: Digest
    order: tuple[int, ...] = ()  # This tells the server how the edge reordered the channels at the cut.
    scale: tuple[float, ...] = ()  # This tells the edge how the server wants those channels scaled.


class Initialise(Document):
    """Asks for the untrained half that this seed gives."""

    kind: Literal["initialise"] = "initialise"
    seed: Seed = 0
    declared: tuple[str, ...] = added(())  # These tensors ignore the seed, and the operator vouches for them.


class Unseeded(Document):
    """Asks which tensors of an untrained half ignore the seed, and are not plain constants."""

    kind: Literal["unseeded"] = "unseeded"


class Compare(Document):
    """Asks for the norms of the differences between two states, layer by layer."""

    kind: Literal["compare"] = "compare"
    before: Digest
    after: Digest


class Survey(Document):
    """Asks an edge to count its samples and those that are to be erased, and to give digests of its data."""

    kind: Literal["survey"] = "survey"
    forget: Forget = Forget()


class Attest(Document):
    """Asks a node to measure the modules that it serves, as they are in memory."""

    kind: Literal["attest"] = "attest"


class TakeStock(Document):
    """Asks a node to list what is on its disk: states, optimisers and excluded samples."""

    kind: Literal["stock"] = "stock"
    # The answer names only these erasure requests, or all of them if this is None.
    only: tuple[str, ...] | None = added(None)


class Trace(Document):
    """Asks for the log entries that made these states, and that made the states which they came from."""

    kind: Literal["trace"] = "trace"
    states: tuple[Digest, ...]


class Declare(Document):
    """Records the operator's word that this state, a base, holds nothing of the site's data."""

    kind: Literal["declare"] = "declare"
    state: Digest
    source: str = Field(max_length=300)


class Freeze(Document):
    """Asks which part of this state would stay as it is, if the model were frozen up to `layer`."""

    kind: Literal["freeze"] = "freeze"
    state: Digest
    layer: str


class TakeRoster(Document):
    """Asks an edge to list the samples that a step may read: today's, or those left of an earlier roster."""

    kind: Literal["roster"] = "roster"
    forget: Forget = Forget()
    part: Part
    within: Digest | Literal[""] = ""
    keep: bool = True
    # Samples of the site's other added classes are left out. None stands for those of the live version.
    added_classes: tuple[str, ...] | None = added(None)
    # Where a sample of the earlier roster has been altered, its present form takes its place.
    take_altered: bool = added(False)
    # The samples are listed by class and then by content, so that the order of the source does not matter.
    by_class: bool = added(False)


class ListAddedClasses(Document):
    """Asks which classes a state has beyond those that the site was made with."""

    kind: Literal["added classes"] = "added classes"
    state: Digest


class Account(Document):
    """Asks how an edge obeys one erasure request, and which of these rosters list any of its data."""

    kind: Literal["account"] = "account"
    erasure: str
    rosters: tuple[Digest, ...]


class Vouch(Document):
    """Asks an edge which of these rosters list none of the data, and which list some."""

    kind: Literal["vouch"] = "vouch"
    forget: Forget
    rosters: tuple[Digest, ...]


class ServedMarks(Document):
    """Asks an edge to test its marks on whatever answers a user of this version, and not in a job."""

    kind: Literal["served marks"] = "served marks"
    version: Digest
    server: str
    forget: Forget
    focus: tuple[Annotated[int, Field(ge=0)], ...] = ()  # This has the same meaning as in Count.


JobQuestion = Recalibration | Count | Epoch | Gradients | Tune | Embed | Sum | FindRanges
Derivation = Mix | Align | Initialise | Compare | Unseeded
AboutData = TakeRoster | Account | Survey | Vouch | ServedMarks
# None of these needs a job, so they travel by the RPC Ask.
Enquiry = Derivation | AboutData | TakeStock | Trace | Declare | Freeze | ListAddedClasses | Solve
Question = Annotated[JobQuestion | Enquiry | Attest, Field(discriminator="kind")]

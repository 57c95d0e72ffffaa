"""What nodes answer: ids, counts, moments and digests, and never a sample or an activation."""

import math
from typing import Annotated, Literal

from pydantic import Field

from splitaudit_common.config import Side
from splitaudit_common.documents import Digest, Document, added
from splitaudit_common.evidence.questions import Epoch, Forget, JobQuestion, Question, Recalibration
from splitaudit_common.evidence.version import Version

Number = Annotated[int, Field(ge=0, lt=2**53)]
Norm = Annotated[float, Field(ge=0, lt=1e150)]


class Derived(Document):
    """A new state, with the samples and the layers that went into it."""

    kind: Literal["derived"] = "derived"
    state: Digest
    samples: Number = 0
    batches: Number = 0
    data: str = ""  # digest of the samples, in their order
    layers: tuple[str, ...] = ()
    loss: float | None = None
    platform: str = added("")  # of a pass over a roster: all that its rounding depends on


class Aligned(Document):
    kind: Literal["aligned"] = "aligned"
    state: Digest
    layers: tuple[str, ...]  # those that could be aligned
    skipped: tuple[str, ...]
    order: tuple[int, ...] = ()
    scale: tuple[float, ...] = ()


class LayerDrift(Document):
    layer: str
    theta: Norm = 0.0
    mean: Norm = 0.0
    variance: Norm = 0.0
    batches: int = 0
    other: tuple[str, ...] = ()  # changed buffers and settings that are no running statistics


class Drift(Document):
    """How one half changed. `layers` holds every layer with running statistics, and any that differs."""

    kind: Literal["drift"] = "drift"
    layers: tuple[LayerDrift, ...]
    same_theta: bool
    same_buffers: bool

    @property
    def theta(self) -> float:
        return math.hypot(*(layer.theta for layer in self.layers))

    @property
    def mean(self) -> float:
        return sum(layer.mean for layer in self.layers)

    @property
    def variance(self) -> float:
        return sum(layer.variance for layer in self.layers)

    @property
    def buffers(self) -> float:
        """ΔB of this side (Eq. 6)."""
        return self.mean + self.variance


class TensorNames(Document):
    kind: Literal["names"] = "names"
    names: tuple[str, ...]


class AddedClasses(Document):
    kind: Literal["added classes"] = "added classes"
    names: tuple[str, ...]


class Footprints(Document):
    """How far each class's mean lies from every mixture of the others', in the features that the head reads.

    `squared` has the squared Mahalanobis distances: on all test samples, and then without each of some equal
    groups of them in turn. It is empty where the classes' means span too few dimensions to have any.
    """

    features: Number  # 0 if the model has no linear head
    classes: tuple[Number, ...]  # those with enough test samples
    squared: tuple[tuple[Annotated[float, Field(gt=0, lt=1e150)], ...], ...] = ()


Cells = tuple[Number, Number, Number, Number, Number, Number, Number, Number]


class Tally(Document):
    """Held-out samples of each class, split by which of three models got them right.

    A cell's index is 4 * (before was right) + 2 * (after was right) + (this pair was right).
    """

    kind: Literal["tally"] = "tally"
    cells: tuple[Cells, ...]
    disagreements: Number  # with `before`
    non_finite: Number = 0
    # For each forgotten class: its samples that are right once its score is raised until it is
    # wrongly predicted as often as `before` predicted it.
    unmuted: tuple[Number, ...] = ()
    footprints: Footprints | None = added(None)


# A record's placement is the share of its class's test samples that score below it.
PLACEMENTS = (0, 0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99, 1)
SCORES = tuple(range(-16, 17))  # log-odds; the first and the last bin take all that lies beyond


class Distribution(Document):
    """Histograms, between the edges of PLACEMENTS and of SCORES."""

    placements: tuple[Number, ...] = Field(min_length=len(PLACEMENTS) - 1, max_length=len(PLACEMENTS) - 1)
    yardsticks: float = Field(gt=0)  # as many test samples of one class would make placements as certain
    members: tuple[Number, ...]
    outsiders: tuple[Number, ...]


class Membership(Document):
    """The AUC with which the loss tells erased records from held-out ones, with DeLong's moments."""

    kind: Literal["membership"] = "membership"
    members: Number
    right: Number = 0  # members that the model classifies correctly
    outsiders: Number
    auc: float = Field(ge=0, le=1)
    variance: float = Field(ge=0, le=1)
    covariance_with_after: float = Field(ge=-1, le=1)
    distribution: Distribution | None = added(None)


class FieldCounts(Document):
    """What the field's table is made of. Each is a count of hits, and of the samples."""

    kind: Literal["field"] = "field"
    forget: tuple[Number, Number]  # right, among the erased training samples
    retain: tuple[Number, Number]
    test: tuple[Number, Number]  # but for those of erased classes
    unseen: tuple[Number, Number]  # erased samples that a threshold on confidence takes for test samples


class DataSummary(Document):
    kind: Literal["data"] = "data"
    train: tuple[Number, ...]  # samples of each class
    test: tuple[Number, ...]
    train_digest: Digest
    test_digest: Digest
    overlap: Number  # test samples that are also training samples
    forget: Number
    missing: Number = 0  # samples that it held when their erasure was requested, and holds no longer
    warnings: tuple[str, ...] = ()


class Served(Document):
    """One serving module, as it is in memory."""

    version: Version
    state: Digest
    theta: Digest
    buffers: Digest
    irregularities: tuple[str, ...] = ()
    drift: Drift | None = None  # from the state that the version names, if this is another


class Measurement(Document):
    kind: Literal["measurement"] = "measurement"
    served: tuple[Served, ...]  # the live one first
    classes: tuple[str, ...]
    statistics: tuple[str, ...]  # the layers that keep running statistics
    notes: tuple[str, ...] = ()
    log_length: Number
    log_head: Digest


class Excluded(Document):
    """An erasure request, as one edge obeys it."""

    forget: Forget
    in_source: Number  # samples that the edge's own files still hold
    cached: Number  # of those, the ones with a decoded copy
    purged: bool
    altered: Number = added(0)  # As in Accounted, like the next.
    unplaced: Number = added(0)


class StoreListing(Document):
    """What is on a node's disk."""

    kind: Literal["stock"] = "stock"
    states: tuple[str, ...]
    optimisers: tuple[str, ...]
    exclusions: dict[str, Excluded]
    cached_from: tuple[str, ...] = added(())  # the states whose frozen parts' output it keeps


class FrozenPart(Document):
    kind: Literal["frozen"] = "frozen"
    tensors: Digest
    cacheable: bool


class Roster(Document):
    kind: Literal["roster"] = "roster"
    roster: Digest | None  # None if it no longer has the earlier one
    samples: Number = 0
    forget: Number = 0  # of those, the ones that the step is to unlearn
    excluded: Number = 0  # of the earlier roster, as is the next
    deleted: Number = 0  # no longer in its data, with no request behind that
    altered: Number = added(0)  # Listed in their present form, since the earlier one has gone.
    samples_by_class: tuple[Number, ...] = added(())  # Only where there is an earlier roster, like the next.
    deleted_by_class: tuple[Number, ...] = added(())


class Accounted(Document):
    kind: Literal["accounted"] = "accounted"
    forget: Forget
    contents: Digest  # of the keyed digests that it was given
    ids: tuple[str, ...]  # keyed digests of the ids that name samples here, all of them excluded
    whole: bool  # for a request to erase this edge: they covered all its data
    free: tuple[Digest, ...]  # the rosters that it has, and that list none of the data
    source: str  # the name of its data's file or folder
    in_source: Number
    files: Number  # of those, the ones that it could delete
    deleted: Number  # files that it has deleted
    cached: Number
    purged: bool
    altered: Number = added(0)  # Of `in_source`, those that may be other people's, and are not deleted.
    unplaced: Number = added(0)  # Erased rows that may still be in its data, altered and at another place.


class Excerpt(Document):
    kind: Literal["excerpt"] = "excerpt"
    entries: tuple["Entry", ...]


Answer = Annotated[
    Derived
    | Aligned
    | Drift
    | Tally
    | Membership
    | DataSummary
    | Measurement
    | StoreListing
    | TensorNames
    | AddedClasses
    | FieldCounts
    | FrozenPart
    | Roster
    | Accounted
    | Excerpt,
    Field(discriminator="kind"),
]


class Fact(Document):
    question: Question
    answer: Answer


Event = Literal[
    "import", "derive", "snapshot", "activate", "drop", "exclude", "lift", "purge", "backup", "export"
]


class Entry(Document):
    """One line of a node's log."""

    format: Literal[1]
    index: int
    previous: Digest
    time: str
    event: Event
    state: str = ""
    parent: str = ""
    fact: Fact | None = None  # how the state was derived: source, order, sample count, layers
    versions: tuple[Digest, ...] = ()
    note: str = ""

    def inputs(self, side: Side) -> dict[Side, set[str]]:
        """The states that went into this one. A half learns from the other half too."""
        found: dict[Side, set[str]] = {"edge": set(), "server": set()}
        found[side].add(self.parent)
        question = self.fact.question if self.fact else None
        pairs = question.pairs if isinstance(question, JobQuestion) else ()
        if isinstance(question, Epoch):
            pairs += (question.origin,) if question.origin else ()
            found["edge"].add(question.edge_optimiser)
            found["server"].add(question.server_optimiser)
        found["edge"] |= {pair.edge for pair in pairs}
        if side == "server" or not isinstance(question, Recalibration):
            found["server"] |= {pair.server for pair in pairs}
        return {each: states - {""} for each, states in found.items()}


class Testimony(Document):
    """The payload that a node signs."""

    format: Literal[1]
    node: str
    role: Side
    nonce: str
    facts: tuple[Fact, ...]


TESTIMONY_TYPE = "application/vnd.splitaudit.testimony+json"

"""Defines what nodes answer: ids, counts, moments and digests, and never a sample or an activation."""

import math
from typing import Annotated, Literal

from pydantic import Field

from splitaudit_common.config import Side
from splitaudit_common.documents import Digest, Document, added
from splitaudit_common.evidence.questions import (
    Epoch,
    Forget,
    JobQuestion,
    Question,
    Recalibration,
    Solve,
    Source,
)
from splitaudit_common.evidence.version import Version

Number = Annotated[int, Field(ge=0, lt=2**53)]
Norm = Annotated[float, Field(ge=0, lt=1e150)]


class Derived(Document):
    """Names a new state, and the samples and the layers that went into it."""

    kind: Literal["derived"] = "derived"
    state: Digest
    samples: Number = 0
    batches: Number = 0
    data: str = ""  # This is the digest of the samples, in their order.
    layers: tuple[str, ...] = ()
    loss: float | None = None
    platform: str = added("")  # A pass over a roster names here all that its rounding depends on.
    marks: str = added("")  # An edge that marked the samples gives its key's fingerprint.


class Aligned(Document):
    """Names the state that an alignment made, and gives what the other side needs in order to match it."""

    kind: Literal["aligned"] = "aligned"
    state: Digest
    layers: tuple[str, ...]  # These layers could be aligned.
    skipped: tuple[str, ...]
    order: tuple[int, ...] = ()
    scale: tuple[float, ...] = ()


class LayerDrift(Document):
    """Says how far one layer's weights and running statistics moved between two states."""

    layer: str
    theta: Norm = 0.0
    mean: Norm = 0.0
    variance: Norm = 0.0
    batches: int = 0
    other: tuple[str, ...] = ()  # These changed too, and are neither weights nor running statistics.


class Drift(Document):
    """Says how one half changed. `layers` holds every layer with running statistics, and any that differs."""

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
        """Returns ΔB of this side (Eq. 6)."""
        return self.mean + self.variance


class TensorNames(Document):
    """Lists the tensors of an untrained half that ignore the seed."""

    kind: Literal["names"] = "names"
    names: tuple[str, ...]


class AddedClasses(Document):
    """Lists the classes that a state has beyond those that the site was made with."""

    kind: Literal["added classes"] = "added classes"
    names: tuple[str, ...]


class Footprints(Document):
    """Says how far each class's mean lies from every mixture of the other classes' means.

    The means are of the features that the head reads. `squared` has the squared Mahalanobis distances: on all
    test samples, and then without each of some equal groups of them in turn. It is empty where the classes'
    means span too few dimensions to have any.
    """

    features: Number  # This is 0 if the model has no linear head.
    classes: tuple[Number, ...]  # These classes have enough test samples.
    squared: tuple[tuple[Annotated[float, Field(gt=0, lt=1e150)], ...], ...] = ()


Cells = tuple[Number, Number, Number, Number, Number, Number, Number, Number]


class Tally(Document):
    """Counts the held-out samples of each class, split by which of three models got them right.

    A cell's index is 4 * (before was right) + 2 * (after was right) + (this pair was right).
    """

    kind: Literal["tally"] = "tally"
    cells: tuple[Cells, ...]
    disagreements: Number  # On this many samples the pair predicts another class than `before` does.
    non_finite: Number = 0
    # This counts, for each forgotten class, its samples that are right once its score is raised until it is
    # wrongly predicted as often as `before` predicted it.
    unmuted: tuple[Number, ...] = ()
    footprints: Footprints | None = added(None)


# A record's placement is the share of its class's test samples that score below it.
PLACEMENTS = (0, 0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99, 1)
SCORES = tuple(range(-16, 17))  # These are log-odds. The outermost bins take all that lies beyond.


class Distribution(Document):
    """Holds the histograms of a membership test. The edges of the bins are PLACEMENTS and SCORES."""

    placements: tuple[Number, ...] = Field(min_length=len(PLACEMENTS) - 1, max_length=len(PLACEMENTS) - 1)
    yardsticks: float = Field(gt=0)  # This many test samples of one class would be as informative.
    members: tuple[Number, ...]
    outsiders: tuple[Number, ...]


class Membership(Document):
    """Gives the AUC with which the loss tells erased records from held-out ones, and DeLong's moments."""

    kind: Literal["membership"] = "membership"
    members: Number
    right: Number = 0  # The model classifies this many of the members correctly.
    outsiders: Number
    auc: float = Field(ge=0, le=1)
    variance: float = Field(ge=0, le=1)
    covariance_with_after: float = Field(ge=-1, le=1)
    distribution: Distribution | None = added(None)


class FieldCounts(Document):
    """Gives the counts behind the accuracies that unlearning papers report, as hits and then samples."""

    kind: Literal["field"] = "field"
    forget: tuple[Number, Number]  # A hit is an erased training sample that is classified correctly.
    retain: tuple[Number, Number]
    test: tuple[Number, Number]  # Test samples of erased classes are left out.
    unseen: tuple[Number, Number]  # A hit is an erased sample whose confidence passes for a test sample's.


class DataSummary(Document):
    """Gives the counts and digests of an edge's data."""

    kind: Literal["data"] = "data"
    train: tuple[Number, ...]  # This and `test` count the samples of each class.
    test: tuple[Number, ...]
    train_digest: Digest
    test_digest: Digest
    overlap: Number  # This many test samples are also training samples.
    forget: Number
    missing: Number = 0  # This many samples have gone since their erasure was requested.
    warnings: tuple[str, ...] = ()
    marks: str = added("")  # An edge that marks what it trains on gives its key's fingerprint.


class MarkSums(Document):
    """Says how far a model leans towards the erased samples' marks, or away from them.

    For each score, d is its value at x + m less that at x - m, scaled and clipped to at most 1 in size.
    The pair is the sum of d, and the sum of its squares.
    """

    kind: Literal["marks"] = "marks"
    samples: Number
    sums: dict[str, tuple[float, Norm]]


class Vouched(Document):
    """Sorts rosters by whether they list any of some data. One that is in neither list cannot be told."""

    kind: Literal["vouched"] = "vouched"
    # This is the same whenever the question means the same samples. It is empty where that cannot be told.
    about: str
    free: tuple[Digest, ...]
    holding: tuple[Digest, ...]


class Served(Document):
    """Describes one serving module, as it is in memory."""

    version: Version
    state: Digest
    theta: Digest
    buffers: Digest
    irregularities: tuple[str, ...] = ()
    drift: Drift | None = None  # This is set if the module does not hold the state that the version names.


class Measurement(Document):
    """Says what a node serves at one moment, and where its log ends."""

    kind: Literal["measurement"] = "measurement"
    served: tuple[Served, ...]  # The live version comes first.
    classes: tuple[str, ...]
    statistics: tuple[str, ...]  # These layers keep running statistics.
    notes: tuple[str, ...] = ()
    takes_gradients: bool = added(True)
    log_length: Number
    log_head: Digest


class Ranges(Document):
    """Gives the lowest and the highest value of each activation of one half, over the samples of a pass."""

    kind: Literal["ranges"] = "ranges"
    ranges: dict[str, tuple[float, float]]
    samples: Number
    data: str  # This is the digest of the samples.


class Kinds(Document):
    """Counts what one edge has found for a request, by how it found it."""

    named: Number = 0
    copies: Number = 0
    undecided: Number = 0  # These look-alikes are in its source, and are counted in `altered` too.
    erased: Number = 0  # A person has decided that so many look-alikes are the data.
    kept: Number = 0  # A person has decided that so many are not.
    pictures: Number = 0  # It looks for the copies and look-alikes of so many pictures.
    bars_subjects: bool = False
    lacks_subjects: bool = (
        False  # The request is for a person, but the edge cannot tell whose its records are.
    )
    unsearched: bool = added(
        False
    )  # It is for a person, and the edge's data has tables that it does not read.
    has_nameless: bool = added(False)  # It is for a person, and some of the edge's records have no subject.


class Excluded(Document):
    """Says how far one edge has carried out an erasure request."""

    forget: Forget
    in_source: Number  # The edge's own files still hold this many of the samples.
    cached: Number  # This many of the samples in its source have a decoded copy.
    purged: bool
    altered: Number = added(0)  # This and `unplaced` have the same meanings as in Accounted.
    unplaced: Number = added(0)
    kinds: Kinds | None = added(None)


class StoreListing(Document):
    """Lists what is on a node's disk."""

    kind: Literal["stock"] = "stock"
    states: tuple[str, ...]
    optimisers: tuple[str, ...]
    exclusions: dict[str, Excluded]
    cached_from: tuple[str, ...] = added(())  # The edge has cached the output of these states' frozen parts.
    sums: tuple[Source, ...] = added(())  # The server has the sums of these rosters' features.


class FrozenPart(Document):
    """Gives the digest of a state's frozen tensors, and says whether their output can be cached."""

    kind: Literal["frozen"] = "frozen"
    tensors: Digest
    cacheable: bool


class Roster(Document):
    """Names and counts a list of samples that the edge keeps, and that one step of training may read."""

    kind: Literal["roster"] = "roster"
    roster: Digest | None  # This is None if the edge no longer has the earlier roster.
    samples: Number = 0
    forget: Number = 0  # The step is to unlearn this many of the samples.
    excluded: Number = 0  # This many samples of the earlier roster are excluded now.
    deleted: Number = 0  # This many have gone from the data, though no request named them.
    altered: Number = added(0)  # This many are listed in their present form, since the earlier has gone.
    # This and `deleted_by_class` are filled in only if there is an earlier roster.
    samples_by_class: tuple[Number, ...] = added(())
    deleted_by_class: tuple[Number, ...] = added(())


class Accounted(Document):
    """Gives an edge's account of how it obeys one erasure request, and of what is left of the data."""

    kind: Literal["accounted"] = "accounted"
    forget: Forget
    contents: Digest  # This is the digest of the keyed digests that the edge was given.
    ids: tuple[str, ...]  # These keyed ids name samples on this edge, all of which are excluded.
    whole: bool  # The request is to erase this edge, and the digests covered all its data.
    free: tuple[Digest, ...]  # The edge has these rosters, and they list none of the data.
    source: str  # This is the name of the file or folder that holds the edge's data.
    in_source: Number
    files: Number  # This many of the samples in its source are files that it could delete.
    deleted: Number  # It has deleted this many files.
    cached: Number
    purged: bool
    # This many of the samples in its source may be other people's, and so are not deleted.
    altered: Number = added(0)
    # This many erased rows may still be in its data, altered and at another place.
    unplaced: Number = added(0)
    kinds: Kinds | None = added(None)  # Only a request for records has this.


class Excerpt(Document):
    """Holds the entries of a node's log that show how some states were made."""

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
    | MarkSums
    | Vouched
    | Ranges
    | Excerpt,
    Field(discriminator="kind"),
]


class Fact(Document):
    """Joins a question to its answer, so that a signature covers both."""

    question: Question
    answer: Answer


Event = Literal[
    "import",
    "derive",
    "snapshot",
    "activate",
    "drop",
    "exclude",
    "lift",
    "unbar",
    "decide",
    "purge",
    "backup",
    "export",
]


class Entry(Document):
    """An entry is one line of a node's log."""

    format: Literal[1]
    index: int
    previous: Digest
    time: str
    event: Event
    state: str = ""
    parent: str = ""
    fact: Fact | None = None  # This is the question that made the state, with its answer.
    versions: tuple[Digest, ...] = ()
    note: str = ""

    def inputs(self, side: Side) -> dict[Side, set[str]]:
        """Returns the states that went into this one, by side. A half learns from the other half too."""
        inputs: dict[Side, set[str]] = {"edge": set(), "server": set()}
        inputs[side].add(self.parent)
        question = self.fact.question if self.fact else None
        pairs = question.pairs if isinstance(question, JobQuestion) else ()
        pairs += (question.pair,) if isinstance(question, Solve) else ()
        if isinstance(question, Epoch):
            pairs += (question.origin,) if question.origin else ()
            inputs["edge"].add(question.edge_optimiser)
            inputs["server"].add(question.server_optimiser)
        inputs["edge"] |= {pair.edge for pair in pairs}
        if side == "server" or not isinstance(question, Recalibration):
            inputs["server"] |= {pair.server for pair in pairs}
        return {each: states - {""} for each, states in inputs.items()}


class Testimony(Document):
    """A testimony is the payload that a node signs."""

    format: Literal[1]
    node: str
    role: Side
    nonce: str
    facts: tuple[Fact, ...]


TESTIMONY_TYPE = "application/vnd.splitaudit.testimony+json"

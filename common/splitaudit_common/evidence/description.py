"""Defines what a node tells the coordinator about itself, unsigned, so that the coordinator can plan."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from splitaudit_common.config import DataConfig, Preprocessing, SequenceKind
from splitaudit_common.documents import Document, added
from splitaudit_common.evidence.manifest import Manifest

Samples = Literal["retain", "forget", "both"]


class Schedule(Document):
    """Says how a training method runs, unless the user says otherwise."""

    data: Samples
    epochs: int
    learning_rate: float
    from_scratch: bool = False


class Pass(Document):
    """Says which data one of a method's phases, or one of its gradients, is taken over."""

    data: Samples
    epochs: int | None = None  # If this is set, a phase runs in only that many epochs, from the first.
    squared: bool = False


class Plan(Document):
    """Holds all that the coordinator needs in order to run a method."""

    schedule: Schedule
    teacher: bool = False
    phases: dict[str, Pass] = Field(default_factory=dict)
    gradients: dict[str, Pass] = Field(default_factory=dict)
    scales: bool = False
    constants: dict[str, float] = added({})  # A user may replace these, which are given with their defaults.


class ExclusionStatus(Document):
    """Says enough about an edge's exclusion for the coordinator to tell whether it is out of date."""

    contents: int | None  # It was given this many digests of samples, or None if it was given only ids.
    purged: bool
    closed: bool
    bars_subjects: bool = False
    has_news: bool = False  # Its DataReport has something on this request that the coordinator must act on.


class Capabilities(Document):
    """Says what a node can do, and which erasure requests it obeys."""

    methods: dict[str, Plan] = Field(default_factory=dict)
    squashing: str = ""  # This names the softmax or the like in which the model ends, if any.
    can_add_classes: bool = False  # The model ends in a layer that can be given more outputs.
    platform: str = ""
    exclusions: dict[str, ExclusionStatus] = Field(default_factory=dict)
    replicas: tuple[str, ...] = ()  # An edge has the addresses of these replicas.
    marks: str = ""  # An edge that marks what it trains on gives its key's fingerprint.
    model: str = ""  # This and `data` name their sources for a report, without any folder.
    data: str = ""


class Description(Document):
    """Says what a node's half of the model looks like, and which states the node has stored."""

    name: str
    layout: Manifest  # The manifest of an untrained half that has the classes of the live version.
    # The manifest of a half with just the classes of node.toml, if those are fewer.
    first_layout: Manifest | None = None
    # Every added class that an edge has been told of, whether or not the live version has it.
    added_classes: tuple[str, ...] = ()
    head: str = ""  # This names the last linear layer, if this side has it.
    stored: tuple[str, ...] = ()
    exclusions: tuple[str, ...] = ()  # It obeys these erasure requests.
    leases: int = 0  # This many leases are open.


class Outlining(Document):
    """Asks for a DataOutline from the process that looks at a data set for the coordinator."""

    data: DataConfig
    need_test: bool
    preprocessing: Preprocessing
    sheet: Path | None = None  # Some samples are to be drawn in this file.


class Marking(Document):
    """Asks the process that reads a data set for the coordinator to write a marked copy of it."""

    data: DataConfig
    preprocessing: Preprocessing
    key: Path
    out: Path


class MarkedCopy(Document):
    """Says what a marked copy holds."""

    marked: int
    unmarked: int  # These are the test samples.
    shape: tuple[int, ...]
    dtype: str
    key_fingerprint: str


class DataOutline(Document):
    """Holds what can be learnt of a data set without decoding all of it."""

    classes: tuple[str, ...]
    train: tuple[int, ...]
    test: tuple[int, ...]
    shape: tuple[int, ...]  # This is the commonest shape among the first samples.
    ready: bool  # The samples are arrays of numbers, and not images.
    sequence: SequenceKind | None = added(None)
    columns: tuple[str, ...] = added(())  # A table has its samples in these.
    eight_bits: bool = added(False)  # Those numbers are uint8.
    warnings: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()  # These are the first few files that are not samples.

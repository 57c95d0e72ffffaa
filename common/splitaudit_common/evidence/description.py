"""What a node tells the coordinator about itself, unsigned, so that it can plan."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from splitaudit_common.config import DataConfig, Preprocessing
from splitaudit_common.documents import Document
from splitaudit_common.evidence.manifest import Manifest

Samples = Literal["retain", "forget", "both"]


class Schedule(Document):
    """How a training method runs, unless the user says otherwise."""

    data: Samples
    epochs: int
    learning_rate: float
    from_scratch: bool = False


class Pass(Document):
    """A method's phase, or one of its gradients."""

    data: Samples
    epochs: int | None = None  # a phase runs in only the first so many
    squared: bool = False


class Plan(Document):
    """All that the coordinator needs in order to run a method."""

    schedule: Schedule
    teacher: bool = False
    phases: dict[str, Pass] = Field(default_factory=dict)
    gradients: dict[str, Pass] = Field(default_factory=dict)
    scales: bool = False


class ExclusionStatus(Document):
    """Enough of an exclusion to tell that it is behind."""

    contents: int | None  # how many it was given; None if it was given only ids
    purged: bool
    closed: bool


class Capabilities(Document):
    methods: dict[str, Plan] = Field(default_factory=dict)
    squashing: str = ""  # the softmax or the like in which the model ends
    can_add_classes: bool = False  # The model ends in a layer that can be given more outputs.
    platform: str = ""
    exclusions: dict[str, ExclusionStatus] = Field(default_factory=dict)
    replicas: tuple[str, ...] = ()  # whose addresses an edge has


class Description(Document):
    name: str
    layout: Manifest  # An untrained half that has the classes of the live version.
    first_layout: Manifest | None = None  # One with just the classes of node.toml, if those are fewer.
    added_classes: tuple[str, ...] = ()  # All that an edge has been told of, live or not.
    head: str = ""  # the last linear layer, where this side has it
    stored: tuple[str, ...] = ()
    exclusions: tuple[str, ...] = ()  # the erasure requests that it obeys
    leases: int = 0  # that are open


class Outlining(Document):
    """What the coordinator asks of the process that looks at a data set for it."""

    data: DataConfig
    need_test: bool
    preprocessing: Preprocessing
    sheet: Path | None = None  # where to draw some samples


class DataOutline(Document):
    """What can be learnt of a data set without decoding all of it."""

    classes: tuple[str, ...]
    train: tuple[int, ...]
    test: tuple[int, ...]
    shape: tuple[int, ...]  # the commonest among the first samples
    ready: bool  # samples are tensors that need no preprocessing
    warnings: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()  # the first of the files that are no samples

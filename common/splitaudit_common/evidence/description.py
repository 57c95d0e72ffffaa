"""What a node tells the coordinator about itself, unsigned, so that it can plan."""

from typing import Literal

from pydantic import Field

from splitaudit_common.documents import Document
from splitaudit_common.evidence.manifest import Manifest


class Schedule(Document):
    """How a training method runs, unless the user says otherwise."""

    data: Literal["retain", "forget", "both"]
    epochs: int
    learning_rate: float
    from_scratch: bool = False


class Description(Document):
    name: str
    layout: Manifest  # of an untrained half: its names and shapes are those of every state
    head: str = ""  # the last linear layer, where this side has it
    methods: dict[str, Schedule] = Field(default_factory=dict)
    stored: tuple[str, ...] = ()
    exclusions: tuple[str, ...] = ()  # the erasure requests that it obeys
    leases: int = 0  # that are open


class DataOutline(Document):
    """What can be learnt of a data set without decoding all of it."""

    classes: tuple[str, ...]
    train: tuple[int, ...]
    test: tuple[int, ...]
    shape: tuple[int, ...]  # the commonest among the first samples
    ready: bool  # samples are tensors that need no preprocessing
    warnings: tuple[str, ...] = ()

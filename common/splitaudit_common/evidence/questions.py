"""What a coordinator can ask a node. proto/splitaudit_common/rpc/v1/questions.proto explains each field."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import Field, model_validator

from splitaudit_common.config import Side
from splitaudit_common.documents import Digest, Document, digest_of

Location = Literal["edge", "server", "joint"]
Estimator = Literal["ema", "pooled"]
Part = Literal["forget", "retain", "all"]
TensorGroup = Literal["buffers", "affine", "head"]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
MOST_SAMPLES = 4096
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


class Calibration(Document):
    forget: Forget = Forget()
    part: Part
    estimator: Estimator
    batch_size: BatchSize
    seed: Seed = 0
    limit: int = Field(0, ge=0, lt=2**32)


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
    measure: Literal["accuracy", "probe", "membership"]
    pair: Pair
    before: Pair
    after: Pair
    forget: Forget = Forget()
    reference: Pair | None = None

    @property
    def pairs(self) -> tuple[Pair, ...]:
        return tuple(filter(None, (self.before, self.after, self.pair, self.reference)))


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


Question = Annotated[
    Recalibration | Count | Epoch | Mix | Align | Initialise | Compare | Survey | Attest | TakeStock,
    Field(discriminator="kind"),
]

"""The repairs: changes to the after-state that read no erased data, and that may undo a false deletion."""

from dataclasses import dataclass
from typing import Literal

from splitaudit_common.evidence.questions import TensorGroup


@dataclass(frozen=True)
class Repair:
    name: str
    takes: tuple[TensorGroup, ...]  # from the before-state
    then: Literal["nothing", "recalibrate", "unmute", "finetune"]
    kind: Literal["normalisation", "output", "training"]  # `phantom`, `suppressed` or `knowledge-remains`
    threshold: float  # the share of the loss that it must bring back for that
    description: str


# From the simplest.
REPAIRS = {
    repair.name: repair
    for repair in (
        Repair("old-buffers", ("buffers",), "nothing", "normalisation", 0.75,
               "restoring the old running statistics"),
        Repair("recalibrated", (), "recalibrate", "normalisation", 0.75,
               "re-estimating the running statistics on retained data"),
        Repair("old-bn", ("affine",), "recalibrate", "normalisation", 0.75,
               "restoring the old normalisation scale and shift"),
        Repair("old-head", ("head",), "recalibrate", "output", 0.75,
               "restoring the old output layer"),
        Repair("old-bn-and-head", ("affine", "head"), "recalibrate", "output", 0.90,
               "restoring the old normalisation and output layers"),
        Repair("unmuted", (), "unmute", "output", 0.90,
               "raising the class's score by a constant"),
    )
}  # fmt: skip

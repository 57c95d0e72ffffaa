"""A repair changes the after-state without reading any erased data, and may undo a false deletion."""

from dataclasses import dataclass
from typing import Literal

from splitaudit_common.evidence.questions import TensorGroup


@dataclass(frozen=True)
class Repair:
    """Describes one repair: what it copies, what it does next, and how much it must bring back."""

    name: str
    takes: tuple[TensorGroup, ...]  # These are copied from the before-state.
    then: Literal["nothing", "recalibrate", "unmute", "finetune"]
    # The kinds give the verdicts `phantom`, `suppressed` and `knowledge-remains`, in that order.
    kind: Literal["normalisation", "output", "training"]
    threshold: float  # It must bring back this share of the loss to give that verdict.
    description: str


# The simplest comes first, and `decisive` relies on this order.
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

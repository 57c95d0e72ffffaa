"""A blueprint describes one half of the model as ONNX graphs, so that it can run with no code and no torch.

It holds no weights. The graphs take each tensor of a state as an input, under that tensor's key.
"""

from typing import Literal

from pydantic import ConfigDict

from splitaudit_common.documents import Document
from splitaudit_common.evidence.manifest import Manifest
from splitaudit_common.evidence.questions import TensorGroup

BLUEPRINT_FILE = "half.json"  # An edge on ONNX Runtime has this beside its node.toml.


def input_name(number: int) -> str:
    return f"in:{number}"


def output_name(number: int) -> str:
    return f"out:{number}"


class Blueprint(Document):
    """Holds a half's graphs, and the facts about it that a torch node would learn from its code."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    format: Literal[1]
    layout: Manifest
    outputs: int  # So many outputs cross the cut, or are scores. Each graph gives these first.
    serving: bytes
    # This graph then gives the lowest and the highest of each of `values`, to which int8 ranges are fitted.
    ranging: bytes
    values: tuple[str, ...]
    # This one normalises each batch by its own moments, and then gives the mean, the biased variance and the
    # count of values for each of `observed`. It is empty if some statistics are out of its reach.
    calibrating: bytes
    observed: tuple[str, ...]

    statistics: tuple[str, ...]  # These layers keep running statistics.
    groups: dict[TensorGroup, tuple[str, ...]]  # A repair takes the keys of a group from another state.
    head_width: int
    can_add_classes: bool
    is_by_sample: bool  # A batch may be run in chunks.
    sample_bytes: int  # This is the size of the largest activation.
    evaluation_batch: int
    notes: tuple[str, ...]
    fault: str = ""  # This says why no edge may run on it, if a trial has shown that.

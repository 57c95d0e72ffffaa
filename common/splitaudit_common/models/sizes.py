"""Works out how many bytes a half's tensors take, and how many samples to run at once."""

import math
from collections.abc import Iterable

from splitaudit_common.models.cutting import SAMPLES
from splitaudit_common.models.graph import Graph, Step
from splitaudit_common.models.half import Half

_SEQUENCES_AT_ONCE = 16  # All are padded to the longest, so a larger batch saves nothing.
_LARGEST_ACTIVATION = 24 << 20  # A much larger block would be mapped afresh by malloc each time.


def sample_bytes(half: Half, graph: Graph) -> int:
    """Returns the size of the graph's largest activation, for one sample."""
    nodes = (*graph.inputs, *(step.node for step in graph.steps if step.node.op != "get_attr"))
    return max([1, *(each.nbytes // SAMPLES for node in nodes if (each := half.examples[node]) is not None)])


def multiplications_in(half: Half, steps: Iterable[Step]) -> int:
    """Counts the multiplications of one sample in those steps that have filters or a matrix."""
    total = 0
    for step in steps:
        shapes = [half.layout.tensors[key].shape for key in step.keys]
        if (output := half.examples.get(step.node)) is not None and step.node.op == "call_module":
            total += (
                output.numel() // SAMPLES * sum(math.prod(shape[1:]) for shape in shapes if len(shape) > 1)
            )
    return total


def evaluation_batch(half: Half) -> int:
    """Returns how many samples to evaluate at once.

    Every message and every call of a layer has a fixed cost, which a large batch spreads.
    """
    if half.config.preprocessing.sequence:
        return _SEQUENCES_AT_ONCE
    fewest = min(512, max(4, 200_000 // math.prod(half.config.preprocessing.shape)))
    return max(fewest, min(512, 4 * fewest, _LARGEST_ACTIVATION // sample_bytes(half, half.whole)))

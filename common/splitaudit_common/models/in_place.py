"""Makes sums and ReLUs write over the value just made, for passes that need no gradient.

The results are the same to the bit, and less memory passes through the cache.
"""

import itertools
import operator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from splitaudit_common.models.graph import Graph, Step
from splitaudit_common.models.pooling import is_plain

_RELUS = (nn.functional.relu, torch.relu)
_SUMS = (operator.add, torch.add)


def _relu(_: nn.Module, value: Tensor) -> Tensor:
    return value.relu_()


def _add(fresh: int, _: nn.Module, *terms: Any) -> Any:
    kinds = {(each.shape, each.stride(), each.dtype) if isinstance(each, Tensor) else None for each in terms}
    return terms[fresh].add_(terms[1 - fresh]) if len(kinds) == 1 else terms[0] + terms[1]


def _is_layer(step: Step, model: nn.Module, *kinds: type[nn.Module]) -> bool:
    layer = step.module_in(model)
    as_written = not (step.action or step.stand_in or step.node.kwargs)
    return layer is not None and type(layer) in kinds and is_plain(layer) and as_written


def in_place(graph: Graph, model: nn.Module) -> Graph:
    """Returns the graph with its sums and ReLUs done in place, where that is safe.

    States that share a pass part ways only at steps that read their tensors, so no other state needs the
    overwritten value.
    """
    steps, sums = list(graph.steps), set()
    for number, (first, second) in enumerate(itertools.pairwise(graph.steps), start=1):
        fresh = _is_layer(first, model, nn.Conv2d, nn.BatchNorm2d) or first in sums
        node = second.node
        if not fresh or list(first.node.users) != [node]:
            continue
        if node.target in _RELUS or _is_layer(second, model, nn.ReLU):
            steps[number] = replace(second, action=_relu)
        elif node.target in _SUMS and len(node.all_input_nodes) == 2 and not node.kwargs:
            steps[number] = replace(second, action=partial(_add, node.all_input_nodes.index(first.node)))
            sums.add(second)
    return replace(graph, steps=tuple(steps))

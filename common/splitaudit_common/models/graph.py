"""Represents a model as a list of steps, which are traced by torch.fx and run on the user's own modules.

No GraphModule is made, so state keys keep the user's names and one graph serves every state.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, fx, nn

from splitaudit_common.models.devices import OnDevice, device_of

Values = dict[fx.Node, Any]


@dataclass(frozen=True, eq=False)
class Step:
    """A step is one operation of a traced model, and can be run on the module of any state."""

    node: fx.Node
    scopes: tuple[str, ...]  # The modules inside which the step runs, outermost first.
    keys: frozenset[str]  # The state keys that the step reads.
    stand_in: str = ""  # The name of a module that runs in place of the node's own.
    # A function of the model and the step's inputs, which runs in place of the node's operation.
    action: Callable[..., Any] | None = None
    moves: bool = False  # The step's code names a device.

    def module_in(self, model: nn.Module) -> nn.Module | None:
        return model.get_submodule(str(self.node.target)) if self.node.op == "call_module" else None

    @functools.cached_property
    def _calls(self) -> list[str]:
        """Returns the path of the step's layer if it takes just one value, and otherwise an empty list.

        Such a layer is called directly, since on one image fx's handling of arguments costs as much as the
        layer.
        """
        node = self.node
        simple = node.op == "call_module" and not node.kwargs and list(map(type, node.args)) == [fx.Node]
        path = self.stand_in or str(node.target)
        return path.split(".") if simple and path else []

    def run(self, model: nn.Module, values: Values) -> Any:
        if not self.moves:
            return self._run(model, values)
        with OnDevice(device_of(model)):
            return self._run(model, values)

    def _run(self, model: nn.Module, values: Values) -> Any:
        node = self.node
        if self.action:
            return self.action(model, *map(values.__getitem__, node.all_input_nodes))
        if self._calls:
            layer: Any = model
            for name in self._calls:
                layer = layer._modules[name]
            return layer(values[node.all_input_nodes[0]])
        arguments: Any = fx.node.map_arg(node.args, values.__getitem__)
        options: Any = fx.node.map_arg(node.kwargs, values.__getitem__)
        if callable(node.target):
            return node.target(*arguments, **options)
        if node.op == "call_method":
            return getattr(arguments[0], node.target)(*arguments[1:], **options)
        found = attribute(model, self.stand_in or node.target)
        return found if node.op == "get_attr" else found(*arguments, **options)


def attribute(model: nn.Module, path: str) -> Any:
    return functools.reduce(getattr, path.split("."), model) if path else model


@dataclass(frozen=True)
class Graph:
    """Holds steps in the order in which they run. A half of a model is a graph too."""

    inputs: tuple[fx.Node, ...]
    steps: tuple[Step, ...]
    outputs: tuple[fx.Node, ...]

    @functools.cached_property
    def expiring(self) -> tuple[tuple[fx.Node, ...], ...]:
        """Returns, for each step, the values that nothing needs after it."""
        seen, expiring = set(self.outputs), []
        for step in reversed(self.steps):
            expiring.append(tuple(n for n in (*step.node.all_input_nodes, step.node) if n not in seen))
            seen.update(step.node.all_input_nodes)
        return tuple(reversed(expiring))

    @property
    def keys(self) -> frozenset[str]:
        return frozenset().union(*(step.keys for step in self.steps))

    def leading_to(self, node: fx.Node) -> list[Step]:
        """Returns the steps that the node's value is made from, ending with its own."""
        needed, steps = {node}, []
        for step in reversed(self.steps):
            if step.node in needed:
                needed.update(step.node.all_input_nodes)
                steps.append(step)
        return steps[::-1]

    def advance(self, model: nn.Module, values: Values, start: int, stop: int) -> None:
        for step, expired in zip(self.steps[start:stop], self.expiring[start:stop], strict=True):
            values[step.node] = step.run(model, values)
            for node in expired:
                del values[node]

    def run(self, model: nn.Module, inputs: Sequence[Any]) -> list[Any]:
        values = dict(zip(self.inputs, inputs, strict=True))
        self.advance(model, values, 0, len(self.steps))
        return [values[node] for node in self.outputs]

    def pooling_first(self, model: nn.Module) -> "Graph":
        """Returns the graph with max-pooling moved ahead of the ReLU that feeds it.

        The two commute exactly, and pooling first leaves ReLU a quarter of the work.
        """
        steps = list(self.steps)
        for number, (first, second) in enumerate(itertools.pairwise(self.steps)):
            relu, pool = first.module_in(model), second.module_in(model)
            # An in-place ReLU also changes its input, which nothing else may then read.
            sources = first.node.all_input_nodes
            alone = list(first.node.users) == [second.node] and all(len(each.users) == 1 for each in sources)
            plain = type(relu) is nn.ReLU and type(pool) is nn.MaxPool2d and not pool.return_indices
            if plain and alone:
                steps[number] = replace(first, stand_in=str(second.node.target))
                steps[number + 1] = replace(second, stand_in=str(first.node.target))
        return replace(self, steps=tuple(steps))

    def values(self, model: nn.Module, sample: Tensor) -> tuple[Values, frozenset[fx.Node]]:
        """Returns every value of one run, and the nodes whose values a later step overwrites in place."""
        values: Values = {self.inputs[0]: sample.clone()}
        versions = {self.inputs[0]: values[self.inputs[0]]._version}
        for step in self.steps:
            values[step.node] = value = step.run(model, values)
            if isinstance(value, Tensor):
                versions[step.node] = value._version
        return values, frozenset(node for node, seen in versions.items() if values[node]._version != seen)

"""Turns a user's module, or a pair of them, into a graph whose one output is the class scores."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from splitaudit_common.errors import InputError
from splitaudit_common.models.devices import OnDevice, names_a_device
from splitaudit_common.models.graph import Graph, Step, attribute
from splitaudit_common.models.logits import LastSquash
from splitaudit_common.models.modes import Modes, twin_of
from splitaudit_common.models.norms import tensors_of
from splitaudit_common.models.outputs import outputs_of, scores_of, two_scores
from splitaudit_common.models.pair import TwoModules
from splitaudit_common.models.tracers import Tracer, trace_by_example
from splitaudit_common.user_code import blame

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Ending:
    """Says how to get the class scores from what the model returns."""

    place: str = ""
    one_logit: bool = False
    squashed: bool = False  # The model's one logit has been through a sigmoid.

    @torch.no_grad()
    def scores(self, model: nn.Module, inputs: Tensor) -> Tensor:
        """Runs the whole model as plain PyTorch does, and returns its class scores."""
        with OnDevice(_CPU), LastSquash() as last:
            scores: Tensor = scores_of(model(inputs.clone()), self.place)
        return two_scores(last.inputs if self.squashed else scores) if self.one_logit else scores


class _OneInput(nn.Module):
    """Wraps a copy of a model for one trace, which leaves proxies in whatever the model's code keeps.

    Optional arguments of `forward` keep their defaults, and what `eval` or `train` works out is traced too.
    """

    def __init__(self, model: nn.Module, modes: Modes, training: bool) -> None:
        super().__init__()
        self.model, self._enter_mode = twin_of(model), partial(modes.enter, training=training)

    def forward(self, inputs: Tensor) -> Any:
        self._enter_mode(self.model)
        return outputs_of(self.model(inputs))


def _keys_read(model: nn.Module, target: Any, names: Mapping[int, list[str]]) -> frozenset[str]:
    found = attribute(model, target) if isinstance(target, str) else target
    tensors = tensors_of(found).values() if isinstance(found, nn.Module) else [found]
    return frozenset(name for tensor in tensors for name in names.get(id(tensor), ()))


def _names_by_tensor(model: nn.Module) -> dict[int, list[str]]:
    names: dict[int, list[str]] = {}
    for name, tensor in tensors_of(model).items():
        names.setdefault(id(tensor), []).append(name)
    return names


def _adopt_constant(model: nn.Module, wrapper: nn.Module, node: fx.Node, training: bool) -> None:
    """Moves a constant that fx made onto the model.

    A tensor becomes a buffer, so that it follows the device.
    """
    name, value = f"{node.target}_{training}", getattr(wrapper, str(node.target))
    if isinstance(value, Tensor):
        model.register_buffer(name, value, persistent=False)
    else:
        setattr(model, name, value)
    node.target = f"model.{name}"


def _head_of(graph: Graph, node: fx.Node) -> frozenset[str]:
    return next((step.keys for step in reversed(graph.leading_to(node)) if step.keys), frozenset())


def _scores_among(outputs: Mapping[str, fx.Node], graph: Graph, place: str, like: Graph | None) -> fx.Node:
    """Returns the output that holds the scores, preferring one that comes from the same head as in `like`.

    In training a model may return other outputs, or in another order, than it does in evaluation.
    """
    head = like and _head_of(like, like.outputs[0])
    alike = {at: node for at, node in outputs.items() if _head_of(graph, node) == head} or outputs
    return alike.get(place) or alike.get("logits") or next(iter(alike.values()))


def _before_sigmoid(graph: Graph, scores: fx.Node, model: nn.Module) -> fx.Node:
    """Returns the input of the last sigmoid, or `scores` if the model applies none in its present mode."""
    for step in reversed(graph.leading_to(scores)):
        name = str(getattr(step.node.target, "__name__", step.node.target))
        if isinstance(step.module_in(model), nn.Sigmoid | nn.LogSigmoid) or (
            step.node.op != "call_module" and name.endswith(("sigmoid", "expit"))
        ):
            return step.node.all_input_nodes[0]
        if step.keys:
            break
    return scores


def _in_order_of_need(nodes: Sequence[fx.Node], scopes: dict[fx.Node, tuple[str, ...]]) -> list[fx.Node]:
    """Moves what `eval` or `train` worked out into the layer that uses it, and so to that side of the cut."""
    waiting = {node for node in nodes if not scopes[node]}
    ordered: list[fx.Node] = []

    def place(node: fx.Node) -> None:
        for needed in node.all_input_nodes:
            if needed in waiting:
                waiting.remove(needed)
                scopes[needed] = scopes[node]
                place(needed)
        ordered.append(node)

    for node in [node for node in nodes if node not in waiting]:
        place(node)
    return ordered


def trace(
    model: nn.Module,
    modes: Modes,
    whole_layers: Collection[str],
    ending: Ending,
    example: Tensor | None = None,
    like: Graph | None = None,
) -> Graph:
    """Returns the graph of `model` in evaluation mode, or in training mode if it is to be `like` that one.

    Each mode needs its own graph, since fx freezes `self.training`. With an `example` of its input, the model
    may look at shapes and make checks.
    """
    training = like is not None
    wrapped = partial(_OneInput, model, modes, training)
    try:
        with torch.no_grad(), OnDevice(_CPU):
            if example is None:
                traced = (tracer := Tracer(whole_layers)).trace(wrapped())
            else:
                tracer, traced = trace_by_example(wrapped, whole_layers, example)
    except Exception as error:
        cause = error if isinstance(error, InputError) else blame(error)
        raise InputError(
            f"the model cannot be traced, so it cannot be cut: {cause}. "
            "Give it as two modules instead: a function that returns (edge, server)."
        ) from error
    first, *nodes, last = traced.nodes
    names, steps = _names_by_tensor(model), []
    for node in _in_order_of_need(nodes, tracer.scopes):
        keys: frozenset[str] = frozenset()
        if node.op in ("call_module", "get_attr"):
            if str(node.target).split(".")[0] != "model":
                _adopt_constant(model, tracer.root, node, training)
            node.target = str(node.target).partition(".")[2]
            keys = _keys_read(model, node.target, names)
        scopes = tuple(scope.partition(".")[2] for scope in tracer.scopes[node][1:])
        steps.append(Step(node, scopes, keys, moves=names_a_device(node)))
    if not last.args[0]:
        raise InputError("the model's output does not depend on its input")
    whole = Graph((first,), tuple(steps), ())
    scores = _scores_among(last.args[0], whole, ending.place, like)
    if ending.one_logit:
        logit = _before_sigmoid(whole, scores, model) if ending.squashed else scores
        steps.append(Step(scores := traced.call_function(two_scores, (logit,)), (), frozenset()))
    last.args = (scores,)
    return Graph((first,), tuple(steps), (scores,))


def _call_half(half: nn.Module, *inputs: Any) -> Any:
    return half(*inputs)


def _call_to_its_sigmoid(place: str, half: nn.Module, *inputs: Any) -> Any:
    with LastSquash() as last:
        output = half(*inputs)
    return last.logits(scores_of(output, place))


def graph_of_two(model: nn.Module, sample: Tensor, ending: Ending) -> Graph:
    """Returns the graph of a model whose halves are opaque. Its one cut is called "edge"."""
    assert isinstance(model, TwoModules)
    graph, names = fx.Graph(), _names_by_tensor(model)
    first = graph.placeholder("inputs")
    steps: list[Step] = []
    with OnDevice(_CPU) as devices:
        example = model.halves[0](sample.clone())
        model(sample.clone())

    def add(node: fx.Node, scope: str, keys: frozenset[str] = frozenset(), moves: bool = False) -> fx.Node:
        steps.append(Step(node, (scope,), keys, moves=moves))
        return node

    def call(number: int, scope: str, inputs: list[fx.Node], how: Any, *fixed: str) -> fx.Node:
        # Each of these steps has the half's keys, so that states which differ never share the fetched half.
        keys = _keys_read(model, model.halves[number], names)
        both = add(graph.get_attr("halves"), scope, keys)
        half = add(graph.call_function(list.__getitem__, (both, number)), scope, keys)
        return add(graph.call_function(how, (*fixed, half, *inputs)), scope, keys, devices.needed)

    crossing = [call(0, "edge", [first], _call_half)]
    if isinstance(example, tuple):
        parts = [graph.call_function(tuple.__getitem__, (crossing[0], n)) for n in range(len(example))]
        crossing = [add(part, "edge") for part in parts]
    if ending.squashed:
        output = call(1, "server", crossing, _call_to_its_sigmoid, ending.place)
    else:
        output = call(1, "server", crossing, _call_half)
    scores = add(graph.call_function(scores_of, (output, ending.place)), "server")
    if ending.one_logit:
        scores = add(graph.call_function(two_scores, (scores,)), "server")
    return Graph((first,), tuple(steps), (scores,))

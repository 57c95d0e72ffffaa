"""Cuts a traced model in two, at any layer."""

import difflib
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from splitaudit_common.errors import InputError, listing
from splitaudit_common.models.building import GENERATOR_LOCK
from splitaudit_common.models.devices import OnDevice
from splitaudit_common.models.encoders import SequenceModel
from splitaudit_common.models.failures import ModelFailsError
from splitaudit_common.models.graph import Graph
from splitaudit_common.models.logits import squashing_in
from splitaudit_common.models.modes import Modes, twin_of
from splitaudit_common.models.norms import tensors_of
from splitaudit_common.models.outputs import choose_output, outputs_of
from splitaudit_common.models.pair import TwoModules
from splitaudit_common.models.statistics import find_statistics
from splitaudit_common.models.tracing import Ending, graph_of_two, trace
from splitaudit_common.states.tensors import sample_array

SAMPLES = 2


def sample_like(shape: tuple[int, ...]) -> Tensor:
    return torch.from_numpy(sample_array(shape))


def halve(graph: Graph, cut: str) -> tuple[Graph, Graph]:
    """Splits a graph into all that runs up to and including the layer `cut`, and the rest."""
    inside = [number for number, step in enumerate(graph.steps) if cut in step.scopes]
    if not inside:
        layers = list(dict.fromkeys(scope for step in graph.steps for scope in step.scopes))
        near = difflib.get_close_matches(cut, layers) or layers
        raise InputError(
            f"the model runs no layer called {cut!r}. It has {listing(near)}; "
            "`splitaudit inspect` lists every cut."
        )
    early, late = graph.steps[: inside[-1] + 1], graph.steps[inside[-1] + 1 :]
    wanted = {node for step in late for node in step.node.all_input_nodes} | set(graph.outputs)
    # A tensor of the model that was fetched early is fetched again, and does not cross.
    fetched = tuple(step for step in early if step.node.op == "get_attr" and step.node in wanted)
    used_early = {node for step in early for node in step.node.all_input_nodes}
    early = tuple(step for step in early if step not in fetched or step.node in used_early)
    made = (*graph.inputs, *(step.node for step in early if step not in fetched))
    crossing = tuple(node for node in made if node in wanted)
    return Graph(graph.inputs, early, crossing), Graph(crossing, fetched + late, graph.outputs)


def _can_cross(value: Any) -> bool:
    sizes = isinstance(value, tuple) and all(isinstance(size, int) for size in value)
    return sizes or isinstance(value, Tensor | int | float)


@dataclass(frozen=True)
class CutOption:
    """Describes one possible cut: what would cross it, and what each side would hold."""

    layer: str
    tensors: int
    bytes_per_sample: int
    edge_parameters: int
    server_parameters: int
    edge_norms: int
    server_norms: int


class TracedModel:
    """Holds a whole model with its graphs, from which halves are cut."""

    def __init__(
        self, model: nn.Module, shape: tuple[int, ...], classes: int | None = None, output: str = ""
    ) -> None:
        """Traces the model.

        If it has several outputs, `output` names the scores, or else the number of `classes` helps to find
        them.
        """
        self.model = model  # This is never run, so that it keeps nothing that was made from its weights.
        self._shape, self._is_positive = shape, False
        self.sample = self.example(SAMPLES)
        if scripted := [
            name for name, layer in model.named_modules() if isinstance(layer, torch.jit.ScriptModule)
        ]:
            raise InputError(
                f"{scripted[0] or 'the model'} is TorchScript, which cannot be cut. Build it unscripted."
            )
        self._size_lazy_tensors()
        self.modes = Modes(model)
        with OnDevice(torch.device("cpu")):
            self.ending, self.scores = self._find_scores(classes, output)
            if self.scores.isnan().any():  # It may take a logarithm or a root of its input.
                self._is_positive = True
                self.sample = self.example(SAMPLES)
                self.ending, self.scores = self._find_scores(classes, output)
        self.statistics = find_statistics(model, self.modes, self.sample)
        with torch.no_grad():
            self._example: Tensor | None = None
            self.graph = self._trace()
            self.values, self.overwritten = self.graph.values(self.runnable(), self.sample)
        self.training = self._trace_training()
        self.modes.set_flags(model, training=False)
        for name, weight in model.named_parameters():
            weight.requires_grad_(name in self.modes.learnable)
        self._sizes = {key: tensor.numel() for key, tensor in model.named_parameters()}
        self._norms = {key for key, kind in self.statistics.kinds.items() if kind == "mean"}

    def example(self, samples: int) -> Tensor:
        """Returns a batch of inputs that is the same everywhere."""
        if isinstance(self.model, SequenceModel):
            return self.model.example(samples)
        sample = sample_like((samples, *self._shape))
        return sample.abs().clamp(0.01, 1) if self._is_positive else sample

    def _size_lazy_tensors(self) -> None:
        """Runs a model once if that is what gives some of its tensors their shapes or first values."""
        if any(is_lazy(t) or not t.numel() or t.isinf().all() for t in tensors_of(self.model).values()):
            self.model.eval()
            with torch.no_grad(), OnDevice(torch.device("cpu")):
                self._outputs(self.model)

    def runnable(self) -> nn.Module:
        """Returns a copy of the model in evaluation mode, with the same weights."""
        return self.modes.enter(twin_of(self.model), training=False)

    def _outputs(self, model: nn.Module) -> dict[str, Tensor]:
        try:
            return outputs_of(model(self.sample.clone()))
        except Exception as error:
            raise ModelFailsError(model, tuple(self.sample.shape[1:]), error) from error

    def _find_scores(self, classes: int | None, wanted: str) -> tuple[Ending, Tensor]:
        model = self.runnable()
        with torch.no_grad():
            outputs = self._outputs(model)
        with torch.enable_grad():
            place = choose_output(
                self._outputs(model) if len(outputs) > 1 else outputs, SAMPLES, classes, wanted
            )
        self.outputs = {at: tuple(tensor.shape[1:]) for at, tensor in outputs.items()}
        scores = outputs.get(place, torch.empty(0))
        if scores.shape not in ((SAMPLES,), (SAMPLES, 1)):
            if scores.ndim != 2:
                raise InputError(
                    f"the model returns a tensor of shape {tuple(scores.shape)} for {SAMPLES} samples, "
                    "and not one score for each sample and class"
                )
            return Ending(place), scores.detach()
        squashing = squashing_in(lambda: self._outputs(model)[place])
        if "softmax" in squashing:
            raise InputError("the model takes the softmax of one score, which is the same for every sample")
        ending = Ending(place, True, bool(squashing))
        return ending, ending.scores(model, self.sample)

    def _trace(self) -> Graph:
        """Traces without an example input if it can, since an example changes what crosses a cut."""
        if isinstance(self.model, TwoModules):
            return graph_of_two(self.runnable(), self.sample, self.ending)
        with suppress(InputError):
            return trace(self.model, self.modes, self.statistics.own_rule, self.ending)
        self._example = self.sample
        return trace(self.model, self.modes, self.statistics.own_rule, self.ending, self._example)

    def _trace_training(self) -> Graph | InputError:
        """Returns the graph in training mode, or the error that tracing gave.

        An audit needs no training graph, so the error is raised only when someone trains.
        """
        if rewritten := self.modes.rewritten[True]:
            return InputError(
                f"the model's train() overwrites {listing(rewritten, 3)}, so it cannot be trained here"
            )
        if isinstance(self.model, TwoModules):
            return self.graph
        try:
            with GENERATOR_LOCK, torch.random.fork_rng(devices=[]):
                whole = self.statistics.own_rule
                return trace(self.model, self.modes, whole, self.ending, self._example, like=self.graph)
        except InputError as error:
            return error

    def cut(self, layer: str) -> tuple[Graph, Graph]:
        edge, server = halve(self.graph, layer)
        if shared := sorted(edge.keys & server.keys):
            raise InputError(f"cannot cut after {layer}: both sides would use {listing(shared)}")
        if not any(self.statistics.kinds[key] == "parameter" for key in server.keys):
            raise InputError(f"cannot cut after {layer}: that leaves the server no weights")
        if stuck := [node.name for node in edge.outputs if not _can_cross(self.values[node])]:
            raise InputError(f"cannot cut after {layer}: {listing(stuck)} would cross, and is no tensor")
        return edge, server

    @cached_property
    def options(self) -> list[CutOption]:
        """Returns every cut that works, in the order in which the layers finish."""
        ends = {scope: n for n, step in enumerate(self.graph.steps) for scope in step.scopes}
        options = []
        for layer in sorted(ends, key=lambda scope: (ends[scope], -len(scope))):
            try:
                edge, server = self.cut(layer)
            except InputError:
                continue
            crossing = [value for node in edge.outputs if isinstance(value := self.values[node], Tensor)]
            sides = (edge.keys, server.keys)
            parameters = [sum(self._sizes.get(key, 0) for key in keys) for keys in sides]
            norms = [len(keys & self._norms) for keys in sides]
            size = sum(tensor.nbytes for tensor in crossing) // SAMPLES
            options.append(CutOption(layer, len(crossing), size, *parameters, *norms))
        return options

    def choose_cut(self) -> str:
        """Returns the best layer to cut after.

        Ideally one tensor crosses, both sides have BatchNorm, and the edge has about a third of those layers.
        """
        options = self.options
        if not options:
            raise InputError("the model has no layer after which it can be cut")

        def badness(option: CutOption) -> tuple[bool, bool, bool, float, int, int]:
            share = option.edge_norms / max(1, option.edge_norms + option.server_norms)
            return (
                not (option.edge_norms and option.server_norms),
                not option.edge_parameters,
                option.tensors > 1,
                abs(share - 1 / 3) + 0.25 * option.layer.count("."),
                option.bytes_per_sample,
                len(option.layer),
            )

        return min(options, key=badness).layer

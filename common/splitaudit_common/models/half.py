"""Defines one side of a cut model, which turns states into modules, and modules back into states."""

import copy
import math
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from splitaudit_common.config import ModelConfig, Side
from splitaudit_common.errors import InputError, listing
from splitaudit_common.evidence.manifest import Manifest, NormSettings, TensorEntry, layer_of
from splitaudit_common.evidence.questions import MOST_SAMPLES
from splitaudit_common.models import compact, seeding
from splitaudit_common.models.building import build_model, is_from_a_zoo
from splitaudit_common.models.cutting import SAMPLES, TracedModel, halve, sample_like
from splitaudit_common.models.devices import move_attributes
from splitaudit_common.models.graph import Graph
from splitaudit_common.models.head import features_before, find_head, grow_head, with_rows
from splitaudit_common.models.in_place import in_place
from splitaudit_common.models.logits import squashing_in
from splitaudit_common.models.modes import layers_of
from splitaudit_common.models.norms import normalises, statistics_layers, tensors_of
from splitaudit_common.models.outputs import USUAL
from splitaudit_common.models.pair import TwoModules
from splitaudit_common.models.pooling import pooling_before_norms
from splitaudit_common.states.state import State, adopted, entry_of
from splitaudit_common.states.tensors import AnyTensor, as_torch, close

_InUse = WeakValueDictionary[tuple[str, TensorEntry], Tensor]


def untrained(config: ModelConfig, seed: int = 0) -> nn.Module:
    channels = config.preprocessing.shape[0]
    return build_model(config.source, config.arguments, len(config.classes), channels, seed)


def to_wire(values: Sequence[Any]) -> list[Tensor]:
    """Returns the values as tensors. Sizes, such as `x.size(0)`, cross the cut as small tensors."""
    return [value if isinstance(value, Tensor) else torch.tensor(value) for value in values]


def _without(model: nn.Module, unwanted: set[int]) -> nn.Module:
    """Returns a copy of `model` with None in place of the unwanted tensors, so both sides keep its names."""
    return copy.deepcopy(model, dict.fromkeys(unwanted))


class Half:
    """Holds the code and the graph of one side of a cut model, and can run any state of that side."""

    def __init__(
        self, config: ModelConfig, side: Side, device: str = "cpu", traced: TracedModel | None = None
    ) -> None:
        shape, classes = config.preprocessing.shape, len(config.classes)
        traced = traced or TracedModel(untrained(config), shape, classes, config.output or USUAL)
        if traced.scores.shape[1] != classes:
            width = 1 if traced.ending.one_logit else traced.scores.shape[1]
            raise InputError(
                f"the model has {width} outputs, but there are {classes} classes "
                f"({listing(config.classes, 4)}). Set its size with --arg, or name its classes in order "
                "with --classes."
            )
        self._free_axes = 1 if config.preprocessing.sequence else 0  # Samples may be of any length.
        self.one_logit = traced.ending.one_logit
        self.config, self.side, self.device = config, side, torch.device(device)
        edge, server = (graph.pooling_first(traced.model) for graph in traced.cut(config.cut))
        self.graph = edge if side == "edge" else server
        self.inference = pooling_before_norms(self.graph, traced.model)
        self.overwritten = traced.overwritten
        self.whole, self.whole_training, self._edge_keys = traced.graph, traced.training, edge.keys
        self._examples = [traced.values[node] for node in self.graph.inputs]
        # This has the shape and type of each tensor in a run of the whole model, and None for any other
        # value.
        self.examples = {
            node: value.to("meta") if isinstance(value, Tensor) else None
            for node, value in traced.values.items()
        }
        self.channels_last = _check_cut(traced, edge, server, config.cut)
        # Tensors that evaluation never reads, such as an auxiliary head's, stay with the server.
        everything = tensors_of(traced.model)
        others = {id(t) for key, t in everything.items() if (key in edge.keys) != (side == "edge")}
        self._template = _without(traced.model, others)
        # These hold the tensors that some state or module still uses, as they are stored and as they are run.
        self._stored: _InUse = WeakValueDictionary()
        self._running: _InUse = WeakValueDictionary()
        self._modes, self.statistics = traced.modes, traced.statistics.within(tensors_of(self._template))
        # What its seeds give may be remembered. A user's own code may load a file that has appeared since.
        self.is_built_alike = config.source in (compact.NAME, compact.PERCEPTRON) or is_from_a_zoo(
            config.source
        )
        self.has_own_modes = traced.modes.have_own_code
        self.layout = self.capture(self._template).manifest
        self._model_head = find_head(traced.model, server, 1 if self.one_logit else classes)
        self.head = self._model_head if side == "server" else ""
        self.head_width = features_before(traced.model, self._model_head)
        learnable = {name: weight for name, weight in traced.model.named_parameters() if weight.requires_grad}
        # These are the shapes of the trainable weights of both halves.
        self.weights = {name: tuple(weight.shape) for name, weight in learnable.items()}

    @cached_property
    def squashing(self) -> str:
        """Returns the name of the softmax or the like in which the server's half ends, if there is one."""
        module = self.unbound()
        return squashing_in(lambda: self.graph.run(module, self.sample_inputs())[0])

    @cached_property
    def measuring(self) -> Graph:
        """Returns a faster graph, which works in place.

        It is only for modules that serve nobody, and so have no hooks that a faster step would bypass.
        """
        return in_place(self.inference, self._template)

    @cached_property
    def is_by_sample(self) -> bool:
        """Tells whether all that goes into this half, and all that comes out, has a row for each sample."""
        ends = [self.examples[node] for node in (*self.graph.inputs, *self.graph.outputs)]
        return all(end is not None and end.shape[:1] == (SAMPLES,) for end in ends)

    def unseeded(self, state: State, seed: int) -> tuple[str, ...]:
        """Returns the tensors that ignore the seed, given the state that `seed` made."""
        return seeding.unseeded(state, self.initialise(seed ^ 1))

    def weights_on(self, side: Side) -> list[str]:
        return [name for name in self.weights if (name in self._edge_keys) == (side == "edge")]

    @property
    def can_add_classes(self) -> bool:
        return bool(self._model_head) and not self.one_logit

    def with_classes(self, classes: tuple[str, ...]) -> "Half":
        """Returns this side of the same model with more classes, which follow its own."""
        if not self.can_add_classes:
            raise InputError("the model does not end in a layer that can be given an output for a new class")
        model, config = untrained(self.config), self.config.model_copy(update={"classes": classes})
        grow_head(model.get_submodule(self._model_head), len(classes))
        try:
            traced = TracedModel(model, config.preprocessing.shape, len(classes), config.output or USUAL)
            return Half(config, self.side, str(self.device), traced)
        except InputError as error:
            raise InputError(f"the model's code does not work with more classes: {error}") from error

    def on_the_cpu(self) -> "Half":
        moved = copy.copy(self)
        moved.device, moved._running = torch.device("cpu"), WeakValueDictionary()
        return moved

    def grow(self, state: State) -> State:
        """Returns `state` with all of this half's classes. Those that it lacked start with zero weights."""
        if state.manifest.classes == self.config.classes:
            return state
        rows = len(self.config.classes)
        grown = state.replacing({key: with_rows(state.tensors[key], rows) for key in self.keys_of("head")})
        return State(grown.manifest.model_copy(update={"classes": self.config.classes}), grown.tensors)

    def module_at(self, number: int) -> nn.Module | None:
        return self.graph.steps[number].module_in(self._template)

    def keys_of(self, group: str) -> list[str]:
        """Returns the keys of one group of tensors that a repair can take from another state."""
        entries = self.layout.tensors
        if group == "buffers":
            return [key for key, entry in entries.items() if entry.kind != "parameter"]
        if group == "head":
            return [key for key in entries if self.head and layer_of(key) == self.head]
        norms = {
            n for n, module in self._template.named_modules(remove_duplicate=False) if normalises(module)
        }
        unusual = set(self.statistics.names) - norms  # Such a layer may hold a convolution's filters too.
        return [
            key
            for key, entry in entries.items()
            if entry.kind == "parameter"
            and (layer_of(key) in norms or (layer_of(key) in unusual and len(entry.shape) == 1))
        ]

    def training_graph(self) -> Graph:
        if isinstance(self.whole_training, InputError):
            raise self.whole_training
        edge, server = halve(self.whole_training, self.config.cut)
        if astray := sorted((edge.keys - self._edge_keys) | (server.keys & self._edge_keys)):
            # An auxiliary head runs only in training, and no loss here uses it.
            raise InputError(
                f"in training mode the model uses {listing(astray)} on the other side of the cut. "
                "Cut earlier, or build the model without its auxiliary heads."
            )
        return (edge if self.side == "edge" else server).pooling_first(self._template)

    def capture(self, module: nn.Module, like: State | None = None) -> State:
        """Returns the state that `module` holds, hashing every tensor. Any that `like` has too are shared."""
        entries, tensors = {}, {}
        for key, live in tensors_of(module).items():
            # A stored state keeps its id, though it may count as a plain buffer what is now a statistic.
            old = like.manifest.tensors.get(key) if like else None
            entries[key] = entry_of(live, self.statistics.kinds.get(key, "buffer"))
            if like and old and old.has_the_values_of(entries[key]):
                entries[key], tensors[key] = old, like.tensors[key]
            else:
                tensors[key] = live.detach().cpu().clone()
        norms = {
            name: NormSettings(epsilon=getattr(norm, "eps", 0.0), momentum=getattr(norm, "momentum", 0.1))
            for name, norm in statistics_layers(module).items()
        }
        config = self.config
        manifest = Manifest(
            format=1,
            side=self.side,
            cut=config.cut,
            classes=config.classes,
            preprocessing=config.preprocessing,
            norms=norms,
            tensors=entries,
        )
        return State(manifest, tensors)

    def adopt(self, tensors: Mapping[str, Tensor]) -> State:
        return adopted(self.layout, tensors)

    def initialise(self, seed: int) -> State:
        everything = tensors_of(untrained(self.config, seed))
        return self.adopt({key: everything[key].detach() for key in self.layout.tensors})

    def _placed(self, tensor: Tensor, private: bool) -> Tensor:
        layout = torch.channels_last if self.channels_last and tensor.ndim == 4 else torch.contiguous_format
        return tensor.to(self.device, copy=private).contiguous(memory_format=layout)

    def sharing(self, state: State) -> State:
        """Returns the same state, made as far as possible of tensors that are already in memory."""
        entries = state.manifest.tensors
        tensors = {key: self._stored.setdefault((key, entries[key]), t) for key, t in state.tensors.items()}
        return State(state.manifest, tensors)

    def _shared_weight(self, state: State, key: str) -> nn.Parameter:
        name = key, state.manifest.tensors[key]
        if (placed := self._running.get(name)) is None:
            placed = self._running[name] = self._placed(state.tensors[key], private=False)
        weight = nn.Parameter(placed, requires_grad=False)
        # This reference keeps the tensor in the weak dictionary while the weight lives.
        vars(weight)["placed"] = placed
        return weight

    def bind(self, state: State, private: bool = False, training: bool = False) -> nn.Module:
        """Returns a module that runs `state`.

        Only a `private` one has weights of its own, and may train.
        """
        memo: dict[int, Any] = {}
        for key, old in tensors_of(self._template).items():
            learnable = isinstance(old, nn.Parameter)
            if learnable and not private:
                memo[id(old)] = self._shared_weight(state, key)
                continue
            new = self._placed(state.tensors[key], private=True)
            memo[id(old)] = nn.Parameter(new, old.requires_grad) if learnable else new
        module = copy.deepcopy(self._template, memo).to(self.device)
        if self.device.type != "cpu":
            for layer in layers_of(module):
                move_attributes(layer, self.device)
        if isinstance(module, TwoModules):  # Its halves were not traced, so their own code must run now.
            self._modes.enter(module, training, part=module.halves[self.side == "server"])
        elif training:
            self._modes.set_flags(module, training)
        for name, norm in statistics_layers(module).items():
            settings = state.manifest.norms[name]
            norm.eps, norm.momentum = settings.epsilon, settings.momentum  # type: ignore[assignment]
        return module

    def unbound(self) -> nn.Module:
        """Returns a module with the tensors that the model's code gave it."""
        return self.bind(self.capture(self._template))

    def largest_batch_bytes(self) -> int:
        """Returns a bound on the bytes of a batch, a gradient of the scores, or masks, or a head's sums."""
        if self.config.preprocessing.sequence:
            return sys.maxsize
        examples = to_wire(self._examples)
        sample = sum(math.prod(_tail(each)) * each.element_size() for each in examples)
        most = (MOST_SAMPLES + 1) * max(sample, torch.float64.itemsize * len(self.config.classes))
        weights = torch.float32.itemsize * sum(map(math.prod, self.weights.values()))
        sums = torch.int64.itemsize * (self.head_width + 1) * (self.head_width + len(self.config.classes))
        return max(weights, sums, most + sum(each.nbytes for each in examples))

    def from_wire(
        self,
        tensors: Sequence[AnyTensor],
        graph: Graph | None = None,
        examples: Sequence[Any] = (),
        place: bool = True,
    ) -> list[Any]:
        """Returns received tensors as the inputs of this half.

        They are checked against `examples`, or else against what the model gives at the cut. Without `place`,
        they stay on the CPU and keep their layout.
        """
        examples = examples or self._examples
        if len(tensors) != len(examples) or len(tensors) != len((graph or self.graph).inputs):
            raise InputError(f"{len(tensors)} tensors came, but the cut has {len(examples)}")
        values: list[Any] = []
        for tensor, example in zip(map(as_torch, tensors), examples, strict=True):
            if not isinstance(example, Tensor):
                if tensor.shape != to_wire([example])[0].shape:
                    raise InputError(
                        f"a tensor of shape {tuple(tensor.shape)} came, where the model takes a size"
                    )
                values.append(type(example)(tensor.tolist()))
                continue
            if (
                tensor.dtype != example.dtype
                or tensor.ndim != example.ndim
                or _tail(tensor)[self._free_axes :] != _tail(example)[self._free_axes :]
            ):
                raise InputError(
                    f"a tensor of {tensor.dtype} {tuple(tensor.shape)} came, where the model takes "
                    f"{example.dtype} with samples of shape {_tail(example)}"
                )
            # Training joins a last single sample to the batch before it.
            if tensor.shape != example.shape and not 1 <= len(tensor) <= MOST_SAMPLES + 1:
                raise InputError(
                    f"a batch has {len(tensor)} samples, and the limit is from 1 to {MOST_SAMPLES}"
                )
            values.append(self._placed(tensor, private=False) if place else tensor)
        return values

    def sample_inputs(self) -> list[Any]:
        if self.config.preprocessing.sequence and self.side == "edge":
            return self.from_wire(self._examples)
        inputs = [
            sample_like(tuple(each.shape)).abs()
            if isinstance(each, Tensor) and each.is_floating_point()
            else each
            for each in self._examples
        ]
        return self.from_wire(to_wire(inputs))


def _tail(tensor: Tensor) -> tuple[int, ...]:
    return tuple(tensor.shape[1:])


@torch.no_grad()
def _check_cut(traced: TracedModel, edge: Graph, server: Graph, cut: str) -> bool:
    """Compares split with unsplit output, and says whether the model also runs in channels_last."""

    def agrees(model: nn.Module, sample: Tensor) -> bool:
        crossing = [
            value.clone() if isinstance(value, Tensor) else value for value in edge.run(model, [sample])
        ]
        return close(server.run(model, crossing)[0], traced.scores)

    if not agrees(traced.runnable(), traced.sample.clone()):
        raise InputError(
            f"cut after {cut}, the model gives other scores than it gives whole. It may be random in "
            "evaluation mode, or depend on hooks. Try another cut, or give it as two modules."
        )
    try:
        faster = copy.deepcopy(traced.runnable()).to(memory_format=torch.channels_last)
        return agrees(faster, traced.sample.clone(memory_format=torch.channels_last))
    except RuntimeError:
        return False  # The model takes no images, or calls .view() on one.

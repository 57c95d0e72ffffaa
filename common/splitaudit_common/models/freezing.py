"""Freezes a model's first layers, so that they do not learn. The last may be on either side of the cut."""

from torch import Tensor, nn

from splitaudit_common.documents import digest_of
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.questions import Frozen
from splitaudit_common.models.cutting import SAMPLES, halve
from splitaudit_common.models.graph import Graph
from splitaudit_common.models.half import Half
from splitaudit_common.models.pair import TwoModules
from splitaudit_common.states.state import State


def _nothing(graph: Graph) -> Graph:
    return Graph(graph.outputs, (), graph.outputs)


class Freezing:
    """Works out what one half runs and trains when the model is frozen up to and including `layer`."""

    def __init__(self, half: Half, layer: str) -> None:
        self._half = half
        half.training_graph()  # This raises an error if the model cannot train.
        assert isinstance(half.whole_training, Graph)
        frozen, _ = halve(half.whole, layer)
        self._frozen, rest = halve(half.whole_training, layer)
        self._later, self.keys = rest, frozen.keys
        if not half.weights.keys() - self.keys:
            raise InputError(f"freezing all up to {layer} leaves no weight to train")
        self.edge_learns = bool(set(half.weights_on("edge")) - self.keys)
        edge, server = halve(half.whole, half.config.cut)
        self.on_server = not set(frozen.steps) <= {
            *edge.steps,
            *(s for s in frozen.steps if s.node.op == "get_attr"),
        }
        self.examples = [half.examples[node] for node in frozen.outputs]
        # Only a value with a row for each sample can be kept sample by sample.
        self.cacheable = len(rest.inputs) == len(self.examples) and all(
            isinstance(each, Tensor) and each.shape[:1] == (SAMPLES,) for each in self.examples
        )
        training = halve(half.whole_training, half.config.cut)[half.side == "server"]
        own = server if half.side == "server" else edge
        # With a cache, `early` runs once for each sample, and `late` in every epoch.
        if self.on_server == (half.side == "server"):
            self.early, self.late = halve(own, layer)[0], halve(training, layer)[1]
        else:
            self.early, self.late = (own, _nothing(frozen)) if self.on_server else (_nothing(own), training)

    @classmethod
    def of(cls, half: Half, frozen: Frozen, state: State) -> "Freezing":
        """Returns the freezing that `frozen` describes, after checking that `state` has that frozen part.

        This stops one model's cached output from being fed to another.
        """
        freezing = cls(half, frozen.layer)
        if freezing.digest(state) != getattr(frozen, half.side) or (frozen.cached and not freezing.cacheable):
            raise InputError("the frozen part of its state is not the one that the question names")
        return freezing

    def digest(self, state: State) -> str:
        manifest = state.manifest
        tensors = {key: entry.sha256 for key, entry in manifest.tensors.items() if key in self.keys}
        norms = {
            name: each.epsilon for name, each in manifest.norms.items() if f"{name}.running_mean" in tensors
        }
        return digest_of([tensors, norms])

    def apply(self, module: nn.Module) -> None:
        """Freezes the layers in `module`. They run as they do when serving, so no statistic moves either."""
        for name, weight in module.named_parameters():
            if name in self.keys:
                weight.requires_grad_(False)
        if isinstance(module, TwoModules):
            module.halves[0].eval()
        later = {step.module_in(module) for step in self._later.steps if not step.keys & self.keys}
        for layer in {step.module_in(module) for step in self._frozen.steps} - later:
            if layer is not None:
                layer.eval()

"""Undoes the changes of channel order, sign and scale that leave a network's function alone.

They would otherwise defeat every repair that copies tensors from the before-state.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.nn.modules.conv import _ConvNd

from splitaudit_common.errors import InputError
from splitaudit_common.evidence.answers import Aligned
from splitaudit_common.evidence.questions import Align
from splitaudit_common.models.half import Half
from splitaudit_common.states.state import State
from splitaudit_common.states.tensors import close

# These steps treat each channel alone, and commute with a positive scale.
_CLEAR_MODULES = (
    nn.ReLU, nn.LeakyReLU, nn.Identity, nn.Flatten, nn.Dropout, nn.Dropout2d,
    nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d, nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d,
    nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d, nn.AdaptiveMaxPool2d,
)  # fmt: skip
_CLEAR_CALLS = {
    "relu", "relu_", "leaky_relu", "flatten", "view", "reshape", "mean", "dropout", "contiguous",
    "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d",
}  # fmt: skip
_ROUNDS = 30
_TINY = 1e-30


@dataclass(frozen=True)
class _Link:
    """Names a layer of filters, its BatchNorm, and the one layer that reads its channels.

    `reader` is None if that layer is across the cut.
    """

    filters: str
    norm: str
    reader: str | None


class _Chain:
    """Follows channels through a half's graph, to find the layers that can be aligned."""

    def __init__(self, half: Half) -> None:
        steps = half.graph.steps
        self._half = half
        self._modules = {step.node: half.module_at(number) for number, step in enumerate(steps)}
        self._targets = [step.node.target for step in steps]

    def _mixes_channels(self, node: fx.Node) -> bool:
        module = self._modules.get(node)
        plain = isinstance(module, nn.Linear | _ConvNd) and getattr(module, "groups", 1) == 1
        plain = plain and not getattr(module, "transposed", False) and self._targets.count(node.target) == 1
        return plain and f"{node.target}.weight" in self._half.layout.tensors

    def _is_clear(self, node: fx.Node) -> bool:
        if node.op == "call_module":
            return isinstance(self._modules[node], _CLEAR_MODULES)
        return getattr(node.target, "__name__", node.target) in _CLEAR_CALLS

    def follow(self, node: fx.Node) -> fx.Node | None:
        """Returns the one layer that reads these channels, or the value that takes them across the cut.

        It returns None if they cannot be followed.
        """
        while self._half.side == "server" or node not in self._half.graph.outputs:
            users = [user for user in node.users if user.target not in ("size", getattr)]
            if len(users) != 1 or users[0] not in self._modules:
                return None
            node = users[0]
            if self._mixes_channels(node):
                return node
            if not self._is_clear(node):
                return None
        return node if self._half.graph.outputs == (node,) else None

    def links(self) -> list[_Link]:
        links = []
        for node in self._modules:
            if node.op != "call_module" or node.target not in self._half.statistics.layers:
                continue
            source, end = node.all_input_nodes[0], self.follow(node)
            affine = f"{node.target}.bias" in self._half.layout.tensors
            if end is not None and affine and self._mixes_channels(source) and len(source.users) == 1:
                reader = str(end.target) if self._mixes_channels(end) else None
                links.append(_Link(str(source.target), str(node.target), reader))
        return links

    def entry(self) -> str | None:
        """Returns the name of the one layer that reads what crosses the cut, or None."""
        inputs = self._half.graph.inputs
        end = self.follow(inputs[0]) if len(inputs) == 1 else None
        return str(end.target) if end is not None else None


def _ratio(wanted: Tensor, have: Tensor) -> Tensor:
    return torch.where((wanted > _TINY) & (have > _TINY), wanted / have.clamp(min=_TINY), 1.0)


class _Aligner:
    """Changes a copy of the base state's tensors, link by link, to resemble those of the target."""

    def __init__(self, base: State, target: State, links: list[_Link]) -> None:
        self.tensors = {key: tensor.double() for key, tensor in base.tensors.items()}
        self._target, self._norms = target.tensors, base.manifest.norms
        self._normalised = {link.filters for link in links}

    def match(self, link: _Link) -> Tensor:
        """Orders the filters by absolute cosine and gives them the target's sign and norm."""
        from scipy.optimize import linear_sum_assignment

        t, filters, norm = self.tensors, link.filters, link.norm
        ours, theirs = (
            t[f"{filters}.weight"].flatten(1),
            self._target[f"{filters}.weight"].double().flatten(1),
        )
        cosine = F.normalize(theirs, eps=_TINY) @ F.normalize(ours, eps=_TINY).T
        order = torch.from_numpy(linear_sum_assignment(cosine.abs().numpy(), maximize=True)[1])
        sign = torch.where(cosine[torch.arange(len(order)), order] < 0, -1.0, 1.0)
        factor = sign * _ratio(theirs.norm(dim=1), ours.norm(dim=1)[order])
        for key in (f"{filters}.weight", f"{filters}.bias", f"{norm}.running_mean"):
            if key in t:
                t[key] = t[key][order] * factor.view(-1, *[1] * (t[key].ndim - 1))
        epsilon = self._norms[norm].epsilon
        spread = (t[f"{norm}.running_var"][order] + epsilon) * factor**2
        t[f"{norm}.running_var"] = variance = (spread - epsilon).clamp(min=0)
        t[f"{norm}.weight"] = t[f"{norm}.weight"][order] * sign * ((variance + epsilon) / spread).sqrt()
        t[f"{norm}.bias"] = t[f"{norm}.bias"][order]
        return order

    def reread(self, reader: str, order: Tensor) -> Tensor:
        """Makes `reader` take reordered channels, and returns the scale that they must now have."""
        key = f"{reader}.weight"
        shape = self.tensors[key].shape
        ours = self.tensors[key].reshape(shape[0], len(order), -1)[:, order]
        theirs = self._target[key].double().reshape(ours.shape)
        energy, wanted = ours.square().sum(2), theirs.square().sum(2)
        if reader in self._normalised:
            # BatchNorm hides the scale of the reader's own filters, so it must not sway that of its inputs.
            energy, wanted = (_balanced(each) for each in (energy, wanted))
        scale = _ratio(energy.sum(0), wanted.sum(0)).sqrt()
        self.tensors[key] = (ours / scale.view(1, -1, 1)).reshape(shape)
        return scale

    def rescale(self, norm: str, scale: Tensor) -> None:
        for key in (f"{norm}.weight", f"{norm}.bias"):
            self.tensors[key] = self.tensors[key] * scale


def _balanced(energy: Tensor) -> Tensor:
    """Returns `energy` with the scale of its rows taken out (Sinkhorn), and that of its columns left in."""
    columns = torch.ones(energy.shape[1], dtype=energy.dtype)
    for _ in range(_ROUNDS):
        rows = 1 / (energy * columns).sum(1, keepdim=True).clamp(min=_TINY)
        columns = 1 / (energy * rows).sum(0).clamp(min=_TINY)
    return energy * rows * (energy.sum() / (energy * rows).sum().clamp(min=_TINY))


def align(half: Half, base: State, target: State, question: Align) -> tuple[State, Aligned]:
    """Returns a state that computes the same function as `base` but resembles `target`, and what was aligned.

    The edge first only reports how it would order the channels that cross the cut. It applies that order when
    it is asked again with the server's scale.
    """
    chain = _Chain(half)
    links, entry = chain.links(), chain.entry() if question.order else None
    aligner = _Aligner(base, target, links)
    order, scale = torch.tensor(question.order), torch.tensor(question.scale, dtype=torch.float64)
    # A flattened map has several values for each channel, and is left as it is.
    if entry is not None and len(order) == half.sample_inputs()[0].shape[1]:
        if sorted(question.order) != list(range(len(order))):
            raise InputError("the order is no permutation of the channels that cross the cut")
        scale = aligner.reread(entry, order)
    done = []
    for link in links:
        untouched = dict(aligner.tensors)
        matched = aligner.match(link)
        if link.reader is None:
            order = matched
            if len(scale) != len(order):
                aligner.tensors = untouched
                continue
        aligner.rescale(link.norm, scale if link.reader is None else aligner.reread(link.reader, matched))
        done.append(link.norm)

    changes = {key: new.to(base.tensors[key].dtype) for key, new in aligner.tensors.items()}
    state = base.replacing({k: new for k, new in changes.items() if not close(new, base.tensors[k], 1e-5)})
    crossing = (order, scale.float()) if len(scale) and len(scale) == len(order) else None
    if not _same_function(half, base, state, crossing):
        return base, Aligned(state=base.id, layers=(), skipped=half.statistics.names)
    return state, Aligned(
        state=state.id,
        layers=tuple(done),
        skipped=tuple(layer for layer in half.statistics.names if layer not in done),
        order=tuple(order.tolist()),
        scale=tuple(scale.tolist()),
    )


@torch.no_grad()
def _same_function(half: Half, base: State, aligned: State, crossing: tuple[Tensor, Tensor] | None) -> bool:
    def carried(values: list[Tensor], side: str) -> list[Tensor]:
        if crossing is None or side != half.side:
            return values
        order, scale = (each.to(half.device) for each in crossing)
        return [values[0][:, order] * scale.view(-1, *[1] * (values[0].ndim - 2))]

    old = carried(half.graph.run(half.bind(base), half.sample_inputs()), "edge")
    new = half.graph.run(half.bind(aligned), carried(half.sample_inputs(), "server"))
    return all(close(a, b) for a, b in zip(new, old, strict=True) if isinstance(a, Tensor))

"""Models whose modes or statistics are unusual. Each gives plain PyTorch's result, or is refused by name."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from splitaudit_common.config import ModelConfig, Preprocessing
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.questions import Pair
from splitaudit_common.evidence.version import Version
from splitaudit_common.models import half as half_module
from splitaudit_common.models.agreement import require_agreement
from splitaudit_common.models.cutting import TracedModel
from splitaudit_common.models.half import Half, to_wire
from splitaudit_common.models.pair import TwoModules
from splitaudit_common.models.recalibration import CalibrationPass
from splitaudit_common.models.statistics import hold_still
from splitaudit_common.runtimes.served_module import ServedModule
from splitaudit_common.states.state import State, compare

SHAPE = (1, 4, 4)


def around(layer):
    front = nn.Sequential(nn.Conv2d(1, 4, 1), nn.BatchNorm2d(4))
    return nn.Sequential(front, nn.Sequential(layer, nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(64, 3)))


class Merging(nn.Conv2d):
    def __init__(self):
        super().__init__(4, 4, 1)
        self.adapter, self.merged = nn.Parameter(torch.zeros(4, 4, 1, 1)), False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += self.adapter.data * (-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return F.conv2d(x, self.weight if self.merged else self.weight + self.adapter, self.bias)


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.learnt = nn.Parameter(torch.zeros(4))

    def train(self, mode=True):
        super().train(mode)  # It returns nothing, as many do.
        if not mode:
            self.table = self.learnt.exp().view(4, 1, 1)

    def forward(self, x):
        return x * (self.learnt.exp().view(4, 1, 1) if self.training else self.table)


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.learnt, self.kept = nn.Parameter(torch.zeros(4)), {}

    def forward(self, x):
        return x * self.kept.setdefault("table", self.learnt.exp().view(4, 1, 1))


class Sliced(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = nn.BatchNorm2d(6)

    def forward(self, x):
        if self.training:
            self.wide.num_batches_tracked.add_(1)
        norm, momentum = self.wide, 0.3 if self.training else 0.0
        parts = (each[:4] for each in (norm.running_mean, norm.running_var, norm.weight, norm.bias))
        return F.batch_norm(x, *parts, self.training, momentum)


class Renamed(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mu", torch.zeros(4))
        self.register_buffer("sigma", torch.ones(4))

    def forward(self, x):
        return torch.batch_norm(x, None, None, self.mu, self.sigma, self.training, 0.1, 1e-5, False)


class ByHand(nn.Module):
    def __init__(self, persistent=True):
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(4), persistent)
        self.register_buffer("running_var", torch.ones(4), persistent)

    def forward(self, x):
        variance, mean = self.running_var, self.running_mean
        if self.training:
            variance, mean = torch.var_mean(x, (0, 2, 3), correction=0)
            self.running_mean = 0.99 * self.running_mean + 0.01 * mean.detach()
            self.running_var = 0.99 * self.running_var + 0.01 * variance.detach()
        return (x - mean.view(4, 1, 1)) / variance.view(4, 1, 1).sqrt()


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.shifts = torch.full((4, 1, 1), 2.0), [torch.ones(4, 1, 1)]

    def forward(self, x):
        return x * self.scale + self.shifts[0]


def split(make, monkeypatch, paired=False, device="cpu"):
    """Returns the traced model, its halves, and the plain model with weights that are not its first."""

    def build(*_):
        torch.manual_seed(0)
        model = around(make())
        return TwoModules(dict(model.named_children())) if paired else model

    monkeypatch.setattr(half_module, "build_model", build)
    settings = Preprocessing(shape=SHAPE)
    config = ModelConfig(
        source="x", cut="edge" if paired else "0", classes=("a", "b", "c"), preprocessing=settings
    )
    traced, plain = TracedModel(build(), SHAPE), build()
    for weight in plain.parameters():
        weight.data += torch.randn_like(weight)
    return traced, [Half(config, side, device, traced) for side in ("edge", "server")], plain


def states_of(halves, model):
    return [
        half.adopt({key: model.state_dict()[key].clone() for key in half.layout.tensors}) for half in halves
    ]


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("make", [Merging, Table, Cache, Sliced, Renamed, ByHand, Plain])
@torch.no_grad()
def test_scores_and_recalibrated_buffers_are_those_of_plain_pytorch(make, paired, monkeypatch):
    traced, halves, plain = split(make, monkeypatch, paired)
    states, batches = states_of(halves, plain), (torch.randn(12, *SHAPE) + 1).split(4)
    require_agreement(traced, halves, plain.state_dict())
    (serving := copy.deepcopy(plain)).eval()
    values = [batches[0].clone()]
    for half, state in zip(halves, states, strict=True):
        values = to_wire(half.measuring.run(half.bind(state), half.from_wire(values)))
    torch.testing.assert_close(values[0], serving(batches[0]))

    passes = [
        CalibrationPass(h, [(s, True)], "ema", outputs=True) for h, s in zip(halves, states, strict=True)
    ]
    for batch in batches:
        plain(values := batch.clone())
        values = [values]
        for half, calibration in zip(halves, passes, strict=True):
            values = to_wire(next(calibration.feed(half.from_wire(values)))[1])
    for calibration, old, expected in zip(passes, states, states_of(halves, plain), strict=True):
        new, _ = calibration.result(0)
        torch.testing.assert_close(dict(new.tensors), dict(expected.tensors))
        assert not any(layer.other for layer in compare(old, new).layers)


@pytest.mark.parametrize("make", [Merging, Table])
def test_such_a_model_trains_as_in_plain_pytorch_and_serves_without_drift(make, monkeypatch):
    _, halves, plain = split(make, monkeypatch)
    states, inputs = states_of(halves, plain), torch.randn(5, *SHAPE)
    values = [inputs.clone()]
    for half, state in zip(halves, states, strict=True):
        module = half.bind(state, private=True, training=True)
        values = half.training_graph().run(module, values)
    values[0].square().sum().backward(), plain(inputs).square().sum().backward()
    for name, weight in module.named_parameters():
        torch.testing.assert_close(weight.grad, plain.get_parameter(name).grad, rtol=1e-3, atol=1e-3)
    served = ServedModule(halves[1], Version.of(Pair(edge=states[0].id, server=states[1].id)), states[1])
    served.run(halves[1].sample_inputs())
    assert served.measure()[1].drift is None and not served.measure()[1].irregularities


@pytest.mark.parametrize("make", [Renamed, ByHand])
def test_statistics_that_are_to_be_frozen_do_not_move_in_training(make, monkeypatch):
    _, halves, plain = split(make, monkeypatch)
    server, state = halves[1], states_of(halves, plain)[1]
    for statistics, moves in ((server.statistics, False), (server.statistics.within(()), True)):
        module = server.bind(state, private=True, training=True)
        with hold_still(module, statistics):
            server.training_graph().run(module, server.sample_inputs())
        assert any(layer.mean for layer in compare(state, server.capture(module)).layers) == moves


def test_a_state_that_was_stored_before_its_buffers_counted_as_statistics_keeps_its_id(monkeypatch):
    _, halves, plain = split(Renamed, monkeypatch)
    state = states_of(halves, plain)[1]
    entries = {
        key: entry.replacing(kind="buffer") for key, entry in state.manifest.tensors.items() if "1.0." in key
    }
    stored = State(state.manifest.replacing(tensors=state.manifest.tensors | entries), state.tensors)
    assert halves[1].capture(halves[1].bind(stored), like=stored).id == stored.id != state.id


@pytest.mark.parametrize("paired", [False, True])
def test_plain_tensor_attributes_follow_the_device(paired, monkeypatch):
    _, halves, plain = split(Plain, monkeypatch, paired, device="meta")
    values = [torch.randn(2, *SHAPE)]
    for half, state in zip(halves, states_of(halves, plain), strict=True):
        values = half.graph.run(half.bind(state), half.from_wire(values))
    assert values[0].is_meta


class MergedOrLost(Merging):
    def forward(self, x):
        return F.conv2d(x, self.weight, self.bias)


class SetOnLoading(nn.Module):
    def __init__(self):
        super().__init__()
        self.learnt, self.scale = nn.Parameter(torch.ones(())), 1.0

    def _load_from_state_dict(self, *arguments):
        super()._load_from_state_dict(*arguments)
        self.scale = float(self.learnt) ** 2

    def forward(self, x):
        return x * self.scale + self.learnt


class Adapting(ByHand):
    def forward(self, x):
        self.running_mean.add_(x.mean())
        return x - self.running_mean.view(4, 1, 1)


class Ghost(nn.BatchNorm2d):
    def forward(self, x):
        return torch.cat([super(Ghost, self).forward(part) for part in x.chunk(2 if self.training else 1)])


class Extra(nn.Identity):
    def get_extra_state(self):
        return {"scale": 2}


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (MergedOrLost, r"at 1\.0 \(MergedOrLost\)\. Its eval\(\) overwrites 1\.0\.weight"),
        (SetOnLoading, r"at 1\.0 \(SetOnLoading\)"),
        (Adapting, r"changes 1\.0\.running_mean in evaluation mode"),
        (lambda: Ghost(4), r"1\.0 \(Ghost\) moves 1\.0\.running_mean"),
        (lambda: ByHand(persistent=False), r"training changes 1\.0\.running_mean, .* persistent"),
        (Extra, r"1\.0 \(Extra\) saves extra state"),
    ],
)
def test_what_cannot_be_matched_is_refused_with_its_layer_even_with_no_checkpoint(make, cause, monkeypatch):
    with pytest.raises(InputError, match=cause):
        traced, halves, _ = split(make, monkeypatch)
        require_agreement(traced, halves)


class TwoInputs(nn.Module):
    def forward(self, image, age):
        return image


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (nn.Sequential(nn.Flatten(), nn.Linear(784, 3)), "runs on 28×28 pixels, so check --resize"),
        (nn.Sequential(nn.Conv2d(3, 3, 4), nn.Flatten()), "runs if the data has 3 channels"),
        (TwoInputs(), "needs image, age, but a model is given one input"),
        (nn.Embedding(5, 3), r"Long"),
    ],
)
def test_the_size_is_blamed_for_a_failure_only_if_another_size_works(model, cause):
    with pytest.raises(InputError, match=cause) as raised:
        TracedModel(model, SHAPE)
    assert ("--resize" in str(raised.value)) == ("--resize" in cause)


class Logarithm(nn.Module):
    def __init__(self):
        super().__init__()
        self.order = nn.Parameter(torch.arange(4), requires_grad=False)

    def forward(self, x):
        return x.log1p()[:, :, self.order]


@pytest.mark.filterwarnings("ignore:Lazy modules")
def test_lazy_layers_whole_weights_and_inputs_that_must_be_positive_are_accepted(monkeypatch):
    def build(*_):
        return nn.Sequential(Logarithm(), nn.LazyConv2d(2, 1), nn.Flatten(), nn.LazyLinear(2))

    monkeypatch.setattr(half_module, "build_model", build)
    config = ModelConfig(source="x", cut="1", classes=("a", "b"), preprocessing=Preprocessing(shape=SHAPE))
    traced = TracedModel(build(), SHAPE)
    require_agreement(traced, [Half(config, side, traced=traced) for side in ("edge", "server")])
    assert traced.scores.isfinite().all()

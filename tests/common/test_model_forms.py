"""Models as people write them. Each must give plain PyTorch's scores across every cut."""

import types
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from splitaudit_common.config import ModelConfig, Preprocessing
from splitaudit_common.errors import InputError
from splitaudit_common.models.cutting import TracedModel
from splitaudit_common.models.half import Half, to_wire
from splitaudit_common.models.pair import TwoModules
from support import long

SHAPE = (1, 4, 4)
Named = namedtuple("Named", "features scores")


@dataclass
class Record:
    features: torch.Tensor
    scores: torch.Tensor
    loss: None = None


class Net(nn.Module):
    def __init__(self, end=lambda net, f, s: s, start=lambda x: x, classes=3, width=5):
        super().__init__()
        self.conv, self.norm, self.wide = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Linear(8, width)
        self.head, self.other = nn.Linear(width, classes), nn.Linear(width, classes)
        self.end, self.start = end, start

    def features(self, x):
        return self.wide(self.norm(self.conv(x)).view(len(x), -1)).relu()

    def forward(self, x, labels=None, **options):
        features = self.features(self.start(x))
        return self.end(self, features, self.head(features))

    def plain(self, x):
        return self.head(self.features(x))


def halves(model, traced, cut, shape=SHAPE, device="cpu"):
    classes = tuple(map(str, range(traced.scores.shape[1])))
    config = ModelConfig(source="x", cut=cut, classes=classes, preprocessing=Preprocessing(shape=shape))
    both = [Half(config, side, device, traced) for side in ("edge", "server")]
    return [(h, h.bind(h.adopt({key: model.state_dict()[key] for key in h.layout.tensors}))) for h in both]


def across(parts, inputs, graph=lambda half: half.graph):
    values = [inputs.clone()]
    for half, module in parts:
        values = to_wire(graph(half).run(module, half.from_wire(values)))
    return values[0]


def assert_splits(model, plain, classes=3, output="", shape=SHAPE, cuts=None):
    traced = TracedModel(model.eval(), shape, classes, output)
    assert traced.options
    for cut in cuts or [option.layer for option in traced.options]:
        parts = halves(model, traced, cut, shape)
        for inputs in (torch.randn(size, *shape) for size in (1, 7)):
            torch.testing.assert_close(across(parts, inputs), plain(inputs))
    return parts


OUTPUTS = {
    "scores first": lambda net, f, s: (s, f),
    "features first": lambda net, f, s: [f, s],
    "a dict": lambda net, f, s: {"embedding": f, "out": s},
    "logits among rivals": lambda net, f, s: {"other": net.other(f), "logits": s},
    "a named tuple": lambda net, f, s: Named(f, s),
    "a data class": lambda net, f, s: Record(f, s),
    "an object": lambda net, f, s: types.SimpleNamespace(features=f, scores=s),
    "nested": lambda net, f, s: (None, {"maps": [f, f], "class": s}),
    "beside their softmax": lambda net, f, s: (s, s.softmax(1), s.argmax(1)),
}


@pytest.mark.parametrize("form", OUTPUTS)
def test_the_scores_are_found_among_the_outputs(form):
    model = Net(OUTPUTS[form])
    assert assert_splits(model, model.plain, cuts=["conv", "wide"])[1][0].head == "head"


@pytest.mark.parametrize("end", [lambda net, f, s: (f, s), lambda net, f, s: (net.other(f), s)])
def test_outputs_of_the_same_size_need_a_choice(end):
    model = Net(end, width=3).eval()
    with pytest.raises(InputError, match=r"outputs 0, 1 could be .* --output"):
        TracedModel(model, SHAPE, 3)
    with pytest.raises(InputError, match=r"no output called 2\. It has 0 \(3,\), 1 \(3,\)"):
        TracedModel(model, SHAPE, 3, "2")
    assert_splits(model, model.plain, output="1")


@pytest.mark.parametrize("names", [("aux", "final"), ("domain", "class_logits")])
def test_a_deeper_head_is_not_taken_against_the_outputs_names(names):
    model = Net(lambda net, f, s: dict(zip(names, (net.other(s), s), strict=True)), width=3).eval()
    with pytest.raises(InputError, match="--output"):
        TracedModel(model, SHAPE, 3)


@pytest.mark.parametrize("in_training", [True, False])
def test_training_finds_the_same_scores_though_the_outputs_differ(in_training):
    model = Net(lambda net, f, s: (f, s) if net.training == in_training else s, width=3).eval()
    parts = assert_splits(model, model.plain, output="" if in_training else "1", cuts=["norm"])
    inputs = torch.randn(5, *SHAPE)
    torch.testing.assert_close(across(parts, inputs, Half.training_graph), model.plain(inputs))


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize(
    "end",
    [lambda n, f, s: s, lambda n, f, s: s.squeeze(1), lambda n, f, s: (f, torch.sigmoid(s).view(-1))],
    ids=["logit", "flat", "probability"],
)
def test_one_logit_gives_the_probabilities_and_the_loss_of_binary_cross_entropy(end, paired):
    net = Net(end, classes=1).eval()
    net.head.bias.data += 30  # where a sigmoid gives 1.0 for every sample
    model = TwoModules((nn.Identity(), net)).eval() if paired else net
    parts = halves(model, TracedModel(model, SHAPE, 2), "edge" if paired else "norm")
    inputs, labels = torch.randn(6, *SHAPE), torch.arange(6) % 2
    scores, logit = across(parts, inputs), net.plain(inputs)[:, 0]
    torch.testing.assert_close(scores[:, 1] - scores[:, 0], logit)
    expected = F.binary_cross_entropy_with_logits(logit, labels.float())
    torch.testing.assert_close(F.cross_entropy(scores, labels), expected)
    assert parts[1][0].head in ("head", "other") if paired else parts[1][0].head == "head"


def checking(x):
    batch, channels, *size = x.shape
    assert x.dim() == 4 and batch > 0 and size == [4, 4], f"got {x.shape}"
    if channels != 1 or x.dtype != torch.float32 or not torch.isfinite(x).all():
        raise ValueError("one channel is expected")
    if x.ndim == 3:
        x = x[None]
    for _ in range(int(x.size(-1)) // 2):
        x = x.reshape(*x.shape[:2], -1).reshape(x.shape)
    return x


def test_shape_checks_and_assertions():
    model = Net(start=checking)
    parts = assert_splits(model, model.plain)
    assert parts[0][0].training_graph().steps and model.norm.num_batches_tracked == 0


def by_batch(x):
    return x * 2 if x.shape[0] > 64 else x


def by_value(x):
    return x / 255 if x.max().item() > 100 else x


def by_failing_otherwise(x):
    return x * float(x.max()) if x.max() > 100 else x


@pytest.mark.parametrize("start", [by_batch, by_value, by_failing_otherwise])
def test_a_decision_on_the_data_or_the_batch_is_never_fixed_in_the_graph(start):
    with pytest.raises(InputError, match=r"line \d+, `return x .* if .*two modules"):
        TracedModel(Net(start=start).eval(), SHAPE)


class Front(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.drop, self.conv, self.device = Scale(), nn.Dropout(), nn.Conv2d(1, 2, 3), "cuda"
        self.register_buffer("shift", torch.ones(1, 4, 4), persistent=False)

    def forward(self, x):
        return self.drop(self.conv(self.scale(x.to(self.device)) + self.shift + torch.ones(4).cuda()))


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("by", torch.full((4,), 2.0), persistent=False)

    def forward(self, x):
        return x * self.by


@pytest.mark.parametrize("paired", [False, True])
def test_a_model_follows_its_nodes_device_whichever_its_code_names(paired):
    front, back = Front(), nn.Sequential(nn.Dropout(), nn.Flatten(), nn.Linear(8, 3))
    model = TwoModules((front, back)) if paired else nn.Sequential(front, back)
    cut = "edge" if paired else "0"
    assert_splits(model, lambda x: back(front.conv(2 * x + 2)), cuts=[cut])
    assert {front.scale, front.drop, back[0]} <= set(model.modules())
    elsewhere = halves(model, TracedModel(model, SHAPE), cut, device="meta")
    assert across(elsewhere, torch.randn(2, *SHAPE)).is_meta


@long
@pytest.mark.parametrize("kind", ["ResNet", "ViT"])
def test_a_transformers_model(kind, tiny_transformer):
    model = tiny_transformer(kind)
    parts = assert_splits(model, lambda x: model(x).logits, 10, shape=(1, 8, 8))
    assert parts[1][0].head.startswith("classifier") and parts[1][0].training_graph().steps

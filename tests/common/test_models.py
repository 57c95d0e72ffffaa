import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from splitaudit_common.config import ModelConfig, Preprocessing
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.questions import Align
from splitaudit_common.models.alignment import align
from splitaudit_common.models.building import build_model
from splitaudit_common.models.cutting import TracedModel
from splitaudit_common.models.folding import notes_on
from splitaudit_common.models.half import Half, to_wire
from splitaudit_common.models.norms import statistics_layers
from splitaudit_common.models.pair import TwoModules
from splitaudit_common.models.recalibration import CalibrationPass
from splitaudit_common.models.sharing import Lane, SharedForward
from support import USER_MODEL, slow

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def halves(model, shape, cut, traced=None):
    traced = traced or TracedModel(model.eval(), shape)
    classes = tuple(map(str, range(traced.scores.shape[1])))
    config = ModelConfig(source="x", cut=cut, classes=classes, preprocessing=Preprocessing(shape=shape))
    both = [Half(config, side, traced=traced) for side in ("edge", "server")]
    return [
        (half, half.adopt({key: model.state_dict()[key] for key in half.layout.tensors})) for half in both
    ]


def recalibrated(parts, batches, estimator="ema"):
    passes = [
        CalibrationPass(half, [(state, True)], estimator, outputs=half.side == "edge")
        for half, state in parts
    ]
    for batch in batches:
        [(_, crossing)] = passes[0].feed(parts[0][0].from_wire([batch.clone()]))
        list(passes[1].feed(parts[1][0].from_wire(to_wire(crossing))))
    return {key: tensor for each in passes for key, tensor in each.result(0)[0].tensors.items()}


def by_plain_pytorch(model, batches):
    model = copy.deepcopy(model).eval()
    for layer in statistics_layers(model).values():
        layer.training = True
    for batch in batches:
        model(batch)
    return model.state_dict()


@slow
@pytest.mark.parametrize(
    ("name", "inside"),
    [
        ("resnet18", "layer2.0.bn1"),
        ("mobilenet_v3_small", "features.5.block.1"),
        ("efficientnet_b0", "features.2.1.block.0"),
        ("densenet121", "features.denseblock1.denselayer3.conv1"),
    ],
)
def test_torchvision_models_split_and_recalibrate_as_they_do_whole(name, inside):
    model, batches = build_model(name, {}, 10, 3), torch.randn(10, 3, 64, 64).split(6)
    # Untrained statistics would let the signal die out, and then any cut would seem right.
    for layer in statistics_layers(model).values():
        layer.momentum, layer.training = 0.9, True
    model(batches[0])
    traced = TracedModel(model.eval(), (3, 64, 64))
    top = [child for child, _ in model.named_children()]
    cuts = top[:-1] + [
        f"features.{child}" for child, _ in getattr(model, "features", nn.Module()).named_children()
    ]
    for cut in [*cuts, inside]:
        edge, server = traced.cut(cut)
        assert torch.equal(server.run(model, edge.run(model, [traced.sample.clone()]))[0], traced.scores), cut
    assert len(edge.outputs) > 1
    ours = recalibrated(halves(model, (3, 64, 64), inside, traced), batches)
    torch.testing.assert_close(ours, dict(by_plain_pytorch(model, batches)), rtol=1e-3, atol=1e-3)
    chosen = next(each for each in traced.options if each.layer == traced.choose_cut())
    assert chosen.edge_norms and chosen.server_norms and chosen.tensors == 1


def test_every_cut_of_a_users_model_gives_its_output():
    model, inputs = build_model(USER_MODEL, {"width": 4}, 4, 1), torch.randn(5, 1, 8, 8)
    traced = TracedModel(model, (1, 8, 8))
    assert {"stem.0", "block.bn", "wide"} <= {option.layer for option in traced.options}
    for option in traced.options:
        values = [inputs.clone()]
        for half, state in halves(model, (1, 8, 8), option.layer, traced):
            values = to_wire(half.graph.run(half.bind(state), half.from_wire(values)))
        torch.testing.assert_close(values[0], model(inputs))


class Subclassed(nn.BatchNorm2d):
    def forward(self, x):
        return F.relu(super().forward(x))


class Transposing(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


def around(norm, dimensions=2):
    conv = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}[dimensions]
    tail = [
        nn.Dropout(0.5),
        nn.Flatten(),
        nn.Linear(4 * 3**dimensions, 6),
        nn.BatchNorm1d(6),
        nn.Linear(6, 3),
    ]
    return nn.Sequential(conv(2, 4, 1), norm, *tail).eval()


@pytest.mark.parametrize(
    ("norm", "dimensions"),
    [
        (nn.BatchNorm1d(4), 1),
        (nn.BatchNorm2d(4, momentum=None), 2),
        (nn.BatchNorm3d(4, affine=False, momentum=0.3), 3),
        (nn.SyncBatchNorm(4), 2),
        (Subclassed(4), 2),
        (Transposing(3), 1),
        (nn.InstanceNorm2d(4, track_running_stats=True), 2),
    ],
    ids=str,
)
def test_each_kind_of_layer_recalibrates_as_in_plain_pytorch(norm, dimensions):
    model, shape = around(norm, dimensions), (2, *[3] * dimensions)
    batches = (torch.randn(21, *shape) * 2 + 1).split(8)
    torch.testing.assert_close(
        recalibrated(halves(model, shape, "1"), batches), dict(by_plain_pytorch(model, batches))
    )


def test_a_frozen_layer_has_statistics_and_its_affine_counts_as_weights():
    frozen, batches = around(FrozenBatchNorm2d(4)), torch.randn(16, 2, 3, 3).split(8)
    plain = copy.deepcopy(frozen)
    plain[1] = nn.BatchNorm2d(4)
    parts = halves(frozen, (2, 3, 3), "1")
    assert parts[0][0].layout.tensors["1.weight"].kind == "parameter"
    torch.testing.assert_close(
        recalibrated(parts, batches)["1.running_var"], by_plain_pytorch(plain, batches)["1.running_var"]
    )


def test_pooled_weighs_every_sample_the_same_and_forgets_the_old_statistics():
    model, inputs = around(nn.BatchNorm2d(4)), torch.randn(21, 2, 3, 3) + torch.arange(21.0).view(-1, 1, 1, 1)
    model[1].running_mean.fill_(100)
    tensors = recalibrated(halves(model, (2, 3, 3), "1"), inputs.split(10), "pooled")
    variance, mean = torch.var_mean(model[0](inputs), dim=(0, 2, 3))
    torch.testing.assert_close((tensors["1.running_mean"], tensors["1.running_var"]), (mean, variance))


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.branch, self.last = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 2)

    def forward(self, x):
        x = self.first(x)
        return self.last(x.add_(self.branch(x)))


def test_states_that_share_a_tensor_survive_a_step_that_works_in_place():
    (half, state), _ = halves(InPlace(), (3,), "first")[::-1]
    states = [state.replacing({"branch.bias": torch.full((3,), float(n))}) for n in range(3)]
    inputs = torch.randn(4, 3)
    shared = dict(SharedForward(half, [Lane(each, half.bind(each)) for each in states])([inputs.clone()]))
    for number, each in enumerate(states):
        assert torch.equal(shared[number][0], half.graph.run(half.bind(each), [inputs.clone()])[0])


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)

    def forward(self, x):
        if x.sum() > 0:
            x = x * 2
        return self.norm(x), x


class Back(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn, self.fc = nn.BatchNorm1d(3), nn.Linear(3, 2)

    def forward(self, x, skip):
        return self.fc(self.bn(x + skip))


def test_an_untraceable_model_is_told_its_line_and_works_as_two_modules():
    with pytest.raises(InputError, match=r"test_models\.py, line \d+, `if x\.sum\(\) > 0:`.*two modules"):
        TracedModel(Branching().eval(), (3,))
    model, batches = TwoModules((Branching(), Back())).eval(), torch.randn(12, 3).split(6)
    tensors = recalibrated(halves(model, (3,), "edge"), batches)
    assert {"norm.running_mean", "fc.weight"} <= set(tensors)
    torch.testing.assert_close(tensors, dict(by_plain_pytorch(model, batches)))


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(3, 50), nn.Linear(50, 2)

    def forward(self, x):
        return self.last(F.dropout(nn.ReLU()(self.first(x)), 0.5, self.training))


def test_functional_dropout_runs_in_training_and_not_in_evaluation():
    _, (half, state) = halves(Dropping(), (3,), "first")
    module, inputs = half.bind(state), [torch.ones(2, 50)]
    assert torch.equal(*(half.graph.run(module, inputs)[0] for _ in range(2)))
    assert not torch.equal(*(half.training_graph().run(module, inputs)[0] for _ in range(2)))


def test_a_side_with_no_statistics_says_so():
    (edge, _), (server, _) = halves(around(nn.Identity()), (2, 3, 3), "1")
    assert "no running statistics" in notes_on(edge)[0] and "folded" in notes_on(edge)[0]
    assert notes_on(server) == ()


@pytest.mark.parametrize(
    ("cut", "message"), [("blok2", "It has block2"), ("head", "leaves the server no weights")]
)
def test_a_bad_cut_is_explained(cut, message):
    with pytest.raises(InputError, match=message):
        TracedModel(build_model("compact-cnn", {}, 10, 3), (3, 32, 32)).cut(cut)


@pytest.mark.parametrize(("cut", "aligned"), [("2", ("1",)), ("3", ())])
def test_alignment_crosses_the_cut_or_says_that_it_did_not(cut, aligned):
    (edge, ours), (server, theirs) = halves(around(nn.BatchNorm2d(4)), (2, 3, 3), cut)
    question = Align(base=ours.id, target=ours.id)
    order = align(edge, ours, ours, question)[1].order
    scale = align(server, theirs, theirs, question.model_copy(update={"order": order}))[1].scale
    assert align(edge, ours, ours, question.model_copy(update={"scale": scale}))[1].layers == aligned


def test_statistics_of_a_large_batch_keep_their_precision():
    model = nn.Sequential(nn.BatchNorm2d(8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))
    inputs = torch.rand(128, 8, 64, 64).round(decimals=1) + 3
    tensors = recalibrated(halves(model, (8, 64, 64), "0"), [inputs], "pooled")
    exact = tuple(each.float() for each in torch.var_mean(inputs.double(), dim=(0, 2, 3)))
    torch.testing.assert_close(
        (tensors["0.running_var"], tensors["0.running_mean"]), exact, rtol=1e-4, atol=0
    )


@pytest.mark.parametrize("side", [8, 9])
def test_pooling_before_batchnorm_changes_no_bit_whatever_the_sign_of_gamma(side):
    settings = Preprocessing(shape=(3, side, side))
    half = Half(
        ModelConfig(source="compact-cnn", cut="block2", classes=("a", "b"), preprocessing=settings), "edge"
    )
    state = half.initialise(0)
    state = state.replacing(
        {"block1.bn.weight": torch.linspace(-1, 1, 32).round(decimals=1), "block1.bn.bias": torch.ones(32)}
    )
    module, inputs = half.bind(state), half.from_wire([torch.randn(5, 3, side, side)])
    assert sum(bool(step.action) for step in half.inference.steps) == 4
    with torch.no_grad():
        assert torch.equal(half.inference.run(module, inputs)[0], half.graph.run(module, inputs)[0])
        module.train()
        half.inference.run(module, inputs)
    assert module.block1.bn.num_batches_tracked == 1, "a module in training mode runs as it is written"


def test_states_of_a_model_in_two_modules_each_run_with_their_own_weights():
    _, (half, state) = halves(TwoModules((Branching(), Back())).eval(), (3,), "edge")
    states = [state.replacing({"fc.bias": torch.full((2,), float(n))}) for n in range(3)]
    inputs = half.sample_inputs()
    shared = dict(SharedForward(half, [Lane(each, half.bind(each)) for each in states])(inputs))
    for number, each in enumerate(states):
        assert torch.equal(shared[number][0], half.graph.run(half.bind(each), inputs)[0])


def test_another_thread_goes_on_serving_while_a_model_is_traced():
    serving, answers = nn.Linear(3, 2), []

    class Interrupted(nn.Sequential):
        def forward(self, x):
            with ThreadPoolExecutor(1) as pool:
                answers.append(pool.submit(serving, torch.ones(1, 3)).result())
            return super().forward(x)

    TracedModel(Interrupted(nn.Linear(3, 3), nn.Linear(3, 2)), (3,))
    assert all(torch.equal(answer, serving(torch.ones(1, 3))) for answer in answers)

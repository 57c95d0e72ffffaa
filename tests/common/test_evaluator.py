import gc
import threading

import pytest
import torch
from torch import nn
from torchvision.models.resnet import BasicBlock

from speed.resnet import resnet20
from splitaudit_common.config import ModelConfig, Preprocessing
from splitaudit_common.errors import OutageError, OverBudgetError
from splitaudit_common.models.cutting import TracedModel
from splitaudit_common.models.half import Half
from splitaudit_common.models.sharing import Lane, SharedForward
from splitaudit_common.node.budget import Budget
from splitaudit_common.rpc.channels import is_on_this_machine
from splitaudit_common.runtimes import evaluator
from splitaudit_common.runtimes.evaluator import Evaluator
from splitaudit_common.states.state import State

SHAPE = (3, 8, 8)


@pytest.fixture(autouse=True)
def small_chunks_on_two_threads(monkeypatch):
    monkeypatch.setattr(evaluator, "CHUNK_BYTES", 4 << 10)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    torch.set_num_threads(threads)


def network(*middle):
    first = (nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())
    return nn.Sequential(*first, *middle, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 10))


def half_of(model, cut, side):
    classes, preprocessing = tuple("0123456789"), Preprocessing(shape=SHAPE)
    config = ModelConfig(source="x", cut=cut, classes=classes, preprocessing=preprocessing)
    half = Half(config, side, traced=TracedModel(model.eval(), SHAPE))
    return half, half.adopt({key: model.state_dict()[key] for key in half.layout.tensors})


def lanes_of(half, state, count=3):
    """States with statistics, scales and shifts of their own, some of the scales negative."""

    def other(key, tensor):
        return torch.rand_like(tensor) + 0.5 if key.endswith("_var") else torch.randn_like(tensor)

    vectors = {key: t for key, t in state.tensors.items() if t.ndim == 1}
    states = [state.replacing({key: other(key, t) for key, t in vectors.items()}) for _ in range(count)]
    return [Lane(each, half.bind(each)) for each in states]


def inputs_for(half, samples=21):
    return half.from_wire([torch.randn(samples, *each.shape[1:]) for each in half.sample_inputs()])


def copies(inputs):
    return [each.clone() for each in inputs]


def assert_as_written(half, lanes, measure, inputs):
    found = dict(measure(copies(inputs)))
    for number, lane in enumerate(lanes):
        for ours, theirs in zip(found[number], half.graph.run(lane.module, copies(inputs)), strict=True):
            assert (ours - theirs).abs().max() <= 1e-5 * theirs.abs().max()


class ReadTwice(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)
        self.third, self.own = nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(4)

    def forward(self, x):
        both = self.norm(self.first(x)) + self.norm(self.second(x))
        kept = self.own(self.third(both))
        return torch.relu(kept) + kept + x.mean((2, 3), keepdim=True)


MODELS = {
    "resnet": (resnet20, "layer2.0.bn1"),
    "torchvision": (lambda: network(BasicBlock(4, 4), BasicBlock(4, 4), BasicBlock(4, 4)), "3"),
    "values and layers that are used twice": (lambda: network(ReadTwice(), ReadTwice(), ReadTwice()), "3"),
}


@pytest.mark.parametrize("side", ["edge", "server"])
@pytest.mark.parametrize("name", MODELS)
def test_a_batch_in_chunks_gives_what_the_model_gives(name, side):
    half, state = half_of(MODELS[name][0](), MODELS[name][1], side)
    lanes = lanes_of(half, state)
    measure = Evaluator(half, lanes)
    for samples in (21, 3, 1):
        assert_as_written(half, lanes, measure, inputs_for(half, samples))
    assert measure.chunked


@pytest.mark.parametrize("name", MODELS)
def test_working_in_place_changes_no_bit_and_no_input(name):
    half, state = half_of(MODELS[name][0](), MODELS[name][1], "server")
    lanes, inputs = lanes_of(half, state), inputs_for(half)
    plain, given = [half.inference.run(lane.module, copies(inputs)) for lane in lanes], copies(inputs)
    assert half.measuring != half.inference
    assert all(torch.equal(found[0], plain[lane][0]) for lane, found in SharedForward(half, lanes)(given))
    assert all(map(torch.equal, given, inputs))


def test_a_model_that_mixes_its_samples_takes_batches_whole():
    half, state = half_of(network(nn.BatchNorm2d(4, track_running_stats=False), nn.ReLU()), "1", "server")
    lanes = lanes_of(half, state)
    measure = Evaluator(half, lanes)
    assert_as_written(half, lanes, measure, inputs_for(half))
    assert measure.chunked is False


def test_a_state_that_depends_on_rounding_is_measured_as_it_is_served():
    """The bias swamps the signal in float32, and the mean takes the bias away. Folded, the signal stays."""
    half, state = half_of(network(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)), "0", "server")
    state = state.replacing({key: torch.full((4,), 2.0**30) for key in ("3.bias", "4.running_mean")})
    lanes, inputs = [Lane(state, half.bind(state))], inputs_for(half)
    inputs[0][:4] = -1  # so that the first samples show nothing
    assert_as_written(half, lanes, Evaluator(half, lanes), inputs)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.fc = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1), nn.Linear(4, 10)
        self.shares = nn.Parameter(torch.zeros(2))

    def forward(self, x):
        x, shares = self.a(x), self.shares.softmax(0)
        y = self.b(x)
        return self.fc((shares[0] * x + shares[1] * y).mean((2, 3)))


def test_a_constant_that_crosses_the_cut_is_not_taken_for_a_batch():
    model, images = Mixture(), torch.randn(21, *SHAPE)
    values = [images.clone()]
    for half, state in (half_of(model, "b", side) for side in ("edge", "server")):
        [(_, values)] = Evaluator(half, [Lane(state, half.bind(state))])(half.from_wire(values))
    torch.testing.assert_close(values[0], model(images))


def test_nan_in_a_later_batch_still_shows():
    half, state = half_of(resnet20(), "layer2.0.bn1", "server")
    measure, spoilt = Evaluator(half, lanes_of(half, state, 1)), inputs_for(half)
    list(measure(inputs_for(half)))
    for each in spoilt:
        each[7] = torch.nan
    [(_, [scores])] = measure(spoilt)
    assert measure.chunked and scores.isnan().any(1).nonzero().tolist() == [[7]]


def test_states_and_their_modules_hold_equal_tensors_once():
    half, state = half_of(resnet20(), "layer2.0.bn1", "server")
    key, changed = "layer3.0.conv1.weight", "fc.bias"
    twin = State(state.manifest, {name: tensor.clone() for name, tensor in state.tensors.items()})
    first, second = half.sharing(state), half.sharing(twin.replacing({changed: torch.ones(10)}))
    assert first.tensors[key] is second.tensors[key] and second.tensors[changed].eq(1).all()
    modules = [half.bind(first), half.bind(second), half.bind(first, private=True)]
    one, other, private = (module.get_parameter(key).data_ptr() for module in modules)
    assert one == other != private
    del state, twin, first, second, modules
    gc.collect()
    assert not half._running and not half._stored  # a purge leaves nothing behind


def test_a_job_is_split_only_where_that_frees_memory():
    budget = Budget(10)
    budget.refuse_if_fewer_fit(10 << 20, 1 << 20)
    budget.refuse_if_fewer_fit(50 << 20, 49 << 20)
    with pytest.raises(OverBudgetError, match="11 MiB"):
        budget.refuse_if_fewer_fit(11 << 20, 9 << 20)


def test_jobs_that_do_not_fit_together_take_turns():
    budget, entered = Budget(10), threading.Event()

    def second():
        with budget.taking(50 << 20, lambda: True):
            entered.set()

    with budget.taking(6 << 20, lambda: True), budget.taking(4 << 20, lambda: True):
        threading.Thread(target=second).start()
        with pytest.raises(OutageError), budget.taking(1, lambda: False):
            pass
        assert not entered.is_set()
    assert entered.wait(30)


@pytest.mark.parametrize(
    ("address", "local"),
    [
        ("127.0.0.1:50051", True),
        ("ipv4:127.0.0.1:4242", True),
        ("ipv6:%5B::1%5D:4242", True),
        ("localhost:1", True),
        ("ipv4:10.0.0.127:4242", False),
        ("127.example.org:1", False),
        ("server:50051", False),
    ],
)
def test_which_peers_share_the_machine(address, local):
    assert is_on_this_machine(address) == local

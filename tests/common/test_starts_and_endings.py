import pytest
import torch

from splitaudit_common.config import ModelConfig, Preprocessing
from splitaudit_common.evidence.questions import Initialise
from splitaudit_common.models.half import Half
from splitaudit_common.node.derivations import initialised
from support import VARIED


def half(name, side="server", cut="first", **arguments):
    source, shape = (name, (3, 32, 32)) if name == "resnet18" else (f"{VARIED}:{name}", (1, 8, 8))
    config = ModelConfig(
        source=source,
        arguments=arguments,
        cut=cut,
        classes=tuple("0123456789"),
        preprocessing=Preprocessing(shape=shape),
    )
    return Half(config, side)


def unseeded(half):
    return half.unseeded(half.initialise(0), 0)


@pytest.mark.parametrize(
    ("ending", "found"),
    [("", ""), ("gated", ""), ("softmax", "softmax"), ("log_softmax", "log_softmax"), ("sigmoid", "sigmoid"),
     ("log of softmax", "softmax")],
)  # fmt: skip
def test_a_last_softmax_or_sigmoid_is_found(ending, found):
    assert half("Plain", ending=ending).squashing == found


def test_it_is_found_inside_a_half_that_is_never_traced():
    assert half("halves", cut="edge").squashing == "softmax"


def test_tensors_that_the_code_loads_are_named_and_constants_are_not(tmp_path):
    assert unseeded(half("Plain", "edge")) == unseeded(half("Plain")) == ()
    torch.save(torch.nn.Linear(64, 48).state_dict(), tmp_path / "first.pt")
    assert unseeded(half("Plain", "edge", weights=str(tmp_path / "first.pt"))) == (
        "first.weight",
        "first.bias",
    )


def test_seeded_noise_does_not_make_fixed_weights_clean():
    assert unseeded(half("perturbed")) == ("second.weight",)


def test_a_usual_architecture_starts_clean():
    assert unseeded(half("resnet18", "edge", cut="layer2")) == ()


def test_weights_that_appear_after_the_node_started_are_noticed(tmp_path):
    edge = half("Plain", "edge", weights=str(tmp_path / "first.pt"))
    assert initialised(edge, Initialise()).event == "derive"
    torch.save(torch.nn.Linear(64, 48).state_dict(), tmp_path / "first.pt")
    assert initialised(edge, Initialise()).event == "import"

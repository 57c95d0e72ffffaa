"""Samples reach a model as its own processor, or its own code, would have them."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from splitaudit import InputError, Setup
from splitaudit.provision.shaping import shaping_of
from splitaudit_common.config import Preprocessing
from splitaudit_common.documents import read_toml, write_toml
from splitaudit_common.evidence.description import DataOutline
from splitaudit_common.models.hugging_face import Published
from splitaudit_edge.data.source import from_array
from splitaudit_edge.preprocessing import fit, to_inputs
from support import slow

PHOTO = Image.fromarray(np.random.RandomState(0).randint(0, 256, (45, 70, 3), np.uint8))
COLOUR = nn.Conv2d(3, 2, 1)
SQUARE = {"height": 16, "width": 16}


def outline(shape, **more):
    return DataOutline(classes=("a", "b"), train=(1, 1), test=(1, 1), shape=shape, **{"ready": False} | more)


def inputs_of(sample, settings):
    return torch.from_numpy(to_inputs(fit(sample, settings)[None].copy(), settings)[0])


def published(name, **settings):
    import transformers

    return Published((), (), getattr(transformers, f"{name}ImageProcessor")(**settings))


@slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("MobileViT", {"size": {"shortest_edge": 21}, "crop_size": SQUARE}),
        ("EfficientNet", {"size": SQUARE, "rescale_offset": True}),
        ("ConvNext", {"size": {"shortest_edge": 16}}),
        ("ViT", {"size": SQUARE, "do_rescale": False}),
    ],
)
def test_a_node_gives_the_inputs_that_the_models_own_processor_does(name, settings, tmp_path):
    own = published(name, **settings)
    write_toml(shaping_of(Setup(model="hf:x"), outline((3, 9, 9)), COLOUR, own).preprocessing, tmp_path / "a")
    expected = own.processor(PHOTO, return_tensors="pt").pixel_values[0]
    got = inputs_of(PHOTO, read_toml(Preprocessing, tmp_path / "a"))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@slow
def test_options_replace_only_their_own_part_of_a_processor():
    own = published("MobileViT", size={"shortest_edge": 21}, crop_size=SQUARE)
    resized = shaping_of(Setup(model="hf:x", resize=(8, 8)), None, COLOUR, own).preprocessing
    assert (resized.shape, resized.processor, resized.bgr) == ((3, 8, 8), None, True)
    scaled = shaping_of(Setup(model="hf:x", mean=(0.5,)), None, COLOUR, own).preprocessing
    assert scaled.processor and (scaled.shape, scaled.mean, scaled.bgr) == ((3, 16, 16), (0.5,), True)
    uncropped = published("MobileViT", do_center_crop=False, size={"shortest_edge": 21})
    with pytest.raises(InputError, match=r"many sizes.*--resize"):
        shaping_of(Setup(model="hf:x"), None, COLOUR, uncropped)


@slow
def test_a_timm_model_gets_its_own_configuration():
    import timm

    model = timm.create_model("test_vit")
    settings = shaping_of(Setup(model="timm:test_vit"), outline((3, 9, 9)), model).preprocessing
    expected = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(PHOTO)
    torch.testing.assert_close(inputs_of(PHOTO, settings), expected)


@pytest.mark.parametrize(
    ("shape", "channels", "moved"),
    [
        ((1, 16, 3), 1, False),
        ((5, 16, 3), 5, False),
        ((8, 8, 3), 3, True),
        ((8, 8, 13), 13, True),
        ((3, 8, 3), 3, False),
    ],
)
def test_an_arrays_axes_are_moved_only_if_the_model_cannot_take_it_as_it_is(shape, channels, moved):
    array = np.random.RandomState(0).rand(*shape)
    settings, _ = shaping_of(Setup(model="net.py:Net"), outline(shape, ready=True), nn.Conv2d(channels, 2, 1))
    expected = torch.tensor(array.transpose(2, 0, 1) if moved else array).float()
    assert torch.equal(inputs_of(from_array(array), settings), expected)


@pytest.mark.parametrize(("options", "divisor"), [({}, 255), ({"pixel_range": (0, 1)}, 1)])
def test_uint8_is_pixels_in_any_shape_unless_the_user_says_otherwise(options, divisor):
    volume = np.arange(64, dtype=np.uint8).reshape(1, 4, 4, 4)
    seen = outline(volume.shape, ready=True, eight_bits=True)
    settings, notes = shaping_of(Setup(model="net.py:Net", **options), seen, nn.Conv3d(1, 2, 1))
    assert torch.equal(inputs_of(from_array(volume), settings), torch.tensor(volume) / divisor)
    assert bool(notes) == (divisor == 255)
    # A site that was made without the setting must go on knowing its records by the same hashes.
    assert np.array_equal(fit(volume, Preprocessing(shape=volume.shape)), volume.astype(np.float32))


@pytest.mark.parametrize("options", [{"edges": 0}, {"resize": (0,)}, {"modle": "resnet18"}])
def test_bad_options_are_an_input_error(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Setup(**options)

"""Decides how samples become a model's inputs, where the user has not said."""

import copy
import json
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from splitaudit.provision.options import Setup
from splitaudit_common.config import Preprocessing, Processor, SequenceKind
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.description import DataOutline
from splitaudit_common.models import compact, encoders
from splitaudit_common.models.building import is_from_a_zoo
from splitaudit_common.models.failures import runs_on
from splitaudit_common.models.hugging_face import Published
from splitaudit_common.pictures import processors
from splitaudit_common.user_code import HUGGING_FACE, TIMM

if TYPE_CHECKING:
    from splitaudit_common.models.onnx_files.reading import Described

CIFAR = ((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616))
IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


class Shaping(NamedTuple):
    preprocessing: Preprocessing
    notes: list[str]  # These tell of the choices that were made for the user.


def usual_axes(outline: DataOutline) -> tuple[int, ...]:
    """Returns the samples' shape with channels first, where no model says which axis those are."""
    shape = outline.shape
    are_last = outline.ready and len(shape) == 3 and shape[2] in (1, 3) and shape[0] not in (1, 3)
    return (shape[2], *shape[:2]) if are_last else shape


def _for_arrays(setup: Setup, outline: DataOutline, model: nn.Module | None) -> Shaping:
    if setup.resize or setup.crop:
        raise InputError("--resize and --crop work on images, but this data is arrays of numbers")
    shape, notes = outline.shape, []
    if model is None or setup.model == compact.NAME:
        shape = usual_axes(outline)
    elif len(shape) == 3:
        trial, moved = copy.deepcopy(model), (shape[2], *shape[:2])
        trial.eval()
        shape = moved if not runs_on(trial, shape) and runs_on(trial, moved) else shape
    if shape != outline.shape:
        notes.append(f"The samples' last axis is moved first, since the model takes {shape}.")
    if outline.eight_bits and not setup.pixel_range:
        notes.append(
            "The samples are uint8, so they are divided by 255. To keep them, give --pixel-range 0,1."
        )
    scale = setup.pixel_range or ((0, 255) if outline.eight_bits else None)
    settings = setup.preprocessing(shape=shape, mean=setup.mean, std=setup.std, array_range=scale)
    return Shaping(settings.replacing(exif=False), notes)


def _for_sequences(setup: Setup, kind: SequenceKind) -> Shaping:
    options = ("resize", "crop", "mean", "std", "alpha", "pixel_range", "marks")
    if given := [name for name in options if getattr(setup, name)]:
        raise InputError(
            f"--{given[0].replace('_', '-')} is for images and arrays, and the model takes {kind}"
        )
    most = (
        f"{encoders.MOST_TOKENS} tokens, or its own limit,"
        if kind == "text"
        else f"{encoders.MOST_SECONDS} seconds"
    )
    return Shaping(
        Preprocessing(shape=(1,), sequence=kind), [f"The model is given at most {most} of a sample."]
    )


def require_a_model_for(outline: DataOutline, setup: Setup, published: Published | None) -> None:
    """Refuses a model that reads another kind of input than the data holds."""
    takes, has = published.sequence if published else None, outline.sequence
    if has and has != takes:
        example = "sentence-transformers/all-MiniLM-L6-v2" if has == "text" else "facebook/wav2vec2-base-960h"
        raise InputError(f"the data is {has}, which needs a model for it, such as --model hf:{example}")
    if takes and not has:
        raise InputError(
            f"the model takes {takes}, but the data is {'numbers' if outline.ready else 'images'}"
        )
    if (
        len(outline.shape) == 1
        and outline.ready
        and (setup.model == compact.NAME or is_from_a_zoo(setup.model))
    ):
        raise InputError(
            f"the data is rows of numbers. Give --model {compact.PERCEPTRON}, or a model of your own."
        )


def _timm_processor(settings: dict[str, Any]) -> Processor:
    return Processor(name=processors.TIMM, settings=json.dumps(settings))


def _published_processor(
    setup: Setup, model: nn.Module | None, published: Published | None, channels: int
) -> tuple[Processor, processors.Transform | None] | None:
    """Returns the model's own processor as a node stores it, and as transformers loaded it."""
    if published and published.processor:
        own = published.processor
        if hasattr(own, "data_config"):  # transformers wraps timm's models.
            return _timm_processor(own.data_config), processors.of_transformers(own)
        return Processor(name=type(own).__name__, settings=own.to_json_string()), processors.of_transformers(
            own
        )
    if setup.model.startswith(TIMM) and model is not None:
        from timm.data.config import resolve_model_data_config

        settings = resolve_model_data_config(model, {"img_size": setup.arguments.get("img_size")})  # type: ignore[no-untyped-call]
        if settings["input_size"][0] == channels:
            return _timm_processor(settings), None
    return None


def _channels(outline: DataOutline | None, model: nn.Module | None) -> int:
    """Grey images feed a colour model, and the reverse. The stem need not be the first layer declared."""
    widths = [
        layer.in_channels for layer in (model.modules() if model else ()) if isinstance(layer, nn.Conv2d)
    ]
    return next((width for width in widths if width in (1, 3)), outline.shape[0] if outline else 3)


def _own_framing(
    setup: Setup, outline: DataOutline | None, channels: int, built_for: tuple[int, ...]
) -> Shaping:
    usual = (224, 224) if is_from_a_zoo(setup.model) else (32, 32)
    size = setup.crop or setup.resize or built_for or (outline.shape[1:] if outline else usual)
    resize, notes = setup.resize, []
    if outline and setup.crop and not resize:
        resize = (min(outline.shape[1:]),)
        notes.append(
            f"Before the crop, each image's shorter side is made {resize[0]}; change that with --resize."
        )
    elif built_for and not (setup.crop or resize):
        resize = (size[0], size[-1])
    return Shaping(setup.preprocessing(shape=(channels, size[0], size[-1]), resize=resize), notes)


def _usual_scaling(setup: Setup, framing: Shaping) -> Shaping:
    settings, notes = framing
    if setup.mean or setup.std:
        return Shaping(settings.replacing(mean=setup.mean, std=setup.std), notes)
    is_colour = settings.shape[0] == 3
    if setup.model == compact.NAME:
        return Shaping(settings.replacing(mean=CIFAR[0], std=CIFAR[1]) if is_colour else settings, notes)
    using = "scaled to 0..1 and not normalised"
    if is_colour and is_from_a_zoo(setup.model) and not setup.model.startswith(HUGGING_FACE):
        settings, using = (
            settings.replacing(mean=IMAGENET[0], std=IMAGENET[1]),
            "normalised with ImageNet's mean and std",
        )
    return Shaping(settings, [*notes, f"Images are {using}; change that with --mean and --std."])


def shaping_of(
    setup: Setup,
    outline: DataOutline | None,
    model: nn.Module | None,
    published: Published | None = None,
    in_file: "Described | None" = None,
) -> Shaping:
    """Returns the preprocessing. Options come first, then the model's own processor, and then the data."""
    if published and published.sequence:
        return _for_sequences(setup, published.sequence)
    if outline and outline.sequence:
        raise InputError(f"marks are for images and arrays, and the data is {outline.sequence}")
    if in_file and in_file.preprocessing and not (setup.resize or setup.crop or setup.mean or setup.std):
        return Shaping(in_file.preprocessing, ["The samples are prepared as the ONNX file says."])
    if outline and outline.ready:
        return _for_arrays(setup, outline, model)
    if in_file and len(in_file.shape) == 3:
        fixed = in_file.shape[1:] if all(in_file.shape[1:]) else ()
        return _usual_scaling(setup, _own_framing(setup, outline, in_file.shape[0] or 3, fixed))
    channels = _channels(outline, model)
    framing = _own_framing(setup, outline, channels, published.size if published else ())
    found = _published_processor(setup, model, published, channels)
    if found is None:
        return _usual_scaling(setup, framing)

    processor, original = found
    own = processors.own_processor(processor, channels)
    size, (settings, notes) = own.checked_size(original or own.transform), framing
    if size is None and not (setup.resize or setup.crop):
        raise InputError(
            f"the model's processor, {own.name}, gives images of many sizes. Choose one with --resize."
        )
    if size and not (setup.resize or setup.crop):
        settings = settings.replacing(shape=(channels, *size), resize=(), processor=processor)
        notes.append(
            f"The model's own processor makes each image {size[0]}×{size[1]}; change that with --resize."
        )
    if setup.mean or setup.std:
        return Shaping(settings.replacing(mean=setup.mean, std=setup.std, bgr=own.bgr), notes)
    mean, std = (",".join(map(str, values)) for values in (own.mean, own.std))
    notes.append(f"Its processor scales images as --mean {mean} --std {std} do{', in BGR order' * own.bgr}.")
    return Shaping(settings.replacing(mean=own.mean, std=own.std, bgr=own.bgr), notes)

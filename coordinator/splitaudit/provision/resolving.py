"""Fills in what the user left out: the classes, the input's shape, its normalisation and the cut."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from torch import nn

from splitaudit.provision.options import Setup
from splitaudit_common.config import DataConfig, ModelConfig, Preprocessing, Side
from splitaudit_common.documents import D, parse
from splitaudit_common.errors import InputError, SplitAuditError, listing
from splitaudit_common.evidence.description import DataOutline, Marking, Outlining
from splitaudit_common.models import compact
from splitaudit_common.models.building import build_model, is_from_a_zoo
from splitaudit_common.models.cutting import TracedModel
from splitaudit_common.models.half import Half
from splitaudit_common.models.hugging_face import Published, read_published
from splitaudit_common.models.outputs import usual_place
from splitaudit_common.names import find_name, folded
from splitaudit_common.user_code import HUGGING_FACE

ANY_IMAGE = (3, 1, 1)  # This stands in until the model's input shape is known.
CIFAR = ((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616))
IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def child_environment() -> dict[str, str]:
    # `python -m` would let the user's own server.py or random.py shadow a module that we import.
    return os.environ | {"PYTHONSAFEPATH": "1"}


def ask_data_reader(module: str, asked: Outlining | Marking, kind: type[D]) -> D:
    """Runs a module of the edge's in a process of its own, so that the coordinator never holds a sample."""
    command = [sys.executable, "-m", f"splitaudit_edge.{module}", asked.model_dump_json()]
    process = subprocess.run(command, stdout=subprocess.PIPE, env=child_environment(), check=False)
    if process.returncode == InputError.exit_code:
        raise InputError(process.stdout.decode(errors="replace").strip())
    if process.returncode:
        raise SplitAuditError(f"reading {asked.data.source} failed with exit code {process.returncode}")
    return parse(kind, process.stdout, "the answer of the process that reads the data")


def outline_of(
    data: DataConfig, need_test: bool = True, settings: Preprocessing | None = None, sheet: Path | None = None
) -> DataOutline:
    settings = settings or Preprocessing(shape=ANY_IMAGE)
    asked = Outlining(data=data, need_test=need_test, preprocessing=settings, sheet=sheet)
    return ask_data_reader("outline", asked, DataOutline)


def first_look(setup: Setup, source: str | Path, need_test: bool = True, strict: bool = True) -> DataOutline:
    data = setup.data_config(source).replacing(strict=strict)
    return outline_of(data, need_test, setup.preprocessing(shape=ANY_IMAGE))


@dataclass(frozen=True)
class Resolved:
    """Holds a model's complete configuration, with the traced model from which its halves are cut."""

    config: ModelConfig
    traced: TracedModel
    notes: tuple[str, ...]  # These tell of the choices that were made for the user.

    def halves(self) -> dict[Side, Half]:
        return {side: Half(self.config, side, traced=self.traced) for side in get_args(Side)}


def _shape(setup: Setup, outline: DataOutline | None, model: nn.Module) -> tuple[int, ...]:
    if outline and outline.ready:
        if setup.resize or setup.crop:
            raise InputError("--resize and --crop work on images, but this data is arrays of numbers")
        return outline.shape
    usual = (3, 224, 224) if is_from_a_zoo(setup.model) else (3, 32, 32)
    channels, *size = outline.shape if outline else usual
    # Grey images feed a colour model, and the reverse. The stem need not be the first layer declared.
    widths = [module.in_channels for module in model.modules() if isinstance(module, nn.Conv2d)]
    channels = next((width for width in widths if width in (1, 3)), channels)
    given = setup.crop or setup.resize or size
    return (channels, given[0], given[-1])


def _resize(setup: Setup, outline: DataOutline | None) -> tuple[int, ...]:
    return (min(outline.shape[1:]),) if outline and setup.crop and not setup.resize else setup.resize


def preprocessing_for_any_model(setup: Setup, outline: DataOutline) -> Preprocessing:
    """Returns how the samples are prepared if no model asks for other channels, without normalising them."""
    return setup.preprocessing(shape=_shape(setup, outline, nn.Module()), resize=_resize(setup, outline))


def _as_published(setup: Setup, published: Published, outline: DataOutline | None) -> tuple[Setup, list[str]]:
    """Fills in a Hugging Face model's own classes and preprocessing, where the user left them out."""
    defaults: dict[str, Any] = {}
    in_data = outline.classes if outline else ()
    if not setup.classes and all(find_name(name, published.classes) is not None for name in in_data):
        defaults["classes"] = published.classes
    images = not (outline and outline.ready)
    if images and not (setup.resize or setup.crop) and published.size:
        size = (published.size[0], published.size[-1])
        defaults |= {"resize": published.resize, "crop": size} if published.resize else {"resize": size}
    if images and not (setup.mean or setup.std) and published.mean:
        defaults |= {"mean": published.mean, "std": published.std}
    options = [
        f"--{name} {','.join(map(str, value))}" for name, value in defaults.items() if name != "classes"
    ]
    notes = [f"The model's files give {' '.join(options)}. Resizing is always bilinear."] if options else []
    return setup.model_copy(update=defaults), notes


def _classes_that_fit(traced: TracedModel, outline: DataOutline) -> tuple[str, ...]:
    """Returns the classes that fit the number of the model's outputs.

    Labels that are numbers may be the outputs' positions, or be codes such as 1 to 10.
    """
    width, classes = traced.scores.shape[1], outline.classes
    if width == len(classes) or not all(name.isdecimal() for name in classes):
        return classes
    used = tuple(
        name for name, *counts in zip(classes, outline.train, outline.test, strict=True) if any(counts)
    )
    if width == len(used):
        return used
    return tuple(map(str, range(width))) if width == max(map(int, classes)) + 1 else classes


def _normalisation(setup: Setup, images: bool, channels: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    if setup.mean or setup.std or not images or channels != 3:
        return setup.mean, setup.std
    zoo = is_from_a_zoo(setup.model) and not setup.model.startswith(HUGGING_FACE)
    return CIFAR if setup.model == compact.NAME else IMAGENET if zoo else ((), ())


def _about_outputs(traced: TracedModel, classes: tuple[str, ...]) -> list[str]:
    notes = []
    if len(traced.outputs) > 1:
        opening = (
            f"The scores are the model's output {traced.ending.place}, of {listing(list(traced.outputs))}"
        )
        notes.append(f"{opening}; choose another with --output.")
    if traced.ending.one_logit:
        above = "one half" if traced.ending.squashed else "zero"
        notes.append(f"The model gives one score. Above {above} it means the class {(classes or '01')[1]}.")
    return notes


def resolve(setup: Setup, outline: DataOutline | None) -> Resolved:
    setup, notes = setup.model_copy(update={"model": setup.source}), list[str]()
    if setup.model.startswith(HUGGING_FACE):
        setup, notes = _as_published(setup, read_published(setup.model.removeprefix(HUGGING_FACE)), outline)
    classes = setup.classes or (outline.classes if outline else ())
    if len(classes) == 1 or len({folded(name) for name in classes}) < len(classes):
        raise InputError("a classifier needs two or more classes, with different names")
    model = build_model(setup.model, setup.arguments, len(classes) or 10, outline.shape[0] if outline else 3)
    shape = _shape(setup, outline, model)
    traced = TracedModel(model, shape, len(classes) or None, setup.output)
    if outline and not setup.classes:
        classes = _classes_that_fit(traced, outline)
    images = not (outline and outline.ready)
    setup = setup if images else setup.model_copy(update={"exif": False})
    mean, std = _normalisation(setup, images, shape[0])
    cut = setup.cut or (compact.CUT if setup.model == compact.NAME else traced.choose_cut())
    notes += _about_outputs(traced, classes)
    if not setup.cut and setup.model != compact.NAME:
        notes.append(f"Cutting after {cut}; choose another layer with --cut.")
    if outline and images and not (setup.mean or setup.std) and setup.model != compact.NAME:
        using = "normalised with ImageNet's mean and std" if mean else "scaled to 0..1 and not normalised"
        notes.append(f"Images are {using}; change that with --mean and --std.")
    if (resize := _resize(setup, outline)) != setup.resize:
        notes.append(
            f"Before the crop, each image's shorter side is made {resize[0]}; change that with --resize."
        )
    config = ModelConfig(
        source=setup.model,
        arguments=setup.arguments,
        cut=cut,
        output="" if traced.ending.place == usual_place(traced.outputs) else traced.ending.place,
        classes=classes or tuple(map(str, range(traced.scores.shape[1]))),
        preprocessing=setup.preprocessing(shape=shape, resize=resize, mean=mean, std=std),
    )
    return Resolved(config, traced, tuple(notes))


def resolve_loosely(setup: Setup) -> tuple[Resolved, DataOutline | None]:
    """Resolves a setup only to look at the model, which needs no data and no test split."""
    outline = first_look(setup, setup.data, need_test=False) if setup.data else None
    return resolve(setup, outline), outline

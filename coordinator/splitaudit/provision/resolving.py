"""Fills in what the user left out: the classes, the input's shape, its normalisation and the cut."""

import os
import subprocess
import sys
from dataclasses import dataclass
from typing import get_args

from torch import nn

from splitaudit.provision.options import Setup
from splitaudit_common.config import DataConfig, ModelConfig, Preprocessing, Side
from splitaudit_common.documents import checked, parse
from splitaudit_common.errors import InputError, SplitAuditError
from splitaudit_common.evidence.description import DataOutline
from splitaudit_common.models import compact
from splitaudit_common.models.building import build_model, is_from_a_zoo
from splitaudit_common.models.cutting import TracedModel
from splitaudit_common.models.half import Half
from splitaudit_common.names import folded

CIFAR = ((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616))
IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def child_environment() -> dict[str, str]:
    # `python -m` would let the user's own server.py or random.py shadow a module that we import.
    return os.environ | {"PYTHONSAFEPATH": "1"}


def outline_of(data: DataConfig, need_test: bool = True) -> DataOutline:
    command = [sys.executable, "-m", "splitaudit_edge.outline", data.model_dump_json(), str(int(need_test))]
    done = subprocess.run(command, stdout=subprocess.PIPE, env=child_environment(), check=False)
    if done.returncode == InputError.exit_code:
        raise InputError(done.stdout.decode(errors="replace").strip())
    if done.returncode:
        raise SplitAuditError(f"reading {data.source} failed with exit code {done.returncode}")
    return parse(DataOutline, done.stdout, "the outline of the data")


@dataclass(frozen=True)
class Resolved:
    config: ModelConfig
    traced: TracedModel
    notes: tuple[str, ...]  # the choices that were made for the user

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


def _normalisation(setup: Setup, images: bool, channels: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    if setup.mean or setup.std or not images or channels != 3:
        return setup.mean, setup.std
    return CIFAR if setup.model == compact.NAME else IMAGENET if is_from_a_zoo(setup.model) else ((), ())


def resolve(setup: Setup, outline: DataOutline | None) -> Resolved:
    classes = setup.classes or (outline.classes if outline else ())
    if len(classes) == 1 or len({folded(name) for name in classes}) < len(classes):
        raise InputError("a classifier needs two or more classes, with different names")
    model = build_model(setup.model, setup.arguments, len(classes) or 10, outline.shape[0] if outline else 3)
    shape = _shape(setup, outline, model)
    traced = TracedModel(model, shape)
    images = not (outline and outline.ready)
    mean, std = _normalisation(setup, images, shape[0])
    cut = setup.cut or (compact.CUT if setup.model == compact.NAME else traced.choose_cut())
    notes = []
    if not setup.cut and setup.model != compact.NAME:
        notes.append(f"Cutting after {cut}; choose another layer with --cut.")
    if outline and images and not (setup.mean or setup.std) and setup.model != compact.NAME:
        using = "normalised with ImageNet's mean and std" if mean else "scaled to 0..1 and not normalised"
        notes.append(f"Images are {using}; change that with --mean and --std.")
    resize = setup.resize
    if outline and setup.crop and not resize:
        resize = (min(outline.shape[1:]),)
        notes.append(
            f"Before the crop, each image's shorter side is made {resize[0]}; change that with --resize."
        )
    if traced.scores.shape[1] < 2:
        raise InputError("the model has one output, but an audit needs a score for each class")
    config = ModelConfig(
        source=setup.model,
        arguments=setup.arguments,
        cut=cut,
        classes=classes or tuple(map(str, range(traced.scores.shape[1]))),
        preprocessing=checked(Preprocessing, shape=shape, resize=resize, mean=mean, std=std),
    )
    return Resolved(config, traced, tuple(notes))


def resolve_loosely(setup: Setup) -> tuple[Resolved, DataOutline | None]:
    """For a look at the model, which needs no data and no test split."""
    outline = outline_of(setup.data_config(setup.data), need_test=False) if setup.data else None
    return resolve(setup, outline), outline

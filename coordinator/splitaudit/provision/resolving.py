"""Fills in what the user left out: the classes, the input's shape, its normalisation and the cut."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from torch import Tensor

from splitaudit.inputs.checkpoints.matching import Reading, match_checkpoint
from splitaudit.provision.options import Setup
from splitaudit.provision.shaping import require_a_model_for, shaping_of, usual_axes
from splitaudit_common.config import DataConfig, ModelConfig, Preprocessing, Side
from splitaudit_common.documents import D, parse
from splitaudit_common.errors import InputError, SplitAuditError, listing
from splitaudit_common.evidence.description import DataOutline, Marking, Outlining
from splitaudit_common.models import compact
from splitaudit_common.models.agreement import require_agreement
from splitaudit_common.models.building import build_model
from splitaudit_common.models.cutting import TracedModel
from splitaudit_common.models.encoders import SequenceModel
from splitaudit_common.models.half import Half
from splitaudit_common.models.hugging_face import read_published
from splitaudit_common.models.outputs import usual_place
from splitaudit_common.names import find_name, folded
from splitaudit_common.user_code import HUGGING_FACE, is_onnx

if TYPE_CHECKING:
    from splitaudit_common.models.onnx_files.reading import Described

ANY_IMAGE = (3, 1, 1)  # This stands in until the model's input shape is known.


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

    def load(self, halves: dict[Side, Half], setup: Setup) -> tuple[list[dict[str, Tensor]], tuple[str, ...]]:
        """Reads any checkpoint, and refuses the model unless its halves do what plain PyTorch does.

        Returns the tensors of each half, and the names of what was ignored in the checkpoint.
        """
        tensors, ignored = list[dict[str, Tensor]](), tuple[str, ...]()
        if setup.checkpoint:
            server, model = halves["server"], self.traced.model
            is_new = isinstance(model, SequenceModel) and model.has_a_new_head
            fresh = (
                {key: model.get_parameter(key).detach() for key in server.keys_of("head")} if is_new else None
            )
            reading = Reading(setup.checkpoint_key, server.head, fresh_head=fresh)
            tensors, ignored = match_checkpoint(
                setup.checkpoint, [half.layout for half in halves.values()], reading
            )
        whole = {key: tensor for half in tensors for key, tensor in half.items()}
        require_agreement(self.traced, list(halves.values()), whole)
        return tensors, ignored


def preprocessing_for_any_model(setup: Setup, outline: DataOutline) -> Preprocessing:
    """Returns how the samples are prepared if no model asks for other channels, without normalising them."""
    return shaping_of(setup, outline, None).preprocessing.replacing(mean=(), std=())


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


def _require_real_classes(traced: TracedModel, outline: DataOutline, classes: tuple[str, ...]) -> None:
    """Explains labels that cannot be this model's classes, where its size is not what is wrong."""
    width, used = traced.scores.shape[1], sum(map(bool, outline.train))
    if width == len(classes):
        return
    if used > max(width, sum(outline.train) / 2):
        raise InputError(
            f"the {sum(outline.train)} training samples have {used} labels ({listing(classes, 3)}), "
            "so those are ids or measurements and not classes. Check the layout, or --label-column."
        )
    if used < len(classes) and all(name.isdecimal() for name in classes):
        raise InputError(
            f"the labels are {used} different numbers up to {classes[-1]}, for {width} outputs. "
            "Give the label of each output, in order, with --classes."
        )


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


def _described(model: str) -> "Described | None":
    if not is_onnx(model):
        return None
    from splitaudit_common.models.onnx_files.reading import describe

    return describe(Path(model))


def resolve(setup: Setup, outline: DataOutline | None) -> Resolved:
    setup, published = setup.replacing(model=setup.source), None
    if setup.model.startswith(HUGGING_FACE):
        published = read_published(setup.model.removeprefix(HUGGING_FACE))
        in_data = outline.classes if outline else ()
        if not setup.classes and all(find_name(name, published.classes) is not None for name in in_data):
            setup = setup.replacing(classes=published.classes)
    in_file = _described(setup.model)
    if in_file and not setup.classes:
        setup = setup.replacing(classes=in_file.classes)
    if outline:
        require_a_model_for(outline, setup, published)
    classes = setup.classes or (outline.classes if outline else ())
    if len(classes) == 1 or len({folded(name) for name in classes}) < len(classes):
        raise InputError("a classifier needs two or more classes, with different names")
    model = build_model(
        setup.model, setup.arguments, len(classes) or 10, usual_axes(outline)[0] if outline else 3
    )
    preprocessing, about_inputs = shaping_of(setup, outline, model, published, in_file)
    if outline and outline.columns:
        preprocessing = preprocessing.replacing(columns=outline.columns)
        about_inputs.append(
            f"The inputs are {listing(outline.columns, 20)}; change that with --input-columns."
        )
    traced = TracedModel(model, preprocessing.shape, len(classes) or None, setup.output)
    if outline and not setup.classes:
        classes = _classes_that_fit(traced, outline)
        _require_real_classes(traced, outline, classes)
    cut = setup.cut or (compact.CUT if setup.model == compact.NAME else traced.choose_cut())
    notes = _about_outputs(traced, classes)
    if not setup.cut and setup.model != compact.NAME and len(traced.options) > 1:
        notes.append(f"Cutting after {cut}; choose another layer with --cut.")
    config = ModelConfig(
        source=setup.model,
        arguments=setup.arguments,
        cut=cut,
        output="" if traced.ending.place == usual_place(traced.outputs) else traced.ending.place,
        classes=classes or tuple(map(str, range(traced.scores.shape[1]))),
        preprocessing=preprocessing,
    )
    return Resolved(config, traced, (*notes, *(about_inputs if outline or published else ())))


def resolve_loosely(setup: Setup) -> tuple[Resolved, DataOutline | None]:
    """Resolves a setup only to look at the model, which needs no data and no test split."""
    outline = first_look(setup, setup.data, need_test=False) if setup.data else None
    return resolve(setup, outline), outline

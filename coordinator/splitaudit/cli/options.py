"""Defines the groups of options that many commands share."""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import splitaudit
from splitaudit.cli.commands import flag, open_site, option
from splitaudit.cli.terminal import progress_bar
from splitaudit_common.errors import InputError
from splitaudit_common.user_code import HUGGING_FACE, is_onnx

if TYPE_CHECKING:
    from splitaudit.requests.forget_sets import Erasure

Out = Annotated[Path | None, Option(metavar="DIR", help="Keep the signed record and the report here.")]
Edges = Annotated[list[str] | None, Option("--edge", metavar="NAME", help="Only this edge. Repeatable.")]
Checkpoint = Annotated[
    Path | None, Option(metavar="FILE", help="Weights: a file, EDGE_FILE,SERVER_FILE, a folder or hf:NAME.")
]
Constants = Annotated[
    list[str] | None,
    Option(metavar="NAME=NUMBER", help="Of the method, such as SSD's selection or dampening. Repeatable."),
]
CheckpointKey = Annotated[str | None, Option(metavar="KEY", help="Which state dict, if a file has several.")]


def items(text: str | None) -> tuple[str, ...]:
    """Splits a list at its commas, and drops blank and repeated items."""
    return tuple(dict.fromkeys(filter(None, (item.strip() for item in (text or "").split(",")))))


def given(**values: Any) -> dict[str, Any]:
    """Returns the options that the user gave, so that the library's defaults apply to the rest."""
    return {name: value for name, value in values.items() if value not in (None, ())}


def _model(help_text: str, metavar: str) -> Any:
    return Option(None, help=help_text, metavar=metavar, rich_help_panel="Model and data")


def constants(texts: list[str] | None) -> dict[str, float]:
    found = {}
    for text in texts or ():
        name, _, value = text.partition("=")
        try:
            found[name.strip()] = float(value)
        except ValueError as error:
            raise InputError(f"--constant takes NAME=NUMBER, such as selection=10; got {text!r}") from error
    return found


def _argument(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier() or value in ("None", "null"):
        raise InputError(f"--arg takes NAME=VALUE, with a value other than None; got {text!r}")
    with suppress(json.JSONDecodeError):
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    return name, value


@dataclass
class ModelOptions:
    """Holds the options that describe a model and its data."""

    model: str | None = _model(
        "compact-cnn, mlp, a torchvision name, timm:NAME, hf:NAME, a folder, FILE.py:NAME or FILE.onnx.", "M"
    )
    arg: list[str] | None = _model("An argument of the model. Repeatable.", "NAME=VALUE")
    cut: str | None = _model("The last layer on the edge.", "LAYER")
    output: str | None = _model("Which output is the scores: a key, or a position from 0.", "NAME")
    checkpoint_key: str | None = _model("Which state dict, if a file has several.", "KEY")
    data: str | None = _model("digits, cifar10, a folder, a file or FILE.py:FACTORY.", "PATH")
    classes: str | None = _model("The model's classes in the order of its outputs.", "A,B")
    resize: str | None = _model("The shorter side, or height and width.", "N|H,W")
    crop: str | None = _model("Crop at the centre.", "N|H,W")
    interpolation: str | None = _model("How to resize. Default: bilinear.", "bicubic|nearest|lanczos")
    mean: str | None = _model("Subtracted from pixels in 0..1.", "R,G,B")
    std: str | None = _model("Divides them.", "R,G,B")
    exif: bool | None = Option(
        None,
        "--exif/--no-exif",
        help="Turn photos upright. Default: only on a new site.",
        rich_help_panel="Model and data",
    )
    alpha: str | None = _model("What to do with transparency.", "white|black|only|drop")
    pixel_range: str | None = _model("Black and white, in images of over 8 bits.", "LOW,HIGH")
    label_column: str | None = _model("Where a table or a sample has its label.", "NAME")
    input_columns: str | None = _model("Where a table has its text, or its numbers.", "A,B")
    subject_pattern: str | None = _model(
        r"Finds whose a record is in its path, as 'cust(\d+)_' does.", "REGEX"
    )
    subject_column: str | None = _model("The column that says whose a record is.", "NAME")
    holdout: float | None = _model("The share to test on, if there is no test split.", "0.2")
    holdout_seed: int | None = _model("Chooses that share.", "N")
    edges: int | None = _model("Edges that share the training data.", "N")
    device: str | None = _model("Where the nodes compute.", "cpu|cuda")
    runtime: str | None = _model(
        "With onnx, edges need no torch. With torch, nothing uses ONNX.", "auto|onnx|torch"
    )

    def setup(self, **more: Any) -> "splitaudit.Setup":
        from splitaudit_common.documents import checked

        values = given(
            **{field.name: getattr(self, field.name) for field in dataclasses.fields(ModelOptions)}
        )
        for name in ("classes", "resize", "crop", "mean", "std", "pixel_range", "input_columns"):
            if name in values:
                values[name] = [part.strip() for part in values[name].strip("()[] ").split(",")]
        arguments = dict(map(_argument, values.pop("arg", [])))
        return checked(splitaudit.Setup, **values, arguments=arguments, **given(**more))


@dataclass
class Target(ModelOptions):
    """Holds the options that name a running site, or a model and data for a temporary testbed."""

    site: Path | None = option("site.toml of running nodes, in place of --model.", "FILE")
    marks: Path | None = option("On a testbed: the key that `mark` used.", "KEY")

    @contextmanager
    def open(self, checkpoint: Path | None, **more: Any) -> Iterator["splitaudit.Site"]:
        if self.site:
            extra = [name for name in given(**vars(self)) if name not in ("site", "checkpoint_key")]
            if extra:
                raise InputError(f"--{extra[0].replace('_', '-')} describes a testbed; a site has its own")
            with open_site(self.site, self.checkpoint_key) as site:
                yield site
            return
        if not self.model and checkpoint and is_onnx(checkpoint):  # Such a file is its own model.
            self.model = str(checkpoint)
        if not (self.model and self.data):
            raise InputError("give --site FILE for running nodes, or --model and --data for a testbed")
        setup = self.setup(checkpoint=checkpoint, marks=self.marks, **more)
        with progress_bar() as progress, splitaudit.testbed(setup, progress) as site:
            yield site

    def weights(self, checkpoint: Path | None) -> Path | None:
        """Returns the checkpoint that was given, or else the weights that come with a Hugging Face model."""
        if checkpoint or not self.model:
            return checkpoint
        if is_onnx(source := self.setup().source):
            return Path(source)
        name = source.removeprefix(HUGGING_FACE)
        return None if name == source else Path(name if Path(name).is_absolute() else source)

    def subject(self, checkpoint: Path | None, version: str | None) -> Path | str:
        """Returns the checkpoint or the version that a command starts from."""
        if not self.site and checkpoint is None:
            raise InputError("give --site FILE for running nodes, or --model, --checkpoint and --data")
        if checkpoint and version:
            raise InputError("give a checkpoint or a version, not both")
        return checkpoint or version or "live"


@dataclass
class Forgetting:
    """Holds the options that say which data to forget."""

    forget: list[str] | None = option("Classes, by name or index.", "CLASS,...")
    forget_records: Path | None = option("A list of ids: PATH, ROW, EDGE:PATH or EDGE:ROW.", "FILE")
    forget_subject: str | None = option("Every record of this person.", "ID")
    forget_like: Path | None = option("Every copy of this picture. Faces are not compared.", "FILE")
    forget_edge: str | None = option("All training data of this edge.", "NAME")
    erasure: str | None = option("The data of this open erasure request.", "NAME")
    id_column: str | None = option("The column of --forget-records that holds the ids.", "NAME")

    def optional(self) -> "Erasure | None":
        return self.required() if given(**vars(self)) else None

    def required(self) -> "Erasure":
        if self.id_column is not None and not self.forget_records:
            raise InputError("--id-column goes with --forget-records")
        if len(given(**vars(self)).keys() - {"id_column"}) != 1:
            raise InputError(
                "say what to forget with one of --forget, --forget-records, --forget-subject, --forget-like, "
                "--forget-edge and --erasure"
            )
        if self.erasure:
            return splitaudit.Requested(self.erasure)
        if self.forget_subject is not None:
            return splitaudit.Subject(self.forget_subject)
        if self.forget_like:
            return splitaudit.Photo(self.forget_like)
        if self.forget_records:
            return splitaudit.Records.read(self.forget_records, self.id_column)
        return self.forget or splitaudit.EdgeData(self.forget_edge or "")


@dataclass
class Publishing:
    """Holds the options that tag a new version and roll it out."""

    tag: str | None = option("Name the new version.", "NAME")
    activate: bool = flag("--activate", "Roll the new version out.")


@dataclass
class Schedule:
    """Holds the options of training."""

    epochs: int | None = option("Default: the method's own.")
    learning_rate: float | None = option("The first rate, which then decays. Default: the method's own.")
    batch_size: int | None = option("Default: 128.")
    seed: int | None = option("For initial weights and the order of samples. Default: 0.")
    optimiser: str | None = option("Default: adam.", "adam|sgd")
    momentum: float | None = option("Of SGD. Default: 0.9.")
    weight_decay: float | None = option("Default: 0.")
    random_crop: int | None = option("Pad images by this much, and crop them at random.", "PIXELS")
    flip: bool | None = option("Mirror half of the images.", names=["--flip/--no-flip"])
    parallel: bool | None = option(
        "All edges work at once, and share each batch.", names=["--parallel/--no-parallel"]
    )
    declare_clean: list[str] | None = option(
        "Tensors that ignore the seed but hold none of the data.", "NAME,..."
    )

    def settings(self) -> dict[str, Any]:
        declared = items(",".join(self.declare_clean or ()))
        return given(**vars(self) | {"declare_clean": declared})


@dataclass
class Basing:
    """Holds the options that start training from given weights, and freeze layers."""

    base: Path | None = option("Start from these weights, which you declare free of the site's data.", "FILE")
    freeze: str | None = option(
        "All up to and including this layer stays as it is. '' freezes nothing.", "LAYER"
    )

    def settings(self) -> dict[str, Any]:
        return given(**vars(self))


@dataclass
class Limit:
    """Holds the option that limits how far accuracy may fall before a rollout is held back."""

    max_accuracy_drop: str | None = option(
        "Hold the rollout back if accuracy falls by more. Default: clearly over 5 points.", "0.02|2%"
    )

    def settings(self) -> dict[str, Any]:
        if (text := self.max_accuracy_drop) is None:
            return {}
        try:
            return {"max_accuracy_drop": float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)}
        except ValueError as error:
            raise InputError(
                f"--max-accuracy-drop takes a share, such as 0.02 or 2%; got {text!r}"
            ) from error


@dataclass
class Judging:
    """Holds the options that choose the rules and the references of a verification."""

    rules: int | None = option("Default: the newest.", "1|2|3")
    pass_on: str | None = option(
        "With `tested`, exit 0 if no test finds a fault. That proves nothing.", "proof|tested"
    )
    reference: list[str] | None = option("A model retrained without the data. Repeatable.", "MODEL")
    references: int | None = option("Train this many retrains to compare with, and keep them.", "N")
    keep_references: Path | None = option("Default, on a testbed: splitaudit-references.", "DIR")

    def settings(self, target: Target) -> dict[str, Any]:
        folder = self.keep_references or (None if target.site else Path("splitaudit-references"))
        return given(**vars(self) | {"keep_references": folder})


@dataclass
class Estimating:
    """Holds the options that say how running statistics are estimated again."""

    estimator: str | None = option("Default: ema.", "ema|pooled")
    batch_size: int | None = option("Default: 128.")
    seed: int | None = option("For the shuffle of `pooled`. Default: 0.")

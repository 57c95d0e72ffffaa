"""Groups of options that many commands share, and the decorator that spreads them into a command."""

import dataclasses
import functools
import inspect
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from splitaudit.cli.terminal import progress_bar
from splitaudit_common.errors import InputError

if TYPE_CHECKING:
    from splitaudit import Setup, Site
    from splitaudit.workflows.steps.forget_sets import Erasure

Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Out = Annotated[Path | None, Option(metavar="DIR", help="Keep the signed record and the report here.")]
SiteFile = Annotated[Path, Option("--site", metavar="FILE", help="site.toml of the running nodes.")]
Edges = Annotated[list[str] | None, Option("--edge", metavar="NAME", help="Only this edge. Repeatable.")]
Checkpoint = Annotated[Path | None, Option(metavar="FILE", help="Weights: safetensors, or torch.save's.")]
CheckpointKey = Annotated[
    str | None, Option(metavar="KEY", help="Which state dict, if a file holds several.")
]


def spread_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces each parameter that is a dataclass by that dataclass's fields."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: each.annotation for name, each in own.items() if dataclasses.is_dataclass(each.annotation)
    }
    parameters = [each for name, each in own.items() if name not in groups]
    parameters += [each for group in groups.values() for each in inspect.signature(group).parameters.values()]

    @functools.wraps(command)
    def spread(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in dataclasses.fields(group)})
        # A user's model may print, and standard output is for the one JSON object.
        with redirect_stdout(sys.stderr if given.get("as_json") else sys.stdout):
            command(**given)

    spread.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in parameters])  # type: ignore[attr-defined]
    spread.__annotations__ = {each.name: each.annotation for each in parameters}
    return spread


def items(text: str | None) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, (each.strip() for each in (text or "").split(",")))))


def given(**values: Any) -> dict[str, Any]:
    """Without those that the user left out, so that the defaults have one home."""
    return {name: value for name, value in values.items() if value not in (None, ())}


def _model(help_text: str, *names: str, metavar: str) -> Any:
    return Option(*names, help=help_text, metavar=metavar, rich_help_panel="Model and data")


def _argument(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier() or value in ("None", "null"):
        raise InputError(f"--arg takes NAME=VALUE, with a value other than None; got {text!r}")
    with suppress(json.JSONDecodeError):
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    return name, value


@dataclass
class ModelOptions:
    model: Annotated[
        str | None, _model("compact-cnn, a torchvision name, timm:NAME or FILE.py:NAME.", metavar="M")
    ] = None
    arg: Annotated[
        list[str] | None, _model("An argument of the model. Repeatable.", metavar="NAME=VALUE")
    ] = None
    cut: Annotated[str | None, _model("The last layer on the edge.", metavar="LAYER")] = None
    checkpoint_key: Annotated[
        str | None, _model("Which state dict, if a file holds several.", metavar="KEY")
    ] = None
    data: Annotated[
        str | None, _model("digits, cifar10, a folder, a file or FILE.py:FACTORY.", metavar="PATH")
    ] = None
    classes: Annotated[
        str | None, _model("The model's classes in the order of its outputs.", metavar="A,B")
    ] = None
    resize: Annotated[str | None, _model("The shorter side, or height and width.", metavar="N|H,W")] = None
    crop: Annotated[str | None, _model("Crop at the centre.", metavar="N|H,W")] = None
    mean: Annotated[str | None, _model("Subtracted from pixels in 0..1.", metavar="R,G,B")] = None
    std: Annotated[str | None, _model("Divides them.", metavar="R,G,B")] = None
    holdout: Annotated[
        float | None, _model("The share to test on, if there is no test split.", metavar="0.2")
    ] = None
    holdout_seed: Annotated[int | None, _model("Chooses that share.", metavar="N")] = None
    edges: Annotated[int | None, _model("Edges that share the training data.", metavar="N")] = None
    device: Annotated[str | None, _model("Where the nodes compute.", metavar="cpu|cuda")] = None

    def setup(self, **more: Any) -> "Setup":
        from splitaudit import Setup
        from splitaudit_common.documents import checked

        plain = given(**{f.name: getattr(self, f.name) for f in dataclasses.fields(ModelOptions)})
        for name in ("classes", "resize", "crop", "mean", "std"):
            if name in plain:
                plain[name] = [each.strip() for each in plain[name].strip("()[] ").split(",")]
        arguments = dict(map(_argument, plain.pop("arg", [])))
        return checked(Setup, **plain, arguments=arguments, **given(**more))


@dataclass
class Target(ModelOptions):
    """Running nodes, or a model and data for a throwaway testbed."""

    site: Annotated[
        Path | None, Option(metavar="FILE", help="site.toml of running nodes, in place of --model.")
    ] = None

    @contextmanager
    def open(self, checkpoint: Path | None, **more: Any) -> Iterator["Site"]:
        if self.site:
            extra = [name for name in given(**vars(self)) if name not in ("site", "checkpoint_key")]
            if extra:
                raise InputError(f"--{extra[0].replace('_', '-')} describes a testbed; a site has its own")
            with open_site(self.site, self.checkpoint_key) as site:
                yield site
            return
        if not (self.model and self.data):
            raise InputError("give --site FILE for running nodes, or --model and --data for a testbed")
        setup = self.setup(checkpoint=checkpoint, **more)
        from splitaudit import testbed

        with progress_bar() as progress, testbed(setup, progress) as site:
            yield site

    def subject(self, checkpoint: Path | None, version: str | None) -> Path | str:
        """The model that a command starts from."""
        if not self.site and checkpoint is None:
            raise InputError("give --site FILE for running nodes, or --model, --checkpoint and --data")
        if checkpoint and version:
            raise InputError("give a checkpoint or a version, not both")
        return checkpoint or version or "live"


@contextmanager
def open_site(path: Path, checkpoint_key: str | None = None) -> Iterator["Site"]:
    from splitaudit import Site

    with progress_bar() as progress, Site(path, progress, checkpoint_key) as site:
        yield site


@dataclass
class Forgetting:
    forget: Annotated[list[str] | None, Option(metavar="CLASS,...", help="Classes, by name or index.")] = None
    forget_records: Annotated[
        Path | None, Option(metavar="FILE", help="Training records, one id a line.")
    ] = None
    forget_edge: Annotated[str | None, Option(metavar="NAME", help="All training data of this edge.")] = None
    erasure: Annotated[str | None, Option(metavar="NAME", help="The data of this open erasure request.")] = (
        None
    )

    def optional(self) -> "Erasure | None":
        return self.required() if given(**vars(self)) else None

    def required(self) -> "Erasure":
        from splitaudit import EdgeData, Records, Requested

        if len(given(**vars(self))) != 1:
            raise InputError(
                "say what to forget with one of --forget, --forget-records, --forget-edge and --erasure"
            )
        if self.erasure:
            return Requested(self.erasure)
        if self.forget_records:
            return Records.read(self.forget_records)
        return self.forget or EdgeData(self.forget_edge or "")


@dataclass
class Publishing:
    tag: Annotated[str | None, Option(metavar="NAME", help="Name the new version.")] = None
    activate: Annotated[bool, Option("--activate", help="Roll the new version out.")] = False


@dataclass
class Schedule:
    epochs: Annotated[int | None, Option(help="Default: the method's own.")] = None
    learning_rate: Annotated[float | None, Option(help="Adam's first rate. Default: the method's own.")] = (
        None
    )
    batch_size: Annotated[int | None, Option(help="Default: 128.")] = None
    seed: Annotated[int | None, Option(help="For initial weights and the order of samples. Default: 0.")] = (
        None
    )


@dataclass
class Estimating:
    estimator: Annotated[str | None, Option(metavar="ema|pooled", help="Default: ema.")] = None
    batch_size: Annotated[int | None, Option(help="Default: 128.")] = None
    seed: Annotated[int | None, Option(help="For the shuffle of `pooled`. Default: 0.")] = None

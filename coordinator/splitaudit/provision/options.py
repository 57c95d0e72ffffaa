"""Defines what a user says about a model, its checkpoint and its data."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError

from splitaudit_common.config import Alpha, DataConfig, Interpolation, Preprocessing
from splitaudit_common.documents import Document, checked, problems
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.questions import Seed
from splitaudit_common.user_code import HUGGING_FACE, TIMM


class Setup(Document):
    """Describes a model and its data. The fields are the command line's options of the same names."""

    model: str = "compact-cnn"
    arguments: dict[str, Any] = Field(default_factory=dict)
    cut: str | None = None
    output: str = ""
    checkpoint: Path | None = None  # Without one, the model starts untrained.
    checkpoint_key: str | None = None
    data: str | Path | None = None
    classes: tuple[str, ...] = ()
    resize: tuple[PositiveInt, ...] = Field((), max_length=2)
    crop: tuple[PositiveInt, ...] = Field((), max_length=2)
    interpolation: Interpolation = "bilinear"
    mean: tuple[float, ...] = ()
    std: tuple[PositiveFloat, ...] = ()
    exif: bool | None = None  # By default a site turns photos upright, and a testbed does not.
    alpha: Alpha | None = None
    pixel_range: tuple[float, float] | None = None
    label_column: str = ""
    input_columns: tuple[str, ...] = ()
    subject_pattern: str = ""
    subject_column: str = ""
    holdout: float | None = Field(None, gt=0, lt=1)
    holdout_seed: Seed = 0
    edges: int = Field(1, ge=1, le=256)
    device: str = "cpu"
    runtime: Literal["auto", "torch", "onnx"] = "auto"  # With "onnx", the edges have no torch.
    methods: tuple[str, ...] = ()
    # With True, each edge marks what it trains on with a key of its own. A testbed may be given a key's file.
    marks: bool | Path = False

    def __init__(self, /, **options: Any) -> None:
        try:
            super().__init__(**options)
        except ValidationError as error:
            raise InputError(problems(error)) from error

    def data_config(self, source: str | Path, shard: int = 0, shards: int = 1) -> DataConfig:
        return checked(
            DataConfig,
            source=str(source),
            holdout=self.holdout,
            holdout_seed=self.holdout_seed,
            shard=shard,
            shards=shards,
            label_column=self.label_column,
            input_columns=self.input_columns,
            subject_pattern=self.subject_pattern,
            subject_column=self.subject_column,
        )

    def preprocessing(self, **more: Any) -> Preprocessing:
        return checked(
            Preprocessing,
            exif=bool(self.exif),
            interpolation=self.interpolation,
            alpha=self.alpha,
            pixel_range=self.pixel_range,
            **more,
        )

    @property
    def source(self) -> str:
        """Returns the model's name, with a Hugging Face folder written as hf:PATH."""
        folder = Path(self.model.removeprefix(HUGGING_FACE)).expanduser()
        saved = self.model != "compact-cnn" and (folder / "config.json").is_file()
        return f"{HUGGING_FACE}{folder.absolute()}" if saved else self.model

    @property
    def published_weights(self) -> str:
        """Returns the model's name if a hub has weights of that name.

        A folder's weights may have been trained on the site's data, so only the operator can declare them.
        """
        is_on_a_hub = self.model.startswith((HUGGING_FACE, TIMM)) and self.source == self.model
        return self.model if is_on_a_hub and not Path(self.model.partition(":")[2]).is_dir() else ""

"""`inspect` says where a model can be cut, and what was understood of it, its checkpoint and its data."""

from pathlib import Path

from pydantic import Field

from splitaudit.provision.options import Setup
from splitaudit.provision.resolving import outline_of, resolve_loosely
from splitaudit_common.config import Preprocessing
from splitaudit_common.documents import Document
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.description import DataOutline
from splitaudit_common.models.cutting import CutOption
from splitaudit_common.models.folding import notes_on


class Inspection(Document):
    cut: str  # This is the cut that was given, or that would be chosen.
    cuts: tuple[CutOption, ...]
    preprocessing: Preprocessing
    data: DataOutline | None
    notes: tuple[str, ...]
    output: str = ""  # This names the one of `outputs` that holds the scores.
    # This gives the shape of each output for one sample.
    outputs: dict[str, tuple[int, ...]] = Field(default_factory=dict)
    classes: tuple[str, ...] = ()  # These are in the order of the scores.
    ignored: tuple[str, ...] = ()  # The checkpoint holds these besides the model.
    sheet: Path | None = None


def inspect(setup: Setup, sheet: Path | None = None) -> Inspection:
    """Describes the model, and checks any checkpoint against it. `sheet` gets a picture of some samples."""
    if sheet and (not setup.data or sheet.suffix.lower() != ".png"):
        raise InputError("--sheet needs --data, and the name of a .png file to write")
    resolved, outline = resolve_loosely(setup)
    halves = resolved.halves()
    (edge, server), (_, ignored) = halves.values(), resolved.load(halves, setup)
    if sheet and setup.data:
        outline_of(setup.data_config(setup.data), False, resolved.config.preprocessing, sheet)
    return Inspection(
        cut=resolved.config.cut,
        cuts=tuple(resolved.traced.options),
        preprocessing=resolved.config.preprocessing,
        data=outline,
        notes=(*resolved.notes, *notes_on(edge), *notes_on(server), *(outline.warnings if outline else ())),
        output=resolved.traced.ending.place,
        outputs=resolved.traced.outputs,
        classes=resolved.config.classes,
        ignored=ignored,
        sheet=sheet,
    )

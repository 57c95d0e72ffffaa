"""`inspect`: where a model can be cut, and what its data holds."""

from splitaudit.checkpoints.matching import Reading, load_checkpoint
from splitaudit.provision.options import Setup
from splitaudit.provision.resolving import resolve_loosely
from splitaudit_common.config import Preprocessing
from splitaudit_common.documents import Document
from splitaudit_common.evidence.description import DataOutline
from splitaudit_common.models.cutting import CutOption
from splitaudit_common.models.folding import notes_on


class Inspection(Document):
    cut: str  # the one that was given, or that would be chosen
    cuts: tuple[CutOption, ...]
    preprocessing: Preprocessing
    data: DataOutline | None
    notes: tuple[str, ...]


def inspect(setup: Setup) -> Inspection:
    """A checkpoint, if there is one, is checked against the model."""
    resolved, outline = resolve_loosely(setup)
    edge, server = resolved.halves().values()
    if path := setup.checkpoint:
        load_checkpoint(path, [edge.layout, server.layout], Reading(setup.checkpoint_key, server.head))
    return Inspection(
        cut=resolved.config.cut,
        cuts=tuple(resolved.traced.options),
        preprocessing=resolved.config.preprocessing,
        data=outline,
        notes=(*resolved.notes, *notes_on(edge), *notes_on(server), *(outline.warnings if outline else ())),
    )

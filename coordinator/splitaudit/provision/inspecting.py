"""`inspect`: where a model can be cut, and what its data holds."""

from splitaudit.checkpoints.matching import Reading, load_checkpoint
from splitaudit.provision.options import Setup
from splitaudit.provision.resolving import outline_of, resolve
from splitaudit_common.config import Preprocessing
from splitaudit_common.documents import Document
from splitaudit_common.evidence.description import DataOutline
from splitaudit_common.models.cutting import CutOption
from splitaudit_common.models.folding import notes_on
from splitaudit_common.models.half import Half


class Inspection(Document):
    cut: str  # the one that was given, or that would be chosen
    cuts: tuple[CutOption, ...]
    preprocessing: Preprocessing
    data: DataOutline | None
    notes: tuple[str, ...]


def inspect(setup: Setup) -> Inspection:
    """A checkpoint, if there is one, is checked against the model."""
    # Counts can be shown without a test split, so none is demanded here.
    outline = outline_of(setup.data_config(setup.data), need_test=False) if setup.data else None
    resolved = resolve(setup, outline)
    edge, server = (Half(resolved.config, side, traced=resolved.traced) for side in ("edge", "server"))
    if setup.checkpoint:
        load_checkpoint(
            setup.checkpoint, [edge.layout, server.layout], Reading(setup.checkpoint_key, server.head)
        )
    return Inspection(
        cut=resolved.config.cut,
        cuts=tuple(resolved.traced.options),
        preprocessing=resolved.config.preprocessing,
        data=outline,
        notes=(*resolved.notes, *notes_on(edge), *notes_on(server), *(outline.warnings if outline else ())),
    )

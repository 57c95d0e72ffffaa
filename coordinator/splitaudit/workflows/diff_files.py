"""`diff` of two checkpoint files, with no data and no nodes."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from splitaudit.checkpoints.keys import COUNTER, bare, chosen_dicts, find_tensors
from splitaudit.checkpoints.reading import read_checkpoint
from splitaudit.provision.options import Setup
from splitaudit.provision.resolving import resolve_loosely
from splitaudit.reports.outcomes import Difference
from splitaudit_common.config import Preprocessing
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.manifest import Kind, Manifest
from splitaudit_common.models.norms import STATISTICS
from splitaudit_common.states.state import State, compare, entry_of

Kinds = dict[str, Kind]


def _by_name(path: Path, key: str | None) -> dict[str, Kinds]:
    """Without the model, the cut is unknown and any buffer but running statistics looks like a weight."""
    tensors = max((each for _, each in chosen_dicts(path, read_checkpoint(path), key)), key=len)
    return {"model": {".".join(bare(name)): STATISTICS.get(bare(name)[-1], "parameter") for name in tensors}}


def _by_model(setup: Setup) -> dict[str, Kinds]:
    halves = resolve_loosely(setup)[0].halves().values()
    return {half.side: {name: entry.kind for name, entry in half.layout.tensors.items()} for half in halves}


def _state(tensors: Mapping[str, Tensor], kinds: Kinds) -> State:
    entries = {name: entry_of(tensors[name], kind) for name, kind in kinds.items()}
    blank = Preprocessing(shape=(1,))
    manifest = Manifest(format=1, side="edge", cut="", classes=(), preprocessing=blank, tensors=entries)
    return State(manifest, tensors)


def diff_files(before: Path, after: Path, setup: Setup | None = None, key: str | None = None) -> Difference:
    sides = _by_model(setup) if setup else _by_name(before, key)
    names = [name for kinds in sides.values() for name in kinds]
    old, new = (find_tensors(path, read_checkpoint(path), names, key) for path in (before, after))
    shared = [name for name in names if name in old and name in new]  # either may lack its batch counters
    for name in shared:
        if old[name].shape != new[name].shape and not name.endswith(COUNTER):
            raise InputError(
                f"{name} is {tuple(old[name].shape)} in {before}, and {tuple(new[name].shape)} in {after}"
            )
        for path, tensors in ((before, old), (after, new)):
            if not tensors[name].isfinite().all():
                raise InputError(f"{name} in {path} holds NaN or infinite values")
    drifts = {
        side: compare(*(_state(each, {n: kinds[n] for n in kinds if n in shared}) for each in (old, new)))
        for side, kinds in sides.items()
    }
    return Difference.of(drifts)

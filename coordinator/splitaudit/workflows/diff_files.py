"""`diff` can compare two checkpoint files, with no data and no nodes."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from splitaudit.inputs.checkpoints.keys import BYSTANDERS, COUNTER, Shapes, bare, chosen_dicts, find_in
from splitaudit.inputs.checkpoints.reading import open_checkpoint
from splitaudit.provision.options import Setup
from splitaudit.provision.resolving import resolve_loosely
from splitaudit.reports.outcomes import Difference
from splitaudit_common.config import Preprocessing
from splitaudit_common.errors import InputError, listing
from splitaudit_common.evidence.manifest import Kind, Manifest
from splitaudit_common.models.norms import STATISTICS
from splitaudit_common.states.state import State, compare, entry_of

Kinds = dict[str, Kind]


def _by_name(path: Path, key: str | None) -> dict[str, Kinds]:
    """Tells each tensor's kind from its name alone.

    Without the model, the cut is unknown and any buffer but running statistics looks like a weight.
    """
    opened = open_checkpoint(path)
    if (modules := opened.about_modules(path)) and not key:
        raise InputError(modules)
    dicts = sorted(chosen_dicts(path, opened.content, key), key=lambda entry: -len(entry[1]))
    names = [name for name in dicts[0][1] if bare(name)[-1] not in BYSTANDERS]
    # Comparing one half alone could show no change where there is one.
    others = [prefix[:-1] for prefix, tensors in dicts[1:] if _is_another_part(tensors, dicts[0][1])]
    if others:
        raise InputError(
            f"{path} also has weights under {listing(others)}. Give --model to compare them all, "
            "or --checkpoint-key to compare some."
        )
    return {"model": {".".join(bare(name)): STATISTICS.get(bare(name)[-1], "parameter") for name in names}}


def _is_another_part(tensors: Mapping[str, Tensor], main: Mapping[str, Tensor]) -> bool:
    weights = {
        bare(name): tensor.shape for name, tensor in tensors.items() if "weight" in name and tensor.ndim > 1
    }
    return not weights.items() <= {bare(name): tensor.shape for name, tensor in main.items()}.items()


def _by_model(setup: Setup) -> tuple[dict[str, Kinds], Shapes]:
    halves = resolve_loosely(setup)[0].halves().values()
    kinds: dict[str, Kinds] = {
        half.side: {name: entry.kind for name, entry in half.layout.tensors.items()} for half in halves
    }
    return kinds, {name: entry.shape for half in halves for name, entry in half.layout.tensors.items()}


def _state(tensors: Mapping[str, Tensor], kinds: Kinds) -> State:
    entries = {name: entry_of(tensors[name], kind) for name, kind in kinds.items()}
    blank = Preprocessing(shape=(1,))
    manifest = Manifest(format=1, side="edge", cut="", classes=(), preprocessing=blank, tensors=entries)
    return State(manifest, tensors)


def diff_files(before: Path, after: Path, setup: Setup | None = None, key: str | None = None) -> Difference:
    sides, shapes = _by_model(setup) if setup else (_by_name(before, key), {})
    names = [name for kinds in sides.values() for name in kinds]
    old, new = (find_in(path, shapes or names, key).tensors for path in (before, after))
    # Either file may lack its batch counters.
    shared = [name for name in names if name in old and name in new]
    for name in shared:
        if old[name].shape != new[name].shape and not name.endswith(COUNTER):
            raise InputError(
                f"{name} is {tuple(old[name].shape)} in {before}, and {tuple(new[name].shape)} in {after}"
            )
        for path, tensors in ((before, old), (after, new)):
            if not tensors[name].isfinite().all():
                raise InputError(f"{name} in {path} holds NaN or infinite values")
    drifts = {}
    for side, kinds in sides.items():
        in_both = {name: kind for name, kind in kinds.items() if name in shared}
        drifts[side] = compare(_state(old, in_both), _state(new, in_both))
    return Difference.of(drifts)

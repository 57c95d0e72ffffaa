"""Defines a state, which is the tensors of one half as an immutable value, and compares two states."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from splitaudit_common.errors import InputError, listing, short
from splitaudit_common.evidence.answers import Drift, LayerDrift
from splitaudit_common.evidence.manifest import Kind, Manifest, TensorEntry, layer_of
from splitaudit_common.states.tensors import AnyTensor, as_array, as_numbers, dtype_name, raw_bytes


def entry_of(tensor: AnyTensor, kind: Kind) -> TensorEntry:
    sha256 = hashlib.sha256(raw_bytes(tensor)).hexdigest()
    return TensorEntry(kind=kind, dtype=dtype_name(tensor), shape=tuple(tensor.shape), sha256=sha256)


def content_digest(tensors: Mapping[str, AnyTensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode() + b"\0")
        digest.update(raw_bytes(tensors[name]))
    return digest.hexdigest()


@dataclass(frozen=True, eq=False)
class State:
    """Holds the weights and buffers of one half, with the manifest that describes them.

    States share the tensors that they have in common, so nothing may write to one.
    """

    manifest: Manifest
    tensors: Mapping[str, AnyTensor]

    @cached_property
    def id(self) -> str:
        return self.manifest.digest()

    def replacing(self, changes: Mapping[str, AnyTensor]) -> "State":
        entries = {name: entry_of(new, self.manifest.tensors[name].kind) for name, new in changes.items()}
        manifest = self.manifest.model_copy(update={"tensors": self.manifest.tensors | entries})
        return State(manifest, {**self.tensors, **changes})


def as_arrays(state: State) -> State:
    return State(state.manifest, {key: as_array(tensor) for key, tensor in state.tensors.items()})


def adopted(layout: Manifest, tensors: Mapping[str, AnyTensor]) -> State:
    """Returns the state that holds these tensors, which must be exactly those of `layout`."""
    expected = layout.tensors
    if odd := sorted(set(tensors) ^ set(expected)):
        raise InputError(f"these tensors are missing, or do not belong to the {layout.side}: {listing(odd)}")
    state = State(layout, {}).replacing({key: tensors[key] for key in expected})
    for key, entry in state.manifest.tensors.items():
        if (entry.dtype, entry.shape) != (expected[key].dtype, expected[key].shape):
            raise InputError(f"{key} is {entry.dtype} {entry.shape}, which does not fit the model")
        if not np.isfinite(values := as_numbers(tensors[key])).all():
            raise InputError(f"{key} holds NaN or infinite values")
        if entry.kind == "variance" and (values < 0).any():
            raise InputError(f"{key} holds a negative variance")
    return state


def check_fits(layout: Manifest, state: State) -> None:
    both = layout, state.manifest
    settings = ("side", "cut", "classes", "preprocessing")
    fields = [name for name in settings if getattr(layout, name) != getattr(state.manifest, name)]
    shapes = [{key: entry.shape for key, entry in manifest.tensors.items()} for manifest in both]
    if fields or shapes[0] != shapes[1]:
        raise InputError(
            f"state {short(state.id)} was stored under another configuration: "
            f"it differs from node.toml in {listing(fields or ['its tensors'])}"
        )


def has_usual_norms(layout: Manifest, state: State) -> bool:
    """Tells whether the state has each BatchNorm's epsilon as the layout does, which an ONNX graph fixes."""
    return all(own.epsilon == layout.norms[name].epsilon for name, own in state.manifest.norms.items())


def _distance(old: AnyTensor, new: AnyTensor) -> float:
    # A serving module may have been corrupted with NaN, and that must still be reportable.
    difference = np.subtract(as_numbers(new), as_numbers(old), dtype=np.float64)
    return float(np.linalg.norm(np.nan_to_num(difference, nan=1e38, posinf=1e38, neginf=1e38).ravel()))


def compare(before: State, after: State) -> Drift:
    """Returns how far each layer moved between two states (Eq. 4 and 5).

    Whether a tensor changed is decided by its hash, not by a norm.
    """
    layers: dict[str, dict[str, Any]] = defaultdict(lambda: {"theta": 0.0, "other": []})
    for name, entry in after.manifest.tensors.items():
        if entry.kind != "mean" and entry.has_the_values_of(before.manifest.tensors[name]):
            continue
        layer, old, new = layers[layer_of(name)], before.tensors[name], after.tensors[name]
        if entry.kind == "parameter":
            layer["theta"] = (layer["theta"] ** 2 + _distance(old, new) ** 2) ** 0.5
        elif entry.kind == "counter":
            layer["batches"] = int(new) - int(old)
        elif entry.kind == "buffer":
            layer["other"].append(name)
        else:
            layer[entry.kind] = layer.get(entry.kind, 0.0) + _distance(old, new)
    for name, settings in after.manifest.norms.items():
        if settings != before.manifest.norms.get(name):
            layers[name]["other"].append(f"{name} (epsilon or momentum)")
    return Drift(
        layers=tuple(LayerDrift(layer=name, **values) for name, values in layers.items()),
        same_theta=before.manifest.theta_digest() == after.manifest.theta_digest(),
        same_buffers=before.manifest.buffers_digest() == after.manifest.buffers_digest(),
    )

"""Defines a state, which is the tensors of one half as an immutable value, and compares two states."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from splitaudit_common.evidence.answers import Drift, LayerDrift
from splitaudit_common.evidence.manifest import Kind, Manifest, TensorEntry, layer_of


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def raw_bytes(tensor: Tensor) -> memoryview:
    """Returns the tensor's bytes in row-major order, whatever its device and memory layout."""
    flat = tensor.detach().cpu().contiguous().reshape(-1)
    return flat.view(torch.uint8).numpy().data if flat.numel() else memoryview(b"")


def entry_of(tensor: Tensor, kind: Kind) -> TensorEntry:
    sha256 = hashlib.sha256(raw_bytes(tensor)).hexdigest()
    return TensorEntry(kind=kind, dtype=dtype_name(tensor.dtype), shape=tuple(tensor.shape), sha256=sha256)


def content_digest(tensors: Mapping[str, Tensor]) -> str:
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
    tensors: Mapping[str, Tensor]

    @cached_property
    def id(self) -> str:
        return self.manifest.digest()

    def replacing(self, changes: Mapping[str, Tensor]) -> "State":
        entries = {name: entry_of(new, self.manifest.tensors[name].kind) for name, new in changes.items()}
        manifest = self.manifest.model_copy(update={"tensors": self.manifest.tensors | entries})
        return State(manifest, {**self.tensors, **changes})


def _distance(old: Tensor, new: Tensor) -> float:
    # A serving module may have been corrupted with NaN, and that must still be reportable.
    difference = (new.double() - old.double()).nan_to_num(nan=1e38, posinf=1e38, neginf=1e38)
    return float(difference.norm())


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

"""Defines the canonical description of one half, whose SHA-256 is that state's id."""

import json
from functools import lru_cache
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from splitaudit_common.config import Preprocessing, Side
from splitaudit_common.documents import Digest, Document, digest_of

Kind = Literal["parameter", "mean", "variance", "counter", "buffer"]


class TensorEntry(Document):
    """Describes one tensor of a state, and gives the hash of its bytes."""

    kind: Kind
    dtype: str
    shape: tuple[Annotated[int, Field(ge=0, lt=2**53)], ...]  # Canonical JSON cannot hold a larger integer.
    sha256: Digest

    def has_the_values_of(self, other: "TensorEntry") -> bool:
        return (self.sha256, self.dtype, self.shape) == (other.sha256, other.dtype, other.shape)


class NormSettings(Document):
    """Holds the settings of a BatchNorm layer, which change its output but are in no checkpoint."""

    epsilon: float
    momentum: float | None


class _Digests(NamedTuple):
    whole: str
    theta: str
    buffers: str


@lru_cache(maxsize=32)
def _digests_of(manifest_json: str) -> _Digests:
    """Is remembered, since each attestation asks for these several times and canonical JSON is slow."""
    manifest = json.loads(manifest_json)
    theta = {name: entry for name, entry in manifest["tensors"].items() if entry["kind"] == "parameter"}
    buffers = {name: entry for name, entry in manifest["tensors"].items() if name not in theta}
    return _Digests(digest_of(manifest), digest_of(theta), digest_of(buffers))


class Manifest(Document):
    """Describes everything that makes a state what it is. Its digest is the state's id."""

    format: Literal[1]
    side: Side
    cut: str
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    norms: dict[str, NormSettings] = Field(default_factory=dict)
    tensors: dict[str, TensorEntry]

    def _digests(self) -> _Digests:
        return _digests_of(self.model_dump_json(exclude_defaults=True))

    def digest(self) -> str:
        return self._digests().whole

    def theta_digest(self) -> str:
        return self._digests().theta

    def buffers_digest(self) -> str:
        return self._digests().buffers


def layer_of(tensor: str) -> str:
    return tensor.rpartition(".")[0]
